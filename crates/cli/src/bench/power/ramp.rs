//! From idle to full throughput: one poll group for each core, which all become busy at once.
//!
//! Their work is a fixed length of time, so throughput is the cores that they have, whatever the
//! machine's speed does. A target cannot show that where its initiator needs the same cores.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use crossbeam_utils::CachePadded;
use rmi::poller::{Activity, PollGroup};
use rmi::scheduler::Dynamic;
use serde::Serialize;

use super::{Options, Spread};
use crate::Failure;

const JOB: Duration = Duration::from_micros(10);
const SAMPLES_PER_PERIOD: u32 = 10;
const FULL: f64 = 0.9;

#[derive(Serialize)]
pub(super) struct Report {
    groups: usize,
    /// To the start of the first tenth of a period with 90% of the cores' time in jobs. `None`
    /// if some round never had that.
    periods_to_full_throughput: Option<Spread>,
}

/// `None` if that takes more than 20 periods.
fn periods_to_full(jobs: &[Arc<CachePadded<AtomicU64>>], period: Duration) -> Option<f64> {
    let sample = || {
        (
            Instant::now(),
            jobs.iter().map(|it| it.load(Relaxed)).sum::<u64>(),
        )
    };
    let mut last = sample();
    let began = last.0;
    (0..20 * SAMPLES_PER_PERIOD).find_map(|_| {
        thread::sleep(period / SAMPLES_PER_PERIOD);
        let (then, before) = std::mem::replace(&mut last, sample());
        let cores = (last.1 - before) as f64 * JOB.div_duration_f64(last.0 - then);
        (cores >= FULL * jobs.len() as f64).then(|| (then - began).div_duration_f64(period))
    })
}

fn round(cores: &[usize], period: Duration, phase: f64) -> Result<Option<f64>, Failure> {
    let runtime = rmi::Runtime::builder()
        .cores(cores.iter().copied())
        .build()?;
    let (handle, is_loaded) = (runtime.handle(), Arc::new(AtomicBool::new(false)));
    let jobs = Vec::from_iter(
        cores
            .iter()
            .map(|_| Arc::<CachePadded<AtomicU64>>::default()),
    );
    for jobs in &jobs {
        let (jobs, is_loaded) = (Arc::clone(jobs), Arc::clone(&is_loaded));
        let poll = move || {
            if !is_loaded.load(Relaxed) {
                return Activity::Idle;
            }
            let began = Instant::now();
            while began.elapsed() < JOB {}
            jobs.fetch_add(1, Relaxed);
            Activity::Busy
        };
        PollGroup::builder("jobs", poll)
            .runtime(handle)
            .start()?
            .detach();
    }
    handle.set_scheduler_period(period)?;
    handle.set_scheduler(Dynamic::new())?;
    while !handle.metrics()?.cores[1..]
        .iter()
        .all(|core| core.is_asleep)
    {
        thread::sleep(period / SAMPLES_PER_PERIOD);
    }
    thread::sleep(period.mul_f64(1.0 + phase));
    is_loaded.store(true, Relaxed);
    Ok(periods_to_full(&jobs, period))
}

/// The rounds begin at evenly spaced points of a period.
pub(super) fn measure(cores: &[usize], options: &Options) -> Result<Report, Failure> {
    let rounds = u32::from(options.rounds) * 2;
    let phases = (0..rounds).map(|round| f64::from(round) / f64::from(rounds));
    let figures = phases.map(|phase| round(cores, options.period(), phase));
    Ok(Report {
        groups: cores.len(),
        periods_to_full_throughput: figures
            .collect::<Result<Option<Vec<_>>, _>>()?
            .map(Spread::of),
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} poll group(s), from idle to full throughput: ",
            self.groups
        )?;
        match &self.periods_to_full_throughput {
            Some(periods) => write!(f, "{periods} periods"),
            None => write!(f, "not in 20 periods; is something else using the CPUs?"),
        }
    }
}
