//! Connecting, and the thread that keeps a dialed peer's links up.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_io::net::ToSocketAddrs;
use rmi_runtime::raw::{Wait, now};
use rmi_runtime::{Builder, CancelToken, Class};

use super::handshake::{Handshake, Intro, Purpose};
use super::{Member, Profile, Seat, Slot, Timed, lock};
use crate::engine::Draft;
use crate::node::Shared;
use crate::wire::Endpoint;
use crate::{Error, ErrorKind, Peer, Result};

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// For each path, so that a dead one holds few stacks and delays no other.
const DIALS_AT_ONCE: usize = 4;

pub(crate) fn shake_hands(
    node: &Shared,
    stream: Timed,
    purpose: Purpose,
) -> Result<(Timed, Profile, Endpoint)> {
    let intro = Intro {
        profile: node.profile.clone(),
        purpose,
    };
    Handshake::dial(stream, node.settings.key.as_deref(), &intro)
}

pub(crate) fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    address
        .to_socket_addrs()
        .map(Vec::from_iter)
        .map_err(|error| match error.kind() {
            std::io::ErrorKind::InvalidInput => Error::invalid(format!("{error}; write HOST:PORT")),
            _ => Error::down(error),
        })
}

/// Asks who is at the first of the addresses that answers.
fn meet(
    node: &Shared,
    addresses: &[SocketAddr],
    deadline: Option<Instant>,
) -> Result<(Profile, SocketAddr)> {
    let mut result = Err(Error::down("the name has no address"));
    for &address in addresses {
        let left = deadline.map_or(Duration::MAX, |deadline| {
            deadline.saturating_duration_since(now())
        });
        let stream = Timed::connect(
            address,
            left.clamp(SHORTEST_PAUSE, node.settings.peer_timeout),
        );
        result =
            stream.and_then(|stream| Ok((shake_hands(node, stream, Purpose::Meet)?.1, address)));
        if !result
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::PeerDown)
        {
            break;
        }
    }
    result
}

pub(crate) fn connect(node: &Arc<Shared>, address: String, wait: Wait) -> Result<Peer> {
    let attempt = || {
        if node.closing.is_cancelled() {
            return Err(Error::closed());
        }
        let (profile, reached) = meet(node, &resolve(&address)?, wait.deadline())?;
        let (member, stop) = node.roster.meet(node, &profile, reached)?;
        let failures = lock(&member.state).failures;
        let paths = node.profile.paths(&profile, reached);
        let started = stop.as_ref().map_or(Ok(()), |stop| {
            Keeper::start(&member, &address, paths.clone(), stop)
        });
        let up = started.and_then(|()| wait_for_links(&member, failures, paths.len(), wait));
        if up.is_err() && stop.is_some() {
            member.disconnect();
        }
        up.map(|()| Peer::new(&member))
    };
    attempt().map_err(|error| error.within(format_args!("could not connect to {address}")))
}

/// Gives up when nothing has moved for two timeouts, or when each link has failed a few times.
fn wait_for_links(member: &Member, earlier_failures: u64, paths: usize, wait: Wait) -> Result<()> {
    let terms = member.terms();
    let most_failures = earlier_failures + 4 * u64::from(terms.lanes) * paths as u64;
    let (mut links, mut deadline) = (0, now() + 2 * terms.timeout);
    loop {
        let seen = member.changes.count();
        let state = lock(&member.state);
        let up = state
            .seats
            .values()
            .filter(|taken| taken.info.is_some())
            .count();
        if up > links {
            (links, deadline) = (up, now() + 2 * terms.timeout);
        }
        let why = state.last_failure.clone();
        // One dead path fails often, while the others are still coming up.
        let is_telling = why
            .as_ref()
            .is_some_and(|why| up == 0 || why.kind() != ErrorKind::PeerDown);
        let has_failed = is_telling && state.failures >= most_failures;
        if state.is_up {
            return Ok(());
        } else if member.node.closing.is_cancelled() {
            return Err(Error::closed());
        } else if has_failed || deadline <= now() || wait.is_over() {
            return Err(why.unwrap_or_else(|| Error::down("its links did not come up")));
        }
        drop(state);
        let until = wait
            .deadline()
            .map_or(deadline, |given| given.min(deadline));
        match member.changes.wait_past(seen, &wait.until(Some(until))) {
            Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
            _ => {}
        }
    }
}

pub(crate) fn connect_patiently(node: &Arc<Shared>, address: &str, wait: Wait) -> Result<Peer> {
    let mut backoff = Backoff::new();
    loop {
        backoff.note_attempt();
        match connect(node, address.to_owned(), wait) {
            Err(error) if error.kind() == ErrorKind::PeerDown => {
                let until = wait
                    .deadline()
                    .map_or(backoff.due, |deadline| deadline.min(backoff.due));
                if CancelToken::current().wait_deadline(until) {
                    return Err(Error::cancelled());
                } else if wait.is_over() {
                    return Err(error);
                }
            }
            result => return result,
        }
    }
}

struct Backoff {
    due: Instant,
    pause: Duration,
}

impl Backoff {
    fn new() -> Self {
        Self {
            due: now(),
            pause: SHORTEST_PAUSE,
        }
    }

    fn note_attempt(&mut self) {
        self.due = now() + self.pause;
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
    }
}

struct Keeper {
    member: Arc<Member>,
    /// As the user gave it, since a name may come to mean another address.
    address: String,
    paths: Vec<SocketAddr>,
    /// Whose paths those are.
    incarnation: u64,
    /// For the slots whose last attempt has not been seen to succeed.
    backoffs: BTreeMap<Slot, Backoff>,
    class: Class,
    stop: CancelToken,
}

impl Keeper {
    fn start(
        member: &Arc<Member>,
        address: &str,
        paths: Vec<SocketAddr>,
        stop: &CancelToken,
    ) -> Result<()> {
        let class = Class::builder(format!("rdma dialing of {address}")).reserve(2);
        let class = class
            .build(&member.node.runtime)
            .map_err(|_| Error::no_stacks(2, "each peer that is dialed"))?;
        let thread = Builder::new()
            .name(format!("rdma keeper of {address}"))
            .class(&class)
            .cancel_token(stop);
        let keeper = Self {
            member: Arc::clone(member),
            address: address.to_owned(),
            paths,
            incarnation: member.terms().their_incarnation,
            backoffs: BTreeMap::new(),
            class,
            stop: stop.clone(),
        };
        thread
            .spawn(|| keeper.run())
            .map(drop)
            .map_err(|_| Error::closed())
    }

    fn run(mut self) {
        let mut meeting = Backoff::new();
        let mut has_met = true;
        while !self.stop.is_cancelled() {
            let seen = self.member.changes.count();
            let state = lock(&self.member.state);
            if state.is_up {
                meeting = Backoff::new();
            }
            let is_accepting = state.is_accepting();
            let is_stale = state.profile.incarnation != self.incarnation;
            let must_meet = is_stale || state.seats.is_empty() && !std::mem::take(&mut has_met);
            drop(state);
            let wake_at = if is_accepting {
                None
            } else if !must_meet {
                self.dial_missing()
            } else if now() < meeting.due {
                Some(meeting.due)
            } else {
                meeting.note_attempt();
                has_met = self
                    .meet_again()
                    .map_err(|why| self.member.change(|state| state.fail(why)))
                    .is_ok();
                continue;
            };
            drop(
                self.member
                    .changes
                    .wait_past(seen, &Wait::new(&"an rdma link to break").until(wake_at)),
            );
        }
    }

    fn meet_again(&mut self) -> Result<()> {
        let node = &self.member.node;
        let mut addresses = resolve(&self.address).unwrap_or_default();
        for path in &self.paths {
            if !addresses.contains(path) {
                addresses.push(*path);
            }
        }
        let (profile, reached) = meet(node, &addresses, None)?;
        node.roster.meet_again(&self.member, &profile, reached)?;
        (self.paths, self.incarnation) =
            (node.profile.paths(&profile, reached), profile.incarnation);
        self.backoffs.clear();
        Ok(())
    }

    /// Starts a thread for each empty slot that is due, and says when the next one is.
    fn dial_missing(&mut self) -> Option<Instant> {
        let (mut seats, mut wake_at) = (Vec::new(), None::<Instant>);
        let mut state = lock(&self.member.state);
        if state.is_accepting()
            || state.profile.incarnation != self.incarnation
            || self.stop.is_cancelled()
        {
            return None;
        }
        let lanes = self.member.node.profile.terms(&state.profile).lanes;
        for path in 0..self.paths.len() as u8 {
            let slots = (0..lanes).map(|lane| Slot { path, lane });
            let is_dialing = |slot: &Slot| {
                state
                    .seats
                    .get(slot)
                    .is_some_and(|taken| taken.info.is_none())
            };
            let mut dialing = slots.clone().filter(is_dialing).count();
            for slot in slots {
                match state.seats.get(&slot) {
                    Some(taken) if taken.info.is_some() => drop(self.backoffs.remove(&slot)),
                    None if dialing < DIALS_AT_ONCE => {
                        let backoff = self.backoffs.entry(slot).or_insert_with(Backoff::new);
                        if now() < backoff.due {
                            wake_at = Some(wake_at.map_or(backoff.due, |at| at.min(backoff.due)));
                        } else {
                            backoff.note_attempt();
                            seats.push(self.member.seat(&mut state, slot, true));
                            dialing += 1;
                        }
                    }
                    _ => {}
                }
            }
        }
        drop(state);
        for seat in seats {
            let address = self.paths[usize::from(seat.slot.path)];
            let thread = Builder::new()
                .name(format!("rdma link to {address}"))
                .class(&self.class);
            let thread = thread.reactor(seat.slot.reactor(self.member.node.profile.reactors));
            drop(
                thread
                    .cancel_token(&self.stop)
                    .spawn(move || dial(seat, address)),
            );
        }
        wake_at
    }
}

/// Runs on the reactor that is to own the link. Failures reach the peer's state through the seat.
fn dial(seat: Seat, address: SocketAddr) {
    let node = &seat.member.node;
    let agreed = Timed::connect(address, seat.terms.timeout).and_then(|stream| {
        let draft = Draft::open(node, seat.slot.path, stream.local_ip()?)?;
        let purpose = Purpose::Link {
            slot: seat.slot,
            to_incarnation: seat.terms.their_incarnation,
            endpoint: draft.endpoint(),
        };
        Ok((draft, shake_hands(node, stream, purpose)?))
    });
    match agreed {
        Ok((draft, (stream, _, theirs))) => drop(
            draft
                .aim(seat, &theirs)
                .and_then(|()| draft.start(stream.into_std())),
        ),
        Err(why) => seat.leave(why),
    }
}
