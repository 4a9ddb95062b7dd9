//! The handshake, over any stream.
//!
//! ```text
//! dialer                                       acceptor
//!   greeting ------------------------------------->      "rmi-rdma", lowest and highest version,
//!   <------------------------------------- greeting      whether it has a key, a 32-byte nonce
//!   intro, seal ---------------------------------->      a u16 length, a postcard value, an HMAC
//!   <---------------------------------- answer, seal
//! ```
//!
//! A seal is the HMAC-SHA-256 of everything that both sides have sent up to it, so it answers the
//! other side's nonce and cannot be replayed or reflected. The acceptor parses nothing and tells
//! nothing until the dialer's seal has held. It refuses a wrong one with a length of 0.

use std::io::{self, Read, Write};

use hmac::{Hmac, Mac};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::shared::Numbers;
use crate::types::{Error, ErrorKind, Profile, Result, Severity, Slot, random};
use crate::wire::Endpoint;

const MAGIC: &[u8; 8] = b"rmi-rdma";
const VERSION: u8 = 2;
const LONGEST_BODY: usize = 2048;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Intro {
    pub(crate) profile: Profile,
    pub(crate) purpose: Purpose,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Only to learn who is there.
    Meet,
    Link {
        slot: Slot,
        to_incarnation: u64,
        numbers: Numbers,
        endpoint: Endpoint,
    },
    /// For the benchmark.
    SharedLink(Endpoint),
}

pub(crate) type Answer = Result<Welcome, Refusal>;

/// The acceptor's profile, its end of the link, and the number of its conversation.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub(crate) profile: Profile,
    pub(crate) endpoint: Endpoint,
    pub(crate) conversation: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Refusal {
    is_passing: bool,
    /// Whether the acceptor could not reach the dialer, which may mend.
    is_unreachable: bool,
    severity: Severity,
    reason: String,
}

impl From<&Error> for Refusal {
    fn from(error: &Error) -> Self {
        let mut reason = error.to_string();
        reason.truncate(reason.floor_char_boundary(LONGEST_BODY / 2));
        Self {
            is_passing: error.is_passing(),
            is_unreachable: error.kind() == ErrorKind::PeerDown,
            severity: error.severity(),
            reason,
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let error = match refusal {
            Refusal {
                is_passing: true, ..
            } => Self::passing(&refusal.reason),
            Refusal {
                is_unreachable: true,
                ..
            } => Self::down(&refusal.reason),
            _ => Self::refused(&refusal.reason),
        };
        error.of(refusal.severity).within("the other node says")
    }
}

pub(crate) struct Handshake<S> {
    pub(crate) stream: S,
    transcript: Hmac<Sha256>,
}

fn broken(error: io::Error) -> Error {
    match error.kind() {
        _ if rmi_io::is_cancellation(&error) => Error::cancelled(),
        io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock => {
            Error::down("the other side was silent in the handshake")
        }
        io::ErrorKind::UnexpectedEof => Error::down("the other side hung up in the handshake"),
        _ => Error::down(error),
    }
}

impl<S: Read + Write> Handshake<S> {
    /// The dialer's whole part. `admit` may refuse the acceptor before it has been told anything.
    pub(crate) fn dial(
        stream: S,
        key: Option<&[u8]>,
        admit: impl FnOnce(&S) -> Result<()>,
        intro: &Intro,
    ) -> Result<(S, Welcome)> {
        let mut this = Self::new(stream, key);
        this.greet(key)?;
        check_greeting(this.read_greeting()?, key)?;
        admit(&this.stream)?;
        this.write_sealed(intro)?;
        let welcome = this.read_sealed::<Answer>()??;
        intro.profile.check(&welcome.profile)?;
        Ok((this.stream, welcome))
    }

    /// The acceptor's part up to its [`answer`](Self::answer).
    pub(crate) fn accept(stream: S, key: Option<&[u8]>) -> Result<(Self, Intro)> {
        let mut this = Self::new(stream, key);
        let greeting = this.read_greeting()?;
        // Also before a refusal, so that the dialer can tell why.
        this.greet(key)?;
        check_greeting(greeting, key)?;
        let intro = this
            .read_sealed()
            .inspect_err(|_| drop(this.stream.write_all(&[0; 2])))?;
        Ok((this, intro))
    }

    pub(crate) fn answer(&mut self, answer: &Answer) -> Result<()> {
        self.write_sealed(answer)
    }

    fn new(stream: S, key: Option<&[u8]>) -> Self {
        let transcript = Hmac::new_from_slice(key.unwrap_or_default()).expect("HMAC takes any key");
        Self { stream, transcript }
    }

    fn greet(&mut self, key: Option<&[u8]>) -> Result<()> {
        let greeting = [
            &MAGIC[..],
            &[VERSION, VERSION, key.is_some().into()],
            &random::<32>()?,
        ]
        .concat();
        self.transcript.update(&greeting);
        self.stream.write_all(&greeting).map_err(broken)
    }

    fn read<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes).map_err(broken)?;
        self.transcript.update(&bytes);
        Ok(bytes)
    }

    fn read_greeting(&mut self) -> Result<[u8; 3]> {
        if self.read()? != *MAGIC {
            return Err(Error::refused("the other side is no rmi node"));
        }
        let [lowest, highest, has_key, ..] = self.read::<35>()?;
        Ok([lowest, highest, has_key])
    }

    fn write_sealed(&mut self, value: &impl Serialize) -> Result<()> {
        let body = postcard::to_allocvec(value).map_err(Error::invalid)?;
        let mut bytes = [&(body.len() as u16).to_le_bytes()[..], &body].concat();
        self.transcript.update(&bytes);
        bytes.extend(self.transcript.clone().finalize().into_bytes());
        self.stream.write_all(&bytes).map_err(broken)
    }

    fn read_sealed<T: DeserializeOwned>(&mut self) -> Result<T> {
        let wrong_key = || Error::refused("the two nodes have different keys");
        let (mut body, mut seal) = match u16::from_le_bytes(self.read()?).into() {
            0 => return Err(wrong_key()),
            len @ ..=LONGEST_BODY => (vec![0; len], [0; 32]),
            _ => return Err(Error::refused("the other side's handshake is too long")),
        };
        self.stream.read_exact(&mut body).map_err(broken)?;
        self.stream.read_exact(&mut seal).map_err(broken)?;
        self.transcript.update(&body);
        self.transcript
            .clone()
            .verify_slice(&seal)
            .map_err(|_| wrong_key())?;
        parse(&body)
    }
}

/// Bytes after the value are left for later releases to add.
pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    postcard::from_bytes(body).map_err(|error| {
        Error::refused(format!("the other side's handshake is malformed: {error}"))
    })
}

fn check_greeting([lowest, highest, has_key]: [u8; 3], key: Option<&[u8]>) -> Result<()> {
    Err(Error::refused(match (has_key != 0, key.is_some()) {
        _ if !(lowest..=highest).contains(&VERSION) => {
            format!(
                "the other node speaks protocol versions {lowest} to {highest}, and this one {VERSION}; run the same release on both"
            )
        }
        (true, false) => "the other node has a key, and this one has none".to_owned(),
        (false, true) => "this node has a key, and the other has none".to_owned(),
        _ => return Ok(()),
    }))
}
