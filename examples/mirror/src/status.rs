//! What a node tells its operator.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use rmi::sync::Mutex;

use crate::replica::Replica;
use crate::shape::Shape;
use crate::standing::State;
use crate::volume::{DIVERGED, Mirror, Volume};
use crate::watch::Pulse;

const UNCONFIRMED: &str = "this node may no longer be the owner: it has been started or paused, and \
    the other node has not yet confirmed its role. `mirror status` shows why that cannot be reached. \
    Only if it is gone for good, use `mirror promote --force`";
pub const BLANK: &str = "this copy is blank, as it has never met its owner. One copy of a new \
    volume is created with `--owner`";

/// How a copy stands. `Display` gives a line for each field.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// The volume's name and sizes.
    pub shape: Shape,
    /// This copy's role.
    pub state: State,
    /// A promotion raises it.
    pub epoch: u64,
    /// Bytes in the regions where the copies may differ.
    pub dirty: u64,
    /// Bytes that have checksums. `None` if the disk has no room for any.
    pub checksummed: Option<u64>,
    /// Whether requests are being served, here or by delegation.
    pub is_serving: bool,
    /// What the last heartbeat found.
    pub peer: String,
    /// Bytes that the latest catch-up from this node has copied.
    pub copied: u64,
    /// Bytes that this node has repaired, on either copy, since it started.
    pub repaired: u64,
    /// RDMA reads and writes whose data had to be copied.
    pub bounces: u64,
    /// What needs the operator, if anything does.
    pub problem: Option<String>,
}

/// The latest news, for the status.
#[derive(Default)]
pub struct Notes {
    /// The last heartbeat in words, and its answer.
    peer: Mutex<Option<(String, Option<Pulse>)>>,
    /// Why the last session ended, or did not start.
    pub last_failure: Mutex<Option<String>>,
    /// Why the peer's copy is not of this volume, if it was not when it last answered.
    pub mismatch: Mutex<Option<String>>,
    /// The last error of this follower's disk and its time, until a catch-up ends.
    pub disk_error: Mutex<Option<(String, Instant)>>,
    pub damage: Mutex<Option<String>>,
    pub copied: AtomicU64,
    pub repaired: AtomicU64,
}

impl Notes {
    /// Returns the news, if it has changed.
    pub fn hear(&self, pulse: &Result<Pulse, String>) -> Option<String> {
        let news = match pulse {
            Ok(Pulse { standing, .. }) => format!("{}, epoch {}", standing.state, standing.epoch),
            Err(cause) => format!("lost: {cause}"),
        };
        let before = self.peer.lock().replace((news.clone(), pulse.clone().ok()));
        before.is_none_or(|(old, _)| old != news).then_some(news)
    }

    pub fn why_unconfirmed(&self) -> String {
        self.mismatch().unwrap_or_else(|| UNCONFIRMED.into())
    }

    pub fn mismatch(&self) -> Option<String> {
        let cause = self.mismatch.lock().clone()?;
        Some(format!("the peer does not match: {cause}"))
    }

    pub fn disk_error(&self) -> Option<String> {
        self.disk_error.lock().clone().map(|(error, _)| error)
    }

    /// The last heartbeat would say that neither node is the owner.
    pub fn expect_take_over(&self) {
        *self.peer.lock() = Some(("taking over".into(), None));
    }
}

impl Replica {
    /// What the label says.
    pub fn status(&self) -> Status {
        let (standing, dirty) = (self.standing(), self.maps().dirty);
        let regions = dirty.ones().map(|region| self.shape.bytes_of(region));
        let diverged = (standing.state == State::Diverged).then_some(DIVERGED);
        Status {
            dirty: regions.map(|it| it.end - it.start).sum(),
            checksummed: self.summed(),
            shape: standing.shape,
            state: standing.state,
            epoch: standing.epoch,
            is_serving: false,
            peer: "unknown, as this node is not running".into(),
            copied: 0,
            repaired: 0,
            bounces: 0,
            problem: self.failure().or(diverged).map(str::to_owned),
        }
    }
}

impl Mirror {
    /// How this node stands. It waits for no disk, and not for the peer.
    pub fn status(&self) -> Status {
        let (volume, label) = (&self.volume, self.volume.replica.status());
        let heard = volume.notes.peer.lock().clone();
        let (peer, pulse) = heard.unwrap_or(("not yet heard from".into(), None));
        let is_serving = match label.state.is_owner() {
            true => volume.is_sure_owner() && volume.replica.failure().is_none(),
            false => volume.session().is_some(),
        };
        Status {
            is_serving,
            peer,
            copied: volume.notes.copied.load(SeqCst),
            repaired: volume.notes.repaired.load(SeqCst),
            bounces: volume.link.node.bounces(),
            problem: (label.problem.clone()).or_else(|| volume.problem(label.state, pulse)),
            ..label
        }
    }
}

impl Volume {
    fn problem(&self, state: State, pulse: Option<Pulse>) -> Option<String> {
        let is_blank = self.replica.standing().origin.is_none();
        let theirs_is_blank = pulse.as_ref().map(|it| it.standing.origin.is_none());
        let (theirs, failure) = pulse
            .map(|it| (it.standing.state, it.failure.or(it.disk_error)))
            .unzip();
        let last_failure = self.notes.last_failure.lock().clone();
        let last_failure = last_failure.filter(|_| theirs.is_some() && self.session().is_none());
        let has_no_owner = !state.is_owner() && theirs.is_some_and(|it| !it.is_owner());
        if let Some(problem) = self.notes.mismatch().or(self.notes.disk_error()) {
            return Some(problem);
        }
        let problem = if let Some(failure) = failure.flatten() {
            &format!("on the peer {}, {failure}", self.link.address)
        } else if theirs == Some(State::Diverged) && state.is_owner() {
            "the copies have diverged; see the other node's status"
        } else if has_no_owner && is_blank && theirs_is_blank == Some(true) {
            BLANK
        } else if has_no_owner {
            "neither node is the owner; promote the one that has the latest data"
        } else if last_failure.is_none() && state.is_owner() && !self.is_sure_owner() {
            UNCONFIRMED
        } else if self.is_released.load(SeqCst) {
            "the owner has stopped, and this copy is current; start the owner, or promote this node"
        } else {
            return self.notes.damage.lock().clone().or(last_failure);
        };
        Some(problem.to_owned())
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let checked = match self.checksummed {
            Some(bytes) if bytes == self.shape.size => "all blocks".to_owned(),
            Some(bytes) => format!("the first {bytes} bytes, so far"),
            None => format!(
                "no blocks; that needs a disk of {} bytes",
                self.shape.disk_size()
            ),
        };
        writeln!(f, "volume:  {}", self.shape)?;
        writeln!(f, "state:   {}", self.state)?;
        writeln!(f, "epoch:   {}", self.epoch)?;
        writeln!(f, "serving: {}", if self.is_serving { "yes" } else { "no" })?;
        writeln!(f, "peer:    {}", self.peer)?;
        writeln!(f, "dirty:   {} bytes", self.dirty)?;
        writeln!(f, "copied:  {} bytes", self.copied)?;
        writeln!(f, "checked: {checked}")?;
        writeln!(f, "mended:  {} bytes", self.repaired)?;
        writeln!(f, "bounces: {}", self.bounces)?;
        self.problem
            .iter()
            .try_for_each(|problem| writeln!(f, "problem: {problem}"))
    }
}
