//! The owner's side: it changes both copies, and catches the follower up.

use std::sync::atomic::Ordering::SeqCst;

use fixedbitset::FixedBitSet;
use rmi::Builder;
use rmi::io::Bufs;

use crate::follower::Invitation;
use crate::link::{Failure, Request, Result, Tag, buffer};
use crate::replica::{Change, MAX_TRANSFER};
use crate::standing::{Standing, State};
use crate::volume::{Session, Volume};

impl Volume {
    pub fn may_serve(&self) -> bool {
        self.replica.state().is_owner() && self.is_confirmed.load(SeqCst) && !self.is_fenced()
    }

    /// Runs a client's request, during which this node stays the owner. One that the follower has
    /// delegated names its session.
    pub fn as_owner(
        &self,
        session: Option<u64>,
        request: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let _open = self.gate.read();
        session.map(|id| self.in_session(id)).transpose()?;
        if !self.may_serve() {
            let doubt =
                "this node may no longer be the owner; start the other, or promote this one";
            return Err(Failure::NotNow(doubt.into()));
        }
        self.shield.run(request)
    }

    pub fn on_read(
        &self,
        (id, offset, len): (u64, u64, usize),
        request: &mut Request<'_>,
    ) -> Result<()> {
        let mut data = buffer(len)?;
        self.as_owner(Some(id), || {
            Ok(self.replica.read(offset, data.bufs_mut())?)
        })?;
        request.give(data)
    }

    pub fn on_change(&self, (id, change): (u64, Change), request: &mut Request<'_>) -> Result<()> {
        let data = request.take()?;
        self.replica.check(change, data.bufs())?;
        self.as_owner(Some(id), || self.change_both(change, data.bufs()))
    }

    /// Returns once both copies have the change, or this one has it and has recorded that the other
    /// does not. The caller holds the gate.
    pub fn change_both(&self, change: Change, data: Bufs<'_>) -> Result<()> {
        let changes_before = self.changes.load(SeqCst);
        let _turn = self.order.wait_for_turn(change.range());
        self.replica.mark(change.range())?;

        let session = self.session();
        let (here, is_mirrored) = rmi::scope(|scope| {
            let there = session.as_ref().map(|session| {
                let sender = Builder::new().class(&self.senders);
                let sender = sender.reactor(rmi::current_reactor().unwrap_or(0));
                sender.spawn_scoped(scope, || self.send(session, change, data).is_ok())
            });
            let here = self.replica.apply(change, data);
            (
                here,
                there.and_then(|it| it.ok()?.join().ok()).unwrap_or(false),
            )
        });
        if here.is_err() || !is_mirrored {
            // The copies may differ now. The region stays dirty until the next session copies it.
            self.end_session();
        }
        here?;

        match change {
            Change::Flush if is_mirrored => _ = self.flushed.fetch_max(changes_before, SeqCst),
            Change::Flush if self.flushed.load(SeqCst) >= changes_before => {}
            _ if !is_mirrored => self.go_ahead()?,
            _ if change.needs_flush() => _ = self.changes.fetch_add(1, SeqCst),
            _ => {}
        }
        Ok(())
    }

    /// Has the follower make a change.
    fn send(&self, session: &Session, change: Change, data: Bufs<'_>) -> Result<()> {
        let patience = self.settings.patience;
        let sent = session.life.run(|| {
            self.link
                .push(Tag::Apply, (session.id, change), data, patience)
        });
        if let Err(failure) = &sent {
            if let Failure::NotNow(_) = failure {
                // It may have been promoted, and then nothing more may be acknowledged here.
                drop(session.life.run(|| self.ask_peer()));
            }
            self.give_up(session, failure);
        }
        sent
    }

    fn go_ahead(&self) -> Result<()> {
        if self.is_fenced() {
            return Err(Failure::NotNow("the other node has been promoted".into()));
        } else if self.replica.state() != State::Ahead {
            self.replica
                .shift(&[State::Owner, State::Alone], State::Ahead)?;
        }
        Ok(())
    }

    /// Whether clients have been told of changes that the other copy may lack.
    pub fn is_ahead(&self) -> bool {
        self.replica.state() == State::Ahead
            || self.flushed.load(SeqCst) < self.changes.load(SeqCst)
    }

    /// Runs a whole session: catches the follower up, and then keeps the map small.
    pub fn lead(&self, follower: Standing, is_whole: bool) -> Result<()> {
        let session = self.invite(follower, is_whole)?;
        let result = self.catch_up(&session).and_then(|()| {
            while !session.life.wait_timeout(self.settings.timeout) {
                self.sweep(&session, &FixedBitSet::new())?;
            }
            Ok(())
        });
        session.life.cancel();
        let _quiet = self.gate.write();
        if !self.stop.is_cancelled() {
            let state = if self.is_ahead() {
                State::Ahead
            } else {
                State::Alone
            };
            self.replica.shift(&[State::Owner], state)?;
        }
        result
    }

    fn invite(&self, follower: Standing, is_whole: bool) -> Result<Session> {
        // Once the follower has joined, nothing shows that it shared no history.
        if is_whole {
            let mut all = self.replica.shape.empty_map();
            all.insert_range(..);
            self.replica.add_dirty(&all);
        }
        // And an owner whose disk has failed must not make its follower stale.
        self.replica.store_map()?;

        let owner = self.replica.standing();
        let generation = owner.next_generation();
        let invitation = Invitation { owner, follower };
        let (id, theirs) = self
            .link
            .call(Tag::Join, invitation, self.settings.patience)?;

        let _quiet = self.gate.write();
        self.replica.add_dirty(&theirs);
        self.replica
            .update(|mine| (mine.state, mine.generation) = (State::Ahead, generation))?;
        self.is_confirmed.store(true, SeqCst);
        Ok(self.start_session(id))
    }

    /// Copies the dirty regions. Meanwhile clients' changes already go to both copies.
    fn catch_up(&self, session: &Session) -> Result<()> {
        let (mut pending, mut last_sweep) = (self.replica.dirty(), rmi::now());
        let (size, region_size) = (self.replica.shape.size, self.replica.shape.region_size);
        tracing::info!(
            "catching {} up: {} regions",
            self.link.address,
            pending.count_ones(..)
        );
        self.copied.store(0, SeqCst);
        while let Some(region) = pending.minimum() {
            let start = region as u64 * region_size;
            let end = size.min(start + region_size);
            for offset in (start..end).step_by(MAX_TRANSFER) {
                self.copy(session, offset, (end - offset).min(MAX_TRANSFER as u64))?;
            }
            pending.remove(region);
            if rmi::now() >= last_sweep + self.settings.timeout {
                self.sweep(session, &pending)?;
                last_sweep = rmi::now();
            }
        }

        // The first flush does most of the work, before clients are held up.
        self.flush_both(session)?;
        let _quiet = self.gate.write();
        self.flush_both(session)?;
        let generation = self.replica.standing().next_generation();
        let call = || {
            self.link.call::<()>(
                Tag::CaughtUp,
                (session.id, generation),
                self.settings.patience,
            )
        };
        session.life.run(call)?;
        self.replica.clear_dirty();
        self.replica
            .update(|mine| (mine.state, mine.generation) = (State::Owner, generation))?;
        tracing::info!("both copies are up to date");
        Ok(())
    }

    fn copy(&self, session: &Session, offset: u64, len: u64) -> Result<()> {
        let mut data = buffer(len as usize)?;
        let _turn = self.order.wait_for_turn(offset..offset + len);
        self.replica.read(offset, data.bufs_mut())?;
        let (fua, may_discard) = (false, true);
        match data.iter().all(|&byte| byte == 0) {
            true => self.send(
                session,
                Change::Zero {
                    offset,
                    len,
                    fua,
                    may_discard,
                },
                Bufs::default(),
            )?,
            false => self.send(session, Change::Write { offset, len, fua }, data.bufs())?,
        }
        self.copied.fetch_add(len, SeqCst);
        Ok(())
    }

    /// Fails unless every change of the session so far is durable on both disks.
    fn flush_both(&self, session: &Session) -> Result<()> {
        let changes = self.changes.load(SeqCst);
        self.replica.flush()?;
        self.send(session, Change::Flush, Bufs::default())?;
        self.in_session(session.id)?;
        self.flushed.fetch_max(changes, SeqCst);
        Ok(())
    }

    /// Takes off the map what has not been changed since the last sweep, and is not `pending`.
    fn sweep(&self, session: &Session, pending: &FixedBitSet) -> Result<()> {
        if self.replica.dirty().is_clear() {
            return Ok(());
        }
        self.flush_both(session)?;
        let quiet = self.gate.write();
        self.in_session(session.id)?;
        let has_shrunk = self.replica.sweep(pending);
        drop(quiet);
        if has_shrunk {
            self.replica.store_map()?;
        }
        Ok(())
    }

    /// Leaves the least for the next start to copy.
    pub fn settle(&self) -> Result<()> {
        let _quiet = self.gate.write();
        let Some(session) = self
            .session()
            .filter(|_| self.replica.state() == State::Owner)
        else {
            return Ok(self.replica.flush()?);
        };
        self.flush_both(&session)?;
        self.replica.clear_dirty();
        Ok(self.replica.store_map()?)
    }

    /// Becomes the follower, so that the other node can be promoted with nothing lost.
    pub fn on_hand_over(&self, id: u64, _: &mut Request<'_>) -> Result<()> {
        let _quiet = self.gate.write();
        let session = self.in_session(id)?;
        if self.replica.state() != State::Owner {
            return Err(Failure::NotNow("the catch-up has not ended".into()));
        }
        self.flush_both(&session)?;
        self.replica.clear_dirty();
        // The next epoch is the other node's, even if this one never hears of it again.
        self.replica
            .update(|mine| (mine.state, mine.epoch) = (State::Follower, mine.epoch + 1))?;
        // The last heartbeat's news would say that neither node is the owner.
        *self.notes.peer.lock() = "taking over".into();
        session.life.cancel();
        tracing::info!("handed the volume over to {}", self.link.address);
        Ok(())
    }
}
