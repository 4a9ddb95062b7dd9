//! Keeping a second journal of this process out of a range.

use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use rmi_io::raw::simulated::{CrashHook, at_crash};
use rmi_runtime::raw::simulation;

use crate::block::{DeviceId, Error, ErrorKind, Result};

/// A simulated machine, which is 0 in a real process; a device; and a range of that.
type Place = ((usize, DeviceId), Range<u64>);

/// The ranges that are in use. Each run of a simulation has its own.
#[derive(Clone, Default)]
struct Claims(Arc<Mutex<Vec<Arc<Place>>>>);

static OF_PROCESS: LazyLock<Claims> = LazyLock::new(Claims::default);

impl Claims {
    fn lock(&self) -> MutexGuard<'_, Vec<Arc<Place>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Claim {
    release: Box<dyn Fn() + Send + Sync>,
    _at_simulated_crash: Option<CrashHook>,
}

impl Claim {
    pub(super) fn new(device: DeviceId, range: Range<u64>) -> Result<Self> {
        let claims = simulation::local::<Claims>()
            .as_deref()
            .unwrap_or(&OF_PROCESS)
            .clone();
        let (mut taken, own) = (claims.lock(), (simulation::machine(), device));
        let overlaps =
            |(id, other): &Place| *id == own && other.start < range.end && range.start < other.end;
        if let Some(other) = taken.iter().find(|it| overlaps(it)) {
            let message = format!(
                "another journal has the range {:?} of the device {device}; drop that first",
                other.1
            );
            return Err(Error::new(ErrorKind::Busy, message));
        }
        let place = Arc::new((own, range));
        taken.push(Arc::clone(&place));
        drop(taken);
        let release = move || claims.lock().retain(|it| !Arc::ptr_eq(it, &place));
        Ok(Self {
            _at_simulated_crash: at_crash(release.clone()),
            release: Box::new(release),
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        (self.release)();
    }
}
