//! Receive credits: a link sends a packet only into a slot that has been set aside for it.
//!
//! The links of one reactor and port share a pool of slots. Three quarters of it give each link its
//! `BASE`, and the rest is lent to the busy ones in equal shares. A slot is posted again as soon as
//! its packet has been copied out, so credits never wait for the application.
//!
//! Credits ride on packets, which cost credits. Two rules keep that from deadlock and from chatter:
//! the last credit goes only to a packet that grants some, and a side that sees the other down to
//! half of its window grants at once. With a window of 3, one such grant does not provoke another.

const BASE: usize = 3;
const MOST_LENT: usize = 61;

pub(super) struct Pool {
    most_links: usize,
    links: usize,
    lendable: usize,
    lent: usize,
    busy_links: usize,
}

impl Pool {
    pub(super) fn new(slots: usize) -> Self {
        let most_links = slots / (BASE + 1);
        Self {
            most_links,
            links: 0,
            lendable: slots - most_links * BASE,
            lent: 0,
            busy_links: 0,
        }
    }

    pub(super) fn admit(&mut self) -> Option<Credits> {
        (self.links < self.most_links).then(|| {
            self.links += 1;
            Credits {
                ours: BASE,
                theirs: BASE,
                window: BASE,
                is_busy: false,
            }
        })
    }

    /// For a link whose slots are all posted again.
    pub(super) fn release(&mut self, mut credits: Credits) {
        credits.set_busy(self, false);
        self.lent -= credits.window - BASE;
        self.links -= 1;
    }
}

pub(super) struct Credits {
    /// Packets that this side may send.
    ours: usize,
    /// Packets that may still arrive, at most `window`.
    theirs: usize,
    /// Slots that are set aside for the link.
    window: usize,
    is_busy: bool,
}

impl Credits {
    pub(super) fn may_send(&self) -> bool {
        self.ours > 1 || self.ours == 1 && self.theirs < self.window
    }

    pub(super) fn must_grant(&self) -> bool {
        self.theirs <= self.window / 2
    }

    /// Pays for a packet, and gives the credits that it grants and gives back.
    pub(super) fn spend(&mut self, is_idle: bool) -> (u8, u8) {
        self.ours -= 1;
        let given_back = if is_idle {
            self.ours.saturating_sub(BASE - 1)
        } else {
            0
        };
        self.ours -= given_back;
        let granted = self.window - std::mem::replace(&mut self.theirs, self.window);
        (granted as u8, given_back as u8)
    }

    /// Accounts for a packet that has arrived. `None` means that the peer has cheated.
    pub(super) fn receive(
        &mut self,
        pool: &mut Pool,
        (granted, given_back): (u8, u8),
        has_data: bool,
    ) -> Option<()> {
        self.theirs = self.theirs.checked_sub(1 + usize::from(given_back))?;
        self.ours =
            Some(self.ours + usize::from(granted)).filter(|&ours| ours <= u8::MAX.into())?;
        let lent = self.window - BASE;
        let wanted = if given_back > 0 {
            self.set_busy(pool, false);
            lent.saturating_sub(given_back.into())
        } else if has_data && (self.is_busy || self.theirs <= 1) {
            self.set_busy(pool, true);
            let share = MOST_LENT.min(pool.lendable / pool.busy_links);
            // Only the slot that this packet used is free to be taken back.
            share.clamp(lent.saturating_sub(1), lent + pool.lendable - pool.lent)
        } else {
            return Some(());
        };
        pool.lent = pool.lent - lent + wanted;
        self.window = BASE + wanted;
        Some(())
    }

    fn set_busy(&mut self, pool: &mut Pool, is_busy: bool) {
        pool.busy_links = pool.busy_links + usize::from(is_busy) - usize::from(self.is_busy);
        self.is_busy = is_busy;
    }

    /// For a link that has brought no data for a while, so that it does not dilute the others' shares.
    pub(super) fn cool(&mut self, pool: &mut Pool) {
        self.set_busy(pool, false);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    struct End {
        credits: Credits,
        backlog: usize,
        arriving: VecDeque<((u8, u8), bool)>,
    }

    /// Has one end send or receive, and says whether it could.
    fn step(
        ends: &mut [End; 2],
        pool: &mut Pool,
        side: usize,
        sends: bool,
        is_keepalive: bool,
    ) -> bool {
        let end = &mut ends[side];
        if !sends {
            let packet = end.arriving.pop_front();
            return packet
                .map(|(credits, data)| end.credits.receive(pool, credits, data).unwrap())
                .is_some();
        }
        let has_data = end.backlog > 0;
        let goes = end.credits.may_send() && (has_data || is_keepalive || end.credits.must_grant());
        if goes {
            end.backlog -= usize::from(has_data);
            let credits = end.credits.spend(is_keepalive && !has_data);
            ends[1 - side].arriving.push_back((credits, has_data));
        }
        goes
    }

    #[test]
    fn any_schedule_fits_the_slots_and_ends_with_everything_sent_and_the_links_quiet() {
        let _limit = rmi_testkit::time_limit();
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let slots = [16, 17, 64, 256][random.usize(..4)];
            let mut pools = [Pool::new(slots), Pool::new(slots)];
            let mut end = |side: usize| End {
                credits: pools[side].admit().unwrap(),
                backlog: 0,
                arriving: VecDeque::new(),
            };
            let mut links = [(); 4].map(|()| [end(0), end(1)]);
            for _ in 0..2_000 {
                let (link, side) = (&mut links[random.usize(..4)], random.usize(..2));
                if random.u8(..40) == 0 {
                    link[side].backlog += random.usize(..50);
                }
                step(
                    link,
                    &mut pools[side],
                    side,
                    random.bool(),
                    random.u8(..10) == 0,
                );
                let may_arrive =
                    |ends: &[End; 2]| ends[1 - side].credits.ours + ends[side].arriving.len();
                let lent = links
                    .iter()
                    .map(|ends| ends[side].credits.window - BASE)
                    .sum::<usize>();
                assert!(
                    links
                        .iter()
                        .all(|ends| may_arrive(ends) <= ends[side].credits.window)
                );
                assert!(lent + pools[side].most_links * BASE <= slots, "seed {seed}");
            }
            for ends in &mut links {
                let mut round = || {
                    (0..4).fold(false, |any, it| {
                        any | step(ends, &mut pools[it % 2], it % 2, it < 2, false)
                    })
                };
                assert!((0..10_000).any(|_| !round()), "seed {seed} chatters");
                assert!(
                    ends.iter().all(|end| end.backlog == 0),
                    "seed {seed} is stuck"
                );
            }
        }
    }

    #[test]
    fn a_packet_without_a_credit_is_caught_and_a_full_pool_admits_no_link() {
        let _limit = rmi_testkit::time_limit();
        let mut pool = Pool::new(16);
        let mut links = Vec::from_iter(std::iter::from_fn(|| pool.admit()));
        assert_eq!(links.len(), 4);
        let accepted = (0..9).take_while(|_| links[0].receive(&mut pool, (0, 0), false).is_some());
        assert_eq!(accepted.count(), BASE);
        pool.release(links.remove(0));
        assert!(pool.admit().is_some());
    }
}
