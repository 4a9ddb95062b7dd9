//! The operator's orders and questions, which any node takes.

use rmi::block::{self, DeviceId, ErrorKind};
use rmi::rdma::Peer;
use serde::{Deserialize, Serialize};

use super::ownership::{Sighting, Survey};
use super::services::{COMMAND, GROWN, ORDER, REPORT, STATUS};
use super::{Owner, Shared};
use crate::catalog::VolumeInfo;
use crate::failure::{Failure, Result};
use crate::pool::{Command, Outcome, Report};
use crate::status::{Health, NodeStatus, Status};

/// Something for the pool to do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Makes an empty volume with this name and size.
    Create(String, u64),
    /// Makes a read-only copy of the first, with the second name.
    Snapshot(String, String),
    /// Makes a writable copy of the first, with the second name.
    Clone(String, String),
    /// Gives a volume this size.
    Grow(String, u64),
    /// Deletes a volume or a snapshot, unless a node has it open.
    Delete(String),
    /// Lists the volumes and the snapshots.
    List,
    /// Starts to check and repair every shard. The status shows how far that is.
    Scrub,
    /// Checks the counts of references and of space, and finds the volumes that have lost data.
    Check,
}

/// A node that runs in another process.
pub struct Remote(pub Peer);

impl Remote {
    /// Like [`Array::order`](crate::Array::order).
    ///
    /// # Errors
    /// The same, and if the node is lost.
    pub fn order(&self, order: &Order) -> block::Result<Outcome> {
        Ok(ORDER.call(&self.0, order).map_err(Failure::from)?)
    }

    /// Like [`Array::status`](crate::Array::status).
    ///
    /// # Errors
    /// If the node is lost.
    pub fn status(&self) -> block::Result<Status> {
        Ok(STATUS.call(&self.0, &()).map_err(Failure::from)?)
    }
}

impl Shared {
    fn command(&self, command: &Command) -> Result<Outcome> {
        let deadline = || {
            (!matches!(command, Command::Audit))
                .then(|| rmi::now() + self.cluster.settings.patience)
        };
        self.submit(|ticket, owner| match owner {
            Owner::Here(pool) => pool.command(ticket, command),
            Owner::There(peer) => Ok(COMMAND
                .with(&(ticket, command.clone()))
                .deadline(deadline())
                .call(peer)?),
        })
    }

    pub(super) fn find(&self, name: &str) -> Result<VolumeInfo> {
        match self.command(&Command::Find(name.to_owned()))? {
            Outcome::Volume(found) => Ok(found),
            other => Err(Failure::invalid(format!(
                "the owner has answered {other:?}"
            ))),
        }
    }

    pub(super) fn order(&self, order: Order) -> Result<Outcome> {
        let (uuid, is_growing) = (
            DeviceId::random().to_bytes(),
            matches!(order, Order::Grow(..)),
        );
        let outcome = self.command(&match order {
            Order::Create(name, size) => Command::Create { name, uuid, size },
            Order::Snapshot(source, name) => Command::Copy {
                source,
                name,
                uuid,
                is_snapshot: true,
            },
            Order::Clone(source, name) => Command::Copy {
                source,
                name,
                uuid,
                is_snapshot: false,
            },
            Order::Grow(name, size) => Command::Grow { name, size },
            Order::Delete(name) => Command::Delete(self.unused(&name)?),
            Order::List => Command::List,
            Order::Scrub => Command::Scrub,
            Order::Check => Command::Audit,
        })?;
        if is_growing && let Outcome::Volume(volume) = &outcome {
            // A node that does not hear this asks for the size soon.
            let tell = |peer| {
                GROWN
                    .with(volume)
                    .timeout(4 * self.cluster.settings.beat())
                    .start(peer)
            };
            Vec::from_iter(self.cluster.peers.iter().map(tell))
                .into_iter()
                .for_each(|call| drop(call.wait()));
        }
        Ok(outcome)
    }

    /// A volume's id, unless some node that answers has it open.
    fn unused(&self, name: &str) -> Result<u64> {
        let id = self.find(name)?.id;
        let has_it = |(sighting, _): &(Option<Sighting>, _)| {
            sighting
                .iter()
                .flat_map(|it| &it.exports)
                .any(|it| it.0 == id)
        };
        match self.survey().nodes.iter().position(has_it) {
            Some(node) => Err(Failure::new(
                ErrorKind::Busy,
                format!(
                    "node {node} exports `{name}`; first run `array unexport {name} --node {}`",
                    self.cluster.settings.nodes[node]
                ),
            )),
            None => Ok(id),
        }
    }

    pub(super) fn status(&self) -> Status {
        let (settings, shape) = (&self.cluster.settings, &self.cluster.store.shape);
        let report = self.attempt(&mut |ticket, owner| match owner {
            Owner::Here(pool) => pool.report(ticket),
            // A lost question must not make the node's writes start again.
            Owner::There(peer) => REPORT
                .with(&ticket)
                .timeout(settings.timeout)
                .call(peer)
                .map_err(|error| Failure::NotNow(error.to_string())),
        });
        let (survey, epoch) = (self.survey(), self.route.lock().epoch);
        let node = |(number, (sighting, verdict)): (usize, &(Option<Sighting>, Result<()>))| {
            let is_blank = sighting.as_ref().is_some_and(|it| it.disk.pool.is_none());
            let (trouble, suspect_shards) = report.as_ref().map_or_else(
                |_| (is_blank.then(|| "its disk is blank".to_owned()), 0),
                |it| it.nodes[number].clone(),
            );
            NodeStatus {
                address: settings.nodes[number].clone(),
                problem: verdict.as_ref().err().map(Failure::to_string).or(trouble),
                suspect_shards,
                exports: sighting
                    .iter()
                    .flat_map(|it| &it.exports)
                    .map(|(_, name)| name.clone())
                    .collect(),
            }
        };
        let nodes = Vec::from_iter(survey.nodes.iter().enumerate().map(node));
        let (health, problem) = diagnose(&report, &survey, &nodes, epoch.owner);
        let report = report.ok();
        let is_full = report.as_ref().is_some_and(|it| it.is_full);
        let fullness = is_full.then(|| {
            "there is no room for writes; discard blocks, or delete volumes or snapshots".to_owned()
        });
        let problem = problem
            .into_iter()
            .chain(fullness)
            .reduce(|first, second| format!("{first}. Also, {second}"));
        Status {
            pool: shape.name.clone(),
            layout: shape.layout.to_string(),
            health,
            problem,
            owner: epoch.owner,
            epoch: epoch.count,
            nodes,
            space: report.as_ref().map(|it| it.space),
            rebuild: report.as_ref().and_then(|it| it.rebuild),
            scrub: report.as_ref().and_then(|it| it.scrub),
            damaged_segments: report.as_ref().map_or(0, |it| it.damaged_segments),
            repaired: report.as_ref().map_or(0, |it| it.repaired),
        }
    }
}

fn diagnose(
    report: &Result<Report>,
    survey: &Survey,
    nodes: &[NodeStatus],
    owner: usize,
) -> (Health, Option<String>) {
    let (health, problem) = match (report, &survey.pool) {
        (Err(_), Err(too_few)) => (Health::Offline, too_few.to_string()),
        (Err(_), _) if survey.nodes[owner].0.is_none() => (
            Health::Offline,
            format!(
                "the owner does not answer; start node {owner}, or run `array promote` on another"
            ),
        ),
        (Err(failure), _) => (Health::Offline, failure.to_string()),
        (Ok(report), _) if report.damaged_segments > 0 => (
            Health::Damaged,
            format!(
                "some data, in {} of the segments, cannot be recovered; reading it fails until it is written again, and `array scrub` names its volumes",
                report.damaged_segments
            ),
        ),
        _ if nodes.iter().any(|it| it.problem.is_some()) => (
            Health::Degraded,
            "not every node can be used; see below".into(),
        ),
        (Ok(report), _) if report.rebuild.is_some() => return (Health::Rebuilding, None),
        _ => return (Health::Healthy, None),
    };
    (health, Some(problem))
}
