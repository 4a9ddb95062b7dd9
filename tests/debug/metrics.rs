//! A program's own metrics, those of its disks and peers, the endpoint, and what dumps say of requests.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rmi::Handle;
use rmi::block::{
    self, BlockDevice, ErrorKind, Fault, FaultyDevice, Info, MemoryDevice, Operation, WriteOptions,
};
use rmi::io::{Bufs, BufsMut};
use rmi::metrics::{Endpoint, Histogram, Metric, RequestStats};
use rmi::nbd::{Listener, Server};
use rmi::rdma::{Node, Service};
use rmi::sync::{IVar, Mutex, RangeLock};
use rmi_testkit::nbd::Client;

use crate::dumps::{dump_when, hold_the_core};
use crate::support::*;

const ECHO: Service<u8, u8, String> = Service::new(1, "echo");

fn row(rows: Vec<RequestStats>, name: &str, operation: &str) -> RequestStats {
    let found = rows
        .iter()
        .find(|it| it.name == name && it.operation == operation);
    found.unwrap_or_else(|| panic!("{rows:?}")).clone()
}

fn totals(it: &RequestStats) -> [u64; 4] {
    [it.requests, it.errors, it.bytes, it.in_flight]
}

/// Its writes wait for the lock.
struct Gated(FaultyDevice<MemoryDevice>, Mutex<()>);

impl BlockDevice for Gated {
    fn info(&self) -> Info {
        self.0.info()
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> block::Result<()> {
        self.0.read(offset, into)
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> block::Result<()> {
        drop(self.1.lock());
        self.0.write(offset, from, options)
    }

    fn flush(&self) -> block::Result<()> {
        self.0.flush()
    }
}

fn export(name: &str) -> (Server, Arc<Gated>) {
    let device = FaultyDevice::new(MemoryDevice::new(1 << 20, 512).unwrap(), 0);
    let device = Arc::new(Gated(device, Mutex::new(())));
    let server = Server::builder().export(name, Arc::clone(&device));
    (
        server
            .start(Listener::bind("127.0.0.1:0").unwrap())
            .unwrap(),
        device,
    )
}

fn node(name: &str) -> Node {
    let builder = Node::builder().name(name).listen("127.0.0.1:0");
    builder.build(&Handle::current()).unwrap()
}

fn ask(endpoint: &Endpoint, request: &[u8]) -> String {
    let (mut client, mut reply) = (
        rmi::net::TcpStream::connect(endpoint.local_addr()).unwrap(),
        String::new(),
    );
    client.write_all(request).unwrap();
    client.read_to_string(&mut reply).unwrap();
    reply
}

#[test]
fn own_metrics_add_up_over_reactors_and_os_threads() {
    run(2, || {
        let runtime = &Handle::current();
        let hits = || Metric::new("hits_total", "Hits.").label("volume", "a");
        let (counter, same) = (
            hits().counter(runtime).unwrap(),
            hits().label("empty", "").counter(runtime).unwrap(),
        );
        let depth = Metric::new("depth", "Depth.").gauge(runtime).unwrap();
        let sizes = Metric::new("size_bytes", "Sizes.")
            .histogram(runtime, &[1.0, 2.0])
            .unwrap();
        depth.set(5);
        let work = || {
            for _ in 0..100_000 {
                counter.increment();
                depth.add(-1);
                sizes.observe(2.0);
            }
        };
        let other = builder(1).build().unwrap();
        std::thread::scope(|outside| {
            outside.spawn(work);
            outside.spawn(|| other.block_on(work));
            rmi::scope(|s| (0..2).for_each(|reactor| drop(s.spawn_on(reactor, work))));
        });
        [f64::NAN, f64::INFINITY, 1.0]
            .into_iter()
            .for_each(|it| sizes.observe(it));
        assert_eq!((same.get(), depth.get()), (400_000, -399_995));
        assert_eq!(
            (sizes.get().counts, sizes.get().sum),
            (vec![1, 400_000, 2], 800_001.0)
        );
        depth.set(7);
        assert_mentions(
            runtime.stats().to_prometheus(),
            &[
                "\nhits_total{volume=\"a\"} 400000\n",
                "\ndepth 7\n",
                "size_bytes_bucket{le=\"2\"} 400001\n",
            ],
        );
        drop((counter, same, depth, sizes));
        assert!(runtime.stats().metrics.is_empty());
    });
}

#[test]
fn a_metric_that_prometheus_would_refuse_is_explained() {
    run(1, || {
        let (runtime, new) = (&Handle::current(), |name: &str| Metric::new(name, "Help."));
        let _taken = new("taken").label("a", 1).gauge(runtime).unwrap();
        for (metric, cause) in [
            (new(""), "starts with a letter"),
            (new("two words"), "starts with a letter"),
            (new("rmi_threads"), "runtime's own"),
            (new("depth_total"), "ends in `_total`"),
            (new("depth_count"), "histogram"),
            (new("depth").label("le", 1), "label `le`"),
            (new("depth").label("a-b", 1), "label `a-b`"),
            (Metric::new("depth", " "), "help is empty"),
            (Metric::new("taken", "Other help."), "in use"),
        ] {
            assert_mentions(metric.gauge(runtime).unwrap_err(), &[cause]);
        }
        assert_mentions(
            new("hits").counter(runtime).unwrap_err(),
            &["`hits`", "_total"],
        );
        assert_mentions(
            new("taken").histogram(runtime, &[1.0]).unwrap_err(),
            &["in use"],
        );
        for bounds in [&[][..], &[2.0, 1.0], &[1.0, 1.0], &[f64::INFINITY]] {
            assert_mentions(
                new("sizes").histogram(runtime, bounds).unwrap_err(),
                &["rising"],
            );
        }
    });
}

#[test]
fn an_export_counts_and_times_its_requests_and_a_dump_names_them() {
    run(2, || {
        let (server, device) = export("home");
        let Gated(device, gate) = &*device;
        let disk = |operation| row(Handle::current().stats().disks, "home", operation);
        device.inject(Fault::error(ErrorKind::Io).on([Operation::Read]).times(1));
        device.inject(Fault::delay(Duration::from_millis(20)).on([Operation::Read]));
        let held = gate.lock();
        let uri = server.uri("");
        let client = rmi::spawn_blocking(move || {
            let mut client = Client::greet(&uri).go("home");
            let reads = [0; 3].map(|_| client.read(0, 1024).is_ok());
            (reads, client.write(8192, &[1; 4096]))
        });
        let doing = "a write of 4096 bytes at 8192 on the NBD disk \"home\"";
        let dump = dump_when(|dump| dump.threads.iter().any(|it| it.doing == [doing]));
        assert_mentions(dump, &[&format!("\n  in {doing}\n")]);
        assert_eq!(
            (totals(&disk("read")), totals(&disk("write"))),
            ([3, 1, 2048, 0], [0, 0, 0, 1])
        );
        let latency = disk("read").latency;
        let slow = latency.bounds.partition_point(|bound| *bound < 0.02);
        assert!(
            latency.count() == 3
                && latency.counts[slow..].iter().sum::<u64>() >= 2
                && latency.sum >= 0.04
        );
        drop(held);
        assert_eq!(client.join().unwrap(), ([false, true, true], 0));
        assert_eq!(totals(&disk("write")), [1, 0, 4096, 0]);
        server.shutdown(Duration::from_secs(10)).unwrap();
        yield_until(|| Handle::current().stats().disks.is_empty());
    });
}

#[test]
fn a_peer_counts_calls_on_both_sides_and_a_dump_names_the_method() {
    run(2, || {
        let (east, west, go) = (node("east"), node("west"), Arc::new(IVar::new()));
        let (held, gate) = (Arc::new(RangeLock::new()), Arc::clone(&go));
        let lock = Arc::clone(&held);
        let echo = move |byte, _: &mut rmi::rdma::Context<'_>| {
            Ok((drop(lock.write(10..20)), gate.read(), byte).2)
        };
        west.provide(ECHO, echo).unwrap();
        let (peer, guard) = (east.peer(west.local_addrs()[0]).unwrap(), held.read(0..100));
        let of = |name, operation| totals(&row(Handle::current().stats().peers, name, operation));
        rmi::scope(|s| {
            s.spawn(|| assert_eq!(ECHO.call(&peer, &7).unwrap(), 7));
            let handler = [
                "a wait for the range 10..=19",
                "the handler of `echo`, called by the peer east",
            ];
            let call = ["a call of `echo` on the peer west"];
            dump_when(|dump| {
                [&handler[..], &call]
                    .iter()
                    .all(|doing| dump.threads.iter().any(|it| it.doing == *doing))
            });
            assert_eq!(
                [of("west", "call"), of("east", "handle")],
                [[0, 0, 0, 1]; 2]
            );
            drop((guard, go.write(())));
        });
        assert!(peer.call(9, b"nobody").is_err());
        peer.send(3, b"12345").unwrap();
        let [requests, errors, bytes, in_flight] = of("west", "call");
        assert_eq!(
            ([requests, errors, in_flight], bytes),
            ([2, 1, 0], of("east", "handle")[2])
        );
        assert_eq!(of("west", "send"), [1, 0, 5, 0]);
        let dump = Handle::current().dump().unwrap();
        assert!(dump.threads.iter().all(|it| it.doing.is_empty()), "{dump}");
    });
}

#[test]
fn fast_requests_are_all_counted_and_a_sample_stands_for_their_times() {
    use rmi_runtime::raw::hosting::{Party, Requests};
    run(1, || {
        let requests = Requests::new(&Handle::current(), Party::Disk, "test", "fast", &["read"]);
        (0..100_000).for_each(|_| requests.begin(0).succeed(2));
        let stats = row(Handle::current().stats().disks, "fast", "read");
        assert_eq!(totals(&stats), [100_000, 0, 200_000, 0]);
        assert!(
            (99_900..=100_000).contains(&stats.latency.count()),
            "{stats:?}"
        );
    });
}

#[test]
fn the_endpoint_answers_while_a_reactor_is_stuck_and_outlasts_bad_clients() {
    run_with(builder(2).stall_limit(None), || {
        let (runtime, is_held) = (&Handle::current(), &AtomicBool::new(true));
        let endpoint = Endpoint::start(runtime, 0).unwrap();
        let address = endpoint.local_addr();
        assert!(address.ip().is_loopback());
        let _mute = rmi::net::TcpStream::connect(address).unwrap();
        rmi::scope(|s| {
            s.spawn_on(1, || hold_the_core(is_held));
            let reply = ask(
                &endpoint,
                b"GET /metrics?x=1 HTTP/1.1\r\nHost: here\r\n\r\n",
            );
            is_held.store(false, SeqCst);
            assert_mentions(
                reply,
                &["200 OK", "version=0.0.4", "\nrmi_pool_threads 16384\n"],
            );
        });
        assert!(ask(&endpoint, b"HEAD /metrics HTTP/1.0\n\n").ends_with("\r\n\r\n"));
        assert_mentions(
            ask(&endpoint, b"GET / HTTP/1.1\r\n\r\n"),
            &["404", "/metrics"],
        );
        assert_mentions(ask(&endpoint, b"PUT /metrics HTTP/1.1\r\n\r\n"), &["405"]);
        assert_mentions(ask(&endpoint, b"\x16\x03\x01"), &["400"]);
        assert_mentions(ask(&endpoint, &[b'A'; 16 << 10]), &["400", "16 KiB"]);
        assert_mentions(
            Endpoint::start(runtime, address).unwrap_err(),
            &["metrics", "in use"],
        );
        for malformed in [
            "",
            "localhost",
            ":9100",
            "99999",
            "unix:/tmp/socket",
            "http://localhost:9100",
        ] {
            assert_mentions(
                Endpoint::start(runtime, malformed).unwrap_err(),
                &["HOST:PORT"],
            );
        }
        drop(endpoint);
        assert!(Endpoint::start(runtime, address).is_ok());
    });
}

#[test]
#[ignore = "needs promtool"]
fn needs_tools_promtool_accepts_every_kind_of_metric_with_any_text() {
    run(2, || {
        let (runtime, text) = (&Handle::current(), "a\"} 1\nx\\ \u{1b}é");
        let _exports = [export(text), export(text), export("")];
        let (east, west) = (node("east"), node("west"));
        east.peer(west.local_addrs()[0])
            .unwrap()
            .send(1, b"x")
            .unwrap();
        let new = |name: &str| Metric::new(name, text).label("volume", text);
        let _counters = [new("hits_total"), new("hits_total").label("more", 1)]
            .map(|it| it.counter(runtime).unwrap());
        let _gauge = new("depth").gauge(runtime).unwrap();
        let times = new("wait_seconds")
            .histogram(runtime, Histogram::SECONDS)
            .unwrap();
        times.observe_duration(Duration::from_millis(3));
        let reply = ask(
            &Endpoint::start(runtime, 0).unwrap(),
            b"GET /metrics HTTP/1.1\r\n\r\n",
        );
        let body = reply.split_once("\r\n\r\n").unwrap().1.to_owned();
        assert_mentions(
            &body,
            &[
                "rmi_disk_latency_seconds_bucket{",
                "rmi_peer_bytes_total{peer=\"west\"",
                "wait_seconds_sum",
            ],
        );
        let series = Vec::from_iter(
            body.lines()
                .filter_map(|line| Some(line.rsplit_once(' ')?.0)),
        );
        assert_eq!(
            std::collections::HashSet::<&&str>::from_iter(&series).len(),
            series.len()
        );
        let check = move || {
            let mut command = Command::new("promtool");
            command
                .args(["check", "metrics"])
                .stdin(Stdio::piped())
                .stderr(Stdio::piped());
            let mut child = command.spawn().unwrap();
            child
                .stdin
                .take()
                .unwrap()
                .write_all(body.as_bytes())
                .unwrap();
            child.wait_with_output().unwrap()
        };
        let output = rmi::spawn_blocking(check).join().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    });
}
