//! A runtime's live figures.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::metrics::{MetricStats, Party, RequestStats};
use crate::reactor::{Handle, Probe, Traffic};
use crate::sys::clock;
use crate::thread::{Builder, yield_now};
use crate::wait::{Latch, Wait, assert_may_park};

/// How long a call waits for its probes.
const PROBE_TIMEOUT: Duration = Duration::from_millis(100);

/// A runtime's figures at one moment. Counts and times are totals since its start, so a rate is the
/// difference of two of these. It serializes to JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// The runtime's age.
    pub uptime_seconds: f64,
    /// The size of the pool.
    pub max_threads: usize,
    /// Stacks of the pool that classes have reserved.
    pub reserved_threads: usize,
    /// By index.
    pub reactors: Vec<ReactorStats>,
    /// The poll groups.
    pub groups: Vec<GroupStats>,
    /// The requests to each export and registered bdev.
    #[serde(default)]
    pub disks: Vec<RequestStats>,
    /// The requests to and from each peer.
    #[serde(default)]
    pub peers: Vec<RequestStats>,
    /// The program's own.
    #[serde(default)]
    pub metrics: Vec<MetricStats>,
}

/// One reactor's figures.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ReactorStats {
    /// The kernel's number for its CPU.
    pub cpu: usize,
    /// In turns that found work.
    pub busy_seconds: f64,
    /// In the kernel, for want of work. The rest of the time it polled.
    pub sleep_seconds: f64,
    /// Whether the scheduler has put it to sleep.
    pub is_asleep: bool,
    /// How long a probe waited for its turn just now, or has waited so far.
    pub run_queue_delay_seconds: f64,
    /// Those that have started and not ended.
    pub threads: usize,
    /// Tasks that it has taken in, and that wait to start.
    pub waiting_tasks: usize,
    /// Tasks that have ended on it.
    pub tasks_finished: u64,
    /// Tasks that balancing has sent from it to another.
    pub tasks_moved: u64,
    /// Tasks that it sent the slow way, since a lane was full.
    pub lane_overflows: u64,
    /// Its threads' I/O, by kind.
    pub io: Vec<IoStats>,
}

/// Operations of one kind.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct IoStats {
    /// `socket`, `file`, `spdk` for bdevs and NVMe namespaces, or `rdma`.
    pub kind: String,
    /// Reads. RDMA messages count only where they are sent.
    pub reads: u64,
    /// Their bytes.
    pub read_bytes: u64,
    /// Writes, and messages sent.
    pub writes: u64,
    /// Their bytes.
    pub written_bytes: u64,
}

/// One poll group's figures.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GroupStats {
    /// As `PollGroup::id` gives it.
    pub id: u64,
    /// The name that it was built with.
    pub name: String,
    /// The reactor that has it, or that it has been sent to.
    pub reactor: usize,
    /// In polls that found work, since figures or metrics were first asked for.
    pub busy_seconds: f64,
    /// How often it has been polled.
    pub polls: u64,
    /// How often it has changed reactors.
    pub moves: u64,
}

fn io_stats(traffic: &Traffic) -> Vec<IoStats> {
    let stats =
        |(kind, [[reads, read_bytes], [writes, written_bytes]]): (&str, [[u64; 2]; 2])| IoStats {
            kind: kind.to_owned(),
            reads,
            read_bytes,
            writes,
            written_bytes,
        };
    traffic.totals().map(stats).collect()
}

/// Ends a probe, also if its task never runs.
struct Sent(Arc<Probe>);

impl Drop for Sent {
    fn drop(&mut self) {
        self.0.delay.set();
    }
}

impl Handle {
    /// The runtime's figures. Parks for at most 100 ms, since it sends a short task to each reactor
    /// that is not sleeping, to time its run queue.
    #[track_caller]
    pub fn stats(&self) -> Stats {
        let wait = Wait::new(&"Handle::stats").until(clock::deadline_after(PROBE_TIMEOUT));
        assert_may_park(&wait);
        let shared = self.shared();
        let age = shared.age(clock::now());
        let reactor = |index: usize| {
            let gauge = &shared.board.gauges[index];
            gauge.watch();
            ReactorStats {
                cpu: shared.cores[index],
                busy_seconds: gauge.busy_time(age).as_secs_f64(),
                sleep_seconds: gauge.sleep.time_on(age).as_secs_f64(),
                is_asleep: gauge.is_asleep(),
                run_queue_delay_seconds: 0.0,
                threads: shared.board.threads(index),
                waiting_tasks: shared.doors[index].backlog.len(),
                tasks_finished: shared.life.finished_on(index),
                tasks_moved: gauge.tasks_moved.load(Relaxed),
                lane_overflows: gauge.lane_overflows.load(Relaxed),
                io: io_stats(&shared.doors[index].traffic),
            }
        };
        let mut reactors = Vec::from_iter((0..self.reactors()).map(reactor));
        let groups = shared.groups.all().into_iter().map(|record| GroupStats {
            id: record.id,
            name: record.name.to_string(),
            reactor: record.wanted(),
            busy_seconds: record.counts.busy_nanos.load(Relaxed) as f64 / 1e9,
            polls: record.counts.polls.load(Relaxed),
            moves: record.counts.arrivals.load(Relaxed).saturating_sub(1),
        });
        let groups = groups.collect();
        let probes = Vec::from_iter((0..self.reactors()).map(|index| self.probe(index)));
        for (reactor, probe) in reactors.iter_mut().zip(probes) {
            let delay = probe.map(|it| {
                if it.delay.wait(&wait) {
                    *it.delay.lock()
                } else {
                    clock::now() - it.sent_at
                }
            });
            reactor.run_queue_delay_seconds = delay.unwrap_or_default().as_secs_f64();
        }
        Stats {
            uptime_seconds: age.as_secs_f64(),
            max_threads: self.max_threads(),
            reserved_threads: shared.reserved.load(Relaxed),
            reactors,
            groups,
            disks: shared.metrics.requests(Party::Disk),
            peers: shared.metrics.requests(Party::Peer),
            metrics: shared.metrics.series(),
        }
    }

    /// `None` if nothing is ready there, or the runtime takes no more tasks.
    fn probe(&self, reactor: usize) -> Option<Arc<Probe>> {
        let door = &self.shared().doors[reactor];
        let late = door
            .probe
            .lock()
            .clone()
            .filter(|probe| !probe.delay.is_set());
        if late.is_some() || door.mailbox.is_asleep() {
            return late;
        }
        let probe = Arc::new(Probe {
            sent_at: clock::now(),
            delay: Latch::new(Duration::ZERO),
        });
        let sent = Sent(Arc::clone(&probe));
        let measure = move || {
            let started_at = clock::now();
            yield_now();
            let delay = (clock::now() - started_at).max(started_at - sent.0.sent_at);
            *sent.0.delay.lock() = delay;
            drop(sent);
        };
        Builder::new()
            .runtime(self)
            .reactor(reactor)
            .spawn(measure)
            .ok()?;
        *door.probe.lock() = Some(Arc::clone(&probe));
        Some(probe)
    }
}
