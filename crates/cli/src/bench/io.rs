//! `rmi bench io`.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use clap::{ArgGroup, Args, ValueEnum};
use hdrhistogram::Histogram;
use indicatif::{BinaryBytes, HumanCount};
use rmi::block::{self, BlockDevice, FileDevice, MemoryDevice, WriteOptions};
use rmi::io::IoBuf;
use rmi_values::{self as values, Cores};
use serde::Serialize;

use crate::{Failure, cores, failed, spdk};

/// Reading the clock costs as much as a request to a fast device. So a thread times about one request in
/// each such span, and at least one in `RARELY`. That one stands for those before it too.
const TIME_EVERY_NANOS: u64 = 500_000;
const RARELY: u64 = 256;

#[derive(Args)]
#[command(group(ArgGroup::new("device").required(true)), after_help = "\
Examples:
  rmi bench io --memory 1G --pattern randwrite
  rmi bench io --file disk.img --direct --depth 64 --time 10
  rmi bench io --config bdevs.json --bdev Malloc0 --cores 0 --json")]
pub struct Options {
    /// Use a disk in memory, of this size, which is filled first
    #[arg(long, group = "device", value_name = "SIZE", value_parser = values::size::<u64>)]
    memory: Option<u64>,
    /// Use the bytes of a file or a raw device, whatever its format
    #[arg(long, group = "device", value_name = "PATH")]
    file: Option<PathBuf>,
    /// Use this bdev of SPDK's
    #[arg(long, group = "device", value_name = "NAME", requires = "config")]
    bdev: Option<String>,
    /// SPDK's JSON configuration file
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["memory", "file"])]
    config: Option<PathBuf>,
    /// Bypass the page cache
    #[arg(long, conflicts_with_all = ["memory", "bdev"])]
    direct: bool,
    /// Requests in flight on each core, each with a thread
    #[arg(short = 'q', long, default_value = "32", value_parser = clap::value_parser!(u16).range(1..))]
    depth: u16,
    /// The size of each request
    #[arg(short = 'o', long, default_value = "4K", value_parser = values::size::<u32>)]
    size: u32,
    /// What the requests do
    #[arg(short = 'w', long, value_enum, default_value_t = Pattern::Randread)]
    pattern: Pattern,
    /// Allow a pattern that destroys the data of a file or a bdev
    #[arg(long)]
    overwrite: bool,
    /// How long to run
    #[arg(short, long, value_name = "SECONDS", default_value = "5", value_parser = super::seconds)]
    time: Duration,
    /// The CPUs to use, as 0x3, 0-1, 0,1 or [0,1] [default: all that are allowed]
    #[arg(long, value_name = "LIST", value_parser = values::cores)]
    cores: Option<Cores>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Pattern {
    Read,
    Write,
    Randread,
    Randwrite,
    /// Half reads and half writes
    Randrw,
}

#[derive(Serialize)]
pub struct Report {
    iops: f64,
    bytes_per_second: f64,
    p50_us: f64,
    p99_us: f64,
    p999_us: f64,
    requests: u64,
    seconds: f64,
    pattern: Pattern,
    size: u32,
    depth: u16,
    cores: Vec<usize>,
}

pub fn run(options: &Options) -> Result<Report, Failure> {
    let writes = !matches!(options.pattern, Pattern::Read | Pattern::Randread);
    if writes && options.memory.is_none() && !options.overwrite {
        return Err(Failure::Usage(
            "this pattern destroys the device's data; add --overwrite to allow that".to_owned(),
        ));
    }
    let threads = cores::checked(options.cores.as_ref())?.len() * usize::from(options.depth);
    let runtime = cores::runtime_on(options.cores.as_ref()).max_threads(16_384.max(2 * threads));
    if let (Some(config), Some(name)) = (&options.config, &options.bdev) {
        return spdk::with_bdev(runtime, (config, name), writes, |device| {
            measure(device, options)
        });
    }
    runtime.build()?.block_on(|| match &options.file {
        Some(path) => {
            // The bytes' meaning is nothing to a read, and a write has had `--overwrite`.
            let file = FileDevice::options()
                .raw(true)
                .read_only(!writes)
                .direct(options.direct);
            measure(&file.open(path)?, options)
        }
        None => measure(&filled_memory(options)?, options),
    })
}

/// What has never been written is read without a copy, which would flatter the figures.
fn filled_memory(options: &Options) -> Result<MemoryDevice, Failure> {
    let size = options.memory.unwrap_or(0);
    if let Some(available) = available_memory().filter(|&it| it < size) {
        return Err(Failure::Usage(format!(
            "--memory is filled first, and only {} is available",
            BinaryBytes(available)
        )));
    }
    let memory = MemoryDevice::new(size, 512)
        .map_err(|cause| Failure::Usage(format!("--memory does not suit a disk: {cause}")))?;
    let ones = vec![1; 1 << 20];
    check_size(&memory, options.size)?;
    for offset in (0..size).step_by(ones.len()) {
        let len = (size - offset).min(ones.len() as u64) as usize;
        memory.write(offset, ones[..len].into(), WriteOptions::new())?;
    }
    Ok(memory)
}

fn available_memory() -> Option<u64> {
    let meminfo = String::from_utf8(rmi::fs::read("/proc/meminfo").ok()?).ok()?;
    let (_, rest) = meminfo.split_once("MemAvailable:")?;
    Some(rest.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

fn check_size(device: &impl BlockDevice, size: u32) -> Result<(), Failure> {
    let fits = device
        .info()
        .check_read(0, size as usize)
        .map_err(|error| error.to_string());
    fits.and_then(|()| (size > 0).then_some(()).ok_or_else(|| "it is 0".to_owned()))
        .map_err(|cause| Failure::Usage(format!("--size does not suit the device: {cause}")))
}

fn measure(device: &impl BlockDevice, options: &Options) -> Result<Report, Failure> {
    let (runtime, size) = (rmi::Handle::current(), options.size);
    check_size(device, size)?;
    let threads = runtime.reactors() * usize::from(options.depth);
    let (is_over, started) = (&AtomicBool::new(false), Instant::now());
    let (outcomes, seconds) = rmi::scope(|s| {
        let start = |index| {
            let work = move || {
                work(device, options, (index, threads), is_over)
                    .inspect_err(|_| is_over.store(true, Relaxed))
            };
            s.spawn_on(index % runtime.reactors(), work)
        };
        let workers = Vec::from_iter((0..threads).map(start));
        let bar = super::progress_bar(options.time.as_millis() as u64);
        while let Some(left) = options.time.checked_sub(started.elapsed())
            && !is_over.load(Relaxed)
        {
            rmi::sleep(left.min(Duration::from_millis(200)));
            bar.set_position(started.elapsed().as_millis() as u64);
        }
        is_over.store(true, Relaxed);
        bar.finish_and_clear();
        (
            Vec::from_iter(workers.into_iter().map(|worker| worker.join())),
            started.elapsed().as_secs_f64(),
        )
    });
    let (mut requests, mut nanos) = (0, histogram());
    for outcome in outcomes {
        let (count, times) = outcome
            .map_err(|_| failed("a thread panicked"))?
            .map_err(failed)?;
        requests += count;
        nanos += times;
    }
    let [p50_us, p99_us, p999_us] =
        [0.5, 0.99, 0.999].map(|it| nanos.value_at_quantile(it) as f64 / 1000.0);
    let iops = requests as f64 / seconds;
    Ok(Report {
        iops,
        bytes_per_second: iops * f64::from(size),
        p50_us,
        p99_us,
        p999_us,
        requests,
        seconds,
        pattern: options.pattern,
        size,
        depth: options.depth,
        cores: runtime.cores().to_vec(),
    })
}

fn histogram() -> Histogram<u64> {
    Histogram::new(2).expect("two digits are allowed")
}

/// Returns the number of requests, and the times of some.
fn work(
    device: &impl BlockDevice,
    options: &Options,
    (index, threads): (usize, usize),
    is_over: &AtomicBool,
) -> block::Result<(u64, Histogram<u64>)> {
    let (size, pattern) = (u64::from(options.size), options.pattern);
    let (places, mut rng) = (
        device.info().size / size,
        fastrand::Rng::with_seed(index as u64),
    );
    let (mut buffer, mut nanos, mut count) = (IoBuf::try_new(size as usize)?, histogram(), 0);
    let (mut timed_next, mut weight) = (0, 1);
    rng.fill(&mut buffer);
    while !is_over.load(Relaxed) {
        let place = match pattern {
            Pattern::Read | Pattern::Write => (index as u64 + count * threads as u64) % places,
            _ => rng.u64(..places),
        };
        let started = (count == timed_next).then(Instant::now);
        match pattern {
            Pattern::Read | Pattern::Randread => device.read(place * size, buffer.bufs_mut()),
            Pattern::Randrw if rng.bool() => device.read(place * size, buffer.bufs_mut()),
            _ => device.write(place * size, buffer.bufs(), WriteOptions::new()),
        }?;
        if let Some(started) = started {
            let took = started.elapsed().as_nanos() as u64;
            nanos.record_n(took, weight).expect("the histogram grows");
            // At random, so as not to keep step with a queue.
            let mean = (TIME_EVERY_NANOS / took.max(1)).clamp(1, RARELY);
            weight = fastrand::u64(1..2 * mean);
            timed_next += weight;
        }
        count += 1;
    }
    Ok((count, nanos))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (iops, rate) = (
            HumanCount(self.iops as u64),
            BinaryBytes(self.bytes_per_second as u64),
        );
        writeln!(
            f,
            "{iops} IOPS, {rate}/s, at depth {} on each of {} core(s)",
            self.depth,
            self.cores.len()
        )?;
        write!(
            f,
            "latency: p50 {:.1} µs, p99 {:.1} µs, p99.9 {:.1} µs",
            self.p50_us, self.p99_us, self.p999_us
        )
    }
}
