//! A line of waiters, linked through nodes that the waiters own.
//!
//! Unsafe code cites these rules:
//!
//! - **L1.** A node stays in place from its insertion until it has a reply, or its waiter has removed it.
//! - **L2.** Only the holder of a line's lock follows or changes its links.
//! - **L3.** Only a wait's one claimant writes a reply (invariant 4), and the waiter reads it once the
//!   wait has ended.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr;

use crate::switch::Parker;
use crate::sys::model::UnsafeCell;

/// What may end a wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Only this line, so the holder of its lock claims without a compare-and-swap.
    Sole,
    /// A timer or another line too.
    Shared,
    /// The same, and the waiter only watches: waking it does not use up a wake.
    Watching,
}

/// One waiter's place in one line.
pub(super) struct Node {
    parker: &'static Parker,
    note: usize,
    kind: Kind,
    // The line's lock guards these three.
    is_linked: Cell<bool>,
    previous: Cell<*const Node>,
    next: Cell<*const Node>,
    /// Written by the claimant, and read by the waiter once its wait has ended.
    reply: UnsafeCell<Option<usize>>,
}

impl Node {
    #[inline(always)]
    pub(super) fn new(parker: &'static Parker, note: usize, kind: Kind) -> Self {
        Self {
            parker,
            note,
            kind,
            is_linked: Cell::new(false),
            previous: Cell::new(ptr::null()),
            next: Cell::new(ptr::null()),
            reply: UnsafeCell::new(None),
        }
    }

    /// The reply, if this node ended the wait. Such a node has already left its line.
    ///
    /// # Safety
    /// The wait has ended.
    #[inline(always)]
    pub(super) unsafe fn reply(&self) -> Option<usize> {
        // SAFETY: only the claimant writes, and it did so before the delivery (rule L3).
        unsafe { *self.reply.for_read() }
    }

    pub(super) fn is_watching(&self) -> bool {
        self.kind == Kind::Watching
    }

    pub(super) fn note(&self) -> usize {
        self.note
    }

    pub(super) fn parker(&self) -> &'static Parker {
        self.parker
    }
}

/// A parker's node for a wait in one line. It is not on the thread's stack, so that a waker need
/// not wait for that page, which among thousands of threads has usually left the TLB.
pub(crate) struct OwnNode(std::cell::UnsafeCell<MaybeUninit<Node>>);

// SAFETY: the owner fills it before it joins a line, and after that rules L2 and L3 apply.
unsafe impl Sync for OwnNode {}
// SAFETY: it holds nothing that is tied to an OS thread, and changes hands only outside a wait (rule P2).
unsafe impl Send for OwnNode {}

impl Default for OwnNode {
    fn default() -> Self {
        Self(std::cell::UnsafeCell::new(MaybeUninit::uninit()))
    }
}

impl OwnNode {
    /// # Safety
    /// The caller is the owner, has just begun a wait, and uses the node for that wait only.
    #[inline(always)]
    pub(super) unsafe fn fill(&self, node: Node) -> &Node {
        // SAFETY: the last wait has ended, so nothing refers to the old node (rule L1).
        unsafe { (*self.0.get()).write(node) }
    }
}

pub(super) struct Line {
    first: *const Node,
    last: *const Node,
    /// A hint for handing over the core.
    pub(super) last_woken: Option<&'static Parker>,
}

// SAFETY: the nodes are only reached through the line (rule L2), and hold nothing tied to an OS thread.
unsafe impl Send for Line {}

impl Line {
    pub(super) const EMPTY: Self = Self {
        first: ptr::null(),
        last: ptr::null(),
        last_woken: None,
    };

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.first.is_null()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Node> {
        // SAFETY: linked nodes are alive, and stay linked while the line is borrowed (rules L1 and L2).
        unsafe { std::iter::successors(self.first.as_ref(), |node| node.next.get().as_ref()) }
    }

    /// # Safety
    /// The node is in no line, and its parker is in a wait. It neither moves nor is dropped until
    /// it has a reply or has been removed.
    #[inline(always)]
    pub(super) unsafe fn insert(&mut self, node: &Node, at_front: bool) {
        let (previous, next) = if at_front {
            (ptr::null(), self.first)
        } else {
            (self.last, ptr::null())
        };
        node.is_linked.set(true);
        // SAFETY: the neighbours are linked nodes, or null (rule L1).
        unsafe {
            self.join(previous, node);
            self.join(node, next);
        }
    }

    /// # Safety
    /// The node was inserted into this line. It may have left it since.
    #[inline(always)]
    pub(super) unsafe fn remove(&mut self, node: &Node) {
        if node.is_linked.replace(false) {
            // SAFETY: the neighbours are linked nodes, or null (rule L1).
            unsafe { self.join(node.previous.get(), node.next.get()) };
        }
    }

    /// # Safety
    /// Each pointer is a live node of this line, or null for the line's end.
    #[inline(always)]
    unsafe fn join(&mut self, left: *const Node, right: *const Node) {
        // SAFETY: the caller has the line's lock, and vouches for the nodes (rule L2).
        let (left_node, right_node) = unsafe { (left.as_ref(), right.as_ref()) };
        match left_node {
            Some(node) => node.next.set(right),
            None => self.first = right,
        }
        match right_node {
            Some(node) => node.previous.set(left),
            None => self.last = left,
        }
    }

    /// Claims the first waiter if nothing else can, which is the common case. Returns its note.
    #[inline(always)]
    pub(super) fn claim_sole(&mut self, claimed: &mut Claimed, reply: usize) -> Option<usize> {
        // SAFETY: a linked node is alive, and a sole waiter stays parked until it is delivered (rule L1).
        let node = unsafe { self.first.as_ref() }.filter(|node| node.kind == Kind::Sole)?;
        // SAFETY: the node after the first is linked, or null (rule L1).
        unsafe { self.join(ptr::null(), node.next.get()) };
        node.parker.claim_alone();
        self.answer(node, claimed, reply);
        Some(node.note)
    }

    /// Claims the first waiter whose note `accept` takes, and the watchers before it.
    #[inline(always)]
    pub(super) fn claim_first(
        &mut self,
        claimed: &mut Claimed,
        reply: usize,
        accept: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let mut note = None;
        let choose = |node: &Node| match node.is_watching() || accept(node.note) {
            true => Choice::Take,
            false => Choice::Skip,
        };
        self.claim(claimed, reply, choose, |node| {
            note = (!node.is_watching()).then_some(node.note);
            note.is_none()
        });
        note
    }

    /// The caller has claimed the node's wait, and unlinked it.
    #[inline(always)]
    fn answer(&mut self, node: &Node, claimed: &mut Claimed, reply: usize) {
        // SAFETY: the claimant alone writes the reply (rule L3).
        unsafe { *node.reply.for_write() = Some(reply) };
        let parker = node.parker;
        self.last_woken = Some(parker);
        // A thread of this reactor cannot run before the caller switches, so it need not wait.
        if !parker.deliver_here() {
            claimed.push(parker);
        }
    }

    /// Walks from the front, claiming the waiters that `choose` accepts, until `proceed` says stop.
    /// Waiters that something else has claimed drop out of the line on the way.
    #[inline(always)]
    pub(super) fn claim(
        &mut self,
        claimed: &mut Claimed,
        reply: usize,
        mut choose: impl FnMut(&Node) -> Choice,
        mut proceed: impl FnMut(&Node) -> bool,
    ) {
        let mut cursor = self.first;
        // SAFETY: a linked node is alive (rule L1). One that we unlink stays so until its waiter has taken
        // the line's lock, which we hold, or has been delivered, which `claimed` does later.
        while let Some(node) = unsafe { cursor.as_ref() } {
            cursor = node.next.get();
            match choose(node) {
                Choice::Take => {}
                Choice::Skip => continue,
                Choice::Stop => return,
            }
            // SAFETY: the node is in this line (rule L2).
            unsafe { self.remove(node) };
            if node.kind == Kind::Sole {
                node.parker.claim_alone();
            } else if !node.parker.claim() {
                continue;
            }
            self.answer(node, claimed, reply);
            if !proceed(node) {
                return;
            }
        }
    }
}

pub(super) enum Choice {
    Take,
    Skip,
    Stop,
}

/// Claimed waiters, which are delivered in order when this is dropped.
#[derive(Default)]
pub(super) struct Claimed {
    /// The latest of a ring, whose `next` is the earliest.
    latest: Option<&'static Parker>,
}

impl Claimed {
    pub(super) const NONE: Self = Self { latest: None };

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.latest.is_none()
    }

    /// The caller has claimed `parker`, and leaves its delivery to this list.
    #[inline(always)]
    pub(super) fn push(&mut self, parker: &'static Parker) {
        match self.latest.replace(parker) {
            Some(before) => {
                parker.next.set(before.next.get());
                before.next.set(Some(parker));
            }
            None => parker.next.set(Some(parker)),
        }
    }

    /// Like dropping it, and quicker if it has one thread of this reactor.
    #[inline(always)]
    pub(super) fn deliver_here(self) {
        let is_sole = |it: &&Parker| it.next.get().is_some_and(|next| ptr::eq(next, *it));
        if self
            .latest
            .filter(is_sole)
            .is_some_and(Parker::deliver_here)
        {
            std::mem::forget(self);
        }
    }

    #[inline(never)]
    fn deliver(latest: &'static Parker) {
        let mut cursor = latest.next.get();
        while let Some(parker) = cursor {
            cursor = parker.next.get().filter(|_| !ptr::eq(parker, latest));
            // SAFETY: each claim pushes its parker once (invariant 4).
            unsafe { parker.deliver() };
        }
    }
}

impl Drop for Claimed {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(latest) = self.latest {
            Self::deliver(latest);
        }
    }
}
