//! The queue that carries tasks to one reactor: a lane from each other reactor, and one slow queue
//! for overflow and for OS threads.
//!
//! Each producer's order holds across an overflow, by two rules:
//!
//! - A producer that has overflowed stays off its lane until the consumer has acknowledged all
//!   that it sent the slow way.
//! - So whatever is in a lane is older than its producer's unacknowledged overflow, and the
//!   consumer empties the lane before it takes an overflowed item.

mod lane;
mod slow;

use std::collections::VecDeque;
use std::sync::Arc;

use slow::Slow;

/// An item, and the lane that it overflowed from.
type Overflow<T> = (Option<usize>, T);

/// Makes a queue with `lanes` fast producers. The calling OS thread touches the memory first.
pub fn new<T>(lanes: usize) -> (Consumer<T>, Vec<Producer<T>>, Remote<T>) {
    let slow = Arc::new(Slow::new());
    let (writers, readers): (Vec<_>, Vec<_>) = (0..lanes).map(|_| lane::new()).unzip();
    let producers = writers.into_iter().enumerate().map(|(index, lane)| {
        let slow = Arc::clone(&slow);
        Producer { lane, index, slow }
    });
    let producers = producers.collect();
    let consumer = Consumer {
        lanes: readers.into(),
        slow: Arc::clone(&slow),
        taken: VecDeque::new(),
        next_source: 0,
    };
    (consumer, producers, Remote(slow))
}

/// Takes each reactor's producers, one for each of the others, and gives each reactor its
/// producers by destination, with a gap at its own index.
pub fn deal<T>(mut by_queue: Vec<Vec<Producer<T>>>) -> Vec<Vec<Option<Producer<T>>>> {
    let reactors = by_queue.len();
    let hand = |from| {
        let queues = by_queue.iter_mut().enumerate();
        let lanes = queues.map(|(to, lanes)| (to != from).then(|| lanes.pop()).flatten());
        lanes.collect()
    };
    (0..reactors).map(hand).collect()
}

/// One reactor's end of another's queue. Aligned, so that two reactors' ends share no cache line.
#[repr(align(128))]
pub struct Producer<T> {
    lane: lane::Writer<T>,
    index: usize,
    slow: Arc<Slow<Overflow<T>>>,
}

impl<T> Producer<T> {
    /// Never fails or waits. Uses no read-modify-write unless the lane overflows (invariant 2), and
    /// says whether it did not.
    #[inline]
    pub fn push(&mut self, item: T) -> bool {
        let overflow = |item| self.slow.push((Some(self.index), item));
        self.lane.push_or_divert(item).map_err(overflow).is_ok()
    }
}

/// The end for any number of OS threads.
pub struct Remote<T>(Arc<Slow<Overflow<T>>>);

impl<T> Remote<T> {
    /// Never fails or waits.
    pub fn push(&self, item: T) {
        self.0.push((None, item));
    }

    /// Whether the consumer has seen all that did not come through a lane.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The owning reactor's end.
pub struct Consumer<T> {
    lanes: Box<[lane::Reader<T>]>,
    slow: Arc<Slow<Overflow<T>>>,
    /// Taken from the slow queue and not yet handed out, oldest first.
    taken: VecDeque<Overflow<T>>,
    /// A lane's index, or one more than the last for the slow queue.
    next_source: usize,
}

impl<T> Consumer<T> {
    /// Takes the next item. The lanes and the slow queue take turns, so none can starve another.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        let mut source = self.next_source;
        for _ in 0..=self.lanes.len() {
            let (item, after) = match self.lanes.get_mut(source) {
                Some(lane) => (lane.pop(), source + 1),
                None if self.slow.is_empty() && self.taken.is_empty() => (None, 0),
                None => (self.pop_slow(), 0),
            };
            source = after;
            if item.is_some() {
                self.next_source = source;
                return item;
            }
        }
        None
    }

    #[inline(never)]
    fn pop_slow(&mut self) -> Option<T> {
        if self.taken.is_empty() {
            self.slow.take_all(&mut self.taken);
        }
        if let (Some(index), _) = *self.taken.front()? {
            if let Some(older) = self.lanes[index].pop() {
                return Some(older);
            }
            self.lanes[index].acknowledge();
        }
        self.taken.pop_front().map(|(_, item)| item)
    }

    /// Whether [`pop`](Self::pop) would find nothing.
    pub fn is_empty(&self) -> bool {
        self.taken.is_empty() && self.slow.is_empty() && self.lanes.iter().all(|l| l.is_empty())
    }
}
