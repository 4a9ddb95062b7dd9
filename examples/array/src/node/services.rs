//! What a node offers to the others and to its operator, beside its store's services.

use std::ops::Range;
use std::sync::Arc;

use rmi::io::IoBuf;
use rmi::rdma::Context;
use rmi::{CancelToken, Class, Handle, Priority};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ownership::Sighting;
use super::{LONGEST_REQUEST, Order, Shared};
use crate::catalog::{Id, VolumeInfo};
use crate::failure::{Failure, Result, Rpc};
use crate::pool::{Change, Command, Outcome, Report, Ticket};
use crate::status::Status;
use crate::store::services::{ATTACH, PING, PUBLISH, READ, WRITE};

/// How do you stand?
pub const SURVEY: Rpc<(), Sighting> = Rpc::new(10, "survey");
/// This volume has grown.
pub const GROWN: Rpc<VolumeInfo> = Rpc::new(16, "grown");

// To the owner.
/// Fill my room from these bytes of a volume.
pub const READ_VOLUME: Rpc<(Ticket, Id, Range<u64>)> = Rpc::new(11, "read");
/// Write my data, or zeroes if there is none.
pub const WRITE_VOLUME: Rpc<(Ticket, Change)> = Rpc::new(12, "write");
pub const EXTENT: Rpc<(Ticket, Id, Range<u64>), (u64, bool)> = Rpc::new(13, "extent");
pub const COMMAND: Rpc<(Ticket, Command), Outcome> = Rpc::new(14, "command");
pub const REPORT: Rpc<Ticket, Report> = Rpc::new(15, "report");

// From the operator, to any node.
pub const ORDER: Rpc<Order, Outcome> = Rpc::new(20, "order");
pub const STATUS: Rpc<(), Status> = Rpc::new(21, "status");

pub fn class(name: &str, priority: Priority) -> Result<Class> {
    let class = Class::builder(format!("array {name}"))
        .priority(priority)
        .cap(1024)
        .reserve(2);
    Ok(class
        .build(&Handle::current())
        .map_err(std::io::Error::from)?)
}

impl Shared {
    fn provide<Q: DeserializeOwned + 'static, R: Serialize + 'static>(
        self: &Arc<Self>,
        class: &Class,
        service: Rpc<Q, R>,
        handler: fn(&Self, Q, &mut Context<'_>) -> Result<R>,
    ) -> Result<()> {
        let shared = Arc::downgrade(self);
        let handler = move |request, call: &mut Context<'_>| {
            handler(
                &*shared
                    .upgrade()
                    .ok_or_else(|| Failure::NotNow("the node is stopping".into()))?,
                request,
                call,
            )
        };
        Ok(self
            .node
            .provide_in(class, service, handler)
            .map_err(std::io::Error::from)?)
    }

    pub(super) fn provide_all(self: &Arc<Self>) -> Result<()> {
        // However busy the node is, its heartbeats go first.
        let heartbeats = class("heartbeats", Priority::High)?;
        self.provide(&heartbeats, PING, |it, session, _| {
            it.cluster.store.obey(session, || Ok(()))
        })?;
        self.provide(&heartbeats, SURVEY, |it, (), _| Ok(it.sighting()))?;

        // A disk's write must not stop half-way because its caller has left.
        fn to_the_end<R>(work: impl FnOnce() -> R) -> R {
            CancelToken::new().run(work)
        }
        let disk = class("disk", Priority::Normal)?;
        self.provide(&disk, ATTACH, |it, attachment, _| {
            to_the_end(|| it.cluster.store.attach(&attachment))
        })?;
        self.provide(&disk, PUBLISH, |it, (session, pool, root), _| {
            to_the_end(|| it.cluster.store.publish(session, pool, root))
        })?;
        self.provide(&disk, WRITE, |it, (session, offset), call| {
            to_the_end(|| it.cluster.store.write(session, offset, call.data()))
        })?;
        self.provide(&disk, READ, |it, (session, offset), call| {
            let mut pages = IoBuf::try_unzeroed(call.room())?;
            let are_whole = it.cluster.store.read(session, offset, &mut pages)?;
            call.reply_with(pages);
            Ok(are_whole)
        })?;

        let requests = class("requests", Priority::Normal)?;
        self.provide(
            &requests,
            READ_VOLUME,
            |it, (ticket, volume, bytes), call| {
                if bytes.end.checked_sub(bytes.start)
                    != Some(call.room().min(LONGEST_REQUEST) as u64)
                {
                    return Err(Failure::invalid("the read does not match its room"));
                }
                it.pool()?
                    .read(ticket, volume, bytes)
                    .map(|data| call.reply_with(data))
            },
        )?;
        self.provide(&requests, WRITE_VOLUME, |it, (ticket, change), call| {
            it.pool()?.write(
                ticket,
                &change,
                Some(&call.data()[..]).filter(|data| !data.is_empty()),
            )
        })?;
        self.provide(&requests, EXTENT, |it, (ticket, volume, bytes), _| {
            it.pool()?.extent(ticket, volume, bytes)
        })?;

        let commands = class("commands", Priority::Normal)?;
        self.provide(&commands, COMMAND, |it, (ticket, command), _| {
            it.pool()?.command(ticket, &command)
        })?;
        self.provide(&commands, REPORT, |it, ticket, _| it.pool()?.report(ticket))?;
        self.provide(&commands, GROWN, |it, volume, _| {
            it.note_size(&volume);
            Ok(())
        })?;
        let orders = class("orders", Priority::Normal)?;
        self.provide(&orders, ORDER, |it, order, _| it.order(order))?;
        self.provide(&orders, STATUS, |it, (), _| Ok(it.status()))
    }
}
