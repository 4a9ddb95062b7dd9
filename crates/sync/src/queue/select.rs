//! Waiting for the first of several operations.

use std::time::{Duration, Instant};
use std::{fmt, mem};

use rmi_runtime::raw::simulation::random_below;
use rmi_runtime::raw::waiting::{Wait, deadline_after, note_failed_try, spend, wait_any};
use smallvec::SmallVec;

use super::operation::{Operation, Selectable, Ticket};
use super::{ReadyTimeoutError, SelectTimeoutError, SendError, Sender};
use super::{TryReadyError, TrySelectError};

/// One random number has enough bits for the order of this many operations.
const SHORT: usize = 12;

#[derive(Clone, Copy)]
struct Case<'a> {
    operation: &'a dyn Operation,
    index: usize,
}

/// Waits for the first of a list of operations that is built at run time, as in
/// `crossbeam-channel`. For a fixed list, use [`select!`](super::select).
///
/// If several are ready, one is chosen at random. A disconnected queue is ready.
///
/// ```
/// use rmi_sync::queue::{self, Select};
///
/// let (senders, receivers): (Vec<_>, Vec<_>) = (0..4).map(|_| queue::bounded(1)).unzip();
/// senders[2].send("hello").unwrap();
///
/// let mut select = Select::new();
/// for receiver in &receivers {
///     select.recv(receiver);
/// }
/// let operation = select.select();
/// assert_eq!(operation.index(), 2);
/// assert_eq!(operation.recv(&receivers[2]), Ok("hello"));
/// ```
#[derive(Clone, Default)]
pub struct Select<'a> {
    cases: SmallVec<[Case<'a>; 6]>,
    next_index: usize,
    is_biased: bool,
}

impl<'a> Select<'a> {
    /// An empty list.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty list, in which the earliest ready operation is chosen.
    #[inline]
    pub fn new_biased() -> Self {
        Self {
            is_biased: true,
            ..Self::default()
        }
    }

    /// Adds a send, and returns its index.
    pub fn send<T>(&mut self, sender: &'a Sender<T>) -> usize {
        self.add(sender)
    }

    /// Adds a receive, or a wait for anything else that is [`Selectable`], and returns its index.
    pub fn recv<S: Selectable>(&mut self, source: &'a S) -> usize {
        self.add(source)
    }

    #[inline]
    fn add(&mut self, operation: &'a dyn Operation) -> usize {
        let index = self.next_index;
        self.next_index += 1;
        self.cases.push(Case { operation, index });
        index
    }

    /// Removes an operation. The others keep their indexes.
    ///
    /// # Panics
    /// If there is none with this index.
    #[track_caller]
    pub fn remove(&mut self, index: usize) {
        let position = self.cases.iter().position(|case| case.index == index);
        self.cases
            .remove(position.expect("no operation has this index"));
    }

    /// Chooses an operation that is ready. Never parks.
    ///
    /// # Errors
    /// If none is ready.
    pub fn try_select(&mut self) -> Result<SelectedOperation<'a>, TrySelectError> {
        self.shuffle();
        let selected = self.find_exactly(Self::reserve_any);
        selected
            .ok_or(TrySelectError)
            .inspect_err(|_| self.note_failed_try())
    }

    /// Parks until an operation is ready, and chooses it.
    ///
    /// # Panics
    /// If the list is empty.
    #[inline(always)]
    #[track_caller]
    pub fn select(&mut self) -> SelectedOperation<'a> {
        assert!(!self.cases.is_empty(), "there is no operation to select");
        let selected = self.select_until(&Wait::new(&"select"));
        selected.expect("the wait has no deadline")
    }

    /// [`select`](Self::select), in the shape that `select!` takes from its other forms. `reserve` knows
    /// the type of the operation with each index, which are all still there.
    #[doc(hidden)]
    #[inline(always)]
    #[track_caller]
    pub fn __select(
        &mut self,
        reserve: impl Fn(usize) -> Option<Ticket>,
    ) -> Result<SelectedOperation<'a>, SelectTimeoutError> {
        spend(1);
        let selected = self.reserve_at_random(reserve);
        let wait = Wait::new(&"select");
        let selected = selected.or_else(|| self.search_until(&wait));
        Ok(selected.expect("the wait has no deadline"))
    }

    /// Parks like [`select`](Self::select), for at most `timeout`.
    ///
    /// # Errors
    /// If the time is up.
    #[track_caller]
    pub fn select_timeout(
        &mut self,
        timeout: Duration,
    ) -> Result<SelectedOperation<'a>, SelectTimeoutError> {
        let wait = Wait::new(&"select").until(deadline_after(timeout));
        self.select_until(&wait).ok_or(SelectTimeoutError)
    }

    /// Parks like [`select`](Self::select), until `deadline`.
    ///
    /// # Errors
    /// If the time is up.
    #[track_caller]
    pub fn select_deadline(
        &mut self,
        deadline: Instant,
    ) -> Result<SelectedOperation<'a>, SelectTimeoutError> {
        let wait = Wait::new(&"select").until(Some(deadline));
        self.select_until(&wait).ok_or(SelectTimeoutError)
    }

    /// The index of an operation that is ready, which another thread may yet take. Never parks.
    ///
    /// # Errors
    /// If none is ready.
    pub fn try_ready(&mut self) -> Result<usize, TryReadyError> {
        self.shuffle();
        let any_ready = |select: &Self| {
            let ready = select.cases.iter().find(|case| case.operation.is_ready());
            ready.map(|case| case.index)
        };
        let ready = self.find_exactly(any_ready);
        ready
            .ok_or(TryReadyError)
            .inspect_err(|_| self.note_failed_try())
    }

    /// A loop around `select!` makes its list anew each time, but at the same address.
    fn note_failed_try(&self) {
        note_failed_try(self);
    }

    /// Like [`try_ready`](Self::try_ready), but parks until an operation is ready.
    ///
    /// At capacity 0 the ready sender may itself be in a `select`, which `try_recv` on a reactor
    /// [does not see](super::bounded). Use [`select`](Self::select) for such queues.
    ///
    /// # Panics
    /// If the list is empty.
    #[track_caller]
    pub fn ready(&mut self) -> usize {
        assert!(!self.cases.is_empty(), "there is no operation to wait for");
        self.ready_until(None).expect("the wait has no deadline")
    }

    /// Parks like [`ready`](Self::ready), for at most `timeout`.
    ///
    /// # Errors
    /// If the time is up.
    #[track_caller]
    pub fn ready_timeout(&mut self, timeout: Duration) -> Result<usize, ReadyTimeoutError> {
        self.ready_until(deadline_after(timeout))
    }

    /// Parks like [`ready`](Self::ready), until `deadline`.
    ///
    /// # Errors
    /// If the time is up.
    #[track_caller]
    pub fn ready_deadline(&mut self, deadline: Instant) -> Result<usize, ReadyTimeoutError> {
        self.ready_until(Some(deadline))
    }

    #[inline(always)]
    pub(super) fn select_until(&mut self, wait: &Wait) -> Option<SelectedOperation<'a>> {
        spend(1);
        self.reserve_at_random(|position| self.cases[position].operation.reserve())
            .or_else(|| self.search_until(wait))
    }

    /// Tries the positions of a short list in a random order, up to the first that is ready.
    #[inline(always)]
    fn reserve_at_random(
        &self,
        reserve: impl Fn(usize) -> Option<Ticket>,
    ) -> Option<SelectedOperation<'a>> {
        let count = Some(self.cases.len()).filter(|&count| count <= SHORT)?;
        let mut random = if self.is_biased {
            0
        } else {
            random_below(usize::MAX)
        };
        // The positions that are left, four bits each.
        let mut left = 0xBA98_7654_3210_u64;
        for count in (1..=count).rev() {
            let product = random as u128 * count as u128;
            let shift = 4 * (product >> usize::BITS) as u32;
            let position = left >> shift & 15;
            if let Some(ticket) = reserve(position as usize) {
                let case = self.cases[position as usize];
                return Some(SelectedOperation { case, ticket });
            }
            (random, left) = (
                product as usize,
                (left ^ (position ^ left & 15) << shift) >> 4,
            );
        }
        None
    }

    #[inline(never)]
    fn search_until(&mut self, wait: &Wait) -> Option<SelectedOperation<'a>> {
        self.shuffle();
        if self.cases.len() > SHORT
            && let Some(selected) = self.reserve_any()
        {
            return Some(selected);
        }
        loop {
            if wait.is_over() {
                return self.find_exactly(Self::reserve_any);
            }
            // The operation that woke us goes first, or its wake would be lost to its other waiters.
            if let Some((position, reply)) = self.park(wait, false) {
                let case = self.cases[position];
                if let Some(ticket) = case.operation.resume(reply) {
                    return Some(SelectedOperation { case, ticket });
                }
            }
            if let Some(selected) = self.reserve_any() {
                return Some(selected);
            }
        }
    }

    #[track_caller]
    fn ready_until(&mut self, deadline: Option<Instant>) -> Result<usize, ReadyTimeoutError> {
        spend(1);
        let wait = Wait::new(&"select").until(deadline);
        loop {
            if let Ok(index) = self.try_ready() {
                return Ok(index);
            } else if wait.is_over() {
                return Err(ReadyTimeoutError);
            }
            self.park(&wait, true);
        }
    }

    fn shuffle(&mut self) {
        if !self.is_biased {
            let cases = self.cases.as_mut_slice();
            (1..cases.len()).for_each(|last| cases.swap(last, random_below(last + 1)));
        }
    }

    /// Repeats `scan` until it finds something, or there was a moment with nothing to find. One
    /// scan can miss an operation that becomes ready behind it while another is taken ahead of it.
    fn find_exactly<R>(&self, scan: impl Fn(&Self) -> Option<R>) -> Option<R> {
        let arrivals = || {
            let counts = self.cases.iter().map(|case| case.operation.arrivals());
            counts.fold(0, usize::wrapping_add)
        };
        let mut found = scan(self);
        while found.is_none() && self.cases.len() > 1 {
            let before = arrivals();
            found = scan(self);
            if arrivals() == before {
                break;
            }
        }
        found
    }

    fn reserve_any(&self) -> Option<SelectedOperation<'a>> {
        self.cases.iter().find_map(|&case| {
            let ticket = case.operation.reserve()?;
            Some(SelectedOperation { case, ticket })
        })
    }

    /// Returns the position of the case that ended the wait, and its reply.
    fn park(&self, wait: &Wait, only_watches: bool) -> Option<(usize, usize)> {
        let deadlines = self.cases.iter().map(|case| case.operation.deadline());
        let deadline = deadlines.chain([wait.deadline()]).flatten().min();
        wait_any(self.cases.len(), &wait.until(deadline), |enrolment| {
            let mut cases = self.cases.iter().enumerate();
            cases.all(|(position, case)| case.operation.enrol(enrolment, position, only_watches))
        })
    }
}

impl fmt::Debug for Select<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("Select { .. }")
    }
}

/// The operation that a [`Select`] chose, to be completed at once with [`send`](Self::send) or
/// [`recv`](Self::recv). Dropping it instead leaves the message or the slot to others.
#[must_use = "a selected operation must be completed"]
pub struct SelectedOperation<'a> {
    case: Case<'a>,
    ticket: Ticket,
}

impl SelectedOperation<'_> {
    /// The index that the operation got when it was added.
    #[inline]
    pub fn index(&self) -> usize {
        self.case.index
    }

    /// Completes a send. Parks only at capacity 0, if the receiver has backed out.
    ///
    /// # Errors
    /// Hands the message back if the queue is disconnected.
    ///
    /// # Panics
    /// If `sender` is not the one that was selected.
    #[track_caller]
    pub fn send<T>(self, sender: &Sender<T>, message: T) -> Result<(), SendError<T>> {
        sender.complete(self.redeem(sender), message)
    }

    /// Completes a receive. Parks only at capacity 0, for a sender that is in a `select` too: until
    /// that has its message, or, if it backs out, until another sends.
    ///
    /// # Panics
    /// If `source` is not the one that was selected.
    #[inline]
    #[track_caller]
    pub fn recv<S: Selectable>(self, source: &S) -> S::Output<'_> {
        source.complete(self.redeem(source))
    }

    #[inline]
    #[track_caller]
    fn redeem(self, operation: &dyn Operation) -> Ticket {
        let is_selected = operation.extent() == self.case.operation.extent();
        assert!(is_selected, "this is not the operation that was selected");
        mem::ManuallyDrop::new(self).ticket
    }
}

impl Drop for SelectedOperation<'_> {
    fn drop(&mut self) {
        self.case.operation.abandon(self.ticket);
    }
}

impl fmt::Debug for SelectedOperation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("SelectedOperation { .. }")
    }
}
