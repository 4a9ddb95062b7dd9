//! The start of a term: fencing the last owner, and replaying the log.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rmi::sync::{Mutex, RateLimiter};
use rmi::{Class, JoinHandle};

use super::checkpoint::free_empty_pages;
use super::{Pool, State};
use crate::failure::{Failure, Result};
use crate::log::{Log, Position, Root, Scan, Segment};
use crate::members::Members;
use crate::threads::in_parallel;
use crate::tree::{Changes, Tree};

impl Pool {
    /// Makes this node the owner, with the stores of `nodes`. Returns the pool and its threads. The caller's token
    /// is the term's.
    pub fn take_over(
        members: Members,
        nodes: &[usize],
        class: &Class,
    ) -> Result<(Arc<Self>, Vec<JoinHandle<()>>)> {
        let settings = members.settings().clone();
        let root = fence(&members, nodes)?;
        let (mut tree, log) = (
            Tree::new(root.tree, settings.memory / 2),
            Log::new(members, root),
        );
        let open = |root: &Root| {
            root.open
                .and_then(|it| root.segments.get(&it))
                .map(|it| (it.stripe.number, it.rows))
        };
        let known = open(&log.root());
        let log_bytes = replay(&log, &mut tree.recent)?;
        // The last frame may never have reached a node that is away. No later change must depend on it.
        let found = open(&log.root());
        let has_weak_tail = found.is_some_and(|(number, _)| {
            found != known
                && !log
                    .members
                    .attached()
                    .has_all(log.root().segments[&number].stripe.nodes())
        });
        log.publish(|root| {
            root.open = None;
            free_empty_pages(root, None);
        })?;

        let root = log.root();
        let (end, tree_bytes) = (
            Position {
                segment: root.next_segment,
                row: 0,
            },
            root.tree_bytes(),
        );
        drop(root);
        let state = State {
            tree,
            draft: None,
            records: Changes::default(),
            is_closing: false,
            is_frame_full: false,
            closed: 0,
            wanted: 0,
            durable: 0,
            durable_end: end,
            merged_until: end,
            has_weak_tail,
            log_bytes,
            setbacks: (0, None),
            tickets: Default::default(),
        };
        let pool = Arc::new(Self {
            log,
            state: Mutex::new(state),
            committed: Default::default(),
            rotation: Mutex::default(),
            page_draft: Mutex::default(),
            committer: Default::default(),
            checkpointer: Default::default(),
            cleaner: Default::default(),
            mender: Default::default(),
            repair_limit: RateLimiter::new(settings.repair_rate.get()),
            scrub: Mutex::default(),
            most_to_mend: AtomicU64::new(0),
            tree_bytes: AtomicU64::new(tree_bytes),
            written: AtomicU64::new(0),
        });
        let threads = pool.start(class)?;
        Ok((pool, threads))
    }
}

/// Attaches to a quorum, and returns the newest root.
fn fence(members: &Members, nodes: &[usize]) -> Result<Root> {
    let attached = Mutex::new(Vec::new());
    in_parallel(nodes, nodes.len(), |&node| {
        if let Ok((session, label)) = members.attach(node) {
            let root = label
                .root
                .map(|(_, bytes)| postcard::from_bytes::<Root>(&bytes))
                .transpose()?;
            attached.lock().push((node, session, root));
        }
        members.check_term()
    })?;
    let (mut attached, shape) = (attached.into_inner(), members.shape());
    let roots = || attached.iter().filter_map(|it| it.2.as_ref());
    let mut newest = roots()
        .max_by_key(|it| it.version)
        .cloned()
        .unwrap_or_default();
    // A new pool needs all of its disks, since a missing one might hold a pool already.
    if attached.len() < shape.nodes || newest.next_segment > 0 {
        attached.retain(|it| it.2.is_some());
    }
    attached.retain(|it| {
        it.2.as_ref()
            .is_none_or(|theirs| !newest.has_parted_from(theirs))
    });
    if attached.len() < shape.quorum() {
        let (found, needed) = (attached.len(), shape.quorum());
        return Err(Failure::NotNow(format!(
            "only {found} nodes with the pool's data are up, and it needs {needed}"
        )));
    }
    for (node, session, root) in attached {
        newest.suspect(node, root.as_ref());
        members.admit(node, session);
    }
    Ok(newest)
}

/// Gathers the changes since the last checkpoint, and returns the bytes of their frames.
fn replay(log: &Log, changes: &mut Changes) -> Result<u64> {
    let root = log.root().clone();
    let mut bytes = 0;
    for segment in root.segments.values().filter(|it| root.is_in_log(it)) {
        let number = segment.stripe.number;
        let first = if number == root.log_start.segment {
            root.log_start.row
        } else {
            0
        };
        let end = replay_segment(log, segment, first, root.open == Some(number), changes)?;
        bytes += (end - first) * segment.stripe.row_bytes() as u64;
        if end > segment.rows {
            // A node that is away may lack the last frame. Its own root has fewer rows, so it will be suspected.
            log.root()
                .segments
                .entry(number)
                .and_modify(|it| it.rows = end);
        }
    }
    Ok(bytes)
}

/// Returns the row after the last frame.
fn replay_segment(
    log: &Log,
    segment: &Segment,
    mut row: u64,
    is_open: bool,
    changes: &mut Changes,
) -> Result<u64> {
    let mut scan = Scan::new(log, Arc::clone(&segment.stripe), Scan::LONG_STEP);
    while row
        < if is_open {
            log.shape().rows()
        } else {
            segment.rows
        }
    {
        let (frame, is_known) = (scan.frame_at(row)?, row < segment.rows);
        // A frame that is known to have been whole is replayed even if some of its blocks are lost now.
        let Some((records, end)) = frame
            .filter(|it| is_known || it.is_whole())
            .and_then(|it| Some((it.records()?, it.rows.end)))
        else {
            if !is_known && scan.erasures() <= log.shape().layout.parity() {
                break;
            }
            let (number, absent) = (
                segment.stripe.number,
                Vec::from_iter(segment.stripe.nodes().without(scan.heard).iter()),
            );
            let advice = if absent.is_empty() {
                String::new()
            } else {
                format!("; start the nodes {absent:?}")
            };
            return Err(Failure::NotNow(format!(
                "the log cannot be read at row {row} of segment {number}{advice}"
            )));
        };
        changes.extend(&postcard::from_bytes(&records)?);
        row = end;
        if scan.has_many_repairs() || !is_known {
            repair(log, segment, &mut scan)?;
        }
    }
    repair(log, segment, &mut scan).map(|()| row)
}

/// A full disk must not keep the pool from opening, so what cannot be written now is left to the mender.
fn repair(log: &Log, segment: &Segment, scan: &mut Scan<'_>) -> Result<()> {
    let wrong = scan.nodes_to_repair();
    if scan.write_repairs().is_err() {
        log.root()
            .segments
            .entry(segment.stripe.number)
            .and_modify(|it| it.suspects = it.suspects.union(wrong));
    }
    log.members.check_term()
}
