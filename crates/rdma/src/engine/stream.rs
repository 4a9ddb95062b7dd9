//! The numbered packets of one channel. Each is kept until the peer acknowledges it.
//!
//! When a channel moves to another link, it starts again from its oldest kept packet. So the numbers on a
//! link never skip one that the receiver lacks, and the receiver has only to drop those that it has seen.

use std::collections::VecDeque;

use super::ticket::Ticket;
use crate::types::Error;
use crate::types::packet::{Header, Kind, lead};

/// No packet is added while this much is kept. A link acknowledges each quarter at once.
pub(super) const MOST_KEPT_BYTES: usize = 512 << 10;
pub(super) const MOST_KEPT_PACKETS: usize = 1024;
const IDLE_BYTES: usize = 16 << 10;

struct Kept {
    header: Header,
    /// Of its body, counted from the channel's first byte.
    start: usize,
    len: usize,
    /// Of the send that it ends.
    ticket: Option<Ticket>,
}

#[derive(Default)]
pub(super) struct Stream {
    kept: VecDeque<Kept>,
    /// The number of the first of those.
    oldest: u32,
    /// How many of them the present link has had,
    posted: usize,
    /// and how many have left over any link.
    left: usize,
    bodies: Vec<u8>,
    /// The bytes that have been removed from the front of `bodies`.
    removed: usize,
    /// The number of the next packet from the peer.
    pub(super) expected: u32,
}

impl Stream {
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        let bytes = |first: &Kept| self.removed + self.bodies.len() - first.start;
        self.kept.len() < MOST_KEPT_PACKETS && self.kept.front().map_or(0, bytes) < MOST_KEPT_BYTES
    }

    #[inline]
    pub(super) fn has_unposted(&self) -> bool {
        self.posted < self.kept.len()
    }

    pub(super) fn has_all_left(&self) -> bool {
        self.left == self.kept.len()
    }

    /// The tags of the packets of one kind that have not been acknowledged.
    pub(super) fn kept_tags(&self, kind: Kind) -> impl Iterator<Item = u16> {
        self.kept
            .iter()
            .filter(move |it| it.header.kind == kind)
            .map(|it| it.header.tag)
    }

    #[inline]
    pub(super) fn push(&mut self, header: Header, body: &[u8], mut ticket: Option<Ticket>) {
        ticket.iter_mut().for_each(Ticket::mark_posted);
        let number = self.oldest.wrapping_add(self.kept.len() as u32);
        self.kept.push_back(Kept {
            header: Header { number, ..header },
            start: self.removed + self.bodies.len(),
            len: body.len(),
            ticket,
        });
        self.bodies.extend_from_slice(body);
    }

    /// The next packet for the present link.
    #[inline]
    pub(super) fn post(&mut self) -> Option<(Header, &[u8])> {
        let kept = self.kept.get(self.posted)?;
        self.posted += 1;
        let header = Header {
            expected: self.expected,
            ..kept.header
        };
        Some((
            header,
            &self.bodies[kept.start - self.removed..][..kept.len],
        ))
    }

    /// For a move to another link.
    pub(super) fn rewind(&mut self) {
        self.posted = 0;
    }

    /// Ends the sends up to that of packet `number`. A flush waits for its acknowledgement.
    #[inline]
    pub(super) fn note_left(&mut self, number: u32) {
        let count = lead(number.wrapping_add(1), self.oldest).unwrap_or(0);
        while self.left < count {
            let kept = &mut self.kept[self.left];
            self.left += 1;
            if let Some(ticket) = kept.ticket.take_if(|_| kept.header.kind != Kind::Flush) {
                ticket.finish(Ok(()));
            }
        }
    }

    /// For a channel without a link. Its senders need not wait, since their messages are kept. A flush
    /// fails with `again`.
    pub(super) fn release_senders(&mut self, again: &Error) {
        for kept in &mut self.kept {
            match (kept.ticket.take(), kept.header.kind) {
                (Some(ticket), Kind::Flush) => ticket.finish(Err(again.clone())),
                (Some(ticket), _) => ticket.finish(Ok(())),
                (None, _) => {}
            }
        }
    }

    /// Forgets the packets before `expected`. `None` means that some of them were never sent.
    #[inline]
    pub(super) fn acknowledge(&mut self, expected: u32) -> Option<()> {
        let count = match lead(expected, self.oldest) {
            None | Some(0) => return Some(()),
            Some(count) if count > self.kept.len() => return None,
            Some(count) => count,
        };
        for ticket in self.kept.drain(..count).filter_map(|kept| kept.ticket) {
            ticket.finish(Ok(()));
        }
        self.oldest = expected;
        self.posted = self.posted.saturating_sub(count);
        self.left = self.left.saturating_sub(count);
        let unused = (self.kept.front()).map_or(self.bodies.len(), |it| it.start - self.removed);
        if unused >= self.bodies.len() - unused {
            self.bodies.drain(..unused);
            self.removed += unused;
        }
        Some(())
    }

    /// Says whether a packet that has arrived is new. `None` means that one before it is missing.
    #[inline]
    pub(super) fn accept(&mut self, number: u32) -> Option<bool> {
        let is_new = lead(self.expected, number)? == 0;
        self.expected = self.expected.wrapping_add(is_new.into());
        Some(is_new)
    }

    pub(super) fn shrink_if_empty(&mut self) {
        if self.kept.is_empty() {
            self.bodies.shrink_to(IDLE_BYTES);
            self.kept.shrink_to(IDLE_BYTES / size_of::<Kept>());
        }
    }

    pub(super) fn fail(&mut self, why: &Error) {
        for ticket in self.kept.iter_mut().filter_map(|kept| kept.ticket.take()) {
            ticket.finish(Err(why.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn over_links_that_break_and_overlap_each_packet_arrives_once_and_in_order_past_the_wrap() {
        let _limit = rmi_testkit::time_limit();
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let first = u32::MAX - random.u32(..300);
            let mut sender = Stream {
                oldest: first,
                ..Stream::default()
            };
            let mut receiver = Stream {
                expected: first,
                ..Stream::default()
            };
            let (mut links, mut acknowledgements) = (vec![VecDeque::new()], vec![first]);
            let (mut pushed, mut received) = (0u32, 0u32);
            let body = |count: u32| count.to_le_bytes().repeat(count as usize % 7);
            while received < 500 {
                let (link, latest) = (
                    random.usize(..links.len()).max(random.usize(..links.len())),
                    links.len() - 1,
                );
                match random.u8(..100) {
                    0 => {
                        links[latest].truncate(random.usize(..20));
                        links.push(VecDeque::new());
                        sender.rewind();
                    }
                    1..20 if sender.has_room() => {
                        sender.push(Header::of(Kind::Message), &body(pushed), None);
                        pushed += 1;
                    }
                    20..50 => {
                        links[latest].extend(sender.post().map(|it| (it.0.number, it.1.to_vec())))
                    }
                    50..90 => {
                        let link = if random.bool() { link } else { latest };
                        if let Some((number, bytes)) = links[link].pop_front() {
                            if receiver.accept(number).unwrap() {
                                assert_eq!(bytes, body(received), "seed {seed}");
                                received += 1;
                            }
                            acknowledgements.push(receiver.expected);
                        }
                    }
                    _ => sender
                        .acknowledge(*random.choice(&acknowledgements).unwrap())
                        .unwrap(),
                }
            }
            assert!(sender.acknowledge(first.wrapping_add(pushed + 1)).is_none());
            assert!(receiver.accept(receiver.expected.wrapping_add(1)).is_none());
        }
    }
}
