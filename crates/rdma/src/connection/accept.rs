//! Listening, and the acceptor's side of making a link.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rmi_runtime::raw::waiting::now;
use rmi_runtime::{CancelToken, Class};
use rmi_sync::queue::{self, Receiver, Sender, select};

use super::Timed;
use super::admission::check_user;
use super::handshake::{Handshake, Intro, Purpose, Refusal, Welcome};
use super::net::{self, Listener, Stream};
use crate::engine::Draft;
use crate::shared::Shared;
use crate::types::{Error, MOST_PORTS, NodeBuilder, Result, Severity, Slot, lock};
use crate::wire::{BareLink, Endpoint};

/// The threads that listen.
pub(crate) struct Acceptor {
    /// Disconnected once every listening socket has been closed.
    stopped: Receiver<()>,
}

/// What the listening and the handshaking threads share.
struct Listening {
    node: Arc<Shared>,
    class: Class,
    /// Has room for as many strangers as may be in their handshakes at once. Each listener
    /// holds one place while it waits. Others wait in the kernel's queue.
    strangers: (Sender<()>, Receiver<()>),
    warned_at: Mutex<Option<Instant>>,
}

impl Acceptor {
    pub(crate) fn bind(settings: &NodeBuilder) -> Result<Vec<(Listener, SocketAddr)>> {
        let bind = |text: &String| {
            let addresses = net::resolve(text).map_err(|error| {
                Error::invalid(format!(
                    "cannot listen on `{text}`: {error}; write HOST:PORT"
                ))
            })?;
            let is_open = settings.key.is_none() && !settings.allows_anyone;
            if is_open
                && !addresses
                    .iter()
                    .all(|it| it.ip().to_canonical().is_loopback())
            {
                return Err(Error::invalid(format!(
                    "listening on {text} would let anyone on the network in; set a key, or allow unauthenticated peers"
                )));
            }
            Listener::bind(&addresses)
                .map_err(|error| Error::unavailable(format!("cannot listen on {text}: {error}")))
        };
        settings.addresses.iter().map(bind).collect()
    }

    pub(crate) fn start(
        node: &Arc<Shared>,
        listeners: Vec<(Listener, SocketAddr)>,
    ) -> Result<Option<Self>> {
        if listeners.is_empty() {
            return Ok(None);
        }
        let stacks = listeners.len() + 1;
        let class = Class::builder("rdma handshakes").reserve(stacks);
        let listening = Arc::new(Listening {
            node: Arc::clone(node),
            class: class
                .build(&node.runtime)
                .map_err(|_| Error::no_stacks(stacks, "listening"))?,
            strangers: queue::bounded((node.runtime.max_threads() / 8).min(256) + listeners.len()),
            warned_at: Mutex::new(None),
        });
        let (alive, stopped) = queue::bounded(0);
        for (listener, address) in listeners {
            let (own, alive) = (Arc::clone(&listening), alive.clone());
            listening.spawn(format!("rdma listener on {address}"), None, move || {
                own.listen(&listener);
                listener.close();
                drop(alive);
            })?;
        }
        Ok(Some(Self { stopped }))
    }

    pub(crate) fn wait_until_stopped(&self, deadline: Instant) {
        let _ = self.stopped.recv_deadline(deadline);
    }
}

impl Listening {
    fn spawn(
        &self,
        name: String,
        reactor: Option<usize>,
        f: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let thread = rmi_runtime::Builder::new().name(name).class(&self.class);
        let thread = reactor
            .into_iter()
            .fold(thread, rmi_runtime::Builder::reactor);
        thread
            .cancel_token(&self.node.closing.child())
            .spawn(f)
            .map(drop)
            .map_err(|_| Error::closed())
    }

    fn listen(self: &Arc<Self>, listener: &Listener) {
        let stop = CancelToken::current();
        while !stop.is_cancelled() {
            select! {
                send(self.strangers.0, ()) -> _ => {}
                recv(stop) -> () => return,
            }
            match listener.accept() {
                Ok((socket, from)) => {
                    let this = Arc::clone(self);
                    drop(
                        self.spawn(format!("rdma handshake with {from}"), None, move || {
                            this.report(from, this.receive(socket, from));
                            let _ = this.strangers.1.try_recv();
                        }),
                    );
                }
                Err(error) => {
                    let _ = self.strangers.1.try_recv();
                    if !stop.wait_timeout(Duration::from_millis(20)) {
                        self.warn(format_args!("could not accept a peer: {error}"));
                    }
                }
            }
        }
    }

    fn report(&self, from: SocketAddr, result: Result<()>) {
        if let Some(error) = result.err().filter(|error| !error.is_passing()) {
            self.warn(format_args!("refused the node at {from}: {error}"));
        }
    }

    /// At most once a second, so that strangers cannot fill the log.
    fn warn(&self, message: std::fmt::Arguments<'_>) {
        let mut warned_at = lock(&self.warned_at);
        let is_due = warned_at.is_none_or(|at| now() - at >= Duration::from_secs(1));
        if is_due && !self.node.closing.is_cancelled() {
            *warned_at = Some(now());
            drop(warned_at);
            tracing::warn!("{message}");
        }
    }

    fn receive(self: &Arc<Self>, socket: Stream, from: SocketAddr) -> Result<()> {
        let node = &self.node;
        let stream = Timed::new(socket, node.settings.peer_timeout);
        let (mut handshake, Intro { profile, purpose }) =
            Handshake::accept(stream, node.settings.key.as_deref())?;
        let admitted = check_user(node, &handshake.stream);
        if let Err(error) = admitted.and_then(|()| node.profile.check(&profile)) {
            return self.answer(&mut handshake, Err(error));
        }
        let (slot, endpoint, numbers) = match purpose {
            Purpose::Meet => return self.answer(&mut handshake, Ok((Endpoint::default(), 0))),
            Purpose::SharedLink(endpoint) => return self.share(handshake, &endpoint),
            Purpose::Link { to_incarnation, .. } if to_incarnation != node.profile.incarnation => {
                return self.answer(
                    &mut handshake,
                    Err(Error::passing("it has restarted").of(Severity::LastLink)),
                );
            }
            Purpose::Link {
                slot,
                endpoint,
                numbers,
                ..
            } => (slot, endpoint, numbers),
        };
        let Slot { path, lane } = slot;
        if usize::from(path) >= MOST_PORTS || lane >= node.profile.terms(&profile).lanes {
            return self.answer(&mut handshake, Err(Error::refused("no such link")));
        }
        let claim = match node.roster.admit(node, (&profile, from), slot, numbers) {
            Ok(claim) => claim,
            Err(error) => return self.answer(&mut handshake, Err(error)),
        };
        let conversation = claim.conversation.number;
        let (this, reactor) = (Arc::clone(self), slot.reactor(node.profile.reactors));
        self.spawn(format!("rdma link from {from}"), Some(reactor), move || {
            let draft = handshake
                .stream
                .local_ip()
                .and_then(|local| Draft::open(&this.node, path, local));
            let draft = match draft {
                Ok(draft) => draft.aim(claim, &endpoint).map(|()| draft),
                Err(why) => {
                    claim.leave(why.clone());
                    Err(why)
                }
            };
            let own = draft
                .as_ref()
                .map(|draft| (draft.endpoint(), conversation))
                .map_err(Error::clone);
            let answered = this.answer(&mut handshake, own);
            this.report(
                from,
                answered.and_then(|()| draft?.start(handshake.stream.into_socket())),
            );
        })
    }

    fn share(&self, mut handshake: Handshake<Timed>, theirs: &Endpoint) -> Result<()> {
        let Some(taker) = self.node.shared_links.get() else {
            return self.answer(
                &mut handshake,
                Err(Error::refused("the node runs no benchmark")),
            );
        };
        let mut link = BareLink::open(&*self.node.fabric, handshake.stream.local_ip()?)?;
        link.aim(theirs, self.node.settings.peer_timeout)?;
        self.answer(&mut handshake, Ok((link.endpoint, 0)))?;
        link.start(handshake.stream.into_socket())?;
        taker.try_send(link).map_err(|_| Error::closed())
    }

    /// Passes a refusal on to the dialer, and returns it.
    fn answer(&self, handshake: &mut Handshake<Timed>, own: Result<(Endpoint, u64)>) -> Result<()> {
        let welcome = own.as_ref().map(|&(endpoint, conversation)| Welcome {
            profile: self.node.profile.clone(),
            endpoint,
            conversation,
        });
        let sent = handshake.answer(&welcome.map_err(Refusal::from));
        own.and(sent)
    }
}
