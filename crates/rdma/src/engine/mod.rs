//! One reactor's part of a node. Only that reactor touches it, so none of it is locked.
//!
//! Threads queue work on a channel or a link, and park. In each turn the poller takes commands, posts
//! what flow control allows, hands that to the wire in one batch, and takes the wire's news. A timed
//! poller keeps the links alive.

mod admission;
mod allowance;
mod assembly;
mod channel;
mod channels;
mod credits;
mod draft;
mod gate;
mod grants;
mod inbound;
mod link;
mod links;
mod operations;
mod outbound;
mod requests;
mod stream;
mod ticket;
mod transfers;

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

pub(crate) use admission::Target;
pub(crate) use assembly::Assembly;
use channel::{Channel, Surroundings};
use channels::Channels;
pub(crate) use draft::Draft;
use links::Links;
pub(crate) use operations::{Canceller, OutgoingCall};
use outbound::Owner;
use rmi_runtime::poller::{self, Activity, Poller, Rest};
use rmi_runtime::raw::hosting::reactor_key;
use rmi_runtime::raw::waiting::in_scheduler_context;
use ticket::Tickets;
pub(crate) use transfers::Remote;

use crate::shared::{Command, Doorbell, Member, Shared};
use crate::types::packet::{Header, Kind};
use crate::types::{Error, Result};
use crate::wire::{LinkId, Wire};

/// How many ticks a closing node gives its goodbyes.
const FAREWELL_TICKS: u32 = 10;
const TICK: Duration = Duration::from_millis(100);
/// Invariant 8.
const COMMANDS_PER_TURN: usize = 256;

/// A link of one reactor. Unlike its id, this never comes to mean another.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Address {
    link: LinkId,
    serial: u64,
}

pub(crate) struct Engine {
    node: Arc<Shared>,
    reactor: usize,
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
    ticks_closing: u32,
}

std::thread_local!(static ENGINES: RefCell<Vec<Rc<Engine>>> = const { RefCell::new(Vec::new()) });

impl Engine {
    /// On a thread of `reactor`. `local` stands for the node itself.
    pub(crate) fn start(local: &Arc<Member>, reactor: usize) -> Result<()> {
        let node = &local.node;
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
            handlers: Default::default(),
        };
        let mut channels = Channels::new(around);
        let own = channels.open(
            (local, &local.conversation()),
            local.terms(),
            reactor as u16,
        );
        channels
            .get(own)
            .inspect(|channel| channel.hear_probe(channel.probe()));
        let links = Links::new(node.settings.receive_slots, wire.needs_credits(), channels);
        let state = RefCell::new(Some(State {
            wire,
            links,
            is_closing: false,
            ticks_closing: 0,
        }));
        let engine = Rc::new(Self {
            node: Arc::clone(node),
            reactor,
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

    #[inline(always)]
    fn with<R>(&self, f: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        f(self.state.borrow_mut().as_mut().ok_or_else(Error::closed)?)
    }

    /// For a thread that may end a channel, which drops handlers. Their drops must not park in the engine.
    fn with_no_parking<R>(&self, f: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        in_scheduler_context(|| self.with(f))
    }

    fn tick(&self) -> Activity {
        let ticked = self.with(
            |State {
                 wire,
                 links,
                 is_closing,
                 ticks_closing,
             }| {
                *ticks_closing += u32::from(*is_closing);
                if *ticks_closing > FAREWELL_TICKS {
                    links.for_each_session(|_| Err(Error::closed()));
                }
                links.tick();
                links.channels.around.handlers.refresh(&self.node.handlers);
                wire.tick(links);
                Ok(Activity::Idle)
            },
        );
        ticked.unwrap_or(Activity::Done)
    }
}

impl State {
    fn turn(&mut self, doorbell: &Doorbell) -> Activity {
        for command in std::iter::from_fn(|| doorbell.pop()).take(COMMANDS_PER_TURN) {
            self.obey(command);
        }
        self.links.pump(&mut *self.wire);
        let has_worked = self.links.pump_local();
        self.wire.flush(&mut self.links);
        match self.wire.poll(&mut self.links) | has_worked {
            _ if self.is_closing && !self.links.has_sessions() && !self.wire.is_aiming() => {
                Activity::Done
            }
            true => Activity::Busy,
            false => Activity::Idle,
        }
    }

    fn obey(&mut self, command: Command) -> Option<()> {
        let links = &mut self.links;
        match command {
            Command::Reply(reply, bytes) => {
                let channel = links.touch_channel(reply.path.channel)?;
                let header = Header {
                    tag: reply.path.tag,
                    detail: reply.status as u16,
                    call: reply.call,
                    ..Header::of(Kind::Reply)
                };
                channel.inbound.requests.note_handled(reply.call);
                channel.outbound.push(header, bytes, Owner::Replier(reply));
            }
            Command::Defer(job) => links
                .channels
                .get(job.responder.path.channel)?
                .inbound
                .requests
                .defer(*job),
            Command::Collect(channel, tag) => links.touch_channel(channel)?.collect(tag),
            Command::Grant(channel) => links.touch_channel(channel)?.renew_grants(),
            Command::Cancel(channel, call) => {
                let channel = links.touch_channel(channel)?;
                channel.outbound.calls.get(&call)?;
                channel.notes.push_back(Header {
                    call,
                    ..Header::of(Kind::Cancel)
                });
            }
            Command::Review(peer) => links.review(peer),
            Command::Close => {
                self.is_closing = true;
                links.for_each_session(|session| {
                    session.is_up.then_some(false).ok_or_else(Error::closed)
                });
                links.for_each_channel(Channel::begin_leaving);
            }
        }
        Some(())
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
