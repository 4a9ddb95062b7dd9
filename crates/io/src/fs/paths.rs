//! Calls on paths. Each runs std's on a helper thread, unless a simulated machine takes it.

use std::io::Write;
use std::path::Path;
use std::{fs, io};

use super::helpers::off_reactor;
use super::{File, Metadata, simulated};
use crate::simulated::files::{has_own_files, host_path};

macro_rules! as_in_std {
    ($($(#[$doc:meta])+ $name:ident($($argument:ident: $type:ty),+) -> $output:ty = $simulated:expr;)+) => {$(
        $(#[$doc])+
        #[track_caller]
        pub fn $name($($argument: impl AsRef<$type>),+) -> io::Result<$output> {
            $(let $argument = $argument.as_ref();)+
            match has_own_files() {
                true => $simulated,
                false => off_reactor(|| fs::$name($($argument),+)),
            }
        }
    )+};
}

as_in_std! {
    /// Reads a whole file. Parks.
    read(path: Path) -> Vec<u8> = simulated::request(|_| fs::read(host_path(path)?));
    /// Reads a whole file of UTF-8. Parks.
    read_to_string(path: Path) -> String = simulated::request(|_| fs::read_to_string(host_path(path)?));
    /// Creates or empties a file, and writes `contents` to it without a sync. Parks.
    write(path: Path, contents: [u8]) -> () = File::create(path)?.write_all(contents);
    /// The size, type, times and owner of a file. Parks.
    metadata(path: Path) -> Metadata = simulated::request(|_| fs::metadata(host_path(path)?));
    /// Renames a file, and replaces any that is at `to`. Parks.
    rename(from: Path, to: Path) -> () = simulated::relink(from, Some(to));
    /// Removes a file. Parks.
    remove_file(path: Path) -> () = simulated::relink(path, None);
    /// Creates a folder, and any of its parents that are missing. Parks.
    create_dir_all(path: Path) -> () = simulated::create_dir_all(path);
}
