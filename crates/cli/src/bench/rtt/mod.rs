//! `rmi bench rtt`: the all-to-all round trip.
//!
//! Each core has one inbound queue. All cores at once send a request to each of the others in
//! turn, and answer requests while they wait for the reply. The cost of a cache line's trip drifts
//! on many machines, so the queues take turns in short rounds.

mod fabrics;

use std::fmt;
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::Instant;

use clap::Args;
use crossbeam_utils::CachePadded;
use hdrhistogram::Histogram;
use rmi_runtime::raw::hosting::pin_to;
use serde::Serialize;

use crate::{Failure, cores};
use fabrics::{Message, Port};
use rmi_values::{self as values, Cores};

const ROUNDS: usize = 60;
const TRIPS_PER_ROUND: usize = 2000;

#[derive(Args)]
#[command(after_help = "\
The last column is the median of each round's own ratio to the floor, which is one cache line each
way. It holds steady where the times drift.

Examples:
  rmi bench rtt
  rmi bench rtt --cores 0,8 --json")]
pub struct Options {
    /// Two or more CPUs, as 0x3, 0-1, 0,1 or [0,1] [default: all that are allowed]
    #[arg(long, value_name = "LIST", value_parser = values::cores)]
    cores: Option<Cores>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Serialize)]
pub struct Report {
    cores: Vec<usize>,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    queue: &'static str,
    p50_ns: u64,
    p99_ns: u64,
    /// The median, over the rounds, of this queue's median divided by the floor's.
    vs_floor: f64,
}

type Round = fn(&[usize]) -> Result<Histogram<u64>, Failure>;

/// The floor is first.
const QUEUES: [(&str, Round); 6] = [
    ("floor", round::<fabrics::Floor>),
    ("rmi", round::<fabrics::Rmi>),
    ("vyukov", round::<fabrics::Vyukov>),
    ("crossbeam-array", round::<fabrics::CrossbeamArray>),
    ("crossbeam-seg", round::<fabrics::CrossbeamSeg>),
    ("crossbeam-channel", round::<fabrics::CrossbeamChannel>),
];

pub fn run(options: &Options) -> Result<Report, Failure> {
    let cores = two_or_more_cores(options)?;
    let bar = super::progress_bar(ROUNDS as u64);
    let mut results = QUEUES.map(|_| (histogram(), Vec::new()));
    for _ in 0..ROUNDS {
        let mut floor = None;
        for ((_, round), (total, ratios)) in QUEUES.iter().zip(&mut results) {
            let trips = round(&cores)?;
            let median = trips.value_at_quantile(0.5).max(1) as f64;
            ratios.push(median / *floor.get_or_insert(median));
            *total += trips;
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    let rows = QUEUES.iter().zip(results);
    let rows = rows.map(|(&(queue, _), (total, mut ratios))| {
        ratios.sort_by(f64::total_cmp);
        Row {
            queue,
            p50_ns: total.value_at_quantile(0.5),
            p99_ns: total.value_at_quantile(0.99),
            vs_floor: ratios[ROUNDS / 2],
        }
    });
    let rows = rows.collect();
    Ok(Report { cores, rows })
}

fn two_or_more_cores(options: &Options) -> Result<Vec<usize>, Failure> {
    match &cores::checked(options.cores.as_ref())?[..] {
        [only] => Err(Failure::Usage(format!(
            "a round trip needs two or more cores, and there is only CPU {only}"
        ))),
        cores => Ok(cores.to_vec()),
    }
}

fn histogram() -> Histogram<u64> {
    Histogram::new(3).expect("three digits are supported")
}

fn round<P: Port>(cores: &[usize]) -> Result<Histogram<u64>, Failure> {
    let start = Barrier::new(cores.len());
    let unfinished = CachePadded::new(AtomicUsize::new(cores.len()));
    let on_core = |me: usize, port: P| {
        let pinned = pin_to(&cores[me..=me]);
        let mut port = CachePadded::new(port);
        let clock_ns = cost_of_the_clock();
        start.wait();
        let trips = exchange(&mut *port, me, cores.len(), &unfinished);
        pinned.map(|()| trips.into_iter().map(move |ns| ns.saturating_sub(clock_ns)))
    };
    std::thread::scope(|s| {
        let ports = P::connect(cores.len()).into_iter().enumerate();
        let threads = ports.map(|(me, port)| s.spawn(move || on_core(me, port)));
        let mut total = histogram();
        for thread in threads.collect::<Vec<_>>() {
            let trips = thread.join().expect("a round does not panic");
            let trips =
                trips.map_err(|e| Failure::Other(format!("could not pin a thread: {e}")))?;
            trips.for_each(|ns| total += ns);
        }
        Ok(total)
    })
}

/// Each trip's time includes one reading of the clock, which would flatter the slower queues.
fn cost_of_the_clock() -> u64 {
    let mut last = Instant::now();
    let gap = |_| {
        let before = std::mem::replace(&mut last, Instant::now());
        (last - before).as_nanos() as u64
    };
    (0..200).map(gap).min().unwrap_or(0)
}

/// One core's part of a round. Returns its trips' times in nanoseconds.
fn exchange(port: &mut impl Port, me: usize, cores: usize, unfinished: &AtomicUsize) -> Vec<u64> {
    let mut trips = vec![u64::MAX; TRIPS_PER_ROUND];
    let peers = (me + 1..cores).chain(0..me).cycle();
    let mut sent_at = Instant::now();
    for (trip, peer) in trips.iter_mut().zip(peers) {
        port.send(peer, Message::Request { from: me as u32 });
        while !serve(port) {}
        let before = std::mem::replace(&mut sent_at, Instant::now());
        *trip = (sent_at - before).as_nanos() as u64;
    }
    unfinished.fetch_sub(1, AcqRel);
    while unfinished.load(Acquire) > 0 {
        serve(port);
    }
    trips
}

/// Takes a message, answers it if it is a request, and says whether it was a reply.
#[inline(always)]
fn serve(port: &mut impl Port) -> bool {
    match port.poll() {
        Some(Message::Request { from }) => port.send(from as usize, Message::Reply),
        Some(Message::Reply) => return true,
        None => {}
    }
    false
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "All-to-all round trip on cores {:?}", self.cores)?;
        write!(f, "queue               p50 ns   p99 ns  x floor")?;
        self.rows.iter().try_for_each(|row| {
            let Row {
                queue,
                p50_ns,
                p99_ns,
                vs_floor,
            } = row;
            write!(f, "\n{queue:<17} {p50_ns:>8} {p99_ns:>8} {vs_floor:>8.2}")
        })
    }
}
