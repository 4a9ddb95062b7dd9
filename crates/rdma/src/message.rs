//! What arrives.

use std::fmt;
use std::ops::Deref;

use crate::Peer;

/// A message, a request or a reply. It dereferences to its bytes. No method parks.
#[derive(Clone)]
pub struct Message {
    pub(crate) peer: Peer,
    pub(crate) incarnation: u64,
    pub(crate) tag: u16,
    pub(crate) bytes: Vec<u8>,
}

impl Message {
    /// Who sent it.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// The [`Peer::incarnation`] that sent it. A message can wait through its sender's restart.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }

    /// The tag that it was sent with.
    pub fn tag(&self) -> u16 {
        self.tag
    }

    /// Its bytes, without a copy.
    pub fn into_vec(self) -> Vec<u8> {
        self.bytes
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<'a> From<&'a Message> for rmi_io::Bufs<'a> {
    fn from(message: &'a Message) -> Self {
        (&message.bytes).into()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("peer", &self.peer)
            .field("tag", &self.tag)
            .field("len", &self.len())
            .finish()
    }
}
