//! A log that clients cannot flood.

use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rmi_runtime::raw::waiting::now;

/// It lets through 20 warnings at once, and then one in five seconds. It never parks, so a poller may warn.
#[derive(Default)]
pub(crate) struct Warnings(Mutex<(Option<Instant>, u64)>);

impl Warnings {
    #[cold]
    pub(crate) fn warn(&self, message: fmt::Arguments<'_>) {
        const SPACING: Duration = Duration::from_secs(5);
        const BURST: u32 = 20;
        let (now, mut state) = (now(), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let (paid_off_at, left_out) = &mut *state;
        let paid_off = paid_off_at.unwrap_or(now).max(now) + SPACING;
        if paid_off > now + SPACING * BURST {
            *left_out += 1;
            return;
        }
        *paid_off_at = Some(paid_off);
        let left_out = std::mem::take(left_out);
        drop(state);
        match left_out {
            0 => tracing::warn!("{message}"),
            _ => tracing::warn!("{message} ({left_out} earlier warnings were left out)"),
        }
    }
}
