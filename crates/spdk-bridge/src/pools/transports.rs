//! The buffers that NVMe-oF's transports cache in each poll group.
//!
//! A transport takes them when it is made. They must not be those that a thread will need later for
//! its first channel.

use rmi_sync::Mutex;
use serde_json::{Map, Value};

use super::plan;
use crate::rpc::{self, Call, Reply};
use crate::sizing::{KINDS, Pools, Sizing};

/// From 26.05 on there is a setting for each pool, in place of `num_shared_buffers`.
const HAS_A_CACHE_FOR_EACH_POOL: bool = crate::internal::IS_26_05_OR_LATER;

/// A cache size that leaves the choice to SPDK.
const AUTOMATIC: u64 = u32::MAX as u64;
const USUAL_QUEUES: u64 = 127;

type Params = Map<String, Value>;

struct Buffers {
    pools: Pools,
    /// The small and the large ones that no cache has or will need.
    spare: [u64; 2],
}

/// `None` until the subsystems start. It is held while a transport is made.
static BUFFERS: Mutex<Option<Buffers>> = Mutex::new(None);

pub(super) fn share_out(sizing: &Sizing, pools: &Pools) {
    *BUFFERS.lock() = Some(Buffers {
        pools: *pools,
        spare: [0, 1].map(|index| pools[index].count - sizing.cached(&pools[index])),
    });
}

/// `None` until they have been sized.
pub(super) fn pools() -> Option<Pools> {
    BUFFERS.lock().as_ref().map(|it| it.pools)
}

/// The number at `key`, unless that is missing or `usual`.
fn chosen(params: &Params, key: &str, usual: u64) -> Option<u64> {
    params.get(key)?.as_u64().filter(|&it| it != usual)
}

/// Leaves a value that is not a number for SPDK to refuse.
fn set(params: &mut Params, key: &str, value: u64) {
    if params.get(key).is_none_or(Value::is_u64) {
        params.insert(key.to_owned(), value.into());
    }
}

impl Buffers {
    /// The size of each group's cache, which draws on each of `pools`. `chosen` is a key and the
    /// size that follows from it. Without a choice, half of the spare buffers at most are taken.
    fn cache(&self, pools: &[usize], groups: u64, chosen: Option<(&str, u64)>, usual: u64) -> u64 {
        let scarcest = pools
            .iter()
            .copied()
            .min_by_key(|&it| self.spare[it])
            .unwrap_or(0);
        let most = self.spare[scarcest] / groups;
        let fitting = usual.max(KINDS[scarcest].spare * 3 / 8).min(most / 2);
        match chosen {
            Some((_, size)) if size <= most => size,
            // SPDK too makes do with less when its pools are too small for a transport's caches.
            Some((key, size)) => {
                let (method, count) = KINDS[scarcest].count;
                let missing = size.saturating_mul(groups) - self.spare[scarcest];
                tracing::warn!(
                    "`{key}` asks for {size} buffers in each of {groups} poll groups, which get {fitting}; \
                     for more, raise `{count}` of `{method}` to {}",
                    self.pools[scarcest].count.saturating_add(missing)
                );
                fitting
            }
            None => fitting,
        }
    }

    /// For 26.05 and later. Returns the sizes of a group's small and large cache.
    fn size_each_cache(&self, params: &mut Params, groups: u64) -> [u64; 2] {
        let small = match params.contains_key("buf_cache_size") {
            true => "buf_cache_size",
            false => "iobuf_small_cache_size",
        };
        [(0, small), (1, "iobuf_large_cache_size")].map(|(pool, key)| {
            let choice = chosen(params, key, AUTOMATIC).map(|size| (key, size));
            let size = self.cache(&[pool], groups, choice, self.pools[pool].count / 2 / groups);
            set(params, key, size);
            size
        })
    }

    /// The same for 26.01, where the groups by default cache three quarters of `num_shared_buffers`.
    fn size_shared_buffers(
        &self,
        params: &mut Params,
        groups: u64,
        reactors: u64,
        is_tcp: bool,
    ) -> [u64; 2] {
        const SHARED: &str = "num_shared_buffers";
        const CACHE: &str = "buf_cache_size";
        let (usual, unit) = if is_tcp {
            (511, 128 << 10)
        } else {
            (4095, 8 << 10)
        };
        let is_large =
            chosen(params, "io_unit_size", unit).unwrap_or(unit) > self.pools[0].item_bytes;
        let pools: &[usize] = if is_large { &[0, 1] } else { &[0] };
        let per_group = |shared: u64| shared.saturating_mul(3) / 4 / groups;
        let (shared, cache) = (
            chosen(params, SHARED, usual),
            chosen(params, CACHE, AUTOMATIC),
        );
        let choice = cache
            .map(|it| (CACHE, it))
            .or(shared.map(|it| (SHARED, per_group(it))));
        let size = self.cache(pools, groups, choice, per_group(usual));
        if cache.is_some() {
            set(params, CACHE, size);
            set(params, SHARED, shared.unwrap_or(usual.max(size * reactors)));
        } else if size != per_group(shared.unwrap_or(usual)) {
            // RDMA refuses fewer than 32.
            set(params, SHARED, (size * groups * 4).div_ceil(3).max(32));
        }
        [size, if is_large { size } else { 0 }]
    }
}

/// The hook of `nvmf_create_transport`.
pub(crate) fn size_transport(mut call: Call) -> Reply {
    let kind = call.params["trtype"]
        .as_str()
        .unwrap_or_default()
        .to_uppercase();
    let mut buffers = BUFFERS.lock();
    let ("TCP" | "RDMA", Some(params), Some(buffers)) =
        (&*kind, call.params.as_object_mut(), &mut *buffers)
    else {
        return call.proceed();
    };
    let reactors = plan()?.sizing.reactors;
    // A mask may have kept the groups off some reactors.
    let stats = rpc::call::<Value>("nvmf_get_stats", &()).unwrap_or_default();
    let groups = stats["poll_groups"]
        .as_array()
        .map_or(reactors, |it| it.len().max(1) as u64);
    let caches = match HAS_A_CACHE_FOR_EACH_POOL {
        true => buffers.size_each_cache(params, groups),
        false => buffers.size_shared_buffers(params, groups, reactors, kind == "TCP"),
    };
    // A host of this server's size asks for a queue for each core.
    if reactors > USUAL_QUEUES && chosen(params, "max_io_qpairs_per_ctrlr", USUAL_QUEUES).is_none()
    {
        set(params, "max_io_qpairs_per_ctrlr", reactors);
    }
    let reply = call.proceed()?;
    for (spare, cache) in buffers.spare.iter_mut().zip(caches) {
        *spare -= cache * groups;
    }
    Ok(reply)
}
