//! The log: segments on the stores, and the frames in them.

mod frame;
mod parity;
mod read;
mod root;
mod scan;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use frame::{Draft, Frame, Sealed, overhead};
use rmi::block::{DeviceId, ErrorKind};
use rmi::io::IoBuf;
use rmi::sync::{Mutex, MutexGuard};
pub use root::{Kind, Pointer, Position, Root, Segment, Stripe};
pub use scan::Scan;

use crate::failure::{Failure, Result, encode};
use crate::members::{Members, Nodes};
use crate::shape::{PAGE, Shape};
use crate::store::Label;
use crate::store::services::Session;

const PARTED: &str = "its disk has writes that the pool has lost, since another disk was restored from a backup while \
    this one was away. It is left as it is; `array format --force` gives those writes up";

pub struct Log {
    pub members: Members,
    /// As it will next be published. It is never held during a request to a store.
    root: Mutex<Root>,
    /// Held while a root is published, and taken before `root`.
    published: Mutex<Published>,
    /// Segments that a published root no longer lists. Their slots are free once nobody else has them.
    retired: Mutex<Vec<Arc<Stripe>>>,
    /// How many segments could be opened, when that was last counted.
    spare: AtomicU64,
    /// The bytes that were written to the stores, with their parity, and those of them that were repairs.
    pub written: AtomicU64,
    pub repaired: AtomicU64,
}

#[derive(Default)]
struct Published {
    /// By node: the count of the last root that it has stored in this term.
    stored: [u64; crate::shape::MOST_NODES],
    last: Vec<u8>,
}

impl Log {
    pub fn new(members: Members, mut root: Root) -> Self {
        root.inherit(members.epoch);
        Self {
            members,
            root: Mutex::new(root),
            published: Mutex::default(),
            retired: Mutex::default(),
            spare: AtomicU64::new(0),
            written: AtomicU64::new(0),
            repaired: AtomicU64::new(0),
        }
    }

    pub fn shape(&self) -> &Shape {
        self.members.shape()
    }

    pub fn root(&self) -> MutexGuard<'_, Root> {
        self.root.lock()
    }

    /// Changes the root, and returns when a quorum has it. The segments that `change` removes are free after that.
    pub fn publish(&self, change: impl FnOnce(&mut Root)) -> Result<()> {
        self.publish_with(&mut self.published.lock(), change)
    }

    /// Publishes the root if it has changed, as it does with each frame.
    pub fn publish_news(&self) -> Result<()> {
        self.publish_news_with(&mut self.published.lock())
    }

    fn publish_news_with(&self, published: &mut Published) -> Result<()> {
        let has_news = encode(&*self.root()) != published.last;
        match has_news {
            true => self.publish_with(published, |_| ()),
            false => Ok(()),
        }
    }

    fn publish_with(
        &self,
        published: &mut Published,
        change: impl FnOnce(&mut Root),
    ) -> Result<()> {
        // Only a term's last root may reach too few nodes.
        self.members.check_term()?;
        let mut root = self.root();
        let before = Vec::from_iter(root.segments.values().map(|it| Arc::clone(&it.stripe)));
        change(&mut root);
        root.version.1 += 1;
        // `removed` keeps their slots taken until the root is out.
        let removed = Vec::from_iter(
            before
                .into_iter()
                .filter(|it| !root.segments.contains_key(&it.number)),
        );
        self.retired.lock().extend(removed.iter().cloned());
        let (count, bytes) = (root.version.1, encode(&*root));
        drop(root);
        let stored = self.members.publish(&bytes[..].into())?;
        stored
            .iter()
            .for_each(|node| published.stored[node] = count);
        published.last = bytes;
        drop(removed);
        self.count_spare();
        Ok(())
    }

    /// Takes a store into use that has just attached, and has shown `label`.
    pub fn admit(&self, node: usize, session: Session, label: &Label) -> Result<()> {
        let theirs = label
            .root
            .as_ref()
            .map(|(_, bytes)| postcard::from_bytes::<Root>(bytes))
            .transpose()?;
        if theirs
            .as_ref()
            .is_some_and(|it| self.root().has_parted_from(it))
        {
            return Err(self.members.refuse(node, PARTED));
        }
        let mut published = self.published.lock();
        let known = (self.members.epoch, published.stored[node]);
        // A disk that has forgotten something may have forgotten a newer owner too.
        if theirs
            .as_ref()
            .is_none_or(|it| known.1 > 0 && it.version < known)
        {
            self.members.confirm(Nodes::default())?;
        }
        // It may have lost the latest frames, so a quorum must know of them before it counts for a takeover.
        self.publish_news_with(&mut published)?;
        let mut root = self.root();
        root.suspect(node, theirs.as_ref());
        self.members.admit(node, session);
        let held = root
            .open
            .filter(|_| root.holds_open)
            .and_then(|number| root.segments.get(&number).cloned());
        drop(root);
        if let Some(segment) = held.filter(|it| it.stripe.nodes().has(node)) {
            self.complete_last_frame(&segment, node)
                .inspect_err(|_| self.members.dismiss(node))?;
        }
        self.publish_with(&mut published, |_| ())
    }

    /// The nodes that may get new frames, without one that is only half admitted.
    pub fn fully_admitted(&self) -> Nodes {
        let _no_admission = self.published.lock();
        self.members.writable()
    }

    /// Gives a node its shard of the frame after a segment's known rows. With a root it counts for the next
    /// takeover, which would take a lack of that shard as a sign that the frame was never finished.
    fn complete_last_frame(&self, segment: &Segment, node: usize) -> Result<()> {
        let mut scan = Scan::new(self, Arc::clone(&segment.stripe), 1);
        let is_whole = scan.frame_at(segment.rows)?.is_some_and(|it| it.is_whole());
        scan.write_repairs()?;
        match is_whole && scan.heard.without(scan.unrepaired).has(node) {
            true => Ok(()),
            false => Err(self.members.refuse(
                node,
                "its shard of the log's last frame cannot be written yet",
            )),
        }
    }

    /// The free slots of each node that may get new frames, with those that have the most first.
    fn free_slots(&self, root: &Root) -> Vec<(usize, BTreeSet<u64>)> {
        let mut retired = self.retired.lock();
        retired.retain(|it| Arc::strong_count(it) > 1);
        let mut free = vec![BTreeSet::from_iter(0..self.shape().slots); self.shape().nodes];
        for stripe in root.segments.values().map(|it| &it.stripe).chain(&*retired) {
            stripe
                .places
                .iter()
                .for_each(|(node, slot)| _ = free[*node].remove(slot));
        }
        let writable = self.members.writable();
        let mut free = Vec::from_iter(free.into_iter().enumerate().filter(|it| writable.has(it.0)));
        // The parity moves from node to node, so that reads use them all.
        let turn = root.next_segment as usize % free.len().max(1);
        free.rotate_left(turn);
        free.sort_by_key(|(_, slots)| std::cmp::Reverse(slots.len()));
        free
    }

    /// How many shards a new segment would have. `None` if too few nodes can be written.
    pub fn width(&self) -> Option<usize> {
        let (layout, writable) = (self.shape().layout, self.members.writable().len());
        (writable >= layout.data()).then(|| writable.min(layout.width()))
    }

    /// Whether frames may go to this segment: it is as wide as can be, and all of its nodes can be written.
    pub fn is_current(&self, stripe: &Stripe) -> bool {
        self.members.writable().has_all(stripe.nodes()) && self.width() == Some(stripe.places.len())
    }

    /// How many more segments can be opened.
    pub fn spare(&self) -> u64 {
        self.spare.load(Relaxed)
    }

    pub fn count_spare(&self) {
        let root = self.root();
        let free = Vec::from_iter(self.free_slots(&root).iter().map(|(_, slots)| slots.len()));
        // The nodes with the most cannot make up for the others, since a segment takes one slot of each.
        let limits = |width: usize| {
            (0..width)
                .map(|skipped| free[skipped..].iter().sum::<usize>() / (width - skipped))
                .min()
        };
        let spare = self
            .width()
            .filter(|&width| width <= free.len())
            .and_then(limits);
        self.spare.store(spare.unwrap_or(0) as u64, Relaxed);
    }

    /// Opens a segment, and returns the draft of its first frame.
    pub fn open_segment(&self, kind: Kind) -> Result<Draft> {
        let (mut published, mut root) = (self.published.lock(), self.root());
        let free = self.free_slots(&root);
        let first_free = |(node, slots): &(usize, BTreeSet<u64>)| Some((*node, *slots.first()?));
        let places = self.width().and_then(|width| {
            free.get(..width)?
                .iter()
                .map(first_free)
                .collect::<Option<Vec<_>>>()
        });
        let mut places = places.ok_or_else(no_space)?;
        let number = root.next_segment;
        places.sort();
        let turn = number as usize % places.len();
        places.rotate_left(turn);
        let stripe = Arc::new(Stripe {
            number,
            salt: *DeviceId::random()
                .to_bytes()
                .last_chunk()
                .expect("an id is longer"),
            data: places.len() - self.shape().layout.parity(),
            places,
        });
        let segment = Segment {
            stripe: Arc::clone(&stripe),
            kind,
            rows: 0,
            page_bytes: 0,
            suspects: Nodes::default(),
            is_damaged: false,
        };
        root.segments.insert(number, segment);
        root.next_segment += 1;
        if kind == Kind::Blocks && !root.holds_open {
            root.open = Some(number);
        }
        drop(root);
        self.publish_with(&mut published, |_| ())?;
        Ok(Draft::new(stripe, 0, self.shape().rows()))
    }

    /// Returns when every shard of the frame is durable.
    pub fn write(&self, mut frame: Sealed) -> Result<()> {
        let (stripe, rows) = (Arc::clone(&frame.stripe), frame.rows.clone());
        let shards = shards_of(&stripe, frame.checksummed())?;
        let request = |(&(node, slot), shard)| {
            (
                node,
                self.shape().offset_of(slot, rows.start),
                IoBuf::as_ref(shard),
            )
        };
        self.members.write(&Vec::from_iter(
            stripe.places.iter().zip(&shards).map(request),
        ))?;
        self.written
            .fetch_add(shards.iter().map(|it| it.len() as u64).sum(), Relaxed);
        self.root()
            .segments
            .entry(stripe.number)
            .and_modify(|it| it.rows = rows.end);
        Ok(())
    }

    /// Whether every shard of a segment is there, as far as anyone knows.
    pub fn is_sound(&self, number: u64) -> bool {
        let attached = self.members.attached();
        let is_sound = |it: &Segment| {
            it.stripe
                .nodes()
                .without(attached)
                .union(it.suspects)
                .is_empty()
                && !it.is_damaged
        };
        self.root().segments.get(&number).is_some_and(is_sound)
    }
}

pub fn no_space() -> Failure {
    Failure::new(ErrorKind::NoSpace, "the pool is full")
}

/// Deals whole rows of content out to their shards, and computes the parity.
fn shards_of(stripe: &Stripe, content: &[u8]) -> Result<Vec<IoBuf>> {
    let new = |_| IoBuf::try_unzeroed(content.len() / stripe.data);
    let mut shards = stripe
        .places
        .iter()
        .map(new)
        .collect::<Result<Vec<_>, _>>()?;
    for (index, page) in content.chunks(PAGE).enumerate() {
        shards[index % stripe.data][index / stripe.data * PAGE..][..PAGE].copy_from_slice(page);
    }
    let (data, rest) = shards.split_at_mut(stripe.data);
    parity::encode(
        &Vec::from_iter(data.iter().map(|it| &it[..])),
        &mut Vec::from_iter(rest.iter_mut().map(|it| &mut it[..])),
    );
    Ok(shards)
}
