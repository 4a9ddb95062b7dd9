//! One reactor's channels, and its routes to them.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::channel::{Carrier, Channel, Surroundings};
use crate::shared::{ChannelId, Conversation, Mailbox, Member};
use crate::types::Terms;
use crate::wire::LinkId;

/// The way to one peer, for one conversation.
pub(super) struct Route {
    pub(super) conversation: Arc<Conversation>,
    /// One for each of this reactor's lanes, once a link has been tried in it.
    channels: Vec<Option<ChannelId>>,
    /// The links that are up.
    pub(super) links: Vec<LinkId>,
    /// Calls take the channels in turn, and transfers the links.
    turn: usize,
    /// By tag. The outer count is this reactor's.
    #[allow(
        clippy::redundant_allocation,
        reason = "cores do not share the outer count"
    )]
    pub(super) mailboxes: FxHashMap<u16, Rc<Arc<Mailbox>>>,
}

impl Route {
    pub(super) fn next_link(&mut self) -> Option<LinkId> {
        self.turn = self.turn.wrapping_add(1);
        Some(self.links[self.turn.checked_rem(self.links.len())?])
    }

    /// A tag's messages keep to one.
    #[inline]
    pub(super) fn channel_of(&self, tag: u16) -> Option<ChannelId> {
        self.channels[usize::from(tag) % self.channels.len()]
    }

    fn channels(&self) -> impl Iterator<Item = ChannelId> {
        self.channels.iter().flatten().copied()
    }
}

pub(super) struct Channels {
    all: Vec<Option<Box<Channel>>>,
    last_serial: u32,
    /// By peer.
    pub(super) routes: FxHashMap<u64, Route>,
    pub(super) around: Surroundings,
}

impl Channels {
    pub(super) fn new(around: Surroundings) -> Self {
        Self {
            all: Vec::new(),
            last_serial: 0,
            routes: FxHashMap::default(),
            around,
        }
    }

    #[inline]
    pub(super) fn get(&mut self, id: ChannelId) -> Option<&mut Channel> {
        Some(self.get_with_surroundings(id)?.0)
    }

    #[inline]
    pub(super) fn get_with_surroundings(
        &mut self,
        id: ChannelId,
    ) -> Option<(&mut Channel, &mut Surroundings)> {
        let channel = self.all[id.index as usize].as_deref_mut();
        Some((channel.filter(|it| it.id == id)?, &mut self.around))
    }

    pub(super) fn iter(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.all.iter_mut().flatten().map(|channel| &mut **channel)
    }

    /// The channel of `lane`, which is made if need be. Those of earlier conversations have ended.
    pub(super) fn open(
        &mut self,
        with: (&Arc<Member>, &Arc<Conversation>),
        terms: Terms,
        lane: u16,
    ) -> ChannelId {
        let reactors = with.0.node.doorbells.len();
        let lanes = (usize::from(terms.lanes) - self.around.reactor).div_ceil(reactors);
        let route = self.routes.entry(with.0.id).or_insert_with(|| Route {
            conversation: Arc::clone(with.1),
            channels: vec![None; lanes],
            links: Vec::new(),
            turn: 0,
            mailboxes: FxHashMap::default(),
        });
        debug_assert!(Arc::ptr_eq(&route.conversation, with.1));
        let place = usize::from(lane) / reactors;
        *route.channels[place].get_or_insert_with(|| {
            let index = crate::wire::vacancy(&mut self.all);
            self.last_serial = self.last_serial.wrapping_add(1);
            let id = ChannelId {
                index: index as u32,
                serial: self.last_serial,
            };
            let mut channel = Channel::new(with, terms, lane, (&self.around.doorbell, id));
            channel.tell_of_gaps(self.around.reactor, |tag| usize::from(tag) % lanes == place);
            self.all[index] = Some(Box::new(channel));
            id
        })
    }

    /// A channel to `peer` that has a carrier. A tag's messages keep to one, and calls take them in turn.
    #[inline]
    pub(super) fn choose(&mut self, peer: u64, tag: Option<u16>) -> Option<&mut Channel> {
        let route = self
            .routes
            .get_mut(&peer)
            .filter(|it| it.conversation.end().is_none())?;
        let id = match (&route.channels[..], tag) {
            (&[only], _) => only,
            (_, Some(tag)) => route.channel_of(tag),
            (all, None) => {
                let is_carried = |id: &ChannelId| {
                    let channel = self.all[id.index as usize].as_ref();
                    channel.is_some_and(|it| it.carrier != Carrier::None)
                };
                (0..all.len()).find_map(|_| {
                    route.turn = route.turn.wrapping_add(1);
                    all[route.turn % all.len()].filter(is_carried)
                })
            }
        };
        self.get(id?).filter(|it| it.carrier != Carrier::None)
    }

    /// Whether this reactor has had a link to `peer` in the present conversation, in the lane of `tag`.
    pub(super) fn has_been_linked(&self, peer: u64, tag: Option<u16>) -> bool {
        let is_linked = |id: ChannelId| {
            self.all[id.index as usize]
                .as_ref()
                .is_some_and(|it| it.has_been_up)
        };
        self.routes.get(&peer).is_some_and(|route| match tag {
            Some(tag) => route.channel_of(tag).is_some_and(is_linked),
            None => route.channels().any(is_linked),
        })
    }

    /// Ends the channels to `peer`, if their conversation has ended.
    pub(super) fn end_if_over(&mut self, peer: u64) {
        let Some(why) = self
            .routes
            .get(&peer)
            .and_then(|it| it.conversation.end())
            .cloned()
        else {
            return;
        };
        for id in self.routes.remove(&peer).iter().flat_map(Route::channels) {
            if let Some(channel) = self.all[id.index as usize].take() {
                channel.end(self.around.reactor, &why);
            }
        }
    }
}
