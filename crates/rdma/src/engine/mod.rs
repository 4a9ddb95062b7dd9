//! One reactor's part of a node. Only that reactor touches it, so none of it is locked.
//!
//! Threads queue work on a link and park. In each turn the poller takes commands, posts what the
//! credits allow, hands that to the wire in one batch, and takes the wire's news. A timed poller
//! keeps the links alive.

mod credits;
mod doorbell;
mod draft;
mod gate;
pub(crate) mod inbound;
mod link;
mod links;
mod operations;
mod outbound;
pub(crate) mod packet;
mod session;
mod ticket;
mod transfers;

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

pub(crate) use doorbell::{Command, Doorbell};
pub(crate) use draft::Draft;
pub(crate) use inbound::{Meter, Responder};
use links::Links;
pub(crate) use operations::Target;
use outbound::Owner;
pub(crate) use packet::Status;
use rmi_runtime::poller::{self, Activity, Poller, Rest};
use rmi_runtime::raw::hosting::reactor_key;
use session::{Phase, Surroundings};
use ticket::Tickets;

use crate::node::Shared;
use crate::wire::{LinkId, Wire};
use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(100);
/// Invariant 8.
const COMMANDS_PER_TURN: usize = 256;

/// A link of one reactor. Unlike its id, this never comes to mean another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Address {
    link: LinkId,
    serial: u64,
}

pub(crate) struct Engine {
    node: Arc<Shared>,
    reactor_key: usize,
    /// `None` once the poller has gone. It is never borrowed across a park.
    state: RefCell<Option<State>>,
    spare_tickets: RefCell<Vec<Rc<Tickets>>>,
}

struct State {
    /// First, so that it lets go of lent memory before `links` wakes the lenders (invariant 6).
    wire: Box<dyn Wire>,
    links: Links,
    is_closing: bool,
}

std::thread_local!(static ENGINES: RefCell<Vec<Rc<Engine>>> = const { RefCell::new(Vec::new()) });

impl Engine {
    /// On a thread of `reactor`.
    pub(crate) fn start(node: &Arc<Shared>, reactor: usize) -> Result<()> {
        let doorbell = Arc::clone(&node.doorbells[reactor]);
        let wire = node.fabric.new_wire(doorbell.fd())?;
        let sleep_on = wire
            .events()
            .map(|fd| fd.try_clone_to_owned())
            .transpose()
            .map_err(Error::unavailable)?;
        let around = Surroundings {
            reactor,
            doorbell: Arc::clone(&doorbell),
            services: Default::default(),
        };
        let links = Links::new(node.settings.receive_slots, around);
        let state = RefCell::new(Some(State {
            wire,
            links,
            is_closing: false,
        }));
        let engine = Rc::new(Self {
            node: Arc::clone(node),
            reactor_key: reactor_key(),
            state,
            spare_tickets: RefCell::default(),
        });
        ENGINES.with_borrow_mut(|engines| engines.push(Rc::clone(&engine)));
        doorbell.note_started();
        let ticked = Rc::downgrade(&engine);
        let tick = move || {
            ticked
                .upgrade()
                .map_or(Activity::Done, |engine| engine.tick())
        };
        poller::every(TICK, "rdma keepalives", tick).detach();
        poller::every_turn(
            "rdma",
            Polled {
                engine,
                doorbell,
                sleep_on,
                turns: 0,
            },
        )
        .detach();
        Ok(())
    }

    /// The node's engine on the caller's reactor.
    #[inline]
    pub(crate) fn here(node: &Arc<Shared>) -> Option<Rc<Self>> {
        let find = |engines: &RefCell<Vec<Rc<Self>>>| {
            engines
                .borrow()
                .iter()
                // From the back, since simulated crashes leave engines behind.
                .rfind(|it| Arc::ptr_eq(&it.node, node) && it.reactor_key == reactor_key())
                .cloned()
        };
        ENGINES.try_with(find).ok()?
    }

    #[inline]
    fn with<R>(&self, f: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        f(self.state.borrow_mut().as_mut().ok_or_else(Error::closed)?)
    }

    fn tick(&self) -> Activity {
        let ticked = self.with(|State { wire, links, .. }| {
            links.tick();
            links.around.services.refresh(&self.node.services);
            wire.tick(links);
            Ok(Activity::Idle)
        });
        ticked.unwrap_or(Activity::Done)
    }
}

impl State {
    fn turn(&mut self, doorbell: &Doorbell) -> Activity {
        for command in std::iter::from_fn(|| doorbell.pop()).take(COMMANDS_PER_TURN) {
            self.obey(command);
        }
        self.links.pump(&mut *self.wire);
        self.wire.flush(&mut self.links);
        match self.wire.poll(&mut self.links) {
            _ if self.is_closing && !self.links.has_sessions() => Activity::Done,
            true => Activity::Busy,
            false => Activity::Idle,
        }
    }

    fn obey(&mut self, command: Command) {
        let links = &mut self.links;
        match command {
            Command::Reply(link, header, bytes, cost) => {
                if let Some(session) = links.touch(link).and_then(|link| link.session.as_mut()) {
                    session.outbound.push(header, bytes, Owner::Replier(cost));
                }
            }
            Command::Defer(job) => {
                if let Some(session) = links
                    .touch(job.responder.link)
                    .and_then(|link| link.session.as_mut())
                {
                    session.inbound.defer(*job);
                }
            }
            Command::Refund(link, tag) => {
                if let Some(session) = links.touch(link).and_then(|link| link.session.as_mut()) {
                    session.notes.extend(session.inbound.take_refund(tag));
                }
            }
            Command::CheckClaims => links.review(|session| match session.claim.is_evicted() {
                true => Err(session.claim.member.why_down()),
                false => Ok(()),
            }),
            Command::Close if self.is_closing => {}
            Command::Close => {
                self.is_closing = true;
                links.review(|session| {
                    match std::mem::replace(&mut session.phase, Phase::Leaving) {
                        Phase::Probing => Err(Error::closed()),
                        _ => Ok(()),
                    }
                });
            }
        }
    }
}

struct Polled {
    engine: Rc<Engine>,
    doorbell: Arc<Doorbell>,
    sleep_on: Option<OwnedFd>,
    turns: u32,
}

impl Poller for Polled {
    #[inline]
    fn poll(&mut self) -> Activity {
        self.turns = self.turns.wrapping_add(1);
        if self.engine.node.polls_rarely.load(Relaxed) && !self.turns.is_multiple_of(1024) {
            return Activity::Idle;
        }
        self.engine
            .with(|state| Ok(state.turn(&self.doorbell)))
            .unwrap_or(Activity::Done)
    }

    fn rest(&mut self) -> Rest<'_> {
        let may_sleep = self
            .engine
            .with(|state| Ok(!state.links.has_work() && state.wire.prepare_to_sleep()));
        match may_sleep.is_ok_and(|may_sleep| may_sleep) && self.doorbell.arm() {
            true => self.sleep_on.as_ref().map_or(Rest::UntilWoken, |fd| {
                Rest::UntilReadable(std::os::fd::AsFd::as_fd(fd))
            }),
            false => Rest::Never,
        }
    }
}

impl Drop for Polled {
    fn drop(&mut self) {
        let _ = ENGINES.try_with(|engines| {
            engines
                .borrow_mut()
                .retain(|it| !Rc::ptr_eq(it, &self.engine))
        });
        // Without this reactor the node is of no use, and nothing may wait for its links.
        let node = &self.engine.node;
        node.begin_closing();
        drop(self.engine.state.take());
        self.doorbell.note_stopped();
        // Orders this reactor's stop before its look at the others, so that the last one sees them all.
        fence(SeqCst);
        if node.doorbells.iter().all(|doorbell| doorbell.has_stopped()) {
            node.release();
        }
    }
}
