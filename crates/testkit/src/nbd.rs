//! An NBD client that can misbehave. It blocks its OS thread, shares no code with the server, and
//! panics where the server breaks the protocol.
#![allow(missing_docs, reason = "the names are the protocol's")]

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

pub const OPT_EXPORT_NAME: u32 = 1;
pub const OPT_ABORT: u32 = 2;
pub const OPT_LIST: u32 = 3;
pub const OPT_STARTTLS: u32 = 5;
pub const OPT_INFO: u32 = 6;
pub const OPT_GO: u32 = 7;
pub const OPT_STRUCTURED_REPLY: u32 = 8;
pub const OPT_LIST_META_CONTEXT: u32 = 9;
pub const OPT_SET_META_CONTEXT: u32 = 10;

pub const REP_ACK: u32 = 1;
pub const REP_SERVER: u32 = 2;
pub const REP_INFO: u32 = 3;
pub const REP_META_CONTEXT: u32 = 4;
pub const REP_ERR_UNSUP: u32 = 0x8000_0001;
pub const REP_ERR_INVALID: u32 = 0x8000_0003;
pub const REP_ERR_TLS_REQD: u32 = 0x8000_0005;
pub const REP_ERR_UNKNOWN: u32 = 0x8000_0006;
pub const REP_ERR_TOO_BIG: u32 = 0x8000_0009;

/// A command's type in the low half, and its flags in the high one, as on the wire.
pub const READ: u32 = 0;
pub const WRITE: u32 = 1;
pub const DISC: u32 = 2;
pub const FLUSH: u32 = 3;
pub const TRIM: u32 = 4;
pub const CACHE: u32 = 5;
pub const WRITE_ZEROES: u32 = 6;
pub const BLOCK_STATUS: u32 = 7;
pub const FUA: u32 = 1 << 16;
pub const NO_HOLE: u32 = 1 << 17;
pub const DF: u32 = 1 << 18;
pub const REQ_ONE: u32 = 1 << 19;
pub const FAST_ZERO: u32 = 1 << 20;

pub const CHUNK_NONE: u16 = 0;
pub const CHUNK_OFFSET_DATA: u16 = 1;
pub const CHUNK_BLOCK_STATUS: u16 = 5;
pub const CHUNK_ERROR: u16 = 0x8001;

pub const EPERM: u32 = 1;
pub const EIO: u32 = 5;
pub const EINVAL: u32 = 22;
pub const ENOSPC: u32 = 28;
pub const ENOTSUP: u32 = 95;
pub const ESHUTDOWN: u32 = 108;

pub fn option(option: u32, len: usize, data: &[u8]) -> Vec<u8> {
    [
        b"IHAVEOPT",
        &option.to_be_bytes()[..],
        &(len as u32).to_be_bytes(),
        data,
    ]
    .concat()
}

/// The data of `OPT_INFO` and `OPT_GO`.
pub fn query(name: &str, wanted: &[u16]) -> Vec<u8> {
    let mut data = [&(name.len() as u32).to_be_bytes(), name.as_bytes()].concat();
    data.extend((wanted.len() as u16).to_be_bytes());
    data.extend(wanted.iter().flat_map(|info| info.to_be_bytes()));
    data
}

/// The data of the options for metadata contexts.
pub fn contexts(name: &str, wanted: &[&str]) -> Vec<u8> {
    let string = |text: &str| [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat();
    let mut data = string(name);
    data.extend((wanted.len() as u32).to_be_bytes());
    data.extend(wanted.iter().flat_map(|text| string(text)));
    data
}

pub fn request(command: u32, cookie: u64, offset: u64, len: usize) -> Vec<u8> {
    let front = [0x2560_9513, command].map(u32::to_be_bytes);
    let middle = [cookie, offset].map(u64::to_be_bytes);
    [
        front.as_flattened(),
        middle.as_flattened(),
        &(len as u32).to_be_bytes(),
    ]
    .concat()
}

/// The socket may be a TCP one, which takes the same calls.
pub struct Client(pub UnixStream);

impl Client {
    /// Connects to the server of `uri`, and says nothing.
    pub fn dial(uri: &str) -> Self {
        let socket = match uri.split_once("?socket=") {
            Some((_, path)) => UnixStream::connect(path).unwrap(),
            None => {
                let address = uri
                    .strip_prefix("nbd://")
                    .unwrap()
                    .split('/')
                    .next()
                    .unwrap();
                OwnedFd::from(TcpStream::connect(address).unwrap()).into()
            }
        };
        socket
            .set_read_timeout(Some(Duration::from_secs(50)))
            .unwrap();
        Self(socket)
    }

    /// Answers the greeting with `flags`. `None` if the server hangs up instead.
    pub fn try_greet(uri: &str, flags: u32) -> Option<Self> {
        let (mut client, mut greeting) = (Self::dial(uri), [0; 18]);
        if let Err(error) = client.0.read_exact(&mut greeting) {
            assert!(is_hang_up(&error), "{error}");
            return None;
        }
        assert_eq!(&greeting, b"NBDMAGICIHAVEOPT\0\x03");
        client.send(&flags.to_be_bytes());
        Some(client)
    }

    pub fn greet(uri: &str) -> Self {
        Self::try_greet(uri, 3).expect("the server hung up")
    }

    /// Goes through the handshake, to the default export.
    pub fn connect(uri: &str) -> Self {
        Self::greet(uri).go("")
    }

    pub fn go(mut self, export: &str) -> Self {
        let replies = self.ask(OPT_GO, &query(export, &[3]));
        assert_eq!(replies.last().unwrap().0, REP_ACK);
        self
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    pub fn receive(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    fn number(&mut self, len: usize) -> u64 {
        let bytes = self.receive(len);
        bytes
            .iter()
            .fold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    /// The type and the data of each reply to an option.
    pub fn ask(&mut self, code: u32, data: &[u8]) -> Vec<(u32, Vec<u8>)> {
        self.send(&option(code, data.len(), data));
        self.answers(code)
    }

    pub fn answers(&mut self, code: u32) -> Vec<(u32, Vec<u8>)> {
        let mut replies = Vec::new();
        loop {
            assert_eq!(
                (self.number(8), self.number(4)),
                (0x3_e889_0455_65a9, code.into())
            );
            let (kind, len) = (self.number(4) as u32, self.number(4) as usize);
            replies.push((kind, self.receive(len)));
            if ![REP_SERVER, REP_INFO, REP_META_CONTEXT].contains(&kind) {
                return replies;
            }
        }
    }

    /// The cookie and the error of the next reply.
    pub fn reply(&mut self) -> (u64, u32) {
        assert_eq!(self.number(4), 0x6744_6698);
        let error = self.number(4) as u32;
        (self.number(8), error)
    }

    /// Asks for structured replies and `base:allocation`, and goes on to the default export.
    pub fn connect_structured(uri: &str) -> Self {
        let mut client = Self::greet(uri);
        assert_eq!(client.ask(OPT_STRUCTURED_REPLY, &[]), [(REP_ACK, vec![])]);
        let chosen = client.ask(OPT_SET_META_CONTEXT, &contexts("", &["base:allocation"]));
        assert_eq!(chosen.len(), 2);
        client.go("")
    }

    /// Makes one request, and returns the type and the data of each chunk of its structured reply.
    pub fn chunks(&mut self, command: u32, offset: u64, len: usize) -> Vec<(u16, Vec<u8>)> {
        self.send(&request(command, 77, offset, len));
        let mut chunks = Vec::new();
        loop {
            let [magic, flags, kind, cookie, len] = [4, 2, 2, 8, 4].map(|len| self.number(len));
            assert_eq!((magic, cookie, flags & !1), (0x668e_33ef, 77, 0));
            chunks.push((kind as u16, self.receive(len as usize)));
            if flags == 1 {
                return chunks;
            }
        }
    }

    /// Makes one request, and returns its error.
    pub fn call(&mut self, command: u32, offset: u64, len: usize, payload: &[u8]) -> u32 {
        const COOKIE: u64 = 0x0123_4567_89ab_cdef;
        self.send(&[&request(command, COOKIE, offset, len), payload].concat());
        let (cookie, error) = self.reply();
        assert_eq!(cookie, COOKIE);
        error
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> u32 {
        self.call(WRITE, offset, bytes.len(), bytes)
    }

    pub fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>, u32> {
        match self.call(READ, offset, len, &[]) {
            0 => Ok(self.receive(len)),
            error => Err(error),
        }
    }

    /// Waits until the server hangs up, and returns how much it sent before.
    pub fn bytes_until_hang_up(&mut self) -> usize {
        let mut rest = Vec::new();
        if let Err(error) = self.0.read_to_end(&mut rest) {
            assert!(is_hang_up(&error), "{error}");
        }
        rest.len()
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset
    )
}
