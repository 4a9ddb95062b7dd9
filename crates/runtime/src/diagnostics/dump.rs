//! Taking a dump of a runtime's threads.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use serde::{Deserialize, Serialize};

use super::deadlock::{Cycle, Search};
use super::frames::Symbols;
use super::unwind::return_addresses;
use crate::error::{Error, Frame};
use crate::reactor::{Door, Handle, Holder, Inspection, Shared, spawn_unpinned};
use crate::switch::Parker;
use crate::sys::{contain, memory};
use crate::wait::{Latch, Summary, Thread, Wait, assert_may_park, is_os_thread};

/// A reactor that traces no thread for this long is taken to be stuck.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(250);

/// The threads of a runtime. It displays with like threads grouped, and serializes to JSON.
///
/// Each thread is shown as it was at one moment, but not all at the same one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Dump {
    /// Those that have started, and the calls of `spawn_blocking` that have.
    pub threads: Vec<ThreadInfo>,
    /// Each distinct backtrace, innermost call first.
    pub backtraces: Vec<Vec<Frame>>,
    /// Tasks that have not started.
    pub waiting_tasks: usize,
    /// Each cycle of locks and joins, with a line for each of its threads.
    pub deadlocks: Vec<Vec<String>>,
    /// Reactors that did not answer. Of their threads, only the running one has a backtrace.
    pub stuck_reactors: Vec<usize>,
}

/// One thread of a [`Dump`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ThreadInfo {
    /// The name that it was built with.
    pub name: Option<String>,
    /// `None` on a `spawn_blocking` helper.
    pub reactor: Option<usize>,
    /// Whether it waits.
    pub state: ThreadState,
    /// As `file:line:column`.
    pub spawned_at: String,
    /// The call that it is parked in.
    pub waits_for: Option<String>,
    /// Where that call was made.
    pub parked_at: Option<String>,
    /// The requests that it is in the middle of, innermost first. Each names a device, an operation and a
    /// range, or a peer and a method.
    #[serde(default)]
    pub doing: Vec<String>,
    /// Whether the wait has a deadline.
    pub has_deadline: bool,
    /// To within a tick of the watchdog, and `None` if that is off.
    pub parked_seconds: Option<f64>,
    /// Where it took each of the locks that it holds.
    pub locks: Vec<String>,
    /// In whole pages. Stacks are reused, so an earlier thread may have set the peak.
    pub peak_stack_bytes: usize,
    /// 0 on a helper.
    pub stack_bytes: usize,
    /// A position in the dump's backtraces.
    pub backtrace: Option<usize>,
}

/// What a thread is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ThreadState {
    /// It holds its reactor, or a helper. A poller that holds a reactor is listed as such a thread.
    Running,
    /// It waits for its turn.
    Ready,
    /// It waits for something else.
    Parked,
}

impl Handle {
    /// Lists the runtime's threads, with their backtraces. Parks, for as long as reading the
    /// program's symbols takes. A reactor gives this half a millisecond in each turn, and one that is
    /// stuck does not hold it up. It also works during a shutdown.
    ///
    /// # Errors
    /// If the caller is on a reactor, and no OS thread can be started for the work; and in a
    /// simulation, whose failures come with a dump.
    #[track_caller]
    pub fn dump(&self) -> Result<Dump, Error> {
        let wait = Wait::new(&"Handle::dump");
        assert_may_park(&wait);
        if self.shared().is_simulated {
            return Err(Error::NotSimulated {
                what: "Handle::dump",
            });
        } else if is_os_thread() {
            return Ok(take_dump(self.shared(), || ()));
        }
        let (done, runtime) = (Arc::new(Latch::new(None)), self.clone());
        let result = Arc::clone(&done);
        let work = move || {
            let dump = contain(|| take_dump(runtime.shared(), || ()));
            *result.lock() = dump;
            result.set();
        };
        spawn_unpinned(self, "rmi-dump", work)
            .map_err(|error| Error::os("start a thread for a dump", error))?;
        done.wait(&wait);
        let dump = done.lock().take();
        Ok(dump.expect("taking the dump panicked"))
    }
}

struct Taker {
    dump: Dump,
    has_clock: bool,
    symbols: Symbols,
    known: HashMap<Vec<usize>, usize>,
}

/// `after_asking` is for a simulation, whose reactors do nothing by themselves.
pub(crate) fn take_dump(shared: &Shared, after_asking: impl FnOnce()) -> Dump {
    let cycles = Search::new().run(shared.id);
    let lines = |cycle: &Cycle| cycle.lines().into_iter().map(|line| line.0).collect();
    let mut taker = Taker {
        dump: Dump {
            threads: Vec::new(),
            backtraces: Vec::new(),
            waiting_tasks: (0..shared.doors.len())
                .map(|it| shared.doors[it].backlog.len())
                .sum(),
            deadlocks: cycles.iter().map(lines).collect(),
            stuck_reactors: Vec::new(),
        },
        has_clock: shared.settings.has_watchdog(),
        symbols: Symbols::default(),
        known: HashMap::new(),
    };
    let mut parkers = vec![Vec::new(); shared.doors.len()];
    for parker in Parker::all().filter(|it| it.label.runtime() == shared.id && it.label.has_task())
    {
        match parker
            .label
            .reactor()
            .and_then(|reactor| parkers.get_mut(reactor))
        {
            Some(of_reactor) => of_reactor.push(parker),
            None => taker.add_untraced(parker, ThreadState::Running, &[]),
        }
    }
    let inspections = Vec::from_iter(shared.doors.iter().zip(&parkers).map(|(door, parkers)| {
        let inspection = Arc::new(Inspection::default());
        parkers
            .iter()
            .for_each(|parker| inspection.waiting.push(parker));
        // Counted among the answers, so that a reactor with no thread is asked too.
        inspection
            .waiting
            .push(Parker::of_caller().expect("this is an OS thread"));
        door.inspections.push(Arc::clone(&inspection));
        door.mailbox.nudge();
        inspection
    }));
    after_asking();
    await_answers(shared, &inspections, &parkers);
    let holders = Vec::from_iter(shared.doors.iter().zip(&inspections).map(
        |(door, inspection)| {
            let is_stuck = std::iter::from_fn(|| inspection.waiting.pop()).count() > 0;
            (is_stuck && !shared.life.exited.is_set()).then(|| holder_of(door))
        },
    ));
    for (reactor, holder) in holders.into_iter().enumerate() {
        let mut answered = HashSet::new();
        while let Some((parker, seen)) = inspections[reactor].seen.pop() {
            answered.insert(ptr::from_ref(parker));
            seen.into_iter().for_each(|(summary, addresses)| {
                taker.add(&summary, ThreadState::Ready, &addresses)
            });
        }
        let running = holder.as_ref().and_then(|it| it.thread).map(ptr::from_ref);
        for &parker in &parkers[reactor] {
            if !answered.contains(&ptr::from_ref(parker)) && running != Some(parker) {
                taker.add_untraced(parker, ThreadState::Ready, &[]);
            }
        }
        if let Some(holder) = holder {
            taker.dump.stuck_reactors.push(reactor);
            match holder.thread {
                Some(parker) => taker.add_untraced(parker, ThreadState::Running, &holder.addresses),
                None if holder.addresses.is_empty() => {}
                None => taker.add_poller(reactor, holder.poller, &holder.addresses),
            }
        }
    }
    taker.dump
}

/// Empty for a reactor that only waits for a CPU, and so may be anywhere.
fn holder_of(door: &Door) -> Holder {
    const PAUSE: Duration = Duration::from_millis(10);
    let (os_thread, beats) = (&door.pulse.os_thread, door.mailbox.beats());
    door.mailbox.change_stamp();
    let began = os_thread.cpu_time();
    let is_held = |_| {
        thread::sleep(PAUSE);
        os_thread.is_blocked() || os_thread.cpu_time() > began + PAUSE / 10
    };
    let holder = (0..10)
        .any(is_held)
        .then(|| door.pulse.holder(beats, ANSWER_TIMEOUT, return_addresses));
    holder.flatten().unwrap_or_default()
}

fn await_answers(shared: &Shared, inspections: &[Arc<Inspection>], parkers: &[Vec<&Parker>]) {
    let (mut progress, mut progressed_at) = (0, Instant::now());
    let all: usize = parkers.iter().map(|it| it.len() + 1).sum();
    while progress < all && progressed_at.elapsed() < ANSWER_TIMEOUT && !shared.life.exited.is_set()
    {
        thread::sleep(Duration::from_millis(1));
        let seen = inspections.iter().map(|it| it.seen.len()).sum();
        if std::mem::replace(&mut progress, seen) != seen {
            progressed_at = Instant::now();
        }
    }
}

impl Taker {
    fn backtrace(&mut self, addresses: &[usize]) -> Option<usize> {
        if !addresses.is_empty() && !self.known.contains_key(addresses) {
            let (frames, all) = (self.symbols.frames(addresses), &mut self.dump.backtraces);
            let position = all.iter().position(|it| *it == frames).unwrap_or_else(|| {
                all.push(frames);
                all.len() - 1
            });
            self.known.insert(addresses.to_vec(), position);
        }
        self.known.get(addresses).copied()
    }

    fn add_untraced(
        &mut self,
        parker: &'static Parker,
        unless_parked: ThreadState,
        addresses: &[usize],
    ) {
        if let Some(summary) = Summary::of(parker) {
            self.add(&summary, unless_parked, addresses);
        }
    }

    fn add(&mut self, summary: &Summary, unless_parked: ThreadState, addresses: &[usize]) {
        let stack = summary.reactor.map_or(0..0, |_| summary.stack.clone());
        let thread = ThreadInfo {
            name: summary
                .details
                .named
                .as_ref()
                .and_then(Thread::name)
                .map(str::to_owned),
            reactor: summary.reactor,
            state: summary.wait.map_or(unless_parked, |_| ThreadState::Parked),
            spawned_at: summary.spawned_at.to_string(),
            waits_for: summary.wait.map(|(reason, _)| reason.to_owned()),
            parked_at: summary.wait.map(|(_, at)| at.to_string()),
            doing: summary.doing.clone(),
            has_deadline: summary.wait.is_some() && !summary.is_stuck,
            parked_seconds: (summary.wait.filter(|_| self.has_clock))
                .map(|_| summary.parked_for.as_secs_f64()),
            locks: summary.locks.iter().map(|at| at.to_string()).collect(),
            peak_stack_bytes: memory::resident_from_top(stack.clone()),
            stack_bytes: stack.len().next_multiple_of(memory::page_size()),
            backtrace: self.backtrace(addresses),
        };
        self.dump.threads.push(thread);
    }

    fn add_poller(&mut self, reactor: usize, name: Option<String>, addresses: &[usize]) {
        let thread = ThreadInfo {
            name,
            reactor: Some(reactor),
            state: ThreadState::Running,
            spawned_at: "scheduler context".to_owned(),
            waits_for: None,
            parked_at: None,
            doing: Vec::new(),
            has_deadline: false,
            parked_seconds: None,
            locks: Vec::new(),
            peak_stack_bytes: 0,
            stack_bytes: 0,
            backtrace: self.backtrace(addresses),
        };
        self.dump.threads.push(thread);
    }
}
