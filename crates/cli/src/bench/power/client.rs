//! The initiator, and the order of its measurements.

use std::error::Error;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use rmi::block::BlockDevice;
use rmi::io::IoBuf;
use rmi::signal::Signal;
use rmi::spdk::Spdk;
use rmi::spdk::nvme::{Controller, Namespace};
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::target::Target;
use super::{DepthReport, Options, Pair, Spread, TargetReport};
use crate::{Failure, failed, spdk};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

const BLOCK: usize = 4096;

/// The last is the control.
const SCHEDULERS: [&str; 3] = ["static", "dynamic", "static"];

/// Time for either scheduler to gather or to spread.
const SETTLING_PERIODS: u32 = 6;

/// Long enough for a back-off to reach a millisecond.
const PAUSE: Duration = Duration::from_millis(15);

#[derive(Clone, Copy, Default)]
struct Sample {
    cpu_percent: f64,
    iops: f64,
}

/// One target's figures in one round, by scheduler.
#[derive(Default)]
struct Round {
    idle_cpu_percent: [f64; 2],
    lone_read_us: [f64; 2],
    depths: Vec<[Sample; 3]>,
}

struct Rig<'a> {
    disks: Vec<Namespace>,
    target: &'a Target,
    options: &'a Options,
    is_interrupted: &'a AtomicBool,
}

impl Rig<'_> {
    fn choose(&self, scheduler: usize) -> Outcome<()> {
        if self.is_interrupted.load(Relaxed) {
            return Err("a signal came".into());
        }
        let params = json!({ "name": SCHEDULERS[scheduler], "period": self.options.period * 1000 });
        Ok(self
            .target
            .call("framework_set_scheduler", params)
            .map(drop)?)
    }

    fn sample(&self, depth: u16, time: Duration) -> Outcome<Sample> {
        let reactors = rmi::Handle::current().reactors();
        let reads = Vec::from_iter(
            self.disks
                .iter()
                .map(|_| CachePadded::new(AtomicU64::new(0))),
        );
        let is_over = &AtomicBool::new(false);
        let read = |disk: &Namespace, reads: &AtomicU64, seed| -> Outcome<()> {
            let (mut block, mut rng) = (IoBuf::new(BLOCK), fastrand::Rng::with_seed(seed));
            let blocks = disk.info().size / BLOCK as u64;
            while !is_over.load(Relaxed) {
                disk.read(rng.u64(..blocks) * BLOCK as u64, block.bufs_mut())?;
                reads.fetch_add(1, Relaxed);
            }
            Ok(())
        };
        let now = || -> Outcome<_> {
            let reads: u64 = reads.iter().map(|it| it.load(Relaxed)).sum();
            Ok((Instant::now(), reads, self.target.cpu_time()?))
        };
        rmi::scope(|s| {
            let mut readers = Vec::new();
            for (index, (disk, reads)) in self.disks.iter().zip(&reads).enumerate() {
                let start = |seed| s.spawn_on(index % reactors, move || read(disk, reads, seed));
                readers.extend((0..u64::from(depth)).map(start));
            }
            rmi::sleep(self.options.period() * SETTLING_PERIODS);
            let before = now();
            rmi::sleep(time);
            let after = now();
            is_over.store(true, Relaxed);
            for reader in readers {
                reader.join().map_err(|_| "a thread panicked")??;
            }
            let (before, after) = (before?, after?);
            let took = after.0 - before.0;
            Ok(Sample {
                cpu_percent: 100.0 * (after.2 - before.2).div_duration_f64(took),
                iops: (after.1 - before.1) as f64 / took.as_secs_f64(),
            })
        })
    }

    fn lone_read_us(&self) -> Outcome<f64> {
        let mut block = IoBuf::new(BLOCK);
        let time_one = |_| -> Outcome<f64> {
            // At no fixed point of the target's nap.
            rmi::sleep(PAUSE + Duration::from_micros(fastrand::u64(..2000)));
            let began = Instant::now();
            self.disks[0].read(0, block.bufs_mut())?;
            Ok(began.elapsed().as_secs_f64() * 1e6)
        };
        Ok(Spread::of((0..21).map(time_one).collect::<Outcome<Vec<_>>>()?).median)
    }

    /// The schedulers take turns at going first.
    fn round(&self, number: usize) -> Outcome<Round> {
        let mut round = Round::default();
        for &depth in &self.options.depths {
            let mut samples = [Sample::default(); 3];
            for scheduler in (0..3).map(|turn| (turn + number) % 3) {
                self.choose(scheduler)?;
                samples[scheduler] = self.sample(depth, self.options.time)?;
            }
            round.depths.push(samples);
        }
        for scheduler in 0..2 {
            self.choose(scheduler)?;
            // Longer, since the kernel counts in hundredths of a second.
            round.idle_cpu_percent[scheduler] = self.sample(0, self.options.time * 3)?.cpu_percent;
            round.lone_read_us[scheduler] = self.lone_read_us()?;
        }
        Ok(round)
    }
}

fn summarise(program: String, rounds: &[Round], depths: &[u16]) -> TargetReport {
    let pair = |figure: &dyn Fn(&Round, usize) -> f64| {
        let [r#static, dynamic] =
            [0, 1].map(|it| Spread::of(rounds.iter().map(|round| figure(round, it))).median);
        Pair { r#static, dynamic }
    };
    let depth = |(at, &depth): (usize, &u16)| {
        let over_static = |it: usize| {
            Spread::of(
                rounds
                    .iter()
                    .map(|round| round.depths[at][it].iops / round.depths[at][0].iops),
            )
        };
        DepthReport {
            depth,
            cpu_percent: pair(&|round, it| round.depths[at][it].cpu_percent),
            iops: pair(&|round, it| round.depths[at][it].iops),
            dynamic_over_static: over_static(1),
            static_over_static: over_static(2),
        }
    };
    TargetReport {
        program,
        idle_cpu_percent: pair(&|round, it| round.idle_cpu_percent[it]),
        lone_read_us: pair(&|round, it| round.lone_read_us[it]),
        depths: depths.iter().enumerate().map(depth).collect(),
    }
}

pub(super) fn measure(
    options: &Options,
    target_cores: &[usize],
    client_cores: &[usize],
) -> Result<Vec<TargetReport>, Failure> {
    let connections = options.connections.map_or(target_cores.len(), usize::from);
    let mut programs = vec![(
        "rmi target".to_owned(),
        std::env::current_exe().map_err(failed)?,
        Some("target"),
    )];
    programs.extend(
        options
            .beside
            .iter()
            .map(|path| (path.display().to_string(), path.clone(), None)),
    );
    // So that no target is left behind.
    let is_interrupted = Arc::new(AtomicBool::new(false));
    let is_measured = Arc::new(AtomicBool::new(false));
    let hangup = (!Signal::Hangup.is_ignored()).then_some(SIGHUP);
    for signal in [SIGINT, SIGTERM].into_iter().chain(hangup) {
        signal_hook::flag::register_conditional_default(signal, Arc::clone(&is_measured))
            .map_err(failed)?;
        signal_hook::flag::register(signal, Arc::clone(&is_interrupted)).map_err(failed)?;
    }
    let round = |program: usize, number: usize| -> Outcome<Round> {
        let (_, path, subcommand) = &programs[program];
        let (mut command, cores) = (Command::new(path), target_cores.to_vec());
        command
            .args(subcommand)
            .args(options.interrupt_mode.then_some("--interrupt-mode"));
        let start = rmi::spawn_blocking(move || Target::start(command, &cores, connections));
        let target = &start.join().map_err(|_| "a thread panicked")??;
        let disks = target
            .addresses
            .iter()
            .map(|it| Controller::connect(it)?.namespace(1));
        let rig = Rig {
            disks: disks.collect::<Result<_, _>>()?,
            target,
            options,
            is_interrupted: &is_interrupted,
        };
        rig.round(number)
    };
    let most_threads = connections * usize::from(options.depths.iter().copied().max().unwrap_or(0));
    let runtime = rmi::Runtime::builder()
        .cores(client_cores.iter().copied())
        .max_threads(most_threads + 1024);
    let reports = spdk::with_spdk(
        Spdk::builder()
            .runtime(runtime)
            .pci(false)
            .huge_pages(false),
        || {
            let bar = crate::bench::progress_bar(u64::from(options.rounds) * programs.len() as u64);
            let mut rounds = Vec::from_iter(programs.iter().map(|_| Vec::new()));
            for number in 0..usize::from(options.rounds) {
                // The other program is first, so that a wrong name shows at once.
                for (program, (name, ..)) in programs.iter().enumerate().rev() {
                    let blame = |error| failed(format!("could not measure {name}: {error}"));
                    rounds[program].push(round(program, number).map_err(blame)?);
                    bar.inc(1);
                }
            }
            bar.finish_and_clear();
            let all = programs.iter().zip(&rounds);
            Ok(all
                .map(|((name, ..), rounds)| summarise(name.clone(), rounds, &options.depths))
                .collect())
        },
    );
    is_measured.store(true, Relaxed);
    reports
}
