//! The pool as its owner has it, for one term.

mod check;
mod checkpoint;
mod clean;
mod commit;
mod mend;
mod orders;
mod requests;
mod rescue;
mod room;
mod takeover;
mod transact;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub use orders::{Command, Outcome, Report};
pub use requests::{Change, Ticket};
use rmi::sync::{Condvar, Mutex, RateLimiter};
use rmi::{Builder, Class, JoinHandle};

use crate::failure::Result;
use crate::log::{Draft, Log, Position};
use crate::status::Progress;
use crate::threads::Bell;
use crate::tree::{Changes, Tree};

pub struct Pool {
    pub log: Log,
    state: Mutex<State>,
    /// A frame has become durable, or the term has ended.
    committed: Condvar,
    /// Held while the open segment is closed or replaced.
    rotation: Mutex<()>,
    /// The next frame of the tree's pages. It is held during a checkpoint.
    page_draft: Mutex<Option<Draft>>,
    committer: Bell,
    checkpointer: Bell,
    cleaner: Bell,
    mender: Bell,
    repair_limit: RateLimiter,
    scrub: Mutex<Option<Progress>>,
    /// The most segments that have waited for repair since none did.
    most_to_mend: AtomicU64,
    /// As of the last checkpoint.
    tree_bytes: AtomicU64,
    /// The bytes that clients have written.
    written: AtomicU64,
}

/// It is never held during a request to a store.
struct State {
    tree: Tree,
    /// The open frame, and its records. `None` while no segment is open.
    draft: Option<Draft>,
    records: Changes,
    /// Set while the open segment is being closed, and takes nothing more.
    is_closing: bool,
    /// Set while someone waits for the open frame to be closed.
    is_frame_full: bool,
    /// Counts of this term's frames: those that have been closed, that someone waits for, and that are durable.
    closed: u64,
    wanted: u64,
    durable: u64,
    /// The start of the first frame that is not durable.
    durable_end: Position,
    /// Where the log will start when the checkpoint that is under way has ended.
    merged_until: Position,
    tail: rescue::Tail,
    /// The content that a takeover would replay, beyond what a running checkpoint covers.
    log_bytes: u64,
    /// How often a checkpoint has failed or the cleaner has given up, and why that last was.
    setbacks: (u64, Option<rmi::block::Error>),
    /// By node: the newest ticket that it has used.
    tickets: BTreeMap<usize, Ticket>,
}

impl Pool {
    /// Starts the term's threads. They end with it.
    fn start(self: &Arc<Self>, class: &Class) -> Result<Vec<JoinHandle<()>>> {
        type Work = Box<dyn FnOnce(&Pool) + Send>;
        let mut works: Vec<(String, Work)> = vec![
            ("committer".into(), Box::new(Self::keep_committing)),
            ("checkpointer".into(), Box::new(Self::keep_checkpointing)),
            ("cleaner".into(), Box::new(Self::keep_cleaning)),
            ("mender".into(), Box::new(Self::keep_mending)),
            ("publisher".into(), Box::new(Self::keep_publishing)),
        ];
        for node in 0..self.log.shape().nodes {
            works.push((
                format!("heartbeat {node}"),
                Box::new(move |pool| pool.keep_attached(node)),
            ));
        }
        let spawn = |(name, work): (String, Work)| {
            let (thread, running) = (
                Builder::new().name(name).class(class),
                Running(self.clone()),
            );
            Ok(thread
                .cancel_token(&self.log.members.life)
                .spawn(move || work(&running.0))?)
        };
        works.into_iter().map(spawn).collect()
    }

    pub fn is_alive(&self) -> bool {
        !self.log.members.life.is_cancelled()
    }
}

/// Ends the term when one of its threads ends, panics or never starts.
struct Running(Arc<Pool>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0
            .log
            .members
            .end_term("one of its threads has stopped");
    }
}
