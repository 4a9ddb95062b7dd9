//! A file's size, metadata and locks. Each call runs std's on a helper thread.

use std::io;
use std::time::SystemTime;

use rmi_runtime::raw::simulation::is_simulated;

use super::helpers::off_reactor;
use super::{File, FileTimes, Metadata, Permissions, TryLockError, simulated};
use crate::simulated::files::{at_crash, has_own_files};

macro_rules! as_in_std {
    ($($(#[$doc:meta])+ $name:ident($($argument:ident: $type:ty)?) -> $output:ty;)+) => {$(
        $(#[$doc])+
        #[track_caller]
        pub fn $name(&self $(, $argument: $type)?) -> io::Result<$output> {
            off_reactor(|| self.std.$name($($argument)?))
        }
    )+};
}

impl File {
    as_in_std! {
        /// The file's size, type, times and owner. Parks.
        metadata() -> Metadata;
        /// Changes the file's permissions. Parks.
        set_permissions(permissions: Permissions) -> ();
        /// Changes the file's times. Parks.
        set_times(times: FileTimes) -> ();
        /// Changes the file's time of modification. Parks.
        set_modified(time: SystemTime) -> ();
        /// Releases the advisory lock. Parks.
        unlock() -> ();
    }

    /// Shortens or extends the file. Parks.
    #[track_caller]
    pub fn set_len(&self, size: u64) -> io::Result<()> {
        match has_own_files() {
            true => simulated::set_len(&self.std, size),
            false => off_reactor(|| self.std.set_len(size)),
        }
    }

    /// Parks until this handle and its clones alone have the file's advisory lock. The wait
    /// takes a helper thread, and cannot be cancelled.
    #[track_caller]
    pub fn lock(&self) -> io::Result<()> {
        match is_simulated() {
            true => simulated::wait_for_lock(|| self.try_lock()),
            false => off_reactor(|| self.std.lock()),
        }
    }

    /// Like [`lock`](Self::lock), for a lock that others can share. Parks.
    #[track_caller]
    pub fn lock_shared(&self) -> io::Result<()> {
        match is_simulated() {
            true => simulated::wait_for_lock(|| self.try_lock_shared()),
            false => off_reactor(|| self.std.lock_shared()),
        }
    }

    /// Like [`lock`](Self::lock), if the lock is free. Parks, but not for the lock.
    #[track_caller]
    pub fn try_lock(&self) -> Result<(), TryLockError> {
        self.try_to(std::fs::File::try_lock)
    }

    /// Like [`try_lock`](Self::try_lock), for a lock that others can share. Parks.
    #[track_caller]
    pub fn try_lock_shared(&self) -> Result<(), TryLockError> {
        self.try_to(std::fs::File::try_lock_shared)
    }

    #[track_caller]
    fn try_to(
        &self,
        lock: fn(&std::fs::File) -> Result<(), TryLockError>,
    ) -> Result<(), TryLockError> {
        if is_simulated() && self.shared.unlocking.get().is_none() {
            let copy = self.std.try_clone().map_err(TryLockError::Error)?;
            let _ = self
                .shared
                .unlocking
                .set(at_crash(move || drop(copy.unlock())));
        }
        off_reactor(|| Ok(lock(&self.std))).map_err(TryLockError::Error)?
    }
}
