//! Errors, settings, packets, and what two nodes agree on.

mod error;
pub(crate) mod packet;
mod port;
mod profile;
mod remote;
mod settings;
mod waiting;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use error::Severity;
pub use error::{Error, ErrorKind, Outcome, Result};
pub use port::{LinkInfo, Port, Transport};
pub(crate) use profile::{Profile, Slot, Terms};
pub use remote::{Access, RemoteBuf};
pub(crate) use remote::{Keys, Segment};
use rmi_runtime::raw::simulation::{is_simulated, random_below};
pub use settings::NodeBuilder;
pub(crate) use settings::{MOST_PORTS, ReceiveSlots};
pub(crate) use waiting::{Changes, check_deadline, check_may_wait, stand_in};

/// For state that changes rarely, and is locked for a moment with no park.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    if is_simulated() {
        return Ok(std::array::from_fn(|_| random_below(256) as u8));
    }
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::unavailable(format!("no random numbers: {error}")))?;
    Ok(bytes)
}
