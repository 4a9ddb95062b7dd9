//! What a wire does when a port, a queue or a device fails or changes.

use std::mem;
use std::sync::Arc;

use super::VerbsWire;
use super::events::News;
use super::pair::Pair;
use crate::types::{Error, lock};
use crate::wire::Sink;

impl VerbsWire {
    /// Breaks the links that the adapters' events concern. They are made again with the present settings.
    pub(super) fn hear_adapters(&mut self, sink: &mut dyn Sink) {
        let ports = Arc::clone(&self.ports);
        for (index, port) in ports.all.iter().enumerate() {
            port.adapter.events.read(&port.adapter.device);
            let mut all = mem::take(&mut *lock(&self.subscriptions[index]));
            all.dedup();
            for news in all {
                self.hear(index, news, sink);
            }
        }
    }

    fn hear(&mut self, index: usize, news: News, sink: &mut dyn Sink) {
        let port = &self.ports.all[index];
        let (device, number) = (&port.adapter.device, port.settings.number);
        for queues in self
            .queues
            .iter_mut()
            .flatten()
            .filter(|it| it.port == index)
        {
            queues.has_failed |= match news {
                News::QueueFailed(address) => queues.has_queue_at(address),
                _ => news == News::DeviceGone,
            };
        }
        if news == News::DeviceGone {
            self.ports.drop_binders(index);
        }
        let state = (news == News::PortChanged(number)).then(|| device.port(number));
        let partition = state.as_ref().and_then(|_| port.partition().ok());
        if matches!(&state, Some(Ok(state)) if state.is_active) {
            self.ports.renew_binder(index);
        }
        let fault = |pair: &Pair| match (news, &state) {
            (News::DeviceGone, _) => Some("has gone"),
            (News::PairFailed(failed), _) if failed == pair.endpoint.queue_pair => {
                Some("failed the queue pair")
            }
            (_, Some(Ok(state))) if state.is_active => {
                let has_key = partition == Some(pair.partition);
                (!state.has_address_of(&pair.endpoint) || !has_key)
                    .then_some("has changed its address")
            }
            (_, Some(_)) => Some("is down"),
            _ => self.queues[pair.pool]
                .as_ref()
                .filter(|it| it.has_failed)
                .map(|_| "failed a queue"),
        };
        for (link, pair) in self.pairs.iter().enumerate() {
            let pair = pair
                .as_ref()
                .filter(|it| usize::from(it.endpoint.port) == index);
            if let Some(fault) = pair.and_then(fault) {
                sink.broke(
                    link,
                    Error::down(format!("port {number} of {} {fault}", device.name)),
                );
            }
        }
    }
}
