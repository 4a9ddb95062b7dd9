//! The operator's commands. Two nodes cannot tell a dead peer from a cut cable, so a person decides.

use std::fmt;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result, bail, ensure};

use crate::Shape;
use crate::link::Tag;
use crate::replica::Replica;
use crate::standing::{State, Verdict};
use crate::volume::{DIVERGED, Mirror};

/// How a copy stands. `Display` gives a line for each field.
#[derive(Clone, Debug)]
pub struct Status {
    /// The volume's name and sizes.
    pub shape: Shape,
    /// This copy's role.
    pub state: State,
    /// Promoting a follower raises it.
    pub epoch: u64,
    /// Bytes in the regions where the copies may differ.
    pub dirty: u64,
    /// Whether requests are being served, here or by delegation.
    pub is_serving: bool,
    /// What the last heartbeat found.
    pub peer: String,
    /// Bytes that the latest catch-up from this node has copied.
    pub copied: u64,
    /// RDMA reads and writes whose data had to be copied.
    pub bounces: u64,
    /// What needs the operator, if anything does.
    pub problem: Option<String>,
}

impl Replica {
    /// What the label says.
    pub fn status(&self) -> Status {
        let (standing, regions) = (self.standing(), self.dirty().count_ones(..) as u64);
        Status {
            dirty: self.shape.size.min(regions * self.shape.region_size),
            shape: standing.shape,
            state: standing.state,
            epoch: standing.epoch,
            is_serving: false,
            peer: "unknown, as this node is not running".into(),
            copied: 0,
            bounces: 0,
            problem: (standing.state == State::Diverged)
                .then(|| DIVERGED.into())
                .or(self.failure()),
        }
    }
}

impl Mirror {
    /// How this node stands.
    pub fn status(&self) -> Status {
        let (volume, label) = (&self.volume, self.volume.replica.status());
        let (peer, failure) = (
            volume.notes.peer.lock().clone(),
            volume.notes.problem.lock().clone(),
        );
        let is_waiting = label.state.is_owner() && !volume.may_serve();
        let problems = [
            (!failure.is_empty(), &*failure),
            (
                peer.starts_with("diverged"),
                "the copies have diverged; see the other node's status",
            ),
            (
                is_waiting,
                "it waits to hear that it is still the owner; start the peer, or promote",
            ),
            (
                !label.state.is_owner()
                    && (peer.starts_with("follower") || peer.starts_with("stale")),
                "neither node is the owner; promote the one that is up to date",
            ),
        ];
        let problem = problems
            .into_iter()
            .find_map(|(holds, text)| holds.then(|| text.to_owned()));
        Status {
            is_serving: volume.may_serve() || volume.session().is_some(),
            peer: if peer.is_empty() {
                "not yet heard from".into()
            } else {
                peer
            },
            copied: volume.copied.load(SeqCst),
            bounces: volume.link.node.bounces(),
            problem: label.problem.clone().or(problem),
            ..label
        }
    }

    /// Makes this node the owner. An owner that can be reached hands over first.
    ///
    /// A copy that knows that it lacks changes refuses, unless `force` gives those up.
    pub fn promote(&self, force: bool) -> Result<()> {
        let (volume, replica) = (&self.volume, &self.volume.replica);
        let mine = replica.standing();
        let theirs = volume.ask_peer().ok().map(|pulse| pulse.standing);
        let verdict = theirs.as_ref().map(|theirs| mine.judge(theirs));
        if mine.state.is_owner() {
            let is_replaced =
                volume.is_fenced() || matches!(verdict, Some(Verdict::StepDown { .. }));
            ensure!(
                !is_replaced,
                "this node is just giving way to the other; see its status"
            );
            return self.carry_on_alone();
        }
        ensure!(
            mine.origin.is_some(),
            "this copy is blank: it has never met its owner"
        );

        let epoch = mine.epoch.max(volume.peer_epoch.load(SeqCst)) + 1;
        let mut is_safe = mine.state == State::Follower
            && verdict != Some(Verdict::FallBehind)
            && !volume.is_fenced();
        if is_safe && theirs.is_some_and(|theirs| theirs.state.is_owner()) {
            let id = volume.session().map_or(0, |session| session.id);
            match volume
                .link
                .call::<()>(Tag::HandOver, id, volume.settings.patience)
            {
                Ok(()) => {}
                Err(_) if force => is_safe = false,
                Err(cause) => bail!(
                    "the owner is alive, and did not hand over: {cause}; try again, or stop it"
                ),
            }
        }

        let _quiet = volume.gate.write();
        ensure!(
            !replica.state().is_owner(),
            "this node has just been promoted"
        );
        is_safe &= replica.state() == State::Follower;
        ensure!(
            is_safe || force,
            "this copy lacks changes that the other has; `--force` promotes it all the same, and gives them up"
        );
        volume.end_session();
        replica.flush().context("could not flush this copy")?;
        let promoted = replica.update(|mine| {
            mine.epoch = epoch.max(mine.epoch + 1);
            mine.state = if is_safe { State::Alone } else { State::Ahead };
        })?;
        volume.is_confirmed.store(true, SeqCst);
        tracing::warn!(
            "promoted: this node is the owner, in epoch {}",
            promoted.epoch
        );
        Ok(())
    }

    /// For an owner that has restarted: the operator vouches that the peer was not promoted.
    fn carry_on_alone(&self) -> Result<()> {
        let (volume, replica) = (&self.volume, &self.volume.replica);
        let _quiet = volume.gate.write();
        if !volume.is_confirmed.load(SeqCst) {
            let state = if replica.dirty().is_clear() {
                State::Alone
            } else {
                State::Ahead
            };
            replica.shift(&[State::Owner], state)?;
            volume.is_confirmed.store(true, SeqCst);
        }
        Ok(())
    }

    /// Gives up the changes of a copy that has diverged. The owner then overwrites them.
    pub fn discard_changes(&self) -> Result<()> {
        let (_quiet, replica) = (self.volume.gate.write(), &self.volume.replica);
        let state = replica.state();
        ensure!(
            state == State::Diverged,
            "only a diverged copy is discarded, and this one's state is `{state}`"
        );
        Ok(replica.shift(&[State::Diverged], State::Stale)?)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "volume:  {}", self.shape)?;
        writeln!(f, "state:   {}", self.state)?;
        writeln!(f, "epoch:   {}", self.epoch)?;
        writeln!(f, "serving: {}", if self.is_serving { "yes" } else { "no" })?;
        writeln!(f, "peer:    {}", self.peer)?;
        writeln!(f, "dirty:   {} bytes", self.dirty)?;
        writeln!(f, "copied:  {} bytes", self.copied)?;
        writeln!(f, "bounces: {}", self.bounces)?;
        self.problem
            .iter()
            .try_for_each(|problem| writeln!(f, "problem: {problem}"))
    }
}
