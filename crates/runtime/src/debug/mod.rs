//! Thread dumps, the watchdog and live figures.

mod deadlock;
mod dump;
mod frames;
mod grouped;
mod prometheus;
mod stats;
mod traffic;
pub(crate) mod watchdog;

pub(crate) use deadlock::find_deadlock;
pub(crate) use dump::take as take_dump;
pub use dump::{Dump, ThreadInfo, ThreadState};
pub use frames::Frame;
pub(crate) use stats::Probe;
pub use stats::{GroupStats, IoStats, ReactorStats, Stats};
pub(crate) use traffic::Traffic;
pub use traffic::{Flow, IoKind, count_io};

/// A name that a user chose, with everything escaped that a terminal would act on.
pub fn printable(name: &str) -> String {
    let mut text = String::new();
    for character in name.chars() {
        match character {
            '\'' | '"' | '\\' => text.push(character),
            _ => text.extend(character.escape_debug()),
        }
    }
    text
}
