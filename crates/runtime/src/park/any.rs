//! One wait in the lines of several monitors.
#![allow(unsafe_code)]

use std::cell::OnceCell;

use smallvec::SmallVec;

use super::line::{Kind, Node};
use super::monitor::Lines;
use super::{Guard, Parker, Wait};
use crate::sys::abort_on_unwind;

/// The lines that one call of [`wait_any`] stands in.
pub struct Enrolment<'a> {
    parker: &'static Parker,
    /// The places in the frame of `wait_any` that are not yet filled.
    vacant: *const [OnceCell<Place<'a>>],
}

struct Place<'a> {
    node: Node,
    monitor: &'a dyn Lines,
    line: usize,
    key: usize,
}

impl<'a> Enrolment<'a> {
    /// Stands at the back of `line`, as a waiter with `note` or else as a watcher. `key` is what
    /// [`wait_any`] returns if this line ends the wait.
    pub fn join<T, const LINES: usize>(
        &mut self,
        guard: &mut Guard<'a, T, LINES>,
        line: usize,
        note: Option<usize>,
        key: usize,
    ) {
        // SAFETY: an enrolment exists only inside the `wait_any` that owns the places.
        let vacant = unsafe { &*self.vacant };
        let (place, rest) = vacant.split_first().expect("more lines than announced");
        self.vacant = rest;
        let kind = note.map_or(Kind::Watching, |_| Kind::Shared);
        let Place { node, .. } = place.get_or_init(|| Place {
            node: Node::new(self.parker, note.unwrap_or(0), kind),
            monitor: guard.held.source(),
            line,
            key,
        });
        // SAFETY: the wait has begun, and `wait_any` keeps the node in place until it has left.
        unsafe { guard.held.lines[line].insert(node, false) };
    }
}

/// Calls `enrol` to join at most `lines` lines, and parks if it returns true.
///
/// Returns the key and the reply of the line that ended the wait. `None` means that the deadline
/// came first, or that `enrol` returned false and no line had answered by then.
///
/// `enrol` must neither park nor panic: either aborts the process.
///
/// # Panics
/// In scheduler context.
pub fn wait_any<'a>(
    lines: usize,
    wait: &Wait,
    enrol: impl FnOnce(&mut Enrolment<'a>) -> bool,
) -> Option<(usize, usize)> {
    let mut places = SmallVec::<[OnceCell<Place<'a>>; 6]>::new();
    places.resize_with(lines, OnceCell::new);
    let places = places.as_slice();
    let parker = Parker::begin(wait).unwrap_or_else(|| wait.refuse());
    let mut enrolment = Enrolment {
        parker,
        vacant: places,
    };
    let should_park = abort_on_unwind(|| enrol(&mut enrolment));
    let mut answer = None;
    // SAFETY: the wait was begun above on the caller's parker, and has ended before the replies
    // are read. Each node is removed from the line that it joined.
    unsafe {
        if should_park {
            parker.park(wait.deadline);
        } else {
            parker.abort();
        }
        for place in places.iter().map_while(OnceCell::get) {
            match place.node.reply() {
                Some(reply) => answer = Some((place.key, reply)),
                None => place.monitor.leave(place.line, &place.node),
            }
        }
    }
    answer
}
