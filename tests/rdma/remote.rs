//! What a node in another process does for the tests.

use std::io::stdin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rmi::CancelToken;
use rmi::io::IoBuf;
use rmi::rdma::{Access, Call, Exposure, Node, Peer, RemoteBuf, Reply};
use rmi::sync::Mutex;
use serde::{Deserialize, Serialize};

use crate::rig::{LONG, SHORT, Setup, pattern};

const ORDERS: u16 = 1;
pub const ECHO: u16 = 2;
/// Answers with its reactor.
pub const WHERE: u16 = 3;
/// Echoes after `Order::Release`.
pub const HOLD: u16 = 4;
/// Messages of this tag are sent back.
pub const MIRROR: u16 = 5;

#[derive(Serialize, Deserialize)]
pub enum Order {
    Fail,
    Panic,
    Answer(usize),
    Release,
    /// How many `HOLD` handlers have started.
    CountHeld,
    Expose {
        len: usize,
        readable: bool,
        writable: bool,
    },
    /// Ends the latest exposure, and answers with its bytes.
    Revoke,
    Read(Vec<u8>),
    Fill(Vec<u8>, u8),
    /// Receives messages, and answers with the first four bytes of each.
    Take {
        tag: u16,
        count: usize,
    },
    /// Sends `pattern(len, index)` from each of `threads`, over all reactors.
    Give {
        tag: u16,
        threads: usize,
        len: usize,
    },
    /// Answers with the number of links.
    Connect(String),
    Storm(Vec<String>),
    /// Answers, and has a thread keep this reactor until `FreeReactor`.
    HoldReactor(usize),
    FreeReactor,
    /// Answers with the bytes that are allocated.
    Heap,
}

impl Order {
    pub fn start(&self, peer: &Peer) -> Call {
        peer.start_call(ORDERS, &serde_json::to_vec(self).unwrap())
    }

    #[track_caller]
    pub fn give(&self, peer: &Peer) -> Vec<u8> {
        self.start(peer).wait().unwrap().into_vec()
    }
}

/// Has 1,024 calls to each peer under way at once, from enough threads to fill a pool of 64.
pub fn storm(peers: &[Peer]) {
    let all_started = rmi::sync::Barrier::new(32);
    rmi::scope(|s| {
        for caller in 0..32u8 {
            let all_started = &all_started;
            s.spawn(move || {
                let start =
                    |peer: &Peer, index: u8| (peer.start_call(ECHO, &[caller, index]), index);
                let calls = Vec::from_iter(
                    peers
                        .iter()
                        .flat_map(|peer| (0..32).map(move |index| start(peer, index))),
                );
                all_started.wait();
                calls
                    .into_iter()
                    .for_each(|(call, index)| assert_eq!(*call.wait().unwrap(), [caller, index]));
            });
        }
        // These take whatever stacks are left, and wait for answers too.
        for index in 0..64 {
            s.spawn(move || {
                assert_eq!(*peers[index % peers.len()].call(ECHO, b"x").unwrap(), *b"x")
            });
        }
    });
}

#[derive(Default)]
struct State {
    released: CancelToken,
    held: AtomicUsize,
    is_reactor_free: Arc<AtomicBool>,
    exposures: Mutex<Vec<Exposure>>,
}

fn obey(node: &Node, state: &State, peer: &Peer, order: Order) -> Reply {
    let mut reply = Vec::new();
    match order {
        Order::Fail => return Err("the disk is on fire".into()),
        Order::Panic => std::panic::resume_unwind(Box::new("the handler fell over")),
        Order::Answer(len) => reply = pattern(len, 0),
        Order::Release => state.released.cancel(),
        Order::CountHeld => reply.push(state.held.load(SeqCst) as u8),
        Order::Expose {
            len,
            readable,
            writable,
        } => {
            let access = [Access::Write, Access::Read, Access::ReadWrite]
                [usize::from(readable) + usize::from(readable && writable)];
            let exposure = node.expose(IoBuf::from(&pattern(len, 0)[..]), access)?;
            reply = exposure.remote().to_bytes();
            state.exposures.lock().push(exposure);
        }
        Order::Revoke => reply = state.exposures.lock().pop().unwrap().revoke().to_vec(),
        Order::Read(remote) => {
            let remote = RemoteBuf::from_bytes(&remote)?;
            reply.resize(remote.len(), 0);
            peer.read(&remote, 0, &mut reply)?;
        }
        Order::Fill(remote, seed) => {
            let remote = RemoteBuf::from_bytes(&remote)?;
            peer.write(&remote, 0, &pattern(remote.len(), seed))?;
        }
        Order::Take { tag, count } => {
            for _ in 0..count {
                reply.extend(&peer.recv(tag)?[..4]);
            }
        }
        Order::Give { tag, threads, len } => rmi::scope(|s| {
            let reactors = rmi::Handle::current().reactors();
            (0..threads).for_each(|it| {
                drop(s.spawn_on(it % reactors, move || {
                    peer.send(tag, &pattern(len, it as u8)).unwrap()
                }))
            });
        }),
        Order::Connect(address) => {
            reply.push(node.connect_timeout(address, LONG)?.links().len() as u8)
        }
        Order::HoldReactor(reactor) => {
            let is_free = Arc::clone(&state.is_reactor_free);
            rmi::spawn_on(reactor, move || {
                rmi::sleep(20 * SHORT);
                while !is_free.load(SeqCst) {
                    std::thread::sleep(SHORT);
                }
            });
        }
        Order::FreeReactor => state.is_reactor_free.store(true, SeqCst),
        Order::Heap => reply.extend(crate::memory::ALLOCATOR.bytes().to_le_bytes()),
        Order::Storm(addresses) => storm(
            &addresses
                .iter()
                .map(|it| node.connect(it))
                .collect::<Result<Vec<_>, _>>()?,
        ),
    }
    Ok(reply)
}

fn offer(node: Node) {
    let (node, state) = (Arc::new(node), Arc::new(State::default()));
    let (own, held) = (Arc::clone(&node), Arc::clone(&state));
    node.serve(ORDERS, move |order| {
        obey(&own, &state, order.peer(), serde_json::from_slice(&order)?)
    })
    .unwrap();
    node.serve(ECHO, |request| Ok(request.into_vec())).unwrap();
    node.serve(WHERE, |_| Ok(vec![rmi::current_reactor().unwrap() as u8]))
        .unwrap();
    let hold = move |request: rmi::rdma::Message| {
        held.held.fetch_add(1, SeqCst);
        held.released.wait();
        Ok(request.into_vec())
    };
    node.serve(HOLD, hold).unwrap();
    let inbox = node.inbox(MIRROR);
    rmi::spawn(move || {
        loop {
            match inbox.recv() {
                Ok(message) => drop(message.peer().send(MIRROR, &message)),
                Err(error) if error.is_gap() => {}
                Err(_) => break,
            }
        }
    });
}

/// Serves until it is killed, or its parent is.
pub fn serve(setup: &Setup) -> ! {
    println!("remote has started");
    stdin().read_line(&mut String::new()).unwrap();
    let runtime = setup.runtime().build().unwrap();
    let addresses = Vec::from_iter((0..setup.nodes).map(|_| {
        let node = setup.builder('b').build(runtime.handle()).unwrap();
        let address = node.local_addrs()[0].to_string();
        runtime.block_on(|| offer(node));
        address
    }));
    println!("remote listens on {}", addresses.join(" "));
    drop(stdin().read_line(&mut String::new()));
    std::process::exit(0)
}
