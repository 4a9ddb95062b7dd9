//! Small typed calls, and a stream of short messages, on the tcp transport. Each end is a process.

use std::time::{Duration, Instant};

use rmi::Runtime;
use rmi::rdma::{Node, NodeBuilder, Peer, Service, Transport};

// `benches/peers/go/main.go` has the same numbers.
const CALLERS: u64 = 64;
const TIME: Duration = Duration::from_secs(1);

const ADD: Service<(u64, u64), u64, String> = Service::new(1, "add");
/// Receives this many messages.
const DRAIN: Service<u64, (), String> = Service::new(2, "drain");
const STREAM: u16 = 1;
const MESSAGES: u64 = 320_000;

fn start(settings: NodeBuilder) -> (Node, Runtime) {
    let runtime = Runtime::builder().always_poll(true).build().unwrap();
    let node = settings.transport(Transport::Tcp).build(runtime.handle());
    (node.unwrap(), runtime)
}

/// Serves until it is killed.
pub fn serve(port: u16) -> ! {
    let (node, _runtime) = start(Node::builder().listen(format!("127.0.0.1:{port}")));
    node.provide(ADD, |(a, b), _| Ok(a + b)).unwrap();
    let drain = |count, call: &mut rmi::rdma::Context<'_>| {
        let received = (0..count).try_for_each(|_| call.peer().recv(STREAM).map(drop));
        received.map_err(|error| error.to_string())
    };
    node.provide(DRAIN, drain).unwrap();
    loop {
        std::thread::park();
    }
}

/// Runs `work` once to warm up, and returns the nanoseconds for each operation that a second run counts.
fn time_with(port: u16, work: impl Fn(&Peer) -> u64 + Send + Sync) -> f64 {
    let (node, runtime) = start(Node::builder());
    runtime.block_on(|| {
        let peer = node
            .connect_timeout(format!("127.0.0.1:{port}"), 10 * TIME)
            .unwrap();
        // The services are provided just after the node has started.
        while DRAIN.call(&peer, &0).is_err() {}
        work(&peer);
        let started = Instant::now();
        let operations = work(&peer);
        started.elapsed().as_nanos() as f64 / operations as f64
    })
}

pub fn calls(port: u16) -> f64 {
    time_with(port, |peer| {
        let end = Instant::now() + TIME;
        let caller = || {
            let numbers = (0..).take_while(|_| Instant::now() < end);
            numbers
                .inspect(|&it| assert_eq!(ADD.call(peer, &(it, 1)).unwrap(), it + 1))
                .count() as u64
        };
        rmi::scope(|s| {
            let callers = Vec::from_iter((0..CALLERS).map(|_| s.spawn(caller)));
            callers.into_iter().map(|it| it.join().unwrap()).sum()
        })
    })
}

/// Messages of 64 bytes from `senders` threads, until the last has been received.
pub fn stream(port: u16, senders: u64) -> f64 {
    time_with(port, |peer| {
        let each = MESSAGES / senders;
        let drained = DRAIN.with(&(each * senders)).start(peer);
        let send = || (0..each).for_each(|_| peer.send(STREAM, &[0; 64]).unwrap());
        rmi::scope(|s| (0..senders).for_each(|_| drop(s.spawn(send))));
        drained.wait().unwrap();
        each * senders
    })
}
