//! A simulated network: machines, their listeners, and the paths between them.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rmi_runtime::CancelToken;
use rmi_runtime::raw::simulation::{self, random_below};
use rmi_runtime::raw::waiting::{Wait, now};

use super::connection::{Bell, End, Path, Pipe, RETRY, Stream};
use super::lock;
use crate::deadline::check_cancellation;

/// From the range that is set aside for tests of networks. Machine 0 has this one.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const FIRST_FREE_PORT: u16 = 40_000;

/// From one machine to another.
type Direction = (usize, usize);

#[derive(Default)]
pub(super) struct Door {
    takes_only_loopback: bool,
    clients: Mutex<VecDeque<Stream>>,
    pub(super) bell: Bell,
}

/// Its machine accepts connections while this lives.
pub struct Listener {
    pub(super) door: Arc<Door>,
    /// With the port that it got.
    pub address: SocketAddr,
}

impl Listener {
    pub(super) fn try_accept(&self) -> Option<Stream> {
        lock(&self.door.clients).pop_front()
    }

    /// Parks until a client connects, and gives its address too.
    pub fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        loop {
            check_cancellation()?;
            if let Some(stream) = self.try_accept() {
                let client = stream.peer;
                return Ok((stream, client));
            }
            self.door
                .bell
                .wait(None, &Wait::new(&"a simulated listener"));
        }
    }
}

#[derive(Default)]
struct Machine {
    name: String,
    is_down: bool,
    ports_taken: u16,
    listeners: BTreeMap<u16, Weak<Door>>,
    /// The port that stands for each Unix socket's name.
    names: BTreeMap<Vec<u8>, u16>,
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
                .for_each(|pipe| pipe.finish(End::Reset)),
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

    /// Whether the caller's machine has the address.
    pub fn is_own(&self, address: IpAddr) -> bool {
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
    pub fn resolve(&self, text: &str) -> io::Result<SocketAddr> {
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

    /// Listens on the caller's machine.
    pub fn listen(&self, mut address: SocketAddr) -> io::Result<Listener> {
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
        let door = Arc::new(Door {
            takes_only_loopback: address.ip().is_loopback(),
            ..Door::default()
        });
        *entry = Arc::downgrade(&door);
        Ok(Listener { door, address })
    }

    /// The address that stands for a Unix socket's name on the caller's machine.
    pub(super) fn address_named(&self, name: &[u8]) -> SocketAddr {
        let machine = &mut self.machines.borrow_mut()[simulation::machine()];
        let port = machine
            .names
            .get(name)
            .copied()
            .unwrap_or_else(|| machine.free_port());
        machine.names.insert(name.to_vec(), port);
        (Ipv4Addr::LOCALHOST, port).into()
    }

    /// Parks.
    pub fn connect(&self, address: SocketAddr, deadline: Instant) -> io::Result<Stream> {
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
        let door = self.machines.borrow()[to]
            .listeners
            .get(&address.port())
            .and_then(Weak::upgrade);
        let door = door.filter(|it| address.ip().is_loopback() || !it.takes_only_loopback);
        let door = door.ok_or(ErrorKind::ConnectionRefused)?;
        let [ours, theirs] = self.join(to, address);
        lock(&door.clients).push_back(theirs);
        door.bell.ring();
        Ok(ours)
    }

    /// A connection from the caller's machine to `address`, which machine `to` has.
    pub(super) fn join(&self, to: usize, address: SocketAddr) -> [Stream; 2] {
        let from = simulation::machine();
        let paths = [self.path(from, to), self.path(to, from)];
        let [there, back] = Pipe::pair(paths, &self.blocked(to, address.port()));
        let mut machines = self.machines.borrow_mut();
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
        let theirs = Stream::new([Arc::clone(&back), Arc::clone(&there)], address, local);
        [Stream::new([there, back], local, address), theirs]
    }
}
