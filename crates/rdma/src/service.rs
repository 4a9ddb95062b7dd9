//! Handlers of calls.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use rmi_runtime::raw::waiting::may_park;
use rmi_runtime::{Builder, Class};

use crate::control::lock;
use crate::engine::{Command, Responder, Status};
use crate::{Error, Message, Node, Result};

/// What a handler returns. The caller gets an error's text, as `HandlerFailed`.
pub type Reply = Result<Vec<u8>, Box<dyn std::error::Error + Send + Sync>>;

pub(crate) struct Service {
    class: Class,
    handler: Box<dyn Fn(Message) -> Reply + Send + Sync>,
}

impl Drop for Service {
    /// A poller may hold the last reference, and what the handler has captured may park.
    fn drop(&mut self) {
        if !may_park() {
            let handler = std::mem::replace(&mut self.handler, Box::new(|_| Ok(Vec::new())));
            drop(Builder::new().spawn(move || drop(handler)));
        }
    }
}

/// A request whose handler has not begun. If it never does, the responder's drop says so.
pub(crate) struct Job {
    pub(crate) service: Arc<Service>,
    pub(crate) request: Message,
    pub(crate) reactor: usize,
    pub(crate) responder: Responder,
}

impl Job {
    pub(crate) fn submit(self) {
        let thread = Builder::new()
            .class(&self.service.class)
            .reactor(self.reactor);
        drop(thread.spawn(move || self.run()));
    }

    fn run(self) {
        // It then holds no stack, so that a slow caller cannot take the class from the others.
        if let Some(doorbell) = self.responder.backed_up_at() {
            return doorbell.ring(Command::Defer(Box::new(self)));
        }
        let Self {
            service,
            request,
            responder,
            ..
        } = self;
        match catch_unwind(AssertUnwindSafe(|| (service.handler)(request))) {
            Ok(Ok(reply)) => responder.answer(Status::Done, reply),
            Ok(Err(error)) => responder.fail(&error.to_string()),
            Err(payload) => {
                let text = payload.downcast_ref::<String>().map(String::as_str);
                let text = text.or(payload.downcast_ref().copied());
                responder.fail(&format!("it panicked: {}", text.unwrap_or("no message")));
            }
        }
    }
}

type ByTag = BTreeMap<u16, Arc<Service>>;

#[derive(Default)]
pub(crate) struct Services {
    by_tag: Mutex<ByTag>,
    version: AtomicU64,
}

/// One reactor's copy, so that a request takes no lock.
#[derive(Default)]
pub(crate) struct ServiceCache {
    by_tag: ByTag,
    version: u64,
}

impl ServiceCache {
    pub(crate) fn refresh(&mut self, services: &Services) -> &ByTag {
        let version = services.version.load(Acquire);
        if self.version != version {
            let by_tag = lock(&services.by_tag).clone();
            *self = Self { by_tag, version };
        }
        &self.by_tag
    }
}

impl Services {
    /// Handlers are returned, and so dropped outside the lock.
    fn change<R>(&self, f: impl FnOnce(&mut ByTag) -> R) -> R {
        let result = f(&mut lock(&self.by_tag));
        self.version.fetch_add(1, Release);
        result
    }

    pub(crate) fn close(&self) {
        self.change(std::mem::take);
    }
}

impl Node {
    /// Answers the calls of `tag`, with a thread for each on the reactor where it arrives, or on
    /// the shard that the caller chose. Never parks.
    ///
    /// The threads have a class of their own, with one reserved stack, and a cap of a quarter of
    /// the pool. Further requests wait, and hold no stack. The node owns the handler, so one that
    /// needs the node should hold a `Weak`; with an `Arc` the node lives until its runtime stops.
    ///
    /// # Errors
    /// `InvalidInput` if the tag is served already, and `Unavailable` if the pool has no stack to
    /// spare.
    pub fn serve(
        &self,
        tag: u16,
        handler: impl Fn(Message) -> Reply + Send + Sync + 'static,
    ) -> Result<()> {
        let runtime = &self.shared.runtime;
        let class = Class::builder(format!("rdma handlers of tag {tag}"));
        let class = class.reserve(1).cap(runtime.max_threads().div_ceil(4));
        self.serve_in(
            &class
                .build(runtime)
                .map_err(|_| Error::no_stacks(1, "each tag that is served"))?,
            tag,
            handler,
        )
    }

    /// Like [`serve`](Self::serve), with threads of `class`: to give heartbeats a high priority,
    /// for example.
    ///
    /// # Errors
    /// `InvalidInput` if the tag is served already, or the class is another runtime's.
    pub fn serve_in(
        &self,
        class: &Class,
        tag: u16,
        handler: impl Fn(Message) -> Reply + Send + Sync + 'static,
    ) -> Result<()> {
        if self.shared.closing.is_cancelled() {
            return Err(Error::closed());
        } else if *class.runtime() != self.shared.runtime {
            return Err(Error::invalid(format!(
                "the class `{}` is not of the node's runtime",
                class.name()
            )));
        }
        let service = Arc::new(Service {
            class: class.clone(),
            handler: Box::new(handler),
        });
        let add = |by_tag: &mut ByTag| {
            Arc::ptr_eq(
                by_tag.entry(tag).or_insert_with(|| Arc::clone(&service)),
                &service,
            )
        };
        match self.shared.services.change(add) {
            true => Ok(()),
            false => Err(Error::invalid(format!("tag {tag} is served already"))),
        }
    }

    /// Answers later calls of `tag` with `NoHandler`, and says whether it was served. Requests that
    /// have arrived are still handled. Never parks.
    pub fn stop_serving(&self, tag: u16) -> bool {
        self.shared
            .services
            .change(|by_tag| by_tag.remove(&tag))
            .is_some()
    }
}
