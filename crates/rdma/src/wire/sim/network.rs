//! A simulated network: machines, the paths between them, and connections that behave as TCP's do.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rmi_runtime::CancelToken;
use rmi_runtime::raw::hosting::reactor_key;
use rmi_runtime::raw::simulation;
use rmi_runtime::raw::simulation::random_below;
use rmi_runtime::raw::waiting::now;
use rmi_sync::queue::{self, Receiver, Sender, select};

use crate::types::lock;

/// From the range that is set aside for tests of networks. Machine 0 has this one.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const FIRST_FREE_PORT: u16 = 40_000;

/// How often a thread that waits on a cut path looks again.
const RETRY: Duration = Duration::from_millis(20);

/// Under a limit on bandwidth, a connection sends pieces of this size or of this time, whichever is more.
/// It hands the next to its path when the last has nearly left, so that connections take turns.
const PIECE_BYTES: u64 = 1500;
const PIECE_TIME: Duration = Duration::from_micros(250);

/// From one machine to another.
type Direction = (usize, usize);

/// One direction between two machines.
struct Path {
    is_cut: bool,
    delay: RangeInclusive<Duration>,
    bytes_per_second: Option<u64>,
    /// When the last byte so far will have left.
    busy_until: Instant,
}

impl Default for Path {
    fn default() -> Self {
        Self {
            is_cut: false,
            delay: Duration::from_micros(5)..=Duration::from_micros(50),
            bytes_per_second: None,
            busy_until: now(),
        }
    }
}

impl Path {
    /// When bytes that are sent now arrive.
    fn arrival_of(&mut self, bytes: usize) -> Instant {
        let seconds = self
            .bytes_per_second
            .map_or(0.0, |rate| bytes as f64 / rate as f64);
        self.busy_until = self.busy_until.max(now()) + Duration::from_secs_f64(seconds);
        self.busy_until + self.draw_delay()
    }

    fn draw_delay(&self) -> Duration {
        let spread = self.delay.end().saturating_sub(*self.delay.start());
        *self.delay.start() + spread.mul_f64(random_below(1025) as f64 / 1024.0)
    }
}

/// One direction of a connection. Nothing is lost or reordered: a cut path holds it back.
struct Pipe {
    path: Arc<Mutex<Path>>,
    /// Whether the port that was dialed is blocked.
    is_blocked: Arc<AtomicBool>,
    /// The key of the reactor that polls it, once a link has it.
    reader: AtomicUsize,
    /// When its last byte so far will have left.
    sent_at: Mutex<Instant>,
    /// Each with when it arrives. An empty one is the end.
    chunks: Mutex<VecDeque<(Instant, Vec<u8>)>>,
    written: Sender<()>,
}

impl Pipe {
    fn push(&self, bytes: Vec<u8>) {
        let mut chunks = lock(&self.chunks);
        let due = lock(&self.path).arrival_of(bytes.len());
        *lock(&self.sent_at) = lock(&self.path).busy_until;
        let due = chunks.back().map_or(due, |last| last.0.max(due));
        chunks.push_back((due, bytes));
        simulation::poll_at(self.reader.load(Relaxed), due);
        let _ = self.written.try_send(());
    }

    /// Has its reader look again at whatever is on its way.
    fn announce(&self) {
        for (due, _) in &*lock(&self.chunks) {
            simulation::poll_at(self.reader.load(Relaxed), *due);
        }
    }

    /// Loses some of what is on its way, and ends. Nothing gets past an end.
    fn reset(&self) {
        let mut chunks = lock(&self.chunks);
        let kept = random_below(chunks.len() + 1);
        chunks.truncate(kept);
        if let Some((_, last)) = chunks.back_mut().filter(|it| !it.1.is_empty()) {
            last.truncate(1 + random_below(last.len()));
        }
        drop(chunks);
        self.push(Vec::new());
    }
}

/// One end of a connection.
pub(crate) struct Stream {
    outgoing: Arc<Pipe>,
    incoming: Arc<Pipe>,
    arrivals: Receiver<()>,
    pub(crate) local: SocketAddr,
}

impl Stream {
    pub(super) fn watch_from_this_reactor(&self) {
        self.incoming.reader.store(reactor_key(), Relaxed);
        self.incoming.announce();
    }

    pub(crate) fn send(&self, bytes: &[u8]) -> usize {
        if !bytes.is_empty() {
            self.outgoing.push(bytes.to_vec());
        }
        bytes.len()
    }

    /// Takes what the path has room for, and has the caller's reactor poll again when there is more.
    pub(crate) fn send_some(&self, bytes: &[u8]) -> usize {
        let (pipe, mut taken) = (&self.outgoing, 0);
        let Some(rate) = lock(&pipe.path).bytes_per_second else {
            return self.send(bytes);
        };
        let piece = PIECE_BYTES.max((rate as f64 * PIECE_TIME.as_secs_f64()) as u64);
        for piece in bytes.chunks(piece as usize) {
            let is_held = lock(&pipe.path).is_cut || pipe.is_blocked.load(Relaxed);
            let room_at = match is_held {
                true => now() + RETRY,
                false => *lock(&pipe.sent_at) - PIECE_TIME,
            };
            if room_at > now() {
                simulation::poll_at(reactor_key(), room_at);
                break;
            }
            taken += self.send(piece);
        }
        taken
    }

    /// 0 at the end. The error is when to try again, if that is known.
    pub(crate) fn try_recv(&self, into: &mut [u8]) -> Result<usize, Option<Instant>> {
        let mut chunks = lock(&self.incoming.chunks);
        let (due, bytes) = chunks.front_mut().ok_or(None)?;
        if lock(&self.incoming.path).is_cut || self.incoming.is_blocked.load(Relaxed) {
            return Err(Some(now() + RETRY));
        } else if *due > now() {
            return Err(Some(*due));
        }
        let count = into.len().min(bytes.len());
        into[..count].copy_from_slice(bytes.drain(..count).as_slice());
        if count > 0 && bytes.is_empty() {
            chunks.pop_front();
        }
        Ok(count)
    }

    /// Parks.
    pub(crate) fn recv(&self, into: &mut [u8], deadline: Instant) -> io::Result<usize> {
        let token = CancelToken::current();
        loop {
            let retry_at = match self.try_recv(into) {
                _ if token.is_cancelled() => return Err(rmi_runtime::Error::Cancelled.into()),
                Ok(count) => return Ok(count),
                Err(_) if deadline <= now() => return Err(ErrorKind::TimedOut.into()),
                Err(retry_at) => retry_at.map_or(deadline, |at| at.min(deadline)),
            };
            select! {
                recv(self.arrivals) -> _ => {}
                recv(token) -> () => {}
                default(retry_at.saturating_duration_since(now())) => {}
            }
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.outgoing.push(Vec::new());
    }
}

pub(crate) struct Listener {
    clients: Receiver<(Stream, SocketAddr)>,
    /// The network's entry is good while this lives.
    _door: Arc<Sender<(Stream, SocketAddr)>>,
    pub(crate) address: SocketAddr,
}

impl Listener {
    pub(crate) fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        select! {
            recv(self.clients) -> client => client.map_err(io::Error::other),
            recv(CancelToken::current()) -> () => Err(rmi_runtime::Error::Cancelled.into()),
        }
    }
}

#[derive(Default)]
struct Machine {
    name: String,
    is_down: bool,
    ports_taken: u16,
    listeners: BTreeMap<u16, Weak<Sender<(Stream, SocketAddr)>>>,
    /// By port.
    blocked: BTreeMap<u16, Arc<AtomicBool>>,
    /// Its connections: the other machine, the way there, and the way back.
    connections: Vec<(usize, Weak<Pipe>, Weak<Pipe>)>,
}

impl Machine {
    fn free_port(&mut self) -> u16 {
        self.ports_taken = (self.ports_taken + 1) % (u16::MAX - FIRST_FREE_PORT);
        FIRST_FREE_PORT + self.ports_taken
    }
}

/// The network of the caller's simulation. Machines are numbered from 0, which is the main one.
pub struct Network {
    machines: RefCell<Vec<Machine>>,
    paths: RefCell<BTreeMap<Direction, Arc<Mutex<Path>>>>,
}

impl Default for Network {
    fn default() -> Self {
        let network = Self {
            machines: RefCell::default(),
            paths: RefCell::default(),
        };
        network.add_machine("main");
        network
    }
}

impl Network {
    /// `None` outside a simulation.
    pub fn get() -> Option<Rc<Self>> {
        simulation::local()
    }

    /// Its number, unless the name is taken.
    pub fn add_machine(&self, name: &str) -> Option<usize> {
        let mut machines = self.machines.borrow_mut();
        machines.iter().all(|it| it.name != name).then(|| {
            machines.push(Machine {
                name: name.to_owned(),
                ..Machine::default()
            });
            machines.len() - 1
        })
    }

    /// A machine's name.
    pub fn name_of(&self, machine: usize) -> String {
        self.machines.borrow()[machine].name.clone()
    }

    /// A machine's address.
    pub fn address_of(machine: usize) -> IpAddr {
        Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + machine as u32).into()
    }

    /// A machine that goes down falls silent. When it comes back, its old connections end.
    pub fn set_down(&self, machine: usize, is_down: bool) {
        let machine = &mut self.machines.borrow_mut()[machine];
        match (std::mem::replace(&mut machine.is_down, is_down), is_down) {
            (_, true) => machine.listeners.clear(),
            (true, false) => machine
                .connections
                .drain(..)
                .filter_map(|it| it.1.upgrade())
                .for_each(|pipe| pipe.push(Vec::new())),
            (false, false) => {}
        }
    }

    /// Cuts or heals one direction.
    pub fn set_cut(&self, from: usize, to: usize, is_cut: bool) {
        lock(&self.path(from, to)).is_cut = is_cut;
        self.announce(from);
    }

    /// Holds back, or lets go, the connections to one port of a machine.
    pub fn set_blocked(&self, machine: usize, port: u16, is_blocked: bool) {
        self.blocked(machine, port).store(is_blocked, Relaxed);
        self.announce(machine);
    }

    /// Resets one of the connections between two machines, and says whether there was any.
    pub fn reset_one(&self, machine: usize, other: usize) -> bool {
        let machines = self.machines.borrow();
        let between = machines[machine]
            .connections
            .iter()
            .filter(|it| it.0 == other);
        let open =
            Vec::from_iter(between.filter_map(|it| Some([it.1.upgrade()?, it.2.upgrade()?])));
        let chosen = (!open.is_empty()).then(|| &open[random_below(open.len())]);
        chosen
            .inspect(|pipes| pipes.iter().for_each(|pipe| pipe.reset()))
            .is_some()
    }

    fn announce(&self, machine: usize) {
        let machines = self.machines.borrow();
        let pipes = machines[machine]
            .connections
            .iter()
            .flat_map(|it| [&it.1, &it.2]);
        pipes
            .filter_map(Weak::upgrade)
            .for_each(|pipe| pipe.announce());
    }

    fn blocked(&self, machine: usize, port: u16) -> Arc<AtomicBool> {
        Arc::clone(
            self.machines.borrow_mut()[machine]
                .blocked
                .entry(port)
                .or_default(),
        )
    }

    pub(crate) fn is_own(&self, address: IpAddr) -> bool {
        self.machine_at(address) == Some(simulation::machine())
    }

    /// Sets the delay of one direction.
    pub fn set_delay(&self, from: usize, to: usize, delay: RangeInclusive<Duration>) {
        lock(&self.path(from, to)).delay = delay;
    }

    /// Sets the bandwidth of one direction.
    pub fn set_bandwidth(&self, from: usize, to: usize, bytes_per_second: Option<u64>) {
        lock(&self.path(from, to)).bytes_per_second = bytes_per_second;
    }

    fn path(&self, from: usize, to: usize) -> Arc<Mutex<Path>> {
        Arc::clone(self.paths.borrow_mut().entry((from, to)).or_default())
    }

    fn machine_at(&self, address: IpAddr) -> Option<usize> {
        let is_own = address.is_loopback() || address.is_unspecified();
        let find = || (0..self.machines.borrow().len()).find(|&it| Self::address_of(it) == address);
        is_own.then(simulation::machine).or_else(find)
    }

    /// A host is an address, or a machine's name.
    pub(crate) fn resolve(&self, text: &str) -> io::Result<SocketAddr> {
        text.parse().or_else(|_| {
            let parts = text
                .rsplit_once(':')
                .and_then(|(host, port)| Some((host, port.parse().ok()?)));
            let (host, port) = parts
                .ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, "invalid socket address"))?;
            let named = self
                .machines
                .borrow()
                .iter()
                .position(|it| it.name == host)
                .map(Self::address_of);
            let address = named.or((host == "localhost").then_some(Ipv4Addr::LOCALHOST.into()));
            let unknown = || io::Error::other(format!("the simulation has no machine `{host}`"));
            Ok(SocketAddr::new(address.ok_or_else(unknown)?, port))
        })
    }

    pub(crate) fn listen(&self, mut address: SocketAddr) -> io::Result<Listener> {
        let own = self
            .machine_at(address.ip())
            .filter(|&it| it == simulation::machine());
        let machine = &mut self.machines.borrow_mut()[own.ok_or(ErrorKind::AddrNotAvailable)?];
        if address.port() == 0 {
            address.set_port(machine.free_port());
        }
        let entry = machine.listeners.entry(address.port()).or_default();
        if entry.strong_count() > 0 {
            return Err(ErrorKind::AddrInUse.into());
        }
        let (door, clients) = queue::unbounded();
        let _door = Arc::new(door);
        *entry = Arc::downgrade(&_door);
        Ok(Listener {
            clients,
            _door,
            address,
        })
    }

    /// Parks.
    pub(crate) fn connect(&self, address: SocketAddr, deadline: Instant) -> io::Result<Stream> {
        let (from, token) = (simulation::machine(), CancelToken::current());
        let to = self
            .machine_at(address.ip())
            .ok_or(ErrorKind::HostUnreachable)?;
        let paths = [self.path(from, to), self.path(to, from)];
        let is_blocked = self.blocked(to, address.port());
        let mut pause = paths.iter().map(|path| lock(path).draw_delay()).sum();
        loop {
            if token.wait_deadline(deadline.min(now() + pause)) {
                return Err(rmi_runtime::Error::Cancelled.into());
            } else if deadline <= now() {
                return Err(ErrorKind::TimedOut.into());
            } else if !self.machines.borrow()[to].is_down
                && !is_blocked.load(Relaxed)
                && paths.iter().all(|path| !lock(path).is_cut)
            {
                break;
            }
            pause = RETRY;
        }
        let mut machines = self.machines.borrow_mut();
        let door = machines[to]
            .listeners
            .get(&address.port())
            .and_then(Weak::upgrade);
        let door = door.ok_or(ErrorKind::ConnectionRefused)?;
        let [(there, arrivals_there), (back, arrivals)] = paths.map(|path| {
            let ((written, arrivals), chunks) = (queue::bounded(1), Mutex::default());
            (
                Arc::new(Pipe {
                    path,
                    is_blocked: Arc::clone(&is_blocked),
                    reader: AtomicUsize::new(0),
                    sent_at: Mutex::new(now()),
                    chunks,
                    written,
                }),
                arrivals,
            )
        });
        for (machine, other, out, into) in [(from, to, &there, &back), (to, from, &back, &there)] {
            let connections = &mut machines[machine].connections;
            connections.retain(|it| it.1.strong_count() > 0);
            connections.push((other, Arc::downgrade(out), Arc::downgrade(into)));
        }
        let source = if address.ip().is_loopback() {
            address.ip()
        } else {
            Self::address_of(from)
        };
        let local = SocketAddr::new(source, machines[from].free_port());
        let theirs = Stream {
            outgoing: Arc::clone(&back),
            incoming: Arc::clone(&there),
            arrivals: arrivals_there,
            local: address,
        };
        drop(door.try_send((theirs, local)));
        Ok(Stream {
            outgoing: there,
            incoming: back,
            arrivals,
            local,
        })
    }
}
