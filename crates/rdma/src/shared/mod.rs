//! What a node's reactors share. The engines reach it rarely, or through counters of their own.
//!
//! Locks are taken in this order: the roster's members, one member's state, and then any one of the
//! news, the inboxes, a mailbox and a budget.

mod budget;
mod call;
mod claim;
mod conversation;
mod doorbell;
mod figures;
mod handlers;
mod mailbox;
mod member;
mod message;
mod replying;
mod roster;

use std::panic;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

pub(crate) use budget::{Budget, Meter, Receipt, Share};
pub(crate) use call::CallState;
pub(crate) use claim::LinkClaim;
pub(crate) use conversation::{Conversation, Numbers};
pub(crate) use doorbell::{ChannelId, Command, Doorbell};
pub(crate) use figures::{Activity, CountedCall, Method};
pub use handlers::Reply;
pub(crate) use handlers::{Handler, HandlerCache, Handlers, Job};
pub(crate) use mailbox::{Inboxes, Letter, Mailbox, Nothing};
pub(crate) use member::Member;
pub use message::{Event, Message, Peer};
pub(crate) use replying::{OutgoingReply, ReplyPath, Responder, Urgency};
use rmi_io::raw::LocalUsers;
use rmi_runtime::{CancelToken, Handle};
use rmi_sync::queue::Sender;
pub(crate) use roster::{Contact, Roster, listens_at};

use crate::types::{Error, NodeBuilder, Profile, Result};
use crate::wire::{BareLink, Fabric, Windows};

/// What a node's reactors, threads and peers share.
pub(crate) struct Shared {
    pub(crate) settings: NodeBuilder,
    /// What peers are told.
    pub(crate) profile: Profile,
    /// Whom it trusts. `None` if the key decides, anyone is allowed, or the network is simulated.
    pub(crate) trusted: Option<LocalUsers>,
    pub(crate) runtime: Handle,
    pub(crate) fabric: Box<dyn Fabric>,
    /// Its exposures, for the tcp transport and for its own reads and writes.
    pub(crate) windows: Arc<Windows>,
    /// By reactor.
    pub(crate) doorbells: Vec<Arc<Doorbell>>,
    pub(crate) roster: Roster,
    pub(crate) inboxes: Inboxes,
    pub(crate) handlers: Handlers,
    /// Cancelled by the node's drop. Threads get its children, which a shutdown cancels too.
    pub(crate) closing: CancelToken,
    /// Numbers them over all peers, so that a peer that was forgotten never meets an old number again.
    pub(crate) conversations: AtomicU64,
    pub(crate) bounces: AtomicU64,
    /// Where the benchmark takes its shared links.
    pub(crate) shared_links: OnceLock<Sender<BareLink>>,
    /// Set while the benchmark polls a shared link, so that the engines do not slow it.
    pub(crate) polls_rarely: AtomicBool,
}

impl Shared {
    pub(crate) fn begin_closing(&self) {
        self.closing.cancel();
        for doorbell in &self.doorbells {
            doorbell.ring(Command::Close);
        }
    }

    /// Ends the waits for messages and events, and lets go of the peers, which hold `self`.
    pub(crate) fn release(&self) {
        self.inboxes.close();
        self.roster.close();
        self.handlers.close();
    }

    /// Runs `f` on a thread of one reactor, for a caller that may be anywhere.
    pub(crate) fn on_reactor<R: Send>(
        &self,
        reactor: usize,
        f: impl FnOnce() -> Result<R> + Send,
    ) -> Result<R> {
        self.runtime.scope(|scope| {
            let thread = rmi_runtime::Builder::new()
                .reactor(reactor)
                .spawn_scoped(scope, f);
            match thread.map_err(|_| Error::closed())?.join() {
                Ok(result) => result,
                Err(payload) if payload.is::<rmi_runtime::Error>() => Err(Error::closed()),
                Err(payload) => panic::resume_unwind(payload),
            }
        })
    }
}
