//! Answering calls.

use std::sync::Arc;
use std::time::Instant;

use rmi_runtime::Class;

use super::Node;
use crate::shared::{Handler, Message, Method, Reply};
use crate::types::{Error, Result};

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
        self.serve_in(&self.class_for(tag)?, tag, handler)
    }

    pub(super) fn class_for(&self, tag: u16) -> Result<Class> {
        let runtime = &self.shared.runtime;
        let class = Class::builder(format!("rdma handlers of tag {tag}"));
        let class = class.reserve(1).cap(runtime.max_threads().div_ceil(4));
        class
            .build(runtime)
            .map_err(|_| Error::no_stacks(1, "each tag that is served"))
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
        self.add_handler(class, Method(None, tag), move |request, _| handler(request))
    }

    pub(super) fn add_handler(
        &self,
        class: &Class,
        Method(name, tag): Method,
        function: impl Fn(Message, Option<Instant>) -> Reply + Send + Sync + 'static,
    ) -> Result<()> {
        if self.shared.closing.is_cancelled() {
            return Err(Error::closed());
        } else if *class.runtime() != self.shared.runtime {
            return Err(Error::invalid(format!(
                "the class `{}` is not of the node's runtime",
                class.name()
            )));
        }
        let handler = Handler::new(class, name, Box::new(function));
        let is_added = self.shared.handlers.change(|by_tag| {
            Arc::ptr_eq(
                by_tag.entry(tag).or_insert_with(|| Arc::clone(&handler)),
                &handler,
            )
        });
        match is_added {
            true => Ok(()),
            false => Err(Error::invalid(format!("tag {tag} is served already"))),
        }
    }

    /// Answers later calls of `tag` with `NoHandler`, and says whether it was served. Requests that
    /// have arrived are still handled. Never parks.
    pub fn stop_serving(&self, tag: u16) -> bool {
        self.shared
            .handlers
            .change(|by_tag| by_tag.remove(&tag))
            .is_some()
    }
}
