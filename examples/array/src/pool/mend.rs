//! Taking back the nodes that return, rebuilding what they lack, and scrubbing.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Pool;
use crate::failure::{Failure, Result};
use crate::log::{Scan, Segment};
use crate::members::Nodes;
use crate::status::Progress;

impl Pool {
    pub(super) fn keep_attached(&self, node: usize) {
        let members = &self.log.members;
        loop {
            if members.session(node).is_some() {
                // A failure detaches it.
                drop(members.ping(node));
            } else if members
                .attach(node)
                .and_then(|(session, label)| self.log.admit(node, session, &label))
                .is_ok()
            {
                tracing::info!("node {node} is in use");
                self.mender.ring();
            }
            if members.life.wait_timeout(members.settings().beat()) {
                return;
            }
        }
    }

    pub(super) fn keep_mending(&self) {
        let members = &self.log.members;
        // The segments that cannot be mended until some other node is back.
        let (mut postponed, mut attached) = (BTreeSet::new(), members.attached());
        let mut next_to_scrub = None;
        while self.is_alive() {
            if std::mem::replace(&mut attached, members.attached()) != attached {
                postponed.clear();
            }
            let is_due = |it: &&Segment| {
                it.suspects != it.suspects.without(members.writable())
                    && !postponed.contains(&it.stripe.number)
            };
            let suspect = self.log.root().segments.values().find(is_due).cloned();
            let outcome = match suspect {
                Some(segment) => self
                    .mend(&segment)
                    .map(|is_whole| postponed.extend((!is_whole).then_some(segment.stripe.number))),
                None if self.scrub.lock().is_some_and(|it| it.done < it.total) => {
                    self.scrub_next(&mut next_to_scrub)
                }
                None => {
                    self.mender.wait(members.settings().timeout);
                    Ok(())
                }
            };
            if outcome.is_err() {
                members.life.wait_timeout(members.settings().beat());
            }
        }
    }

    /// Starts a scrub, unless one is running.
    pub(super) fn start_scrub(&self) {
        let total = self.log.root().segments.len() as u64;
        let mut scrub = self.scrub.lock();
        if scrub.is_none_or(|it| it.done == it.total) {
            *scrub = Some(Progress { done: 0, total });
        }
        self.mender.ring();
    }

    /// `left` has the numbers of the segments that are still to be scrubbed.
    fn scrub_next(&self, left: &mut Option<Vec<u64>>) -> Result<()> {
        let numbers =
            left.get_or_insert_with(|| self.log.root().segments.keys().rev().copied().collect());
        let segment = numbers
            .last()
            .and_then(|number| self.log.root().segments.get(number).cloned());
        segment.map(|it| self.mend(&it)).transpose()?;
        numbers.pop();
        let remaining = numbers.len() as u64;
        self.scrub
            .lock()
            .iter_mut()
            .for_each(|it| it.done = it.total.saturating_sub(remaining));
        left.take_if(|it| it.is_empty());
        Ok(())
    }

    /// Checks every page of a segment, and repairs what it can. Returns false if it needs a node that is away.
    fn mend(&self, segment: &Segment) -> Result<bool> {
        let (members, number) = (&self.log.members, segment.stripe.number);
        let sessions = || {
            Vec::from_iter(
                segment
                    .stripe
                    .nodes()
                    .iter()
                    .map(|node| (node, members.session(node))),
            )
        };
        // The rows are read after the sessions, so that a node has been given every later row in its session.
        let (before, rows) = (
            sessions(),
            self.log
                .root()
                .segments
                .get(&number)
                .map_or(0, |it| it.rows),
        );
        let mut scan = Scan::new(&self.log, Arc::clone(&segment.stripe), Scan::LONG_STEP);
        let (mut row, mut is_whole) = (0, true);
        while row < rows && self.log.root().segments.contains_key(&number) {
            let frame = scan.frame_at(row)?;
            is_whole &= frame.as_ref().is_some_and(|it| it.is_whole());
            row = frame.map_or(row + 1, |it| it.rows.end);
            if scan.has_many_repairs() {
                scan.write_repairs()?;
            }
            self.pace(std::mem::take(&mut scan.bytes_read))?;
        }
        scan.write_repairs()?;

        // A node that attaches again is suspected under this lock.
        let mut root = self.log.root();
        if sessions() != before
            || before
                .iter()
                .any(|(node, session)| session.is_some() && !scan.heard.has(*node))
        {
            return Err(Failure::NotNow("a node has come or gone".into()));
        }
        let present = Nodes::from_iter(before.iter().filter(|it| it.1.is_some()).map(|it| it.0));
        let is_settled = is_whole || present == segment.stripe.nodes();
        if let Some(segment) = root.segments.get_mut(&number).filter(|_| is_settled) {
            if !is_whole && !segment.is_damaged {
                tracing::error!("some of segment {number} cannot be recovered");
            }
            (segment.suspects, segment.is_damaged) = (
                segment.suspects.without(present).union(scan.unrepaired),
                !is_whole,
            );
        }
        Ok(is_settled)
    }

    /// Keeps repairs to their rate.
    pub(super) fn pace(&self, bytes: u64) -> Result<()> {
        if bytes > 0 {
            let _ = self.repair_limit.acquire(bytes);
        }
        self.log.members.check_term()
    }
}
