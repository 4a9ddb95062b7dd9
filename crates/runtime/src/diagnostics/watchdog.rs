//! The OS thread that reports stalls and deadlocks, and keeps the coarse clock.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::deadlock::{Cycle, Search};
use super::frames::Symbols;
use super::unwind::return_addresses;
use crate::error::{Error, printable};
use crate::reactor::{Handle, Shared, spawn_unpinned};
use crate::sys::clock;
use crate::wait::{OS_THREAD_WAITS, Summary, Wait};

const LONGEST_TICK: Duration = Duration::from_millis(25);
const SEARCH_EVERY: Duration = Duration::from_millis(500);

/// Searching takes at most one part in this of the time.
const SEARCH_SHARE: u32 = 200;

/// A reactor in an uninterruptible call, such as `fsync`, says what it was doing only afterwards.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// In this time, a backtrace is reported once, and no more than `MOST_REPORTS` are.
const REPEAT_AFTER: Duration = Duration::from_secs(60);
const MOST_REPORTS: usize = 10;

/// One reactor, since its last beat.
#[derive(Clone, Copy, Default)]
struct Watch {
    beats: u64,
    /// `None` until a whole tick has passed without a beat.
    cpu_time: Option<Duration>,
    held: Duration,
    is_reported: bool,
}

struct Watchdog<'a> {
    shared: &'a Shared,
    watches: Vec<Watch>,
    reported: BTreeMap<Vec<usize>, Instant>,
    search: Search,
    search_at: Instant,
    os_thread_waits: u64,
    /// Ticks for which a search is still owed: a wait that has just begun may not show yet.
    owed_searches: u8,
}

/// `None` if the settings leave it nothing to do.
pub(crate) fn start(runtime: &Handle) -> Result<Option<JoinHandle<()>>, Error> {
    let (shared, watched) = (runtime.shared(), runtime.clone());
    if !shared.settings.has_watchdog() {
        return Ok(None);
    }
    clock::advance_coarse();
    let os_thread = spawn_unpinned(runtime, "rmi-watchdog", move || watch(watched.shared()));
    os_thread
        .map(Some)
        .map_err(|error| Error::os("start the watchdog", error))
}

fn watch(shared: &Shared) {
    let limit = shared.settings.stall_limit;
    let tick = limit.map_or(LONGEST_TICK, |limit| LONGEST_TICK.min(limit / 4));
    let mut watchdog = Watchdog {
        shared,
        watches: vec![Watch::default(); shared.doors.len()],
        reported: BTreeMap::new(),
        search: Search::new(),
        search_at: clock::now() + SEARCH_EVERY,
        os_thread_waits: 0,
        owed_searches: 0,
    };
    while !shared
        .life
        .exited
        .wait(&Wait::new(&"its next tick").until(clock::deadline_after(tick)))
    {
        clock::advance_coarse();
        for reactor in 0..shared.doors.len() {
            watchdog.feel_pulse(reactor, tick);
            shared.doors[reactor].mailbox.change_stamp();
        }
        if shared.settings.finds_deadlocks {
            watchdog.look_for_deadlocks();
        }
    }
    shared.watchdog_ended.set();
}

impl Watchdog<'_> {
    /// Time counts while the reactor runs or waits in the kernel, and not while it waits for a CPU or
    /// the process is stopped.
    fn feel_pulse(&mut self, reactor: usize, tick: Duration) {
        let (door, watch) = (&self.shared.doors[reactor], &mut self.watches[reactor]);
        let beats = door.mailbox.beats();
        if beats != watch.beats {
            self.owed_searches = 2;
        }
        if beats != watch.beats
            || door.mailbox.is_asleep()
            || self.shared.stalls_are_excused.load(Relaxed)
        {
            *watch = Watch {
                beats,
                ..Watch::default()
            };
            return;
        }
        let Some(limit) = self
            .shared
            .settings
            .stall_limit
            .filter(|_| !watch.is_reported)
        else {
            return;
        };
        let os_thread = &door.pulse.os_thread;
        let (cpu_time, is_blocked) = (os_thread.cpu_time(), os_thread.is_blocked());
        let ran = watch
            .cpu_time
            .replace(cpu_time)
            .map_or(Duration::ZERO, |it| cpu_time.saturating_sub(it));
        watch.held += if is_blocked { tick.max(ran) } else { ran };
        if watch.held >= limit {
            watch.is_reported = true;
            self.report_stall(reactor, limit, is_blocked);
        }
    }

    #[cold]
    fn report_stall(&mut self, reactor: usize, limit: Duration, is_blocked: bool) {
        let door = &self.shared.doors[reactor];
        let holder = door
            .pulse
            .holder(
                self.watches[reactor].beats,
                ANSWER_TIMEOUT,
                return_addresses,
            )
            .unwrap_or_default();
        if holder.has_moved_on {
            return;
        }
        let thread = holder.thread.and_then(Summary::of);
        let culprit = match (thread, holder.poller) {
            (Some(thread), _) => thread.identity(),
            (None, Some(name)) => format!("poller `{}`", printable(&name)),
            (None, None) if holder.thread.is_some() => "a thread that has since ended".to_owned(),
            (None, None) if holder.addresses.is_empty() => {
                "code that a signal did not reach".to_owned()
            }
            (None, None) => "code in scheduler context".to_owned(),
        };
        let now = clock::now();
        self.reported.retain(|_, at| now - *at < REPEAT_AFTER);
        if self.reported.len() < MOST_REPORTS
            && let Entry::Vacant(entry) = self.reported.entry(holder.addresses.clone())
        {
            entry.insert(now);
            let backtrace = Symbols::default().frames(&holder.addresses);
            self.shared.report(&Error::Stalled {
                reactor,
                culprit,
                limit,
                is_blocked,
                backtrace,
            });
        }
    }

    fn look_for_deadlocks(&mut self) {
        let (began, waits) = (clock::now(), OS_THREAD_WAITS.load(Acquire));
        if std::mem::replace(&mut self.os_thread_waits, waits) != waits {
            self.owed_searches = 2;
        }
        if self.owed_searches > 0 && began >= self.search_at {
            self.owed_searches -= 1;
            let cycles = self.search.run(self.shared.id);
            self.search_at = began + SEARCH_EVERY.max((clock::now() - began) * SEARCH_SHARE);
            for cycle in cycles.into_iter().filter(Cycle::claim) {
                self.shared.report(&Error::Deadlock {
                    cycle: cycle.lines(),
                });
            }
        }
    }
}

/// Turns the reports of stalls off and on again, for work that is known to hold a reactor.
pub fn excuse_stalls(runtime: &Handle, are_excused: bool) {
    let excused = &runtime.shared().stalls_are_excused;
    excused.store(are_excused, Relaxed);
}
