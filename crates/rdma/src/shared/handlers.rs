//! Handlers of calls, and the requests that wait for them.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rmi_runtime::raw::waiting::{doing, may_park, now};
use rmi_runtime::{Builder, CancelToken, Class};

use super::{Activity, Command, Message, Method, Responder, Urgency};
use crate::types::lock;
use crate::types::packet::{OVERHEAD_BYTES, Status};

/// What a handler is expected to answer until it has.
const FIRST_GUESS_BYTES: usize = 64 << 10;

/// What a handler returns. The caller gets an error's text, as `HandlerFailed`.
pub type Reply = Result<Vec<u8>, Box<dyn std::error::Error + Send + Sync>>;

/// It takes a request and its deadline.
type Function = Box<dyn Fn(Message, Option<Instant>) -> Reply + Send + Sync>;

pub(crate) struct Handler {
    class: Class,
    /// Of a typed service.
    name: Option<&'static str>,
    function: Function,
    /// The length of its recent replies, or 0 if they are short.
    expected_bytes: AtomicUsize,
}

impl Handler {
    pub(crate) fn new(class: &Class, name: Option<&'static str>, function: Function) -> Arc<Self> {
        Arc::new(Self {
            class: class.clone(),
            name,
            function,
            expected_bytes: AtomicUsize::new(FIRST_GUESS_BYTES),
        })
    }

    /// Writes only a change, since every reactor reads it.
    fn learn(&self, expected: usize, len: usize) {
        let next = Some(len.max(expected / 2)).filter(|&it| it > OVERHEAD_BYTES);
        if next.unwrap_or(0) != expected {
            self.expected_bytes.store(next.unwrap_or(0), Relaxed);
        }
    }
}

impl Drop for Handler {
    /// A poller may hold the last reference, and what the handler has captured may park.
    fn drop(&mut self) {
        if !may_park() {
            let function = std::mem::replace(&mut self.function, Box::new(|_, _| Ok(Vec::new())));
            drop(Builder::new().spawn(move || drop(function)));
        }
    }
}

/// A request whose handler has not begun. If it never does, the responder's drop says so.
pub(crate) struct Job {
    pub(crate) handler: Arc<Handler>,
    pub(crate) request: Message,
    pub(crate) reactor: usize,
    pub(crate) responder: Responder,
    /// For a request that follows its caller.
    pub(crate) token: Option<CancelToken>,
    pub(crate) deadline: Option<Instant>,
    pub(crate) urgency: Urgency,
}

impl Job {
    pub(crate) fn submit(self) {
        let mut thread = Builder::new()
            .class(&self.handler.class)
            .reactor(self.reactor);
        if let Some(token) = &self.token {
            thread = thread.cancel_token(token);
        }
        drop(thread.spawn(move || self.run()));
    }

    /// Whether it should wait for replies to leave. Short replies pass those of other tags.
    pub(crate) fn must_wait(&self) -> bool {
        let (path, is_long) = (
            &self.responder.path,
            self.handler.expected_bytes.load(Relaxed) > 0,
        );
        path.is_full() || is_long && path.is_peer_behind(self.urgency)
    }

    fn run(self) {
        let is_cancelled = self.token.as_ref().is_some_and(CancelToken::is_cancelled);
        if is_cancelled || self.deadline.is_some_and(|deadline| deadline <= now()) {
            return self.responder.refuse(Status::Expired);
        } else if self.must_wait() {
            // It then holds no stack, so that a slow caller cannot take the class from the others.
            let doorbell = Arc::clone(&self.responder.path.doorbell);
            return doorbell.ring(Command::Defer(Box::new(self)));
        }
        let Self {
            handler,
            request,
            responder,
            deadline,
            ..
        } = self;
        let (expected, of_peer) = (
            handler.expected_bytes.load(Relaxed),
            &responder.path.budget.expected_replies,
        );
        if expected > 0 {
            of_peer.fetch_add(expected, Relaxed);
        }
        let (peer, request_bytes) = (request.peer.clone(), request.len());
        let counted = peer.member().begin(Activity::Handle);
        let method = Method(handler.name, request.tag);
        let describe = |f: &mut fmt::Formatter<'_>| {
            write!(f, "the handler of {method}, called by the peer {peer}")
        };
        let handle = || doing(describe, || (handler.function)(request, deadline));
        let outcome = catch_unwind(AssertUnwindSafe(handle));
        match &outcome {
            Ok(Ok(reply)) => counted.succeed((request_bytes + reply.len()) as u64),
            _ => drop(counted),
        }
        if expected > 0 {
            of_peer.fetch_sub(expected, Relaxed);
        }
        match outcome {
            Ok(Ok(reply)) => {
                handler.learn(expected, reply.len());
                responder.answer(reply);
            }
            Ok(Err(error)) => responder.fail(&error.to_string()),
            Err(payload) => {
                let text = payload.downcast_ref::<String>().map(String::as_str);
                let text = text.or(payload.downcast_ref().copied());
                responder.fail(&format!("it panicked: {}", text.unwrap_or("no message")));
            }
        }
    }
}

type ByTag = BTreeMap<u16, Arc<Handler>>;

#[derive(Default)]
pub(crate) struct Handlers {
    by_tag: Mutex<ByTag>,
    version: AtomicU64,
}

/// One reactor's copy, so that a request takes no lock.
#[derive(Default)]
pub(crate) struct HandlerCache {
    by_tag: ByTag,
    version: u64,
}

impl HandlerCache {
    pub(crate) fn refresh(&mut self, handlers: &Handlers) -> &ByTag {
        let version = handlers.version.load(Acquire);
        if self.version != version {
            let by_tag = lock(&handlers.by_tag).clone();
            *self = Self { by_tag, version };
        }
        &self.by_tag
    }
}

impl Handlers {
    /// Handlers are returned, and so dropped outside the lock.
    pub(crate) fn change<R>(&self, f: impl FnOnce(&mut ByTag) -> R) -> R {
        let result = f(&mut lock(&self.by_tag));
        self.version.fetch_add(1, Release);
        result
    }

    pub(crate) fn close(&self) {
        self.change(std::mem::take);
    }
}
