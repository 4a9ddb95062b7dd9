//! What the fuzz targets check, for any bytes. A failure is a panic.

use std::io::{self, Read, Write};

use crate::connection::handshake::{self, Answer, Handshake, Intro, Purpose};
use crate::engine::Assembly;
use crate::types::packet::{HEADER_BYTES, Header, Kind};
use crate::types::{NodeBuilder, Profile, RemoteBuf, Transport};
use crate::wire::tcp::frame::Frame;

/// Gives its bytes, and counts what it is given.
struct Stranger<'a>(&'a [u8], usize);

impl Read for Stranger<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Stranger<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// As a stream, the bytes get past neither side, whose nonce they cannot know. As the body of a
/// sealed message, they are refused or give terms that make sense.
pub fn check_handshake(bytes: &[u8]) {
    let ours = Profile::new(&NodeBuilder::new(), 1, Transport::Tcp, 3, Vec::new());
    let intro = Intro {
        profile: ours.clone(),
        purpose: Purpose::Meet,
    };
    for key in [None, Some(&[7; 16][..])] {
        let mut stranger = Stranger(bytes, 0);
        assert!(Handshake::accept(&mut stranger, key).is_err());
        assert!(stranger.1 <= 45 && bytes.len() - stranger.0.len() <= 2200);
        assert!(Handshake::dial(Stranger(bytes, 0), key, |_| Ok(()), &intro).is_err());
    }
    let from_dialer = handshake::parse::<Intro>(bytes)
        .map(|intro| intro.profile)
        .ok();
    let from_acceptor = handshake::parse::<Answer>(bytes)
        .ok()
        .and_then(Result::ok)
        .map(|welcome| welcome.profile);
    for theirs in from_dialer
        .into_iter()
        .chain(from_acceptor)
        .filter(|theirs| ours.check(theirs).is_ok())
    {
        let (terms, reached) = (ours.terms(&theirs), ([127, 0, 0, 1], 1).into());
        assert!(terms.lanes >= 3 && terms.their_reactors > 0 && terms.tag_window > 0);
        assert!(terms.timeout.as_millis() >= 500 && terms.standing_grant() > 0);
        assert!((1..=8).contains(&ours.paths(&theirs, reached).len()));
    }
}

/// Frames, packets and remote buffers that parse are written back the same, and no message that is
/// joined from them passes its limit or is not paid for.
pub fn check_frames(bytes: &[u8]) {
    const LIMIT: usize = 1024;
    if let Ok(remote) = RemoteBuf::from_bytes(bytes) {
        assert!(remote.is_empty() || remote.to_bytes() == bytes);
    }
    let (mut input, mut assembly) = (bytes, Assembly::new(LIMIT));
    while let Ok((frame, rest)) = Frame::parse(input) {
        let mut written = Vec::new();
        frame.write(&mut written);
        assert_eq!([&written, rest].concat(), input);
        input = rest;
        let Frame::Packet(packet) = frame else {
            continue;
        };
        let Some((header, body)) = Header::parse(packet) else {
            return;
        };
        assert_eq!(header.to_bytes(), packet[..HEADER_BYTES]);
        match (header.kind >= Kind::Message).then(|| assembly.join(header, body, || Ok(header.len)))
        {
            Some(Ok(Some((message, paid)))) => {
                assert!(message.len() == paid as usize && message.len() <= LIMIT)
            }
            Some(Err(_)) => return,
            _ => {}
        }
    }
}
