//! The owner's side of a client's request: it changes both copies, and flushes them.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rmi::Builder;
use rmi::io::Bufs;
use rmi::rdma::Context;
use rmi::sync::Mutex;

use crate::link::{APPLY, COMMIT, Failure, Result, buffer};
use crate::replica::Change;
use crate::session::{Session, SessionId};
use crate::standing::State;
use crate::volume::Volume;

/// The changes that this node has made as the owner, numbered as they finish.
#[derive(Default)]
pub struct Counts {
    finished: AtomicU64,
    /// The latest that was acknowledged without being durable.
    cached: AtomicU64,
    /// Those up to this are durable here, and the other copy has them or is known to lack them.
    flushed: AtomicU64,
    /// Those up to this are durable on both copies.
    mirrored: AtomicU64,
    /// Held during a commit. It says whether there has been one since the node started.
    commit: Mutex<bool>,
}

impl Counts {
    pub fn has_unflushed_writes(&self) -> bool {
        self.flushed.load(SeqCst) < self.cached.load(SeqCst)
    }

    /// For a node that is no longer the owner.
    pub fn forget(&self) {
        let finished = self.finished.load(SeqCst);
        self.flushed.store(finished, SeqCst);
        self.mirrored.store(finished, SeqCst);
    }
}

impl Volume {
    pub fn is_fenced(&self) -> bool {
        self.peer_epoch.load(SeqCst) > self.replica.epoch()
    }

    pub fn is_sure_owner(&self) -> bool {
        self.replica.state().is_owner() && self.tenure.is_certain() && !self.is_fenced()
    }

    /// Whether clients have been told of changes that the other copy may lack.
    pub fn is_ahead(&self) -> bool {
        let Counts {
            mirrored, cached, ..
        } = &self.counts;
        self.replica.state() == State::Ahead || mirrored.load(SeqCst) < cached.load(SeqCst)
    }

    /// Whether this owner's disk has failed, and the follower can take over with nothing lost.
    pub fn should_resign(&self) -> bool {
        self.replica.failure().is_some()
            && self.replica.state() == State::Owner
            && self.mirroring().is_some()
    }

    fn check_owner(&self) -> Result<()> {
        let doubt = || Failure::NotNow(self.notes.why_unconfirmed());
        self.is_sure_owner().then_some(()).ok_or_else(doubt)
    }

    /// Runs a client's request. One that the follower has delegated names its session.
    pub fn as_owner<R>(
        &self,
        session: Option<SessionId>,
        request: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let _open = self.gate.read();
        session.map(|id| self.in_session(id)).transpose()?;
        self.check_owner()?;
        match self.shield.run(request) {
            Err(failure) if self.should_resign() => Err(Failure::NotNow(failure.to_string())),
            // The process may have been paused in the middle.
            outcome => self.check_owner().and(outcome),
        }
    }

    pub fn on_read(&self, (id, offset): (SessionId, u64), call: &mut Context<'_>) -> Result<()> {
        let mut data = buffer(call.room() as u64)?;
        self.replica.info.check_read(offset, data.len())?;
        self.as_owner(Some(id), || self.read_checked(offset, data.bufs_mut()))?;
        call.reply_with(data);
        Ok(())
    }

    pub fn on_change(
        &self,
        (id, change): (SessionId, Change),
        call: &mut Context<'_>,
    ) -> Result<()> {
        let data = call.data();
        self.replica.check(&change, data.bufs())?;
        self.as_owner(Some(id), || self.change_both(&change, data.bufs(), true))
    }

    pub fn on_flush(&self, id: SessionId, _: &mut Context<'_>) -> Result<()> {
        self.as_owner(Some(id), || self.flush_as_owner())
    }

    /// Returns once both copies have the change, or this one has it and has recorded that the other
    /// does not. The caller holds the gate.
    pub fn change_both(&self, change: &Change, data: Bufs<'_>, fua: bool) -> Result<()> {
        let turn = self.order.write(change.range());
        let session = self.mirroring();
        let (here, is_mirrored) = rmi::scope(|scope| {
            let there = session.as_ref().map(|session| {
                let sender = Builder::new().class(&self.senders);
                let sender = sender.reactor(rmi::current_reactor().unwrap_or(0));
                sender.spawn_scoped(scope, || self.send(session, change, data).is_ok())
            });
            let here = self.replica.apply(change, data);
            let there = there.and_then(|it| it.ok()?.join().ok());
            (here, there.unwrap_or(false))
        });
        if here.is_err() {
            self.replica.accept_failed(change);
        }
        // The copies may differ now. The region stays dirty until the next session copies it.
        if let Some(session) = &session
            && (!is_mirrored || here.is_err() && !self.should_resign())
        {
            session.life.cancel();
        }
        here?;
        drop(turn);

        if !is_mirrored {
            self.go_ahead()?;
        }
        let number = self.counts.finished.fetch_add(1, SeqCst) + 1;
        if fua {
            return self.flush_as_owner();
        }
        self.counts.cached.fetch_max(number, SeqCst);
        Ok(())
    }

    /// Has the follower make a change.
    pub fn send(&self, session: &Session, change: &Change, data: Bufs<'_>) -> Result<()> {
        let request = (session.id, change.clone());
        let apply = APPLY
            .with(&request)
            .data(data)
            .timeout(self.settings.request_timeout);
        self.with_follower(session, || self.link.with(|peer| apply.call(peer)))
    }

    /// Flushes that wait together share one commit. The caller holds the gate.
    pub fn flush_as_owner(&self) -> Result<()> {
        let counts = &self.counts;
        let needed = counts.finished.load(SeqCst);
        let mut has_committed = counts.commit.lock();
        // Until the first commit, the changes from before the node's start may need one.
        if *has_committed && counts.flushed.load(SeqCst) >= needed {
            return Ok(());
        }
        let (finished, session) = (counts.finished.load(SeqCst), self.mirroring());
        let commits = self.commit_here()?;
        let told = session.map(|session| self.tell(&session, COMMIT, commits));
        if let Some(Ok(())) = told {
            counts.mirrored.store(finished, SeqCst);
        } else if counts.mirrored.load(SeqCst) < finished {
            self.go_ahead()?;
        }
        counts.flushed.store(finished, SeqCst);
        *has_committed = true;
        Ok(())
    }

    /// Fails unless every change of the session so far is durable on both disks. Returns the count of
    /// commits. The caller holds the gate.
    pub fn commit_both(&self, session: &Session) -> Result<u64> {
        let mut has_committed = self.counts.commit.lock();
        let finished = self.counts.finished.load(SeqCst);
        let commits = self.commit_here()?;
        self.tell(session, COMMIT, commits)?;
        self.in_session(session.id)?;
        self.counts.mirrored.store(finished, SeqCst);
        self.counts.flushed.store(finished, SeqCst);
        *has_committed = true;
        Ok(commits)
    }

    /// The follower hears of a commit only after this. Were both disks flushed at once, a power cut
    /// could leave the follower one commit in front, just as a restored backup does.
    fn commit_here(&self) -> Result<u64> {
        let commits = self.replica.standing().commits + 1;
        self.replica.commit(commits)?;
        Ok(commits)
    }

    fn go_ahead(&self) -> Result<()> {
        self.check_owner()?;
        if self.replica.state() != State::Ahead {
            (self.replica).shift(&[State::Owner, State::Alone], State::Ahead)?;
        }
        Ok(())
    }
}
