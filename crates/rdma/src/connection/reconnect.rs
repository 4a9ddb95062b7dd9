//! The thread that keeps a dialed peer's links up.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_runtime::raw::waiting::{Wait, now};
use rmi_runtime::{Builder, CancelToken, Class};

use super::Timed;
use super::dial::{meet, resolve, shake_hands};
use super::handshake::Purpose;
use crate::engine::Draft;
use crate::shared::{LinkClaim, Member};
use crate::types::{Error, Result, Slot, lock};

pub(super) const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// For each path, so that a dead one holds few stacks and delays no other.
const DIALS_AT_ONCE: usize = 4;

pub(super) struct Backoff {
    pub(super) due: Instant,
    pause: Duration,
}

impl Backoff {
    pub(super) fn new() -> Self {
        Self {
            due: now(),
            pause: SHORTEST_PAUSE,
        }
    }

    pub(super) fn note_attempt(&mut self) {
        self.due = now() + self.pause;
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
    }
}

pub(super) struct Reconnector {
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

impl Reconnector {
    /// `met` has the paths and the incarnation of a peer that has just answered.
    pub(super) fn start(
        member: &Arc<Member>,
        address: &str,
        met: Option<(Vec<SocketAddr>, u64)>,
        stop: &CancelToken,
    ) -> Result<()> {
        let (paths, incarnation) = met.unwrap_or_default();
        let class = Class::builder(format!("rdma dialing of {address}")).reserve(2);
        let class = class
            .build(&member.node.runtime)
            .map_err(|_| Error::no_stacks(2, "each peer that is dialed"))?;
        let thread = Builder::new()
            .name(format!("rdma reconnector of {address}"))
            .class(&class)
            .cancel_token(stop);
        let reconnector = Self {
            member: Arc::clone(member),
            address: address.to_owned(),
            paths,
            incarnation,
            backoffs: BTreeMap::new(),
            class,
            stop: stop.clone(),
        };
        thread
            .spawn(|| reconnector.run())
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
            let is_stale = state.profile.incarnation != self.incarnation || self.paths.is_empty();
            let is_lost = state.claims.is_empty() && !state.is_live;
            let must_meet = is_stale || is_lost && !std::mem::take(&mut has_met);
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
        let mut addresses = match resolve(&self.address) {
            Err(why) if self.paths.is_empty() => return Err(why),
            resolved => resolved.unwrap_or_default(),
        };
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
        let (mut claims, mut wake_at) = (Vec::new(), None::<Instant>);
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
                    .claims
                    .get(slot)
                    .is_some_and(|taken| taken.info.is_none())
            };
            let mut dialing = slots.clone().filter(is_dialing).count();
            for slot in slots {
                match state.claims.get(&slot) {
                    Some(taken) if taken.info.is_some() => drop(self.backoffs.remove(&slot)),
                    None if dialing < DIALS_AT_ONCE => {
                        let backoff = self.backoffs.entry(slot).or_insert_with(Backoff::new);
                        if now() < backoff.due {
                            wake_at = Some(wake_at.map_or(backoff.due, |at| at.min(backoff.due)));
                        } else {
                            backoff.note_attempt();
                            claims.push(self.member.claim(&mut state, slot, true));
                            dialing += 1;
                        }
                    }
                    _ => {}
                }
            }
        }
        drop(state);
        for claim in claims {
            let address = self.paths[usize::from(claim.slot.path)];
            let thread = Builder::new()
                .name(format!("rdma link to {address}"))
                .class(&self.class);
            let thread = thread.reactor(claim.slot.reactor(self.member.node.profile.reactors));
            drop(
                thread
                    .cancel_token(&self.stop)
                    .spawn(move || dial(claim, address)),
            );
        }
        wake_at
    }
}

/// Runs on the reactor that is to own the link. Failures reach the peer's state through the claim.
fn dial(claim: LinkClaim, address: SocketAddr) {
    let node = &claim.member.node;
    let agreed = Timed::connect(address, claim.terms.timeout).and_then(|stream| {
        let draft = Draft::open(node, claim.slot.path, stream.local_ip()?)?;
        let purpose = Purpose::Link {
            slot: claim.slot,
            to_incarnation: claim.terms.their_incarnation,
            numbers: claim.numbers,
            endpoint: draft.endpoint(),
        };
        let (stream, welcome) = shake_hands(node, stream, purpose)?;
        claim.hear_acceptor(welcome.conversation)?;
        Ok((draft, stream, welcome.endpoint))
    });
    match agreed {
        Ok((draft, stream, theirs)) => drop(
            draft
                .aim(claim, &theirs)
                .and_then(|()| draft.start(stream.into_socket())),
        ),
        Err(why) => claim.leave(why),
    }
}
