//! The requests to one disk or peer.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cells::{Cells, Shard};
use super::samples::{HistogramStats, RequestStats};
use crate::error::printable;
use crate::reactor::Handle;
use crate::sys::clock;
use crate::wait::Lock;

// The words of one operation.
const BEGUN: usize = 0;
const ENDED: usize = 1;
const BYTES: usize = 2;
/// The value of `BEGUN` at which a request is next timed,
const NEXT_TIMED: usize = 3;
/// at which one last was,
const LAST_TIMED: usize = 4;
/// and when that was, in nanoseconds.
const LAST_TIMED_AT: usize = 5;
const ERRORS: usize = 6;
const SECONDS: usize = 7;
const FIRST_BUCKET: usize = 8;
/// Bucket `n` ends at 2^n microseconds, so the last bound is about 4 seconds.
const BUCKETS: usize = 24;
const WORDS: usize = FIRST_BUCKET + BUCKETS;

/// Reading the clock twice costs as much as a fast request, so timed requests are about this far apart,
const TIMING_PERIOD: Duration = Duration::from_micros(20);
/// or on average this many requests.
const LONGEST_STRIDE: u64 = 64;

/// Whose requests they are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Party {
    /// A device that this program serves.
    Disk,
    /// Another node.
    Peer,
}

/// Counts and times requests, and is in its runtime's figures until it is dropped. No method parks.
pub struct Requests {
    pub(super) party: Party,
    protocol: String,
    name: Lock<Arc<str>>,
    operations: &'static [&'static str],
    made_at: Instant,
    cells: Cells,
}

/// A request that has begun. Dropping it counts a failure.
#[must_use]
pub struct InFlight<'a> {
    shard: Shard<'a>,
    timing: Option<Timing>,
    stays_on_its_reactor: PhantomData<*const ()>,
}

/// An [`InFlight`] that can end on another reactor.
#[derive(Clone, Copy)]
pub struct Detached(Option<Timing>);

#[derive(Clone, Copy)]
struct Timing {
    began: Instant,
    /// The number of requests that this one stands for.
    weight: u32,
}

impl Requests {
    /// An operation is given by its position in `operations`.
    pub fn new(
        runtime: &Handle,
        party: Party,
        protocol: &str,
        name: &str,
        operations: &'static [&'static str],
    ) -> Arc<Self> {
        let requests = Arc::new(Self {
            party,
            protocol: protocol.to_owned(),
            name: Lock::new(printable(name).into()),
            operations,
            made_at: clock::now(),
            cells: Cells::new(runtime, operations.len() * WORDS),
        });
        runtime.shared().metrics.add_requests(&requests);
        requests
    }

    /// Its name in the figures.
    pub fn name(&self) -> Arc<str> {
        Arc::clone(&self.name.lock())
    }

    /// Changes that.
    pub fn rename(&self, name: &str) {
        let name = printable(name).into();
        let _old = std::mem::replace(&mut *self.name.lock(), name);
    }

    /// Counts the start of a request.
    #[inline(always)]
    pub fn begin(&self, operation: usize) -> InFlight<'_> {
        let mut request = self.resume(operation, Detached(None));
        // For the benchmark of what this costs.
        if cfg!(rmi_without_figures) {
            return request;
        }
        let number = request.shard.add(BEGUN, 1);
        if number >= request.shard.get(NEXT_TIMED) {
            request.timing = Some(self.time(request.shard, number));
        }
        request
    }

    /// Undoes [`InFlight::detach`], once.
    #[inline(always)]
    pub fn resume(&self, operation: usize, request: Detached) -> InFlight<'_> {
        InFlight {
            shard: self.cells.mine(operation * WORDS, WORDS),
            timing: request.0,
            stays_on_its_reactor: PhantomData,
        }
    }

    /// Also chooses the next request to time, from the recent rate.
    #[inline(never)]
    fn time(&self, shard: Shard<'_>, number: u64) -> Timing {
        let began = clock::now();
        if shard.is_shared() {
            return Timing { began, weight: 1 };
        }
        let (weight, at) = (
            number - shard.get(LAST_TIMED),
            (began - self.made_at).as_nanos() as u64,
        );
        let elapsed = at.saturating_sub(shard.get(LAST_TIMED_AT)).max(1);
        let stride = weight * TIMING_PERIOD.as_nanos() as u64 / elapsed;
        // A short burst hardly lengthens the stride, and a varied one keeps in step with no workload.
        let stride = stride.clamp(1, LONGEST_STRIDE.min(2 * weight));
        let scattered = number.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
        shard.set(NEXT_TIMED, number + stride.div_ceil(2) + scattered % stride);
        shard.set(LAST_TIMED, number);
        shard.set(LAST_TIMED_AT, at);
        let weight = weight as u32;
        Timing { began, weight }
    }

    pub(super) fn stats(&self) -> impl Iterator<Item = RequestStats> {
        let (name, operations) = (self.name(), self.operations.iter().enumerate());
        operations.map(move |(index, operation)| {
            let sum = |word: usize| self.cells.sum(index * WORDS + word);
            // In the reverse of a request's order, so that none is seen to end before it begins.
            let (errors, requests, begun) = (sum(ERRORS), sum(ENDED), sum(BEGUN));
            let bound = |bucket: usize| (1u64 << bucket) as f64 / 1e6;
            RequestStats {
                name: name.to_string(),
                protocol: self.protocol.clone(),
                operation: (*operation).to_owned(),
                requests,
                errors,
                bytes: sum(BYTES),
                in_flight: begun.saturating_sub(requests),
                latency: HistogramStats {
                    bounds: (0..BUCKETS - 1).map(bound).collect(),
                    counts: (FIRST_BUCKET..WORDS).map(sum).collect(),
                    sum: self.cells.float_sum(index * WORDS + SECONDS),
                },
            }
        })
    }
}

impl InFlight<'_> {
    /// Counts a success, which moved `bytes`.
    #[inline(always)]
    pub fn succeed(self, bytes: u64) {
        let request = ManuallyDrop::new(self);
        if !cfg!(rmi_without_figures) {
            request.shard.add(BYTES, bytes);
            request.end();
        }
    }

    /// Counts a success or a failure, and passes it on.
    #[inline(always)]
    pub fn settle<T, E>(self, bytes: u64, outcome: Result<T, E>) -> Result<T, E> {
        if outcome.is_ok() {
            self.succeed(bytes);
        }
        outcome
    }

    /// Leaves the request in flight until [`Requests::resume`].
    pub fn detach(self) -> Detached {
        Detached(ManuallyDrop::new(self).timing)
    }

    #[inline(always)]
    fn end(&self) {
        self.shard.add(ENDED, 1);
        if let Some(timing) = self.timing {
            record(self.shard, timing);
        }
    }
}

#[inline(never)]
fn record(shard: Shard<'_>, Timing { began, weight }: Timing) {
    let latency = clock::now().saturating_duration_since(began);
    let micros = latency.as_nanos().div_ceil(1000);
    let bucket = micros.next_power_of_two().ilog2() as usize;
    shard.add(FIRST_BUCKET + bucket.min(BUCKETS - 1), weight.into());
    shard.add_float(SECONDS, latency.as_secs_f64() * f64::from(weight));
}

impl Drop for InFlight<'_> {
    #[inline]
    fn drop(&mut self) {
        self.end();
        self.shard.add(ERRORS, 1);
    }
}
