//! Whether an owner may trust that it still is one.
//!
//! Its label is no proof: the disk may be an old backup, and the peer may have been promoted while
//! this process was stopped. So every start and every pause raises a *doubt*, which only an answer
//! to a question that was asked after it can settle.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rmi::sync::Mutex;
use rustix::time::{ClockId, clock_gettime};

/// The number of doubts that had been raised at some moment.
#[derive(Clone, Copy)]
pub struct Doubts(u64);

pub struct Tenure {
    began: Instant,
    /// When this process was last seen running, in microseconds.
    last_tick: AtomicU64,
    /// A longer gap is a pause. The peer cannot be promoted until a whole timeout has passed.
    longest_gap: AtomicU64,
    raised: AtomicU64,
    settled: AtomicU64,
    last_pause: AtomicU64,
    /// Whether this owner had already found its peer gone, so that a pause changes nothing.
    is_solo: Mutex<bool>,
}

impl Tenure {
    pub fn new(timeout: Duration) -> Self {
        let tenure = Self {
            began: rmi::now(),
            last_tick: AtomicU64::new(0),
            longest_gap: AtomicU64::new(0),
            raised: AtomicU64::new(1),
            settled: AtomicU64::new(0),
            last_pause: AtomicU64::new(0),
            is_solo: Mutex::new(false),
        };
        tenure.last_tick.store(tenure.now(), SeqCst);
        tenure.set_timeout(timeout);
        tenure
    }

    /// Takes the shorter of the two nodes' timeouts.
    pub fn set_timeout(&self, timeout: Duration) {
        (self.longest_gap).store(timeout.as_micros() as u64 / 4 * 3, SeqCst);
    }

    /// `rmi::now` stands still while the machine is suspended, so that time is added.
    fn now(&self) -> u64 {
        let [awake, all] = [ClockId::Monotonic, ClockId::Boottime].map(clock_gettime);
        let suspended = Duration::try_from(all - awake).unwrap_or_default();
        let tenths = suspended.as_millis() as u64 / 100;
        (rmi::now() - self.began).as_micros() as u64 + tenths * 100_000
    }

    /// Call it many times in each timeout.
    pub fn tick(&self) {
        self.last_tick.fetch_max(self.look(), SeqCst);
    }

    /// Raises a doubt if this process has been paused. Returns the time.
    fn look(&self) -> u64 {
        let now = self.now();
        if now.saturating_sub(self.last_tick.load(SeqCst)) > self.longest_gap.load(SeqCst) {
            self.last_pause.fetch_max(now, SeqCst);
            self.raised.fetch_add(1, SeqCst);
            self.last_tick.fetch_max(now, SeqCst);
        }
        now
    }

    /// Take this before asking the peer.
    pub fn doubts(&self) -> Doubts {
        self.look();
        Doubts(self.raised.load(SeqCst))
    }

    pub fn is_certain(&self) -> bool {
        self.doubts().0 == self.settled.load(SeqCst)
    }

    /// The peer or the operator has said that this node is the owner.
    pub fn confirm(&self, doubts: Doubts) {
        *self.is_solo.lock() = false;
        self.settled.fetch_max(doubts.0, SeqCst);
    }

    /// The peer did not answer. A solo owner that was paused carries on, once it has asked for
    /// `timeout` in vain.
    pub fn note_silence(&self, doubts: Doubts, timeout: Duration) {
        let mut is_solo = self.is_solo.lock();
        let since_pause = self.now().saturating_sub(self.last_pause.load(SeqCst));
        if *is_solo && since_pause >= timeout.as_micros() as u64 {
            self.settled.fetch_max(doubts.0, SeqCst);
        }
        *is_solo |= self.is_certain();
    }

    pub fn give_up(&self) {
        let mut is_solo = self.is_solo.lock();
        *is_solo = false;
        self.raised.fetch_add(1, SeqCst);
    }
}
