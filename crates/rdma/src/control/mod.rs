//! Making links, and knowing who is at their other ends.
//!
//! Every link begins as a TCP connection, on which the two sides authenticate and agree. On the tcp
//! transport the link then takes that connection over, and on verbs it stays open and silent.

mod accept;
mod admission;
pub(crate) mod dial;
pub(crate) mod handshake;
mod member;
mod net;
mod profile;
mod reconnect;
mod roster;
mod timed;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use accept::Acceptor;
pub(crate) use admission::Admission;
pub(crate) use member::{LinkClaim, Member};
pub(crate) use profile::{Profile, Slot, Terms};
use rmi_runtime::raw::simulation;
use rmi_runtime::raw::simulation::random_below;
pub(crate) use roster::Roster;
pub(crate) use timed::Timed;

use crate::{Error, Result};

/// For state that changes rarely, and is locked for a moment with no park.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    if simulation::is_simulated() {
        return Ok(std::array::from_fn(|_| random_below(256) as u8));
    }
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::unavailable(format!("no random numbers: {error}")))?;
    Ok(bytes)
}
