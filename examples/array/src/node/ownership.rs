//! Finding out who the owner is, and becoming it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use rmi::block::DeviceId;
use rmi::{CancelToken, JoinHandle};
use serde::{Deserialize, Serialize};

use super::Shared;
use super::services::SURVEY;
use crate::failure::{Failure, Result};
use crate::members::Members;
use crate::pool::Pool;
use crate::store::{Epoch, PoolId, Standing};

/// What a node says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sighting {
    pub disk: Standing,
    /// The id and the name of each volume that it has open.
    pub exports: Vec<(u64, String)>,
    /// Why it is not the owner, if it has tried to be.
    pub setback: Option<String>,
}

/// What the nodes have said.
pub struct Survey {
    /// By node. The error says why its disk is of no use to this pool.
    pub nodes: Vec<(Option<Sighting>, Result<()>)>,
    pub newest: Epoch,
    /// The error says why no node can be the owner.
    pub pool: Result<Option<PoolId>>,
}

/// Where requests go.
#[derive(Clone, Default)]
pub struct Route {
    pub epoch: Epoch,
    /// While this node is the owner.
    pub pool: Option<Arc<Pool>>,
    /// Cancelled when the route changes, so that no request waits for an owner that has been replaced.
    pub life: CancelToken,
}

/// This node's part as the owner.
#[derive(Default)]
pub struct Candidacy {
    /// Whether an election has chosen this node, and until when that holds.
    pub election: Option<(bool, Instant)>,
    pub setback: Option<String>,
}

impl Shared {
    pub(super) fn sighting(&self) -> Sighting {
        let exports = self
            .open_volumes()
            .iter()
            .map(|it| (it.id, it.name.clone()))
            .collect();
        Sighting {
            disk: self.cluster.store.standing(),
            exports,
            setback: self.candidacy.lock().setback.clone(),
        }
    }

    pub(super) fn survey(&self) -> Survey {
        let (shape, timeout) = (&self.cluster.store.shape, 4 * self.cluster.settings.beat());
        let calls = Vec::from_iter(
            self.cluster
                .peers
                .iter()
                .map(|peer| SURVEY.with(&()).timeout(timeout).start(peer)),
        );
        let answers = Vec::from_iter(
            calls
                .into_iter()
                .map(|call| call.wait().map(|it| it.reply).map_err(Failure::from)),
        );
        let usable = |pool| {
            answers.iter().enumerate().filter_map(move |(node, it)| {
                it.as_ref()
                    .ok()
                    .filter(|it| it.disk.check(shape, node, pool).is_ok())
            })
        };
        let having = |pool| usable(None).filter(|it| it.disk.pool == Some(pool)).count();
        let pool = usable(None)
            .filter_map(|it| it.disk.pool)
            .max_by_key(|&pool| having(pool));
        let (found, needed) = (pool.map_or(0, having), shape.quorum());
        let verdict = match found >= needed || usable(pool).count() == shape.nodes {
            true => Ok(pool),
            false if found == 0 => Err(format!(
                "no node that is up has the pool's data; a new pool starts when all {} are up",
                shape.nodes
            )),
            false => Err(format!(
                "of the nodes with the pool's data, it has {found} and it needs {needed}; start the others"
            )),
        };
        let newest = usable(pool)
            .map(|it| it.disk.promised)
            .max()
            .unwrap_or_default();
        let judge = |(node, answer): (usize, Result<Sighting>)| match answer {
            Ok(sighting) => (
                Some(sighting.clone()),
                sighting.disk.check(shape, node, pool),
            ),
            Err(failure) => (None, Err(failure)),
        };
        Survey {
            nodes: answers.into_iter().enumerate().map(judge).collect(),
            newest,
            pool: verdict.map_err(Failure::NotNow),
        }
    }

    /// The pool, if this node is its owner.
    pub(super) fn pool(&self) -> Result<Arc<Pool>> {
        let pool = self.route.lock().pool.clone().filter(|it| it.is_alive());
        pool.ok_or_else(|| {
            let why = self
                .candidacy
                .lock()
                .setback
                .clone()
                .unwrap_or_else(|| "it is taking over, or has been replaced".into());
            Failure::NotNow(format!(
                "node {} does not serve as the owner: {why}",
                self.cluster.store.node
            ))
        })
    }

    fn set_route(&self, epoch: Epoch, pool: Option<Arc<Pool>>) {
        let mut route = self.route.lock();
        if epoch != route.epoch || pool.is_some() || route.pool.is_some() {
            std::mem::replace(
                &mut *route,
                Route {
                    epoch,
                    pool,
                    life: self.stop.child(),
                },
            )
            .life
            .cancel();
        }
    }

    /// Follows the owner, and takes over when it is this node's turn.
    pub(super) fn watch(&self) {
        let beat = self.cluster.settings.beat();
        while !self.stop.is_cancelled() {
            if let Ok(pool) = self.pool() {
                pool.log.members.life.wait();
            } else if self.take_over(false).is_err() {
                self.watcher.wait(beat);
            }
        }
    }

    /// Makes this node the owner, if it `insists`, or has been elected, or was the last owner.
    pub(super) fn take_over(&self, insists: bool) -> Result<()> {
        let mut threads = self.term.lock();
        if self
            .pool()
            .is_ok_and(|pool| !insists || pool.log.members.confirm(Default::default()).is_ok())
        {
            return Ok(());
        }
        let known = self.route.lock().epoch;
        self.set_route(known, None);
        threads.drain(..).for_each(|thread| drop(thread.join()));

        let survey = self.survey();
        // Without a quorum, the newest epoch may not be among those that it has found.
        let newest = if survey.pool.is_ok() {
            survey.newest
        } else {
            survey.newest.max(known)
        };
        self.set_route(newest, None);
        if newest > known
            && known.count > 0
            && known.owner == self.cluster.store.node
            && newest.owner != known.owner
        {
            // The operator may have replaced this node since the last vote.
            self.candidacy
                .lock()
                .election
                .take_if(|(has_won, _)| *has_won);
        }
        let election = self
            .candidacy
            .lock()
            .election
            .filter(|(_, until)| rmi::now() < *until);
        let is_its_turn = insists
            || election.map_or(newest.owner == self.cluster.store.node, |(has_won, _)| {
                has_won
            });
        let outcome =
            is_its_turn.then(|| self.begin_term(survey).map(|started| *threads = started));
        let setback = outcome
            .as_ref()
            .and_then(|it| it.as_ref().err())
            .map(Failure::to_string);
        if std::mem::replace(&mut self.candidacy.lock().setback, setback.clone()) != setback
            && !self.stop.is_cancelled()
        {
            setback.inspect(|why| tracing::warn!("this node cannot be the owner yet: {why}"));
        }
        outcome.unwrap_or_else(|| Err(Failure::NotNow("another node is the owner".into())))
    }

    fn begin_term(&self, survey: Survey) -> Result<Vec<JoinHandle<()>>> {
        let id = survey
            .pool?
            .unwrap_or_else(|| DeviceId::random().to_bytes());
        // A blank or restored disk may have forgotten an epoch that this node has seen or used.
        let count = survey.newest.count.max(self.highest_count.load(SeqCst)) + 1;
        self.highest_count.store(count, SeqCst);
        let (epoch, life) = (
            Epoch {
                count,
                owner: self.cluster.store.node,
            },
            self.stop.child(),
        );
        let usable =
            Vec::from_iter((0..survey.nodes.len()).filter(|&node| survey.nodes[node].1.is_ok()));
        let members = Members::new(&self.cluster, epoch, id, life.clone());
        let (pool, threads) = life
            .run(|| Pool::take_over(members, &usable, &self.term_class))
            .inspect_err(|_| life.cancel())?;
        tracing::info!("this node is the owner, in epoch {count}");
        self.set_route(epoch, Some(pool));
        Ok(threads)
    }
}
