//! What a thread does to send or to call.

use std::rc::Rc;

use rmi_io::Bufs;
use rmi_runtime::raw::waiting::{Wait, now};

use super::gate::Charge;
use super::packet::{ANY_SHARD, Header, Kind, cost};
use super::session::{Phase, Session};
use super::ticket::Tickets;
use super::{Address, Engine, State};
use crate::call::CallState;
use crate::control::Member;
use crate::inbox::Source;
use crate::waiting::{check_deadline, check_may_wait};
use crate::{Call, Error, ErrorKind, Peer, Result};

/// For a link that broke while the thread was parked. The operation then takes another.
pub(super) fn gone() -> Error {
    Error::down("the link broke")
}

/// Where a message or a call goes.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) peer: &'a Peer,
    pub(crate) tag: u16,
    /// Whether it may wait for its window, or for a link.
    pub(crate) may_queue: bool,
}

impl Engine {
    /// Chooses a link, and looks at its session. While only other reactors have links, it waits.
    #[inline]
    pub(super) fn route<R>(
        &self,
        peer: &Peer,
        tag: Option<u16>,
        wait: &Wait,
        look: impl Fn(&mut Session) -> R,
    ) -> Result<(Address, R)> {
        let member = peer.member();
        let choose = || {
            self.with(|state| match state.links.choose(member.id, tag) {
                Some((_, session)) if session.phase != Phase::Up => Err(Error::closed()),
                chosen => Ok(chosen.map(|(link, session)| (link, look(session)))),
            })
        };
        if let Some(chosen) = choose()? {
            return Ok(chosen);
        }
        let give_up_at = now() + member.terms().timeout;
        let bounded = wait.until(Some(
            wait.deadline()
                .map_or(give_up_at, |deadline| deadline.min(give_up_at)),
        ));
        loop {
            let seen = member.changes.count();
            if let Some(chosen) = choose()? {
                return Ok(chosen);
            } else if member.lost().is_cancelled() || give_up_at <= now() {
                return Err(member.why_down());
            }
            check_may_wait(wait)?;
            match member.changes.wait_past(seen, &bounded) {
                Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error),
                _ => {}
            }
        }
    }

    /// Chooses a link, and parks until the tag's window on it has room.
    fn admit(
        &self,
        Target {
            peer,
            tag,
            may_queue,
        }: Target<'_>,
        kind: Kind,
        len: usize,
        wait: &Wait,
    ) -> Result<(Address, Charge, u16)> {
        check_deadline(wait)?;
        let busy = |why: String| Err(Error::new(ErrorKind::Busy, why));
        let has_route =
            || self.with(|state| Ok(state.links.routes.contains_key(&peer.member().id)));
        if !may_queue && !has_route()? && !peer.member().lost().is_cancelled() {
            return busy("this reactor's link is being made again".to_owned());
        }
        let look = |session: &mut Session| (session.outbound.gate(kind, tag), session.claim.terms);
        let (link, (gate, terms)) =
            self.route(peer, (kind == Kind::Message).then_some(tag), wait, look)?;
        if len > terms.max_message {
            return Err(Error::invalid(format!(
                "the message has {len} bytes, and max_message is {}",
                terms.max_message
            )));
        }
        let full = || format!("the window of tag {tag} is full");
        if !may_queue && gate.would_park() {
            return busy(full());
        }
        let charge = gate
            .pass(cost(len), wait)
            .map_err(|error| error.within(full()))?;
        Ok((link, charge, terms.their_reactors))
    }

    /// See [`Tickets::run`]. They are reused, so that an operation allocates nothing.
    #[inline]
    pub(super) fn complete(
        &self,
        wait: &Wait,
        abort: impl FnOnce() -> bool,
        post: impl FnOnce(&Rc<Tickets>, &mut State) -> Result<()>,
    ) -> Result<()> {
        let mut completion = self.spare_tickets.borrow_mut().pop().unwrap_or_default();
        let result = completion.run(
            wait,
            |completion| self.with(|state| post(completion, state)),
            abort,
        );
        if let Some(unshared) = Rc::get_mut(&mut completion) {
            *unshared = Tickets::default();
            self.spare_tickets.borrow_mut().push(completion);
        }
        result
    }

    pub(crate) fn send(&self, target: Target<'_>, message: Bufs<'_>, wait: &Wait) -> Result<()> {
        loop {
            let (link, charge, _) = self.admit(target, Kind::Message, message.len(), wait)?;
            // The wire has a copy, so nothing need be aborted at the deadline.
            let result = self.complete(
                wait,
                || false,
                |completion, State { wire, links, .. }| {
                    let link = links.touch(link).ok_or_else(gone)?;
                    link.send(
                        &mut **wire,
                        target.tag,
                        message,
                        completion.ticket(),
                        charge,
                    );
                    Ok(())
                },
            );
            if !result.as_ref().is_err_and(Error::is_worth_rerouting) {
                return result;
            }
        }
    }

    pub(crate) fn start_call(
        &self,
        target: Target<'_>,
        shard: Option<usize>,
        request: Bufs<'_>,
        wait: &Wait,
    ) -> Result<Call> {
        let tag = target.tag;
        let (header, call) = (
            Header {
                tag,
                ..Header::of(Kind::Request)
            },
            CallState::new(wait.deadline()),
        );
        loop {
            let (link, charge, reactors) = self.admit(target, header.kind, request.len(), wait)?;
            let detail = shard.map_or(ANY_SHARD, |shard| (shard % usize::from(reactors)) as u16);
            let is_queued = self.with(|state| {
                let session = state
                    .links
                    .touch(link)
                    .and_then(|link| link.session.as_mut());
                Ok(session.map(|session| {
                    session.outbound.push_call(
                        Header { detail, ..header },
                        request.to_vec(),
                        &call,
                        charge,
                    )
                }))
            })?;
            if is_queued.is_some() {
                return Ok(Call(call));
            }
        }
    }

    /// What a `recv` needs, found without a lock if this reactor has a link to the peer.
    #[inline]
    pub(crate) fn source(&self, from: &Member, tag: u16) -> Option<Rc<Source>> {
        let mut state = self.state.borrow_mut();
        let route = state.as_mut()?.links.routes.get_mut(&from.id)?;
        let new = || {
            Rc::new(Source {
                mailbox: self.node.inboxes.mailbox(from.id, tag),
                lost: route.lost.clone(),
            })
        };
        Some(Rc::clone(route.sources.entry(tag).or_insert_with(new)))
            .filter(|source| !source.lost.is_cancelled())
    }
}
