//! Making links, and making them again.
//!
//! Every link begins as a TCP connection, on which the two sides authenticate and agree. On the tcp
//! transport the link then takes that connection over, and on verbs it stays open and silent.

mod accept;
mod admission;
pub(crate) mod dial;
pub(crate) mod handshake;
mod net;
mod reconnect;
mod timed;

pub(crate) use accept::Acceptor;
pub(crate) use admission::trusted_users;
pub(crate) use timed::Timed;
