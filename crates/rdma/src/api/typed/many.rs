//! One request to several peers: a quorum, or a hedge.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_runtime::raw::waiting::{Wait, doing, is_cancelled, now, wait_any, watched_token};
use rmi_sync::raw::Operation;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Answer, CallError, Pending, Request};
use crate::api::exposure::Exposure;
use crate::shared::Peer;
use crate::types::{Error, ErrorKind, Outcome};

/// A peer that could not take the request is offered it again after this, and then ever more rarely.
const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

/// What has become of the call to one peer.
#[derive(Debug)]
#[non_exhaustive]
pub enum Fate<R, E> {
    /// Its handler returned `Ok`.
    Replied(Answer<R>),
    /// Its error's outcome says what the peer did. `Busy` means that it was too far behind to be asked.
    Failed(CallError<E>),
    /// It is still under way.
    Pending,
    /// It was not needed.
    NotAsked,
}

struct Entry<R, E> {
    peer: Peer,
    fate: Fate<R, E>,
    /// While its fate is pending.
    call: Option<Pending<R, E>>,
}

/// The calls of a [quorum](Request::quorum) or a [hedge](Request::hedge), in the order of their peers.
/// Dropping it lets those that are pending go on.
pub struct Replies<R, E>(Vec<Entry<R, E>>);

/// Too few peers replied. It displays what became of each.
pub struct NoQuorum<R, E> {
    needed: usize,
    replies: Replies<R, E>,
}

impl<R, E> Replies<R, E> {
    /// Each peer, with what has become of its call.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Peer, &Fate<R, E>)> {
        self.0.iter().map(|entry| (&entry.peer, &entry.fate))
    }

    /// The replies so far.
    pub fn answers(&self) -> impl Iterator<Item = (&Peer, &Answer<R>)> {
        self.iter().filter_map(|(peer, fate)| match fate {
            Fate::Replied(answer) => Some((peer, answer)),
            _ => None,
        })
    }

    /// Takes the replies so far.
    pub fn into_answers(self) -> impl Iterator<Item = (Peer, Answer<R>)> {
        self.0.into_iter().filter_map(|entry| match entry.fate {
            Fate::Replied(answer) => Some((entry.peer, answer)),
            _ => None,
        })
    }

    fn calls(&self) -> impl Iterator<Item = &Pending<R, E>> {
        self.0.iter().filter_map(|entry| entry.call.as_ref())
    }
}

impl<R: DeserializeOwned, E: DeserializeOwned> Replies<R, E> {
    /// Parks until no call is pending. Each ends at its deadline, or when this thread is cancelled.
    #[track_caller]
    pub fn wait_for_rest(&mut self) {
        self.settle(|_| true);
    }

    /// Cancels the calls that are pending. Never parks.
    pub fn cancel_rest(&mut self) {
        self.calls().for_each(Pending::cancel);
        self.settle(|_| true);
    }

    #[track_caller]
    fn settle(&mut self, should: impl Fn(&Pending<R, E>) -> bool) {
        for entry in &mut self.0 {
            if let Some(call) = entry.call.take_if(|call| should(call)) {
                entry.fate = call.wait().map_or_else(Fate::Failed, Fate::Replied);
            }
        }
    }

    /// Parks until a call may have ended, or until `deadline`.
    #[track_caller]
    fn wait_for_any(&self, deadline: Option<Instant>) {
        let token = watched_token();
        let wait = Wait::new(&"rdma replies").until(deadline);
        let describe = |f: &mut fmt::Formatter<'_>| {
            self.calls().enumerate().try_for_each(|(position, it)| {
                f.write_str(if position > 0 { " and " } else { "" })?;
                it.call.describe(f)
            })
        };
        doing(describe, || {
            wait_any(self.0.len() + 1, &wait, |enrolment| {
                self.calls().all(|call| call.enrol(enrolment, 0, true))
                    && token
                        .as_ref()
                        .is_none_or(|token| token.enrol(enrolment, 1, false))
            })
        });
    }
}

impl<R, E> Entry<R, E> {
    fn was_busy(&self) -> bool {
        matches!(&self.fate, Fate::Failed(CallError::Transport(error))
            if (error.kind(), error.outcome()) == (ErrorKind::Busy, Outcome::NotSent))
    }
}

impl<Q: Serialize, R: DeserializeOwned, E: DeserializeOwned> Request<'_, Q, R, E> {
    /// Calls all of `peers`, and parks until `needed` of them have replied with `Ok`. The other calls go on.
    ///
    /// No slow peer holds it up: one that is a whole window behind is asked only if it catches up before
    /// the quorum has been reached. Bulk data is copied once.
    ///
    /// # Errors
    /// As soon as that many can no longer reply, at the deadline, and on cancellation.
    #[track_caller]
    pub fn quorum(self, peers: &[Peer], needed: usize) -> Result<Replies<R, E>, NoQuorum<R, E>> {
        self.gather(peers, needed, None)
    }

    /// Calls the first of `peers`, and the next whenever `delay` has passed or a call has failed. Parks until
    /// one replies with `Ok`, and cancels the others. Bulk data is copied once.
    ///
    /// # Errors
    /// When all have failed, at the deadline, and on cancellation.
    #[track_caller]
    pub fn hedge(self, peers: &[Peer], delay: Duration) -> Result<Replies<R, E>, NoQuorum<R, E>> {
        let mut replies = self.gather(peers, 1, Some(delay))?;
        replies.cancel_rest();
        Ok(replies)
    }

    /// Without a `delay`, all are asked at once.
    #[track_caller]
    fn gather(
        self,
        peers: &[Peer],
        needed: usize,
        delay: Option<Duration>,
    ) -> Result<Replies<R, E>, NoQuorum<R, E>> {
        let refusal = check_peers(peers, needed).err();
        let fate = || {
            refusal
                .clone()
                .map_or(Fate::NotAsked, |why| Fate::Failed(why.into()))
        };
        let entry = |peer: &Peer| Entry {
            peer: peer.clone(),
            fate: fate(),
            call: None,
        };
        let mut replies = Replies(peers.iter().map(entry).collect());
        if refusal.is_some() {
            return Err(NoQuorum { needed, replies });
        }
        let (began, mut copy, mut pause) = (now(), None, FIRST_PAUSE);
        let (mut asked, mut next_at) = (0, Some(began));
        loop {
            let pending = replies.calls().count();
            replies.settle(Pending::is_ready);
            // Unless it has succeeded, which ends a hedge, a call that has ended brings the next one forward.
            if replies.calls().count() < pending {
                next_at = Some(began);
            }
            let replied = replies.answers().count();
            if replied >= needed {
                return Ok(replies);
            } else if is_cancelled() {
                let unasked = replies
                    .0
                    .iter_mut()
                    .filter(|it| matches!(it.fate, Fate::NotAsked));
                unasked.for_each(|it| {
                    it.fate = Fate::Failed(Error::cancelled().sent_if(false).into())
                });
                replies.cancel_rest();
                return Err(NoQuorum { needed, replies });
            }
            for entry in replies
                .0
                .iter_mut()
                .filter(|it| self.may_queue && it.was_busy())
            {
                self.ask(entry, began, &mut copy);
            }
            while asked < peers.len()
                && (next_at.is_some_and(|at| at <= now()) || replies.0[asked - 1].call.is_none())
            {
                self.ask(&mut replies.0[asked], began, &mut copy);
                (asked, next_at) = (asked + 1, now().checked_add(delay.unwrap_or_default()));
            }
            let busy = replies
                .0
                .iter()
                .filter(|it| self.may_queue && it.was_busy())
                .count();
            if replied + replies.calls().count() + busy + peers.len() - asked < needed {
                return Err(NoQuorum { needed, replies });
            }
            let retry_at = (busy > 0).then(|| now() + pause);
            pause = LONGEST_PAUSE.min(2 * pause);
            let wake_at = [
                self.deadline,
                retry_at,
                next_at.filter(|_| asked < peers.len()),
            ];
            replies.wait_for_any(wake_at.into_iter().flatten().min());
        }
    }

    #[track_caller]
    fn ask(self, entry: &mut Entry<R, E>, began: Instant, copy: &mut Option<Arc<Exposure>>) {
        let started = self.among_others().try_start(&entry.peer, copy);
        let member = entry.peer.member();
        // As for a single call, a peer that has never been up is waited for until the deadline, or for one timeout.
        let is_hopeless = || {
            self.deadline.is_none() && !member.is_up() && began + member.terms().timeout <= now()
        };
        (entry.fate, entry.call) = match started {
            Ok(call) => (Fate::Pending, Some(call)),
            Err(error) if error.kind() == ErrorKind::Busy && is_hopeless() => {
                (Fate::Failed(member.why_down().sent_if(false).into()), None)
            }
            Err(error) => (Fate::Failed(error.into()), None),
        };
    }
}

fn check_peers(peers: &[Peer], needed: usize) -> Result<(), Error> {
    let is_repeated = |(index, peer): &(usize, &Peer)| peers[..*index].contains(peer);
    let is_foreign = |peer: &&Peer| !Arc::ptr_eq(&peer.member().node, &peers[0].member().node);
    Err(Error::invalid(if !(1..=peers.len()).contains(&needed) {
        format!(
            "{needed} replies are needed, and that must be from 1 to the {} peers",
            peers.len()
        )
    } else if let Some((_, peer)) = peers.iter().enumerate().find(is_repeated) {
        format!("the peer {peer} is in the list twice")
    } else if let Some(peer) = peers.iter().find(is_foreign) {
        format!("{peer} is a peer of another node than the first is")
    } else {
        return Ok(());
    }))
}

impl<R, E> NoQuorum<R, E> {
    /// What became of each call. Some may have succeeded, and some may still be pending.
    pub fn replies(&self) -> &Replies<R, E> {
        &self.replies
    }

    /// The same, to wait for those that are pending, or to cancel them.
    pub fn into_replies(self) -> Replies<R, E> {
        self.replies
    }
}

impl<R, E: fmt::Display> fmt::Display for NoQuorum<R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (replied, peers) = (self.replies.answers().count(), self.replies.0.len());
        write!(
            f,
            "{replied} of {peers} peers replied, and {} had to",
            self.needed
        )?;
        self.replies.iter().try_for_each(|(peer, fate)| match fate {
            Fate::Failed(error) => write!(f, "; {peer}: {error}"),
            Fate::Pending => write!(f, "; {peer}: no reply yet"),
            Fate::Replied(_) | Fate::NotAsked => Ok(()),
        })
    }
}

impl<R: fmt::Debug, E: fmt::Debug> fmt::Debug for Replies<R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl<R: fmt::Debug, E: fmt::Debug> fmt::Debug for NoQuorum<R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NoQuorum")
            .field("needed", &self.needed)
            .field("replies", &self.replies)
            .finish()
    }
}

impl<R: fmt::Debug, E: fmt::Debug + fmt::Display> std::error::Error for NoQuorum<R, E> {}
