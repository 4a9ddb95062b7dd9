//! What a thread waits for before it may send or call: a link, its tag's window, and the peer's budget.

use std::rc::Rc;
use std::time::Duration;

use rmi_runtime::raw::waiting::{Wait, now};

use super::allowance::{Allowance, Spent};
use super::channel::{Channel, Phase};
use super::links::Links;
use super::outbound::Permit;
use super::{Engine, State};
use crate::shared::{ChannelId, Member, Peer};
use crate::types::packet::{Kind, Traffic, cost};
use crate::types::{Error, ErrorKind, Result, check_deadline, check_may_wait, lock};

/// A message that is longer than its standing grant has to ask first. With `no_wait` it waits this long.
const ASKING_TIME: Duration = Duration::from_millis(100);

/// Where a message or a call goes.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) peer: &'a Peer,
    pub(crate) tag: u16,
    /// Whether it may wait for a link, its window or the budget.
    pub(crate) may_queue: bool,
    /// If it may not: whether it is tried again, and so need not wait for an answer when it asks for a grant.
    pub(crate) will_retry: bool,
}

pub(super) struct Admitted {
    pub(super) channel: ChannelId,
    pub(super) permit: Permit,
}

/// How to wait for a link.
pub(super) struct Patience<'a> {
    pub(super) wait: &'a Wait,
    pub(super) may_queue: bool,
    /// Whether the conversation's end is sure to come if no link does. If not, it waits for one timeout.
    pub(super) is_bounded: &'a dyn Fn(&Links) -> bool,
}

impl Engine {
    /// Parks until `choose` finds a way to the peer, for as long as one may come.
    #[inline]
    pub(super) fn route<R>(
        &self,
        member: &Member,
        patience: Patience<'_>,
        choose: impl Fn(&mut Links) -> Option<Result<R>>,
    ) -> Result<R> {
        let choose = || {
            self.with(|state| match state.is_closing {
                true => Err(Error::closed()),
                false => choose(&mut state.links).transpose(),
            })
        };
        match choose()? {
            Some(chosen) => Ok(chosen),
            None => self.wait_for_route(member, patience, choose),
        }
    }

    #[cold]
    fn wait_for_route<R>(
        &self,
        member: &Member,
        Patience {
            wait,
            may_queue,
            is_bounded,
        }: Patience<'_>,
        choose: impl Fn() -> Result<Option<R>>,
    ) -> Result<R> {
        let one_timeout = now() + member.terms().timeout;
        loop {
            let seen = member.changes.count();
            let is_bounded = self.with_no_parking(|State { links, .. }| {
                links.channels.end_if_over(member.id);
                Ok(is_bounded(links))
            })?;
            if let Some(chosen) = choose()? {
                return Ok(chosen);
            } else if member.node.closing.is_cancelled() {
                return Err(Error::closed());
            }
            let state = lock(&member.state);
            let is_refused = state
                .last_failure
                .as_ref()
                .is_some_and(|it| it.kind() == ErrorKind::Refused);
            let give_up_at = match (state.is_live, state.is_awaited && !is_refused) {
                (true, _) => (!is_bounded).then_some(one_timeout),
                (false, true) => Some(wait.deadline().unwrap_or(one_timeout)),
                (false, false) => Some(now()),
            };
            if give_up_at.is_some_and(|at| at <= now()) {
                return Err(member.why_down_in(&state));
            } else if !may_queue {
                return Err(Error::busy(
                    "it is not up yet, or a link is being made again",
                ));
            }
            drop(state);
            check_may_wait(wait)?;
            let until = wait.deadline().into_iter().chain(give_up_at).min();
            match member.changes.wait_past(seen, &wait.until(until)) {
                Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error),
                _ => {}
            }
        }
    }

    /// Chooses a channel, and parks until `len` bytes may be sent on it.
    #[inline]
    pub(super) fn admit(
        &self,
        target: Target<'_>,
        traffic: Traffic,
        len: usize,
        wait: &Wait,
    ) -> Result<Admitted> {
        check_deadline(wait)?;
        let Target {
            peer,
            tag,
            may_queue,
            ..
        } = target;
        let (member, key) = (peer.member(), (traffic.kind(), tag));
        let lane = (traffic == Traffic::Messages).then_some(tag);
        let look = |channel: &mut Channel| {
            Error::check_length(len, channel.terms.max_message)?;
            let is_first = lane.is_some() && !channel.outbound.flows.contains_key(&key);
            if is_first && member.gaps(|gaps| gaps.senders.contains(&(self.reactor, tag))) {
                return Err(out_of_touch(peer));
            }
            let flow = channel.outbound.flow(key);
            let allowance = Rc::clone(&channel.allowances[traffic as usize]);
            Ok((channel.id, Rc::clone(&flow.gate), allowance))
        };
        let is_bounded = &|links: &Links| links.channels.has_been_linked(member.id, lane);
        let (channel, gate, allowance) = self.route(
            member,
            Patience {
                wait,
                may_queue,
                is_bounded,
            },
            |links| {
                let channel = links.channels.choose(member.id, lane);
                channel.filter(|it| it.phase == Phase::Open).map(look)
            },
        )?;
        let full = || format!("the window of tag {tag} is full");
        if !may_queue && gate.would_park() {
            return Err(Error::busy(full()));
        }
        let window = gate
            .pass(cost(len), wait)
            .map_err(|error| error.within(full()))?;
        let budget = match allowance.try_take(cost(len)) {
            Some(spent) => spent,
            None => {
                self.wait_for_budget(target, (channel, traffic), &allowance, cost(len), wait)?
            }
        };
        Ok(Admitted {
            channel,
            permit: Permit { window, budget },
        })
    }

    #[cold]
    fn wait_for_budget(
        &self,
        target: Target<'_>,
        (channel, traffic): (ChannelId, Traffic),
        allowance: &Rc<Allowance>,
        cost: usize,
        wait: &Wait,
    ) -> Result<Spent> {
        let ask = |total| {
            drop(self.with(|State { links, .. }| {
                if let Some(channel) = links.touch_channel(channel) {
                    // One that has not left is of no more use, and a lane without a link gathers none.
                    let want = traffic.note(Kind::Want, total);
                    channel
                        .notes
                        .retain(|it| (it.kind, it.detail) != (want.kind, want.detail));
                    channel.notes.push_back(want);
                }
                Ok(())
            }));
        };
        let full = "its budget for this node, peer_memory, has granted no more room";
        let limit = (!target.may_queue).then(|| {
            match !target.will_retry && cost > target.peer.member().terms().standing_grant() / 2 {
                true => now() + ASKING_TIME,
                false => now(),
            }
        });
        let until = wait.deadline().into_iter().chain(limit).min();
        allowance
            .take(cost, &wait.until(until), ask)
            .map_err(|error| match error.kind() {
                ErrorKind::TimedOut if !wait.is_over() => Error::busy(full),
                _ => error.within(full),
            })
    }
}

pub(super) fn out_of_touch(peer: &Peer) -> Error {
    Error::down(format!(
        "the peer {peer} has been down, or has restarted, since the last message"
    ))
}
