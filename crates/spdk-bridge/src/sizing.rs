//! How large SPDK's shared pools must be for a number of reactors, and the memory that takes.
//!
//! An SPDK thread fills its caches from the pools when it makes its first I/O channel, and gets no
//! channel if they have run dry. SPDK's defaults are enough for about ten reactors.
//!
//! Saved configurations spell out every default, so a value counts as the user's choice only where
//! it differs from SPDK's default. Choices are kept. Of the rest, pools grow to hold the caches,
//! and caches shrink where memory is short or the pool's size was chosen.

const MIB: u64 = 1 << 20;

/// An RPC method, and one of its parameters.
pub(crate) type Setting = (&'static str, &'static str);

pub(crate) struct Kind {
    pub(crate) count: Setting,
    pub(crate) item_bytes: Option<Setting>,
    pub(crate) caches: &'static [Setting],
    /// What each reactor adds for the transports' caches and for requests in flight.
    pub(crate) spare: u64,
}

pub(crate) const KINDS: [Kind; 3] = [
    Kind {
        count: ("iobuf_set_options", "small_pool_count"),
        item_bytes: Some(("iobuf_set_options", "small_bufsize")),
        caches: &[
            ("bdev_set_options", "iobuf_small_cache_size"),
            ("accel_set_options", "small_cache_size"),
        ],
        spare: 256,
    },
    Kind {
        count: ("iobuf_set_options", "large_pool_count"),
        item_bytes: Some(("iobuf_set_options", "large_bufsize")),
        caches: &[
            ("bdev_set_options", "iobuf_large_cache_size"),
            ("accel_set_options", "large_cache_size"),
        ],
        spare: 32,
    },
    Kind {
        count: ("bdev_set_options", "bdev_io_pool_size"),
        item_bytes: None,
        caches: &[("bdev_set_options", "bdev_io_cache_size")],
        spare: 512,
    },
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pool {
    pub(crate) count: u64,
    pub(crate) item_bytes: u64,
    /// Of one thread, in the order of [`Kind::caches`].
    pub(crate) caches: [u64; 2],
}

/// In the order of [`KINDS`].
pub(crate) type Pools = [Pool; 3];

/// A cache of an eighth of the default still holds the buffers of any one request.
const MOST_HALVINGS: u32 = 3;

/// What SPDK's subsystems take with their default pools, before any device is made.
const LEAST_BASE: u64 = 864 * MIB;
const USUAL_BASE: u64 = 1024 * MIB;
/// The bases cover this many reactors.
const BASE_REACTORS: u64 = 2;
/// The message rings and the messages of a reactor's threads.
const LEAST_PER_REACTOR: u64 = 4 * MIB;
/// With room for its connections.
const USUAL_PER_REACTOR: u64 = 8 * MIB;

/// Each reactor has its own thread, one of NVMe-oF's and one of iSCSI's. Two more are for modules.
pub(crate) fn threads(reactors: u64) -> u64 {
    3 * reactors + 2
}

/// The size of a pool from which caches take `cached`. Most of SPDK's default stays shared.
pub(crate) fn with_room_for(cached: u64, usual: u64) -> u64 {
    usual.max(cached + usual * 3 / 4)
}

#[derive(Clone, Copy)]
pub(crate) struct Sizing {
    pub(crate) reactors: u64,
    /// SPDK's defaults.
    pub(crate) usual: Pools,
}

impl Sizing {
    /// What all threads together take from the pool.
    pub(crate) fn cached(&self, pool: &Pool) -> u64 {
        threads(self.reactors).saturating_mul(pool.caches[0].saturating_add(pool.caches[1]))
    }

    /// `given`, where the caches that nobody chose have been halved so many times.
    fn halved(&self, index: usize, given: Pool, halvings: u32) -> Pool {
        let (usual, mut pool) = (self.usual[index], given);
        for (cache, usual) in pool.caches.iter_mut().zip(usual.caches) {
            if *cache == usual {
                *cache >>= halvings;
            }
        }
        if given.count == usual.count {
            let spare = (KINDS[index].spare * self.reactors).max(usual.count * 3 / 4) >> halvings;
            pool.count = usual.count.max(self.cached(&pool).saturating_add(spare));
        }
        pool
    }

    fn all_halved(&self, given: &Pools, halvings: u32) -> Pools {
        std::array::from_fn(|index| self.halved(index, given[index], halvings))
    }

    /// The bytes that `pools` take beyond SPDK's defaults.
    fn growth(&self, pools: &Pools) -> u64 {
        let bytes = |pools: &Pools| {
            let sizes = pools.map(|it| it.count.saturating_mul(it.item_bytes));
            sizes.into_iter().fold(0, u64::saturating_add)
        };
        bytes(pools).saturating_sub(bytes(&self.usual))
    }

    fn beside_pools(&self, base: u64, per_reactor: u64) -> u64 {
        base + per_reactor * self.reactors.saturating_sub(BASE_REACTORS)
    }

    /// About the least memory with which SPDK starts, once its pools are as `pools` says.
    pub(crate) fn memory_for(&self, pools: &Pools) -> u64 {
        let rest = self.beside_pools(LEAST_BASE, LEAST_PER_REACTOR);
        rest.saturating_add(self.growth(pools))
    }

    pub(crate) fn least_memory(&self, given: &Pools) -> u64 {
        self.memory_for(&self.all_halved(given, MOST_HALVINGS))
    }

    /// It leaves as much for devices on any number of reactors.
    pub(crate) fn usual_memory(&self, given: &Pools) -> u64 {
        let rest = self.beside_pools(USUAL_BASE, USUAL_PER_REACTOR);
        rest.saturating_add(self.growth(&self.all_halved(given, 0)))
    }

    /// The settings to start with, where DPDK has `memory`. An error says which choice to change.
    pub(crate) fn fit(&self, given: &Pools, memory: u64) -> Result<Pools, String> {
        let left = |base, per_reactor| memory.saturating_sub(self.beside_pools(base, per_reactor));
        let room = left(USUAL_BASE, USUAL_PER_REACTOR).max(left(LEAST_BASE, LEAST_PER_REACTOR) / 4);
        let is_affordable =
            |&halvings: &u32| self.growth(&self.all_halved(given, halvings)) <= room;
        let fewest = (0..MOST_HALVINGS)
            .find(is_affordable)
            .unwrap_or(MOST_HALVINGS);
        let mut pools = *given;
        for (index, pool) in pools.iter_mut().enumerate() {
            let is_chosen = pool.count != self.usual[index].count;
            let is_roomy = |it: &Pool| !is_chosen || self.cached(it) <= it.count - it.count / 8;
            let mut tries = (fewest..MOST_HALVINGS).map(|it| self.halved(index, *pool, it));
            let fitting = tries.find(is_roomy);
            *pool = fitting.unwrap_or_else(|| self.halved(index, *pool, MOST_HALVINGS));
            self.check(index, pool)?;
        }
        Ok(pools)
    }

    fn check(&self, index: usize, pool: &Pool) -> Result<(), String> {
        let Kind {
            count: (method, key),
            caches,
            spare,
            ..
        } = KINDS[index];
        let spare = (spare * self.reactors) >> MOST_HALVINGS;
        let needed = self.cached(pool).saturating_add(spare);
        if pool.count >= needed {
            return Ok(());
        }
        let mut text = format!(
            "`{key}` of `{method}` is {}, but {} reactors need at least {needed}; raise it, or \
             remove it to have it sized for you",
            pool.count, self.reactors
        );
        for (((method, key), size), usual) in
            caches.iter().zip(pool.caches).zip(self.usual[index].caches)
        {
            if size > usual >> MOST_HALVINGS {
                text += &format!(", or lower `{key}` of `{method}`, which is {size}");
            }
        }
        Err(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rmi_testkit::time_limit;

    const fn pool(count: u64, item_bytes: u64, caches: [u64; 2]) -> Pool {
        Pool {
            count,
            item_bytes,
            caches,
        }
    }

    const USUAL: Pools = [
        pool(8192, 8 << 10, [128, 128]),
        pool(1024, 132 << 10, [16, 16]),
        pool(65535, 2 << 10, [256, 0]),
    ];

    fn on(reactors: u64) -> Sizing {
        Sizing {
            reactors,
            usual: USUAL,
        }
    }

    #[test]
    fn a_small_machine_has_spdks_defaults() {
        let _limit = time_limit();
        assert_eq!(on(2).usual_memory(&USUAL), 1 << 30);
        assert_eq!(on(2).least_memory(&USUAL), 864 << 20);
        assert_eq!(on(2).fit(&USUAL, 864 << 20), Ok(USUAL));
    }

    #[test]
    fn every_threads_caches_fit_on_any_number_of_reactors_in_the_usual_memory_and_the_least() {
        let _limit = time_limit();
        for sizing in (1..=128).map(on) {
            for memory in [sizing.least_memory(&USUAL), sizing.usual_memory(&USUAL)] {
                let pools = sizing.fit(&USUAL, memory).unwrap();
                assert!(pools.iter().all(|it| sizing.cached(it) < it.count));
                assert!(sizing.memory_for(&pools) <= memory);
                // What was saved loads unchanged.
                assert_eq!(sizing.fit(&pools, memory), Ok(pools));
            }
            let pools = sizing.fit(&USUAL, sizing.usual_memory(&USUAL)).unwrap();
            assert_eq!(pools.map(|it| it.caches), USUAL.map(|it| it.caches));
        }
    }

    #[test]
    fn choices_are_kept_and_the_rest_is_fitted_to_them() {
        let _limit = time_limit();
        let (sizing, mut given) = (on(40), USUAL);
        (given[0].caches[0], given[1].count) = (1000, 2000);
        let pools = sizing.fit(&given, sizing.usual_memory(&given)).unwrap();
        assert_eq!((pools[0].caches, pools[1].count), ([1000, 128], 2000));
        assert!(pools.iter().all(|it| sizing.cached(it) < it.count));

        given[1].caches[1] = 20;
        assert_eq!(
            sizing.fit(&given, u64::MAX).unwrap_err(),
            "`large_pool_count` of `iobuf_set_options` is 2000, but 40 reactors need at least \
             2844; raise it, or remove it to have it sized for you, or lower `large_cache_size` of \
             `accel_set_options`, which is 20"
        );
    }
}
