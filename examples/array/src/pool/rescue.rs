//! Copying the log's last frame, when a takeover finds that it may lack a shard.
//!
//! Such a frame may have been acknowledged, so it cannot be dropped. It may also never have reached the node that is
//! away, so nothing must come to depend on it: neither a later change, nor a block that the cleaner had moved there.
//!
//! So the root goes on calling the frame's segment open, and the frame unknown, while its records and its blocks are
//! written to new segments. One root then swaps the frame for that copy. A takeover before that drops the copy.

use rmi::block::ErrorKind;

use super::Pool;
use super::room::Priority;
use super::transact::Author;
use crate::catalog::blocks_among;
use crate::failure::Result;
use crate::log::{Frame, Kind};
use crate::members::Nodes;
use crate::tree::Changes;

pub struct WeakFrame {
    pub segment: u64,
    pub frame: Frame,
    pub records: Changes,
}

/// How the log's end stands. Unless it is firm, nothing else is changed, merged or freed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tail {
    Firm,
    BeingCopied,
    /// There was no room for the copy, and these nodes have been writable ever since it began. The pool can be read meanwhile.
    Stuck(Nodes),
}

impl Pool {
    pub(super) fn rescue(&self, weak: &WeakFrame) -> Result<()> {
        let writable = self.log.members.writable();
        let tail = match self.copy(weak) {
            Ok(()) => Tail::Firm,
            Err(failure) if failure.is(ErrorKind::NoSpace) => Tail::Stuck(
                writable
                    .iter()
                    .filter(|&it| self.log.members.writable().has(it))
                    .collect(),
            ),
            Err(failure) => return Err(failure),
        };
        self.state.lock().tail = tail;
        Ok(())
    }

    fn copy(&self, weak: &WeakFrame) -> Result<()> {
        let author = Author {
            priority: Priority::Rescuing,
            ..Author::CLEANER
        };
        for (key, value) in weak.records.iter() {
            self.change(&author, &[], |tx| tx.repeat(key, value))?;
        }
        for (id, block) in
            blocks_among(&weak.records).filter(|(_, it)| it.pointer.segment == weak.segment)
        {
            if let Some(item) = weak.frame.item(&block.pointer) {
                self.change(&author, item, |tx| tx.move_block(id, &block.pointer))?;
            }
        }
        self.settle()?;
        self.log.publish(|root| {
            let latest = root.segments.values().rfind(|it| it.kind == Kind::Blocks);
            root.open = latest
                .map(|it| it.stripe.number)
                .filter(|&it| it != weak.segment);
            root.holds_open = false;
        })
    }

    /// Says whether the tail is firm. If it is stuck and other nodes can be written now, the next term tries again.
    pub(super) fn has_firm_tail(&self) -> bool {
        let tail = self.state.lock().tail;
        if let Tail::Stuck(nodes) = tail {
            let writable = self.log.fully_admitted();
            if !nodes.has_all(writable) {
                self.log
                    .members
                    .end_term("there may be room for the end of the log now");
            }
            self.state.lock().tail = Tail::Stuck(writable);
        }
        tail == Tail::Firm
    }
}
