//! The queues that the round trip compares. Each gives every core one inbound queue.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use crossbeam_queue::{ArrayQueue, SegQueue};
use crossbeam_utils::CachePadded;
use rmi_runtime::raw::hosting::task_queue::{self, Consumer, Producer};

/// As large as the pointer that stands for a task.
#[derive(Clone, Copy, Debug)]
pub enum Message {
    Request { from: u32 },
    Reply,
}

/// One core's view of all the queues.
pub trait Port: Send + Sized {
    fn connect(cores: usize) -> Vec<Self>;
    fn send(&mut self, to: usize, message: Message);
    fn poll(&mut self) -> Option<Message>;
}

/// A core has at most one message from each of the others, and one reply.
fn capacity(cores: usize) -> usize {
    128.max(2 * cores)
}

/// One `Arc` of `shared` for each core.
fn share<T, P>(cores: usize, shared: Vec<T>, port: impl Fn(usize, Arc<[T]>) -> P) -> Vec<P> {
    let shared: Arc<[T]> = shared.into();
    (0..cores).map(|me| port(me, Arc::clone(&shared))).collect()
}

/// No queue at all: one cache line each way between two cores, which counts requests and replies.
pub struct Floor {
    me: usize,
    /// By receiver, then by sender.
    lines: Arc<[CachePadded<[AtomicU32; 2]>]>,
    /// By peer: the requests and replies sent to it, and those seen from it.
    counts: Vec<CachePadded<[[u32; 2]; 2]>>,
}

impl Port for Floor {
    fn connect(cores: usize) -> Vec<Self> {
        let lines = (0..cores * cores).map(|_| CachePadded::default()).collect();
        share(cores, lines, |me, lines| {
            let counts = vec![CachePadded::default(); cores];
            Self { me, lines, counts }
        })
    }

    #[inline(always)]
    fn send(&mut self, to: usize, message: Message) {
        let kind = usize::from(matches!(message, Message::Reply));
        let line = &self.lines[to * self.counts.len() + self.me];
        let sent = &mut self.counts[to][0][kind];
        *sent += 1;
        line[kind].store(*sent, Release);
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Message> {
        let lines = &self.lines[self.me * self.counts.len()..];
        for (from, (line, counts)) in lines.iter().zip(&mut self.counts).enumerate() {
            let seen = &mut counts[1];
            if let Some(kind) = (0..2).find(|&kind| line[kind].load(Acquire) != seen[kind]) {
                seen[kind] += 1;
                return Some([Message::Request { from: from as u32 }, Message::Reply][kind]);
            }
        }
        None
    }
}

/// The runtime's task queue.
pub struct Rmi {
    inbound: Consumer<Message>,
    outbound: Vec<Option<Producer<Message>>>,
}

impl Port for Rmi {
    fn connect(cores: usize) -> Vec<Self> {
        let queues = (0..cores).map(|_| task_queue::new(cores - 1));
        let (consumers, lanes): (Vec<_>, Vec<_>) = queues.map(|(c, lanes, _)| (c, lanes)).unzip();
        let ports = consumers.into_iter().zip(task_queue::deal(lanes));
        ports
            .map(|(inbound, outbound)| Self { inbound, outbound })
            .collect()
    }

    #[inline(always)]
    fn send(&mut self, to: usize, message: Message) {
        let lane = self.outbound[to].as_mut();
        lane.expect("another core").push(message);
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Message> {
        self.inbound.pop()
    }
}

/// Dmitry Vyukov's node-based MPSC queue, with indexes for pointers. A pop frees the node before
/// the one that it reads, and the next push uses that, so nothing is allocated.
pub struct Vyukov {
    nodes: Arc<[CachePadded<Node>]>,
    /// Each queue's newest node.
    newest: Arc<[CachePadded<AtomicUsize>]>,
    /// This core's last node read.
    oldest: usize,
    free: [usize; 2],
    free_count: usize,
}

struct Node {
    next: AtomicUsize,
    from: AtomicU32,
}

const NO_NODE: usize = usize::MAX;
const REPLY: u32 = u32::MAX;

impl Port for Vyukov {
    fn connect(cores: usize) -> Vec<Self> {
        let node = |_| Node {
            next: AtomicUsize::new(NO_NODE),
            from: AtomicU32::new(0),
        };
        let nodes: Arc<[_]> = (0..2 * cores).map(node).map(CachePadded::new).collect();
        let newest = (0..cores).map(AtomicUsize::new).map(CachePadded::new);
        share(cores, newest.collect(), |me, newest| Self {
            nodes: Arc::clone(&nodes),
            newest,
            oldest: me,
            free: [cores + me, NO_NODE],
            free_count: 1,
        })
    }

    #[inline(always)]
    fn send(&mut self, to: usize, message: Message) {
        self.free_count -= 1;
        let index = self.free[self.free_count];
        let from = match message {
            Message::Request { from } => from,
            Message::Reply => REPLY,
        };
        self.nodes[index].from.store(from, Relaxed);
        self.nodes[index].next.store(NO_NODE, Relaxed);
        let before = self.newest[to].swap(index, AcqRel);
        self.nodes[before].next.store(index, Release);
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Message> {
        let next = self.nodes[self.oldest].next.load(Acquire);
        let from = self.nodes.get(next)?.from.load(Relaxed);
        self.free[self.free_count] = std::mem::replace(&mut self.oldest, next);
        self.free_count += 1;
        Some(match from {
            REPLY => Message::Reply,
            from => Message::Request { from },
        })
    }
}

pub struct CrossbeamArray(usize, Arc<[ArrayQueue<Message>]>);

impl Port for CrossbeamArray {
    fn connect(cores: usize) -> Vec<Self> {
        let queues = (0..cores).map(|_| ArrayQueue::new(capacity(cores)));
        share(cores, queues.collect(), Self)
    }

    #[inline(always)]
    fn send(&mut self, to: usize, message: Message) {
        self.1[to].push(message).expect("there is room");
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Message> {
        self.1[self.0].pop()
    }
}

pub struct CrossbeamSeg(usize, Arc<[SegQueue<Message>]>);

impl Port for CrossbeamSeg {
    fn connect(cores: usize) -> Vec<Self> {
        share(cores, (0..cores).map(|_| SegQueue::new()).collect(), Self)
    }

    #[inline(always)]
    fn send(&mut self, to: usize, message: Message) {
        self.1[to].push(message);
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Message> {
        self.1[self.0].pop()
    }
}

type Channel = (
    crossbeam_channel::Sender<Message>,
    crossbeam_channel::Receiver<Message>,
);

pub struct CrossbeamChannel(usize, Arc<[Channel]>);

impl Port for CrossbeamChannel {
    fn connect(cores: usize) -> Vec<Self> {
        let channels = (0..cores).map(|_| crossbeam_channel::bounded(capacity(cores)));
        share(cores, channels.collect(), Self)
    }

    #[inline(always)]
    fn send(&mut self, to: usize, message: Message) {
        self.1[to].0.try_send(message).expect("there is room");
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Message> {
        self.1[self.0].1.try_recv().ok()
    }
}
