//! A reactor takes its threads' backtraces for a dump, a few in each turn.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_queue::SegQueue;

use super::Reactor;
use crate::switch::Parker;
use crate::sys::clock;
use crate::wait::Summary;

/// The time that one turn gives to this (invariant 8).
const SLICE: Duration = Duration::from_micros(500);

/// A thread, and its return addresses.
type Traced = (Summary, Vec<usize>);

#[derive(Default)]
pub(crate) struct Inspection {
    pub(crate) waiting: SegQueue<&'static Parker>,
    /// One for each that has left `waiting`: its thread as it was then, unless that had ended.
    pub(crate) seen: SegQueue<(&'static Parker, Option<Traced>)>,
}

impl Reactor {
    #[cold]
    pub(super) fn inspect(&self, inspection: Arc<Inspection>) {
        let (began, door) = (clock::now(), &self.shared().doors[self.index]);
        while let Some(parker) = inspection.waiting.pop() {
            let seen = self.core.trace(parker).and_then(|(addresses, doing)| {
                Some((
                    Summary {
                        doing,
                        ..Summary::of(parker)?
                    },
                    addresses,
                ))
            });
            inspection.seen.push((parker, seen));
            if clock::now() - began > SLICE {
                door.inspections.push(inspection);
                break;
            }
        }
        door.mailbox.nudge();
    }
}
