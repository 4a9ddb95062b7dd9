//! Calls on paths. Each runs std's on a helper thread.

use std::path::Path;
use std::{fs, io};

use super::Metadata;
use super::helpers::off_reactor;

macro_rules! as_in_std {
    ($($(#[$doc:meta])+ $name:ident($($argument:ident: $type:ty),+) -> $output:ty;)+) => {$(
        $(#[$doc])+
        #[track_caller]
        pub fn $name($($argument: impl AsRef<$type>),+) -> io::Result<$output> {
            $(let $argument = $argument.as_ref();)+
            off_reactor(|| fs::$name($($argument),+))
        }
    )+};
}

as_in_std! {
    /// Reads a whole file. Parks.
    read(path: Path) -> Vec<u8>;
    /// Reads a whole file of UTF-8. Parks.
    read_to_string(path: Path) -> String;
    /// Creates or empties a file, and writes `contents` to it without a sync. Parks.
    write(path: Path, contents: [u8]) -> ();
    /// The size, type, times and owner of a file. Parks.
    metadata(path: Path) -> Metadata;
    /// Renames a file, and replaces any that is at `to`. Parks.
    rename(from: Path, to: Path) -> ();
    /// Removes a file. Parks.
    remove_file(path: Path) -> ();
    /// Creates a folder, and any of its parents that are missing. Parks.
    create_dir_all(path: Path) -> ();
}
