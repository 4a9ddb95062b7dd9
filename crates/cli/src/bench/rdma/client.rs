//! The measuring end.

use std::fmt;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use hdrhistogram::Histogram;
use rmi::Handle;
use rmi::io::IoBuf;
use rmi::rdma::{Access, Node, Peer, RemoteBuf, Result, Transport};
use rmi_rdma::raw::SharedLink;
use serde::Serialize;

use super::Options;
use super::server::BEGIN;
use crate::bench::progress_bar;

/// The designs take turns this often within each figure.
const ROUNDS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
pub enum Work {
    /// 64 bytes there and back; the figure is half of that
    #[serde(rename = "message")]
    Message,
    #[serde(rename = "read-512")]
    #[value(name = "read-512")]
    Read512,
    #[serde(rename = "write-512")]
    #[value(name = "write-512")]
    Write512,
    #[serde(rename = "read-8k")]
    #[value(name = "read-8k")]
    Read8k,
    #[serde(rename = "write-8k")]
    #[value(name = "write-8k")]
    Write8k,
}

impl Work {
    fn shape(self) -> (Option<Access>, usize) {
        match self {
            Self::Message => (None, 64),
            Self::Read512 => (Some(Access::Read), 512),
            Self::Write512 => (Some(Access::Write), 512),
            Self::Read8k => (Some(Access::Read), 8192),
            Self::Write8k => (Some(Access::Write), 8192),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Links {
    /// A queue pair for each core
    Dedicated,
    /// One queue pair under a lock
    Shared,
}

#[derive(Serialize)]
pub struct Report {
    transport: Transport,
    cores: Vec<usize>,
    peer_reactors: usize,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    work: Work,
    pairs: u8,
    links: Links,
    p50_us: f64,
    p99_us: f64,
    operations: u64,
}

struct Run<'a> {
    peer: &'a Peer,
    shared: Option<SharedLink>,
    remote: RemoteBuf,
    work: Work,
}

fn histogram() -> Histogram<u64> {
    Histogram::new(3).expect("three digits are allowed")
}

impl Run<'_> {
    fn once(&self, pair: u8, buffer: &mut IoBuf) -> Result<()> {
        let (peer, tag) = (self.peer, pair.into());
        match (&self.shared, self.work.shape().0) {
            (None, None) => peer
                .send(tag, &*buffer)
                .and_then(|()| peer.recv(tag))
                .map(drop),
            (None, Some(Access::Read)) => peer.read(&self.remote, 0, buffer),
            (None, Some(_)) => peer.write(&self.remote, 0, &*buffer),
            (Some(link), None) => link
                .send(pair, buffer)
                .and_then(|()| link.recv(pair))
                .map(drop),
            (Some(link), Some(access)) => link
                .transfer(&self.remote, access, std::mem::take(buffer))
                .map(|back| *buffer = back),
        }
    }

    /// One pair's times, in nanoseconds.
    fn repeat(&self, pair: u8, time: Duration) -> Result<Histogram<u64>> {
        let (mut times, mut buffer) = (histogram(), IoBuf::new(self.work.shape().1));
        self.once(pair, &mut buffer)?;
        let started = Instant::now();
        let mut last = started;
        while last - started < time {
            self.once(pair, &mut buffer)?;
            let before = std::mem::replace(&mut last, Instant::now());
            times
                .record((last - before).as_nanos() as u64)
                .expect("the histogram grows");
        }
        Ok(times)
    }

    fn on_all_pairs(&self, pairs: u8, time: Duration, total: &mut Histogram<u64>) -> Result<()> {
        let reactors = Handle::current().reactors();
        rmi::scope(|s| {
            let start = |pair| {
                s.spawn_on(usize::from(pair) % reactors, move || {
                    self.repeat(pair, time)
                })
            };
            for thread in Vec::from_iter((0..pairs).map(start)) {
                *total += thread.join().expect("a pair does not panic")?;
            }
            Ok(())
        })
    }
}

pub fn measure(node: &Node, address: &str, options: &Options) -> Result<Report> {
    let peer = node.connect(address)?;
    // The passive end serves one client at a time, and this claims it.
    peer.call(BEGIN, &[0, 0])?;
    let works = if options.work.is_empty() {
        Work::value_variants()
    } else {
        &options.work
    };
    let (mut rows, progress) = (
        Vec::new(),
        progress_bar((works.len() * options.pairs.len()) as u64),
    );
    for (&work, &pairs) in works
        .iter()
        .flat_map(|work| options.pairs.iter().map(move |pairs| (work, pairs)))
    {
        let mut times = vec![histogram(); options.links.len()];
        for _ in 0..ROUNDS {
            for (&links, total) in options.links.iter().zip(&mut times) {
                let shared = (links == Links::Shared)
                    .then(|| SharedLink::connect(node, address))
                    .transpose()?;
                let echoes = if work == Work::Message { pairs } else { 0 };
                let remote =
                    RemoteBuf::from_bytes(&peer.call(BEGIN, &[echoes, shared.is_some().into()])?)?;
                let run = Run {
                    peer: &peer,
                    shared,
                    remote,
                    work,
                };
                let result = run.on_all_pairs(pairs, options.time / ROUNDS, total);
                run.shared.iter().for_each(SharedLink::close);
                result.and_then(|()| peer.call(BEGIN, &[0, 0]))?;
            }
        }
        let legs = if work == Work::Message { 2.0 } else { 1.0 };
        rows.extend(options.links.iter().zip(times).map(|(&links, times)| {
            let [p50_us, p99_us] =
                [0.5, 0.99].map(|it| times.value_at_quantile(it) as f64 / 1e3 / legs);
            Row {
                work,
                pairs,
                links,
                p50_us,
                p99_us,
                operations: times.len(),
            }
        }));
        progress.inc(1);
    }
    progress.finish_and_clear();
    Ok(Report {
        transport: node.transport(),
        cores: Handle::current().cores().to_vec(),
        peer_reactors: peer.reactors(),
        rows,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn name(value: impl ValueEnum) -> String {
            value
                .to_possible_value()
                .map_or_else(String::new, |it| it.get_name().to_owned())
        }
        writeln!(
            f,
            "{}, with reactors: {} here and {} there",
            self.transport,
            self.cores.len(),
            self.peer_reactors
        )?;
        write!(
            f,
            "{:<10}{:>6}  {:<10}{:>11}{:>11}",
            "work", "pairs", "links", "p50 µs", "p99 µs"
        )?;
        for Row {
            work,
            pairs,
            links,
            p50_us,
            p99_us,
            ..
        } in &self.rows
        {
            write!(
                f,
                "\n{:<10}{pairs:>6}  {:<10}{p50_us:>11.2}{p99_us:>11.2}",
                name(*work),
                name(*links)
            )?;
        }
        Ok(())
    }
}
