//! Comparing the two copies while clients use them.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use rmi::block::{self, Error, ErrorKind};
use rmi::rdma::Context;
use serde::{Deserialize, Serialize};

use crate::link::{Failure, INSPECT, Result, VERIFY, buffer};
use crate::replica::{Block, Change, MAX_TRANSFER};
use crate::session::SessionId;
use crate::shape::{pieces, runs};
use crate::standing::State;
use crate::volume::{Mirror, Route, Volume};

const MOST_LISTED: usize = 20;
const NOT_IN_STEP: &str = "the copies can be compared only while both nodes run and are up to \
    date; see `mirror status`";

/// What a comparison found, in bytes. `Display` gives a line for each field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Findings {
    /// Read from both copies.
    pub compared: u64,
    /// Bad on the owner's disk, and taken from the follower's.
    pub repaired_on_owner: u64,
    /// Bad on the follower's disk, and taken from the owner's.
    pub repaired_on_follower: u64,
    /// Bad on both disks.
    pub damaged: u64,
    /// Different on the two disks, with no checksum to say which is right.
    pub differing: u64,
    /// The first few places that are damaged or differ.
    pub unrepaired: Vec<Range<u64>>,
}

impl Findings {
    fn add(&mut self, more: Self) {
        self.compared += more.compared;
        self.repaired_on_owner += more.repaired_on_owner;
        self.repaired_on_follower += more.repaired_on_follower;
        self.damaged += more.damaged;
        self.differing += more.differing;
        self.unrepaired.extend(more.unrepaired);
        self.unrepaired.truncate(MOST_LISTED);
    }
}

impl Mirror {
    /// Compares the copies, and repairs each block that is bad on one of them. It works on either node.
    ///
    /// `progress` gets the bytes that are done. It stops if its thread's token is cancelled, or the
    /// node [stops waiting](Self::stop_waiting).
    pub fn verify(&self, mut progress: impl FnMut(u64)) -> block::Result<Findings> {
        let (volume, mut findings) = (&self.volume, Findings::default());
        let is_in_step = matches!(volume.replica.state(), State::Owner | State::Follower);
        if !is_in_step || volume.mirroring().is_none() {
            return Err(Error::new(ErrorKind::Offline, NOT_IN_STEP));
        }
        for range in pieces(0..volume.replica.shape.size, MAX_TRANSFER as u64) {
            let found = self.submit(|place| match place {
                Route::Here => volume.compare(range.clone()),
                Route::There(session) => {
                    let header = (session.id, range.clone());
                    (volume.link).call(VERIFY, &header, volume.settings.request_timeout)
                }
            });
            if rmi::CancelToken::current().is_cancelled() || volume.stop_waiting.is_cancelled() {
                let problem = "the comparison was stopped before its end";
                return Err(Error::new(ErrorKind::Cancelled, problem));
            }
            findings.add(found?);
            progress(findings.compared);
        }
        if findings.unrepaired.is_empty() {
            volume.notes.damage.lock().take();
        }
        Ok(findings)
    }
}

impl Volume {
    pub fn on_verify(
        &self,
        (id, range): (SessionId, Range<u64>),
        _: &mut Context<'_>,
    ) -> Result<Findings> {
        self.as_owner(Some(id), || self.compare(range))
    }

    /// Only checksums cross the network, unless a block needs repair. The caller holds the gate.
    fn compare(&self, range: Range<u64>) -> Result<Findings> {
        let session = (self.mirroring()).filter(|_| self.replica.state() == State::Owner);
        let session = session.ok_or_else(|| Failure::NotNow(NOT_IN_STEP.into()))?;
        let (offset, len) = (range.start, range.end.wrapping_sub(range.start));
        let mut data = buffer(len)?;
        let turn = self.order.write(range);
        let reading = self.read_and_repair(offset, &mut data)?;
        let theirs = self.tell(&session, INSPECT, (offset, len))?;
        let pairs = Vec::from_iter(reading.blocks.iter().copied().zip(theirs));
        let runs_where = |holds: fn(Block, Block) -> bool| {
            let runs = runs(pairs.len(), |index| holds(pairs[index].0, pairs[index].1));
            Vec::from_iter(runs.iter().map(|run| self.part_of(offset, &data, run)))
        };

        let mut findings = Findings {
            compared: len,
            repaired_on_owner: reading.repaired,
            ..Findings::default()
        };
        for (run, bytes) in runs_where(|mine, theirs| mine.is_good() && !theirs.is_good()) {
            tracing::warn!("the other copy's bytes {run:?} are bad, and are rewritten");
            self.replica.mark(&run, true)?;
            self.send(&session, &Change::Write(run), bytes.into())?;
            findings.repaired_on_follower += bytes.len() as u64;
            self.notes.repaired.fetch_add(bytes.len() as u64, SeqCst);
        }
        for (run, bytes) in runs_where(|mine, _| !mine.is_good()) {
            findings.damaged += bytes.len() as u64;
            findings.unrepaired.push(run);
        }
        let differs = |mine: Block, theirs: Block| {
            mine.is_good() && theirs.is_good() && mine.found != theirs.found
        };
        for (run, bytes) in runs_where(differs) {
            findings.differing += bytes.len() as u64;
            findings.unrepaired.push(run);
        }
        drop(turn);
        if findings.repaired_on_owner + findings.repaired_on_follower > 0 {
            self.commit_both(&session)?;
        }
        Ok(findings)
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = [
            ("compared:", self.compared),
            ("repaired on the owner:", self.repaired_on_owner),
            ("repaired on the follower:", self.repaired_on_follower),
            ("damaged on both:", self.damaged),
            ("different:", self.differing),
        ];
        for (name, bytes) in lines {
            writeln!(f, "{name:25} {bytes} bytes")?;
        }
        let unrepaired = |range| writeln!(f, "{:25} bytes {range:?}", "not repaired:");
        self.unrepaired.iter().try_for_each(unrepaired)
    }
}
