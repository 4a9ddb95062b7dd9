//! Gives SPDK's shared pools the sizes that [`sizing`](crate::sizing) works out.

mod iscsi;
mod options;
mod transports;

use std::sync::OnceLock;

pub(crate) use iscsi::size_pdu_pool;
pub(crate) use transports::size_transport;

use crate::config::Config;
use crate::dispatch::on_app_thread;
use crate::log::Mark;
use crate::sizing::{KINDS, Pools, Setting, Sizing, threads, with_room_for};
use crate::{Error, layout, sys};

/// What was decided before DPDK started.
struct Plan {
    sizing: Sizing,
    /// The most that DPDK can have.
    memory: u64,
}

static PLAN: OnceLock<Plan> = OnceLock::new();

fn plan() -> Result<&'static Plan, Error> {
    PLAN.get().ok_or(Error::NotRunning)
}

/// Completes `settings` for this many reactors. Call it once, before DPDK starts.
pub(crate) fn choose_memory(settings: &mut crate::env::Settings, reactors: usize, config: &Config) {
    let sizing = Sizing {
        reactors: reactors as u64,
        usual: options::get(),
    };
    let given = overlay(sizing.usual, config);
    let bytes = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
    let has_huge_pages = *settings.huge_pages.get_or_insert_with(|| {
        let needed = settings
            .memory
            .unwrap_or(bytes(sizing.least_memory(&given)));
        layout::obstacle_to_huge_pages(crate::env::is_root(), needed)
            .inspect(|why| tracing::warn!("starting in no-huge mode, since {why}"))
            .is_none()
    });
    let memory = match has_huge_pages {
        true => layout::free_huge_bytes().max(settings.memory.unwrap_or(0)),
        false => *settings
            .memory
            .get_or_insert(bytes(sizing.usual_memory(&given))),
    };
    let memory = memory as u64;
    PLAN.get_or_init(|| Plan { sizing, memory });
}

/// What the pools' settings will be once the file has been applied.
fn overlay(mut pools: Pools, config: &Config) -> Pools {
    let set = |value: &mut u64, (method, key): Setting| {
        let calls = config.calls.iter().filter(|call| call.method == method);
        let mut given = calls.filter_map(|call| call.params.as_ref()?.get(key)?.as_u64());
        *value = given.next_back().unwrap_or(*value);
    };
    for (pool, kind) in pools.iter_mut().zip(&KINDS) {
        set(&mut pool.count, kind.count);
        if let Some(setting) = kind.item_bytes {
            set(&mut pool.item_bytes, setting);
        }
        for (cache, &setting) in pool.caches.iter_mut().zip(kind.caches) {
            set(cache, setting);
        }
    }
    pools
}

/// The size of the pool of messages between threads, which SPDK aborts without.
pub(crate) fn messages(reactors: usize) -> usize {
    let cached = threads(reactors as u64) * u64::from(sys::SPDK_MSG_MEMPOOL_CACHE_SIZE);
    with_room_for(cached, sys::SPDK_DEFAULT_MSG_MEMPOOL_SIZE.into()) as usize
}

/// Call it just before the subsystems start, when the user has had every chance to choose. Parks.
pub(crate) fn size() -> Result<(), Error> {
    let (Plan { sizing, memory }, mark) = (plan()?, Mark::now());
    let failed = |cause| Error::start("size SPDK's pools", cause);
    let given = on_app_thread(options::get)?;
    let pools = sizing.fit(&given, *memory).map_err(failed)?;
    if pools != given {
        let [small, large, requests] = pools.map(|it| it.count);
        tracing::info!(
            "SPDK's pools are sized for {} reactors: {small} small buffers, {large} large ones, and {requests} requests",
            sizing.reactors
        );
        if !on_app_thread(|| options::set(&pools))? {
            return Err(failed(mark.explain("SPDK refused the sizes")));
        }
    }
    transports::share_out(sizing, &pools);
    iscsi::size_unless_configured()
}

/// Advice for a start that has failed, which is mostly for want of memory.
pub(crate) fn memory_advice() -> String {
    let Ok(Plan { sizing, memory }) = plan() else {
        return "it may need more memory".to_owned();
    };
    let least = || sizing.least_memory(&sizing.usual);
    let needed = transports::pools().map_or_else(least, |pools| sizing.memory_for(&pools));
    format!(
        "it may need more memory: DPDK has {} MiB, and the pools for {} reactors take about {}; \
         reserve more huge pages, raise --mem-size, or use fewer cores",
        memory >> 20,
        sizing.reactors,
        needed >> 20
    )
}
