//! Finds cycles of threads that wait for each other's locks and ends.
//!
//! An edge leads from a thread to one that must run before it can, whatever else happens. So a wait
//! with a deadline, or for a queue, a timer or I/O, has none, and a cycle is a deadlock. The threads
//! are read while they may run, so a cycle counts only if each is still in the same wait afterwards.

use std::panic::Location;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use crate::error::{Error, ThreadReport};
use crate::reactor::Shared;
use crate::switch::Parker;
use crate::wait::{Mode, Summary};

#[derive(Clone, Copy)]
struct Waiter {
    parker: &'static Parker,
    number: u32,
    address: usize,
    mode: Mode,
    mark: Mark,
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Unseen,
    OnPath,
    Done,
}

/// What a waiter stands in the way of.
#[derive(Clone, Copy)]
struct Hold {
    address: usize,
    mode: Mode,
    waiter: usize,
    at: Option<&'static Location<'static>>,
}

/// Keeps its memory, so that a search that finds nothing allocates nothing.
pub(super) struct Search {
    waiters: Vec<Waiter>,
    /// By address.
    holds: Vec<Hold>,
    /// Every wait's address and mode, sorted.
    queued: Vec<(usize, Mode)>,
    /// Each waiter, and the position in `holds` after the one that it is following.
    path: Vec<(usize, usize)>,
}

pub(super) struct Cycle(Vec<(Waiter, Hold)>);

/// Of several, always the same one.
pub(crate) fn find_deadlock(runtime: &Shared) -> Option<Error> {
    let cycles = Search::new().run(runtime.id);
    let cycle = cycles
        .iter()
        .map(Cycle::lines)
        .min_by(|a, b| a[0].0.cmp(&b[0].0))?;
    Some(Error::Deadlock { cycle })
}

impl Search {
    pub(super) fn new() -> Self {
        const USUAL: usize = 64;
        Self {
            waiters: Vec::with_capacity(USUAL),
            holds: Vec::with_capacity(USUAL),
            queued: Vec::with_capacity(USUAL),
            path: Vec::with_capacity(USUAL),
        }
    }

    /// The cycles that have a thread of this runtime.
    pub(super) fn run(&mut self, runtime: u64) -> Vec<Cycle> {
        let first = self.look(runtime);
        if first.is_empty() {
            return first;
        }
        // The first look can miss a waiter with a deadline that was joining a line just then.
        let key = |(it, _): &(Waiter, Hold)| (std::ptr::from_ref(it.parker), it.number);
        let seen =
            std::collections::HashSet::<_>::from_iter(first.iter().flat_map(|it| &it.0).map(key));
        let mut cycles = self.look(runtime);
        cycles.retain(|cycle| cycle.0.iter().all(|step| seen.contains(&key(step))));
        cycles
    }

    fn look(&mut self, runtime: u64) -> Vec<Cycle> {
        self.read_threads();
        let mut cycles = Vec::new();
        for first in 0..self.waiters.len() {
            self.follow(first, &mut cycles);
        }
        fence(SeqCst);
        cycles.retain(|Cycle(steps)| {
            let is_unchanged = |it: &Waiter| {
                it.parker.is_waiting()
                    && it.parker.label.claims.awaited() == Some((it.number, it.address, it.mode))
            };
            steps.iter().all(|(it, _)| is_unchanged(it))
                && steps
                    .iter()
                    .any(|(it, _)| it.parker.label.runtime() == runtime)
        });
        cycles
    }

    fn read_threads(&mut self) {
        self.waiters.clear();
        self.holds.clear();
        self.queued.clear();
        for parker in Parker::all() {
            let Some((number, address, mode)) = parker.label.claims.awaited() else {
                continue;
            };
            self.queued.push((address, mode));
            if mode == Mode::Timed || !parker.is_waiting() {
                continue;
            }
            let (waiter, task) = (self.waiters.len(), parker.fiber.task_address());
            self.waiters.push(Waiter {
                parker,
                number,
                address,
                mode,
                mark: Mark::Unseen,
            });
            let ends = [task, parker.label.scope()]
                .into_iter()
                .filter(|&it| it != 0 && task != 0);
            let holds = parker
                .label
                .claims
                .held()
                .chain(ends.map(|it| (it, Mode::End, None)));
            self.holds.extend(holds.map(|(address, mode, at)| Hold {
                address,
                mode,
                waiter,
                at,
            }));
        }
        self.holds.sort_unstable_by_key(|hold| hold.address);
        self.queued.sort_unstable();
    }

    fn is_blocked_by(&self, waiter: usize, hold: &Hold) -> bool {
        let Waiter { address, mode, .. } = self.waiters[waiter];
        let is_queued = |mode| self.queued.binary_search(&(address, mode)).is_ok();
        match (mode, hold.mode) {
            (Mode::End, held) | (held, Mode::End) => held == Mode::End,
            (Mode::Upgrade, held) => held == Mode::Shared,
            (Mode::Exclusive, _) | (_, Mode::Exclusive) | (Mode::Upgradable, Mode::Upgradable) => {
                true
            }
            // A reader waits for other readers only behind a writer. Which waiter is ahead is not
            // known, so there must be no other kind that could be.
            (Mode::Shared, _) => {
                (is_queued(Mode::Exclusive) || is_queued(Mode::Upgrade))
                    && !is_queued(Mode::Timed)
                    && !is_queued(Mode::Upgradable)
            }
            _ => false,
        }
    }

    fn step_to(&mut self, waiter: usize) {
        let Waiter { address, mark, .. } = &mut self.waiters[waiter];
        *mark = Mark::OnPath;
        self.path.push((
            waiter,
            self.holds.partition_point(|hold| hold.address < *address),
        ));
    }

    /// Depth first, without recursion, since a chain can have a million threads.
    fn follow(&mut self, first: usize, cycles: &mut Vec<Cycle>) {
        if self.waiters[first].mark == Mark::Unseen {
            self.step_to(first);
        }
        while let Some((waiter, next)) = self.path.last_mut() {
            let (waiter, hold) = (*waiter, self.holds.get(*next).copied());
            *next += 1;
            match hold.filter(|hold| hold.address == self.waiters[waiter].address) {
                None => {
                    self.waiters[waiter].mark = Mark::Done;
                    self.path.pop();
                }
                Some(hold) if self.is_blocked_by(waiter, &hold) => {
                    match self.waiters[hold.waiter].mark {
                        Mark::Unseen => self.step_to(hold.waiter),
                        Mark::OnPath => {
                            let steps = self.path.iter().skip_while(|step| step.0 != hold.waiter);
                            cycles.push(Cycle(
                                steps
                                    .map(|&(it, next)| (self.waiters[it], self.holds[next - 1]))
                                    .collect(),
                            ));
                            // One cycle for each thread at most. Readers that all want to write have millions.
                            for (waiter, _) in self.path.drain(..) {
                                self.waiters[waiter].mark = Mark::Done;
                            }
                        }
                        Mark::Done => {}
                    }
                }
                Some(_) => {}
            }
        }
    }
}

impl Cycle {
    /// Says whether no thread of it has been reported in its present wait.
    pub(super) fn claim(&self) -> bool {
        let is_new = |(it, _): &(Waiter, Hold)| {
            it.parker.label.claims.reported.swap(it.number, Relaxed) != it.number
        };
        self.0.iter().all(is_new)
    }

    /// One line for each thread, which waits for the next.
    pub(super) fn lines(&self) -> Vec<ThreadReport> {
        let line = |(waiter, hold): &(Waiter, Hold)| {
            let who = Summary::of(waiter.parker)
                .map_or_else(|| waiter.parker.describe_os_thread(), |it| it.to_string());
            let next = if self.0.len() == 1 {
                "itself"
            } else {
                "the next"
            };
            ThreadReport(match hold.at {
                Some(at) => format!("{who}, for a lock taken by {next} at {at}"),
                None => format!("{who}, for {next} to end"),
            })
        };
        let mut lines = Vec::from_iter(self.0.iter().map(line));
        // The same cycle always reads the same.
        let first = (0..lines.len()).min_by_key(|&it| &lines[it].0).unwrap_or(0);
        lines.rotate_left(first);
        lines
    }
}
