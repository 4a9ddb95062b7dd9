//! The stores, as one owner sees them during one term.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rmi::CancelToken;
use rmi::block::ErrorKind;
use rmi::io::IoBuf;
use rmi::rdma::{Peer, Pending};
use rmi::sync::Mutex;

use crate::failure::{Failure, Result};
use crate::settings::Settings;
use crate::shape::Shape;
use crate::store::services::{ATTACH, Attachment, PING, PUBLISH, READ, Session, WRITE};
use crate::store::{Epoch, Label, PoolId, Store};

/// A set of nodes, with a bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Nodes(u32);

impl Nodes {
    pub fn has(self, node: usize) -> bool {
        self.0 >> node & 1 == 1
    }

    pub fn has_all(self, others: Self) -> bool {
        others.without(self).is_empty()
    }

    pub fn with(self, node: usize) -> Self {
        Self(self.0 | 1 << node)
    }

    pub fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    pub fn union(self, others: Self) -> Self {
        Self(self.0 | others.0)
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..crate::shape::MOST_NODES).filter(move |&node| self.has(node))
    }
}

impl FromIterator<usize> for Nodes {
    fn from_iter<I: IntoIterator<Item = usize>>(nodes: I) -> Self {
        nodes.into_iter().fold(Self::default(), Self::with)
    }
}

/// What a node knows in all of its terms.
pub struct Cluster {
    pub store: Store,
    pub settings: Settings,
    /// By node, with this one among them.
    pub peers: Vec<Peer>,
    /// By node: until when its disk is taken to be full, and gets no new segments.
    pub full_until: Mutex<Vec<Option<Instant>>>,
}

/// One store.
#[derive(Default)]
struct Member {
    /// The number of its session, or 0 while it is detached.
    session: AtomicU64,
    /// Why it was last detached, or could not be attached.
    trouble: Mutex<Option<String>>,
}

pub struct Members {
    pub cluster: Arc<Cluster>,
    pub epoch: Epoch,
    pub pool: PoolId,
    /// Cancelled when the term ends.
    pub life: CancelToken,
    end: OnceLock<String>,
    members: Vec<Member>,
    sessions: AtomicU64,
    full: AtomicU32,
    /// The rounds of confirmation that have begun, and the latest that has succeeded.
    rounds: (AtomicU64, Mutex<u64>),
}

/// Some pages of one disk, and whether all of them could be read.
pub struct Pages {
    pub bytes: IoBuf,
    pub are_whole: bool,
}

/// A call to a store in a session.
struct Call<R> {
    node: usize,
    session: Session,
    pending: Pending<R, Failure>,
}

impl Members {
    pub fn new(cluster: &Arc<Cluster>, epoch: Epoch, pool: PoolId, life: CancelToken) -> Self {
        let members = Self {
            cluster: Arc::clone(cluster),
            epoch,
            pool,
            life,
            end: OnceLock::new(),
            members: cluster.peers.iter().map(|_| Member::default()).collect(),
            sessions: AtomicU64::new(0),
            full: AtomicU32::new(0),
            rounds: Default::default(),
        };
        members.note_full_disks();
        members
    }

    pub fn shape(&self) -> &Shape {
        &self.cluster.store.shape
    }

    pub fn settings(&self) -> &Settings {
        &self.cluster.settings
    }

    /// Ends the term, and returns what its requests now fail with.
    pub fn end_term(&self, cause: impl ToString) -> Failure {
        if !self.life.is_cancelled() && self.end.set(cause.to_string()).is_ok() {
            tracing::warn!(
                "this node's term as the owner has ended: {}",
                cause.to_string()
            );
        }
        self.life.cancel();
        self.ended()
    }

    fn ended(&self) -> Failure {
        let cause = self.end.get().map_or("it is stopping", String::as_str);
        Failure::NotNow(format!("the owner's term has ended: {cause}"))
    }

    pub fn check_term(&self) -> Result<()> {
        match self.life.is_cancelled() {
            true => Err(self.ended()),
            false => Ok(()),
        }
    }

    pub fn session(&self, node: usize) -> Option<Session> {
        let (epoch, number) = (self.epoch, self.members[node].session.load(SeqCst));
        (number > 0).then_some(Session { epoch, number })
    }

    pub fn attached(&self) -> Nodes {
        (0..self.members.len())
            .filter(|&node| self.session(node).is_some())
            .collect()
    }

    /// Those that may get new frames.
    pub fn writable(&self) -> Nodes {
        self.attached().without(self.full())
    }

    pub fn full(&self) -> Nodes {
        Nodes(self.full.load(SeqCst))
    }

    /// Call it now and then, so that full disks are tried again.
    pub fn note_full_disks(&self) {
        let until = self.cluster.full_until.lock();
        let full = (0..until.len()).filter(|&node| until[node].is_some_and(|it| rmi::now() < it));
        self.full.store(Nodes::from_iter(full).0, SeqCst);
    }

    pub fn trouble(&self, node: usize) -> Option<String> {
        self.members[node].trouble.lock().clone()
    }

    /// Has a store obey a new session. It is not used until [`admit`](Self::admit).
    pub fn attach(&self, node: usize) -> Result<(Session, Label)> {
        let session = Session {
            epoch: self.epoch,
            number: self.sessions.fetch_add(1, SeqCst) + 1,
        };
        let attachment = Attachment {
            session,
            pool: self.pool,
            shape: self.shape().clone(),
            node,
        };
        let call = ATTACH.with(&attachment).timeout(self.settings().timeout);
        let label = call.call(&self.cluster.peers[node]).map_err(Failure::from);
        label
            .map(|label| (session, label))
            .inspect_err(|failure| self.note(node, failure))
    }

    pub fn admit(&self, node: usize, session: Session) {
        self.members[node].session.store(session.number, SeqCst);
    }

    /// Takes back an admission.
    pub fn dismiss(&self, node: usize) {
        self.members[node].session.store(0, SeqCst);
    }

    /// Notes why a store that has attached is not admitted.
    pub fn refuse(&self, node: usize, why: &str) -> Failure {
        let failure = Failure::NotNow(why.to_owned());
        self.note(node, &failure);
        failure
    }

    fn note(&self, node: usize, failure: &Failure) {
        *self.members[node].trouble.lock() = Some(failure.to_string());
        if let Failure::Fenced = failure {
            self.end_term(failure);
        }
    }

    /// Detaches a store whose request has failed, since that request may still be carried out.
    fn settle<R>(&self, node: usize, session: Session, outcome: Result<R>) -> Result<R> {
        let Err(failure) = outcome else {
            return outcome;
        };
        self.check_term()?;
        self.note(node, &failure);
        if failure.is(ErrorKind::NoSpace) {
            self.cluster.full_until.lock()[node] = Some(rmi::now() + 4 * self.settings().timeout);
            self.note_full_disks();
        } else if self.members[node]
            .session
            .compare_exchange(session.number, 0, SeqCst, SeqCst)
            .is_ok()
        {
            tracing::warn!("node {node} is out of use: {failure}");
            if self.attached().len() < self.shape().quorum() {
                self.end_term("too few nodes are up");
            }
        }
        Err(Failure::NotNow(format!("on node {node}, {failure}")))
    }

    fn start<R>(
        &self,
        node: usize,
        start: impl FnOnce(Session, &Peer) -> Pending<R, Failure>,
    ) -> Option<Call<R>> {
        let session = self.session(node)?;
        Some(Call {
            node,
            session,
            pending: start(session, &self.cluster.peers[node]),
        })
    }

    fn finish<R: serde::de::DeserializeOwned>(&self, call: Option<Call<R>>) -> Result<(R, IoBuf)> {
        let Call {
            node,
            session,
            pending,
        } = call.ok_or_else(|| Failure::NotNow("a node is out of use".into()))?;
        let answer = self.settle(node, session, pending.wait().map_err(Failure::from))?;
        Ok((answer.reply, answer.data))
    }

    /// Reads several disks at once. Each request is a node, an offset and a length. `None` if the node did not answer.
    pub fn read(&self, requests: &[(usize, u64, usize)]) -> Vec<Option<Pages>> {
        let (store, timeout) = (&self.cluster.store, self.settings().timeout);
        let start = |&(node, offset, len): &(usize, u64, usize)| {
            let start = |session, peer: &Peer| {
                READ.with(&(session, offset))
                    .room(len)
                    .timeout(timeout)
                    .start(peer)
            };
            (node != store.node).then(|| self.start(node, start))
        };
        let calls = Vec::from_iter(requests.iter().map(start));
        let finish = |(call, &(node, offset, len)): (Option<_>, &(usize, u64, usize))| {
            let (are_whole, bytes) = match call {
                Some(call) => self.finish(call).ok()?,
                None => {
                    let (session, mut bytes) =
                        (self.session(node)?, IoBuf::try_unzeroed(len).ok()?);
                    (
                        self.settle(node, session, store.read(session, offset, &mut bytes))
                            .ok()?,
                        bytes,
                    )
                }
            };
            (bytes.len() == len).then_some(Pages { bytes, are_whole })
        };
        calls.into_iter().zip(requests).map(finish).collect()
    }

    /// Writes to several disks at once, durably. Each request is a node, an offset and the bytes.
    pub fn write(&self, requests: &[(usize, u64, &[u8])]) -> Result<()> {
        let timeout = self.settings().timeout;
        let start = |&(node, offset, bytes): &(usize, u64, &[u8])| {
            self.start(node, |session, peer| {
                WRITE
                    .with(&(session, offset))
                    .data(bytes)
                    .timeout(timeout)
                    .start(peer)
            })
        };
        let calls = Vec::from_iter(requests.iter().map(start));
        let sessions = Vec::from_iter(calls.iter().flatten().map(|it| (it.node, it.session)));
        let finish = |so_far: Result<()>, call| so_far.and(self.finish(call).map(drop));
        calls.into_iter().fold(Ok(()), finish)?;
        // One that has attached again since may have another disk.
        match sessions
            .iter()
            .find(|&&(node, session)| self.session(node) != Some(session))
        {
            Some((node, _)) => Err(Failure::NotNow(format!(
                "node {node} was lost during a write"
            ))),
            None => Ok(()),
        }
    }

    /// Gives a root to every attached store, and returns those that have it. The term ends unless they are a quorum.
    pub fn publish(&self, root: &Arc<[u8]>) -> Result<Nodes> {
        let timeout = self.settings().timeout;
        let start = |session, peer: &Peer| {
            PUBLISH
                .with(&(session, self.pool, Arc::clone(root)))
                .timeout(timeout)
                .start(peer)
        };
        let calls = Vec::from_iter((0..self.members.len()).map(|node| self.start(node, start)));
        let stored = calls
            .into_iter()
            .enumerate()
            .filter_map(|(node, call)| self.finish(call).ok().map(|_| node));
        match Nodes::from_iter(stored) {
            stored if stored.len() >= self.shape().quorum() => Ok(stored),
            _ => Err(self.end_term("too few nodes are up")),
        }
    }

    /// A heartbeat.
    pub fn ping(&self, node: usize) -> Result<()> {
        self.finish(self.start_ping(node)).map(drop)
    }

    fn start_ping(&self, node: usize) -> Option<Call<()>> {
        self.start(node, |session, peer| {
            PING.with(&session)
                .timeout(self.settings().timeout)
                .start(peer)
        })
    }

    /// Fails unless this node was still the owner at some moment since the caller's request arrived. The stores in
    /// `heard` have obeyed it since then.
    pub fn confirm(&self, heard: Nodes) -> Result<()> {
        let store = &self.cluster.store;
        let is_obeyed_here = || {
            self.session(store.node)
                .is_some_and(|it| store.obey(it, || Ok(())).is_ok())
        };
        let heard = if heard.has(store.node) || is_obeyed_here() {
            heard.with(store.node)
        } else {
            heard
        };
        if heard.len() >= self.shape().witnesses() {
            return Ok(());
        }
        // Callers that wait together share a round. One that has already begun is too early.
        let (begun, latest) = &self.rounds;
        let (too_early, mut latest) = (begun.load(SeqCst), latest.lock());
        if *latest <= too_early {
            let round = begun.fetch_add(1, SeqCst) + 1;
            self.ask_witnesses(is_obeyed_here().then_some(store.node))?;
            *latest = round;
        }
        Ok(())
    }

    fn ask_witnesses(&self, known: Option<usize>) -> Result<()> {
        let known = Nodes::from_iter(known);
        let others = self.attached().without(known).iter();
        let mut calls = Vec::from_iter(others.filter_map(|node| self.start_ping(node)));
        let mut missing = self.shape().witnesses() - known.len();
        while missing > 0 && !calls.is_empty() {
            let mut select = rmi::sync::queue::Select::new();
            calls.iter().for_each(|call| _ = select.recv(&call.pending));
            let first = select.ready();
            drop(select);
            missing -= usize::from(self.finish(Some(calls.remove(first))).is_ok());
        }
        match missing {
            0 => Ok(()),
            _ => Err(self.end_term("too few nodes confirm it")),
        }
    }
}
