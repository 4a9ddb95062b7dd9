//! A file's size, metadata and locks. Each call runs std's on a helper thread.

use std::io;
use std::time::SystemTime;

use super::helpers::off_reactor;
use super::{File, FileTimes, Metadata, Permissions, TryLockError};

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
        /// Shortens or extends the file. Parks.
        set_len(size: u64) -> ();
        /// The file's size, type, times and owner. Parks.
        metadata() -> Metadata;
        /// Changes the file's permissions. Parks.
        set_permissions(permissions: Permissions) -> ();
        /// Changes the file's times. Parks.
        set_times(times: FileTimes) -> ();
        /// Changes the file's time of modification. Parks.
        set_modified(time: SystemTime) -> ();
        /// Parks until this handle and its clones alone have the file's advisory lock. The wait
        /// takes a helper thread, and cannot be cancelled.
        lock() -> ();
        /// Like [`lock`](Self::lock), for a lock that others can share. Parks.
        lock_shared() -> ();
        /// Releases the advisory lock. Parks.
        unlock() -> ();
    }

    /// Like [`lock`](Self::lock), if the lock is free. Parks, but not for the lock.
    #[track_caller]
    pub fn try_lock(&self) -> Result<(), TryLockError> {
        off_reactor(|| Ok(self.std.try_lock())).map_err(TryLockError::Error)?
    }

    /// Like [`try_lock`](Self::try_lock), for a lock that others can share. Parks.
    #[track_caller]
    pub fn try_lock_shared(&self) -> Result<(), TryLockError> {
        off_reactor(|| Ok(self.std.try_lock_shared())).map_err(TryLockError::Error)?
    }
}
