//! One wait in the lines of several monitors.
#![allow(unsafe_code)]

use std::cell::OnceCell;

use smallvec::SmallVec;

use super::line::{Kind, Node};
use super::monitor::{Guard, Lines};
use super::parking::Waiting;
use super::terms::Wait;
use crate::switch::Parker;
use crate::sys::abort_on_unwind;

/// The lines that one call of [`wait_any`] stands in.
pub struct Enrolment<'a> {
    parker: &'static Parker,
    /// The entries in the frame of `wait_any` that are not yet filled.
    vacant: *const [OnceCell<Standing<'a>>],
}

struct Standing<'a> {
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
        // SAFETY: an enrolment exists only inside the `wait_any` that owns the entries, whose stack stays
        // in place (invariant 5).
        let vacant = unsafe { &*self.vacant };
        let (standing, rest) = vacant.split_first().expect("more lines than announced");
        self.vacant = rest;
        let kind = note.map_or(Kind::Watching, |_| Kind::Shared);
        let Standing { node, .. } = standing.get_or_init(|| Standing {
            node: Node::new(self.parker, note.unwrap_or(0), kind),
            monitor: guard.held.source(),
            line,
            key,
        });
        // SAFETY: the wait has begun, and `wait_any` keeps the node in place until it has left
        // (rule L1).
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
    let mut standings = SmallVec::<[OnceCell<Standing<'a>>; 6]>::new();
    standings.resize_with(lines, OnceCell::new);
    let standings = standings.as_slice();
    let waiting = Waiting::begin(wait).unwrap_or_else(|| wait.refuse());
    let mut enrolment = Enrolment {
        parker: waiting.parker(),
        vacant: standings,
    };
    let should_park = abort_on_unwind(|| enrol(&mut enrolment));
    if should_park {
        waiting.park(wait.deadline);
    } else {
        waiting.abort();
    }
    let mut answer = None;
    // SAFETY: the wait has ended (rule L3), and each node is removed from the line that it joined.
    unsafe {
        for standing in standings.iter().map_while(OnceCell::get) {
            match standing.node.reply() {
                Some(reply) => answer = Some((standing.key, reply)),
                None => standing.monitor.leave(standing.line, &standing.node),
            }
        }
    }
    answer
}
