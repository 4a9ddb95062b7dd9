//! The start of a term: fencing the last owner, and replaying the log.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rmi::sync::{Mutex, RateLimiter};
use rmi::{Class, JoinHandle};

use super::checkpoint::free_empty_pages;
use super::rescue::{Tail, WeakFrame};
use super::{Pool, State};
use crate::failure::{Failure, Result};
use crate::log::{Kind, Log, Position, Root, Scan, Segment};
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
        let (log_bytes, weak) = replay(&log, &mut tree.recent)?;
        log.publish(|root| {
            let open = root.open.unwrap_or(u64::MAX);
            root.segments
                .retain(|&number, it| it.kind == Kind::Pages || number <= open);
            (root.open, root.holds_open) = (weak.as_ref().map(|it| it.segment), weak.is_some());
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
            tail: if weak.is_some() {
                Tail::BeingCopied
            } else {
                Tail::Firm
            },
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
        if let Some(Err(failure)) = weak.map(|it| pool.rescue(&it)) {
            let ended = pool.log.members.end_term(failure);
            threads.into_iter().for_each(|thread| drop(thread.join()));
            return Err(ended);
        }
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
            "of the nodes with the pool's data, it has {found} and it needs {needed}; start the others"
        )));
    }
    for (node, session, root) in attached {
        newest.suspect(node, root.as_ref());
        members.admit(node, session);
    }
    Ok(newest)
}

/// Gathers the changes since the last checkpoint. Returns the bytes of their frames, and the last if it may lack a shard.
fn replay(log: &Log, changes: &mut Changes) -> Result<(u64, Option<WeakFrame>)> {
    let root = log.root().clone();
    let mut bytes = 0;
    for segment in root.segments.values().filter(|it| root.is_in_log(it)) {
        let number = segment.stripe.number;
        let first = if number == root.log_start.segment {
            root.log_start.row
        } else {
            0
        };
        let is_open = root.open == Some(number);
        let (end, weak) = replay_segment(log, segment, first, is_open, changes)?;
        bytes += (end - first) * segment.stripe.row_bytes() as u64;
        // Any later segments have only an unfinished copy of its last frame.
        if is_open {
            let rows = weak
                .as_ref()
                .map_or(end, |it| it.frame.rows.start)
                .max(segment.rows);
            log.root()
                .segments
                .entry(number)
                .and_modify(|it| it.rows = rows);
            return Ok((bytes, weak));
        }
    }
    Ok((bytes, None))
}

/// Returns the row after the last frame, and that frame if it may lack a shard.
fn replay_segment(
    log: &Log,
    segment: &Segment,
    mut row: u64,
    is_open: bool,
    changes: &mut Changes,
) -> Result<(u64, Option<WeakFrame>)> {
    let mut scan = Scan::new(log, Arc::clone(&segment.stripe), Scan::LONG_STEP);
    let (most, mut weak) = (
        if is_open {
            log.shape().rows()
        } else {
            segment.rows
        },
        None,
    );
    while row < most {
        let frame = scan.frame_at(row)?;
        let (is_torn, erasures) = (
            frame.as_ref().is_none_or(|it| !it.is_whole()),
            scan.erasures(),
        );
        let is_known = row < segment.rows || is_torn && scan.has_frame_after(row)?;
        // A frame that is known to have been whole is replayed even if some of its blocks are lost now.
        let Some((records, frame)) = frame
            .filter(|it| is_known || it.is_whole())
            .and_then(|it| Some((it.records()?, it)))
        else {
            if !is_known && erasures <= log.shape().layout.parity() {
                break;
            }
            let (number, absent) = (
                segment.stripe.number,
                Vec::from_iter(segment.stripe.nodes().without(scan.heard).iter()),
            );
            let advice = if absent.is_empty() {
                ", since more of its shards are damaged than the parity covers; mend one of the disks, or restore all of them".into()
            } else {
                format!("; start the nodes {absent:?}")
            };
            return Err(Failure::NotNow(format!(
                "the log cannot be read at row {row} of segment {number}{advice}"
            )));
        };
        let records = postcard::from_bytes(&records)?;
        changes.extend(&records);
        row = frame.rows.end;
        if scan.has_many_repairs() || row > segment.rows {
            repair(log, segment, &mut scan)?;
        }
        // A frame that has a successor was finished.
        let has_all = scan.heard.without(scan.unrepaired) == segment.stripe.nodes();
        weak = (!is_known && !has_all).then_some(WeakFrame {
            segment: segment.stripe.number,
            frame,
            records,
        });
    }
    repair(log, segment, &mut scan).map(|()| (row, weak))
}

/// A full disk must not keep the pool from opening, so what cannot be written now is left to the mender.
fn repair(log: &Log, segment: &Segment, scan: &mut Scan<'_>) -> Result<()> {
    drop(scan.write_repairs());
    log.root()
        .segments
        .entry(segment.stripe.number)
        .and_modify(|it| it.suspects = it.suspects.union(scan.unrepaired));
    log.members.check_term()
}
