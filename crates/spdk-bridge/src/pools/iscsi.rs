//! iSCSI's pool of PDUs. Each core caches some, and SPDK aborts when none is left.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;

use super::plan;
use crate::Error;
use crate::rpc::{self, Call, Fault, Reply};
use crate::sizing::with_room_for;

const METHOD: &str = "iscsi_set_options";
const KEY: &str = "pdu_pool_size";
const USUAL: u64 = 36_864;
/// DPDK lets a cache of 256 grow by half before it gives any back.
const CACHED_BY_A_CORE: u64 = 384;

/// SPDK takes the method only once.
static IS_CONFIGURED: AtomicBool = AtomicBool::new(false);

fn wanted() -> Result<u64, Error> {
    Ok(with_room_for(
        CACHED_BY_A_CORE * plan()?.sizing.reactors,
        USUAL,
    ))
}

/// The hook of `iscsi_set_options`.
pub(crate) fn size_pdu_pool(mut call: Call) -> Reply {
    let is_unchosen = call.params.get(KEY).is_none_or(|it| *it == USUAL);
    if is_unchosen && (call.params.is_object() || call.params.is_null()) {
        call.params[KEY] = wanted()?.into();
    }
    let least = CACHED_BY_A_CORE * plan()?.sizing.reactors;
    if let Some(size) = call.params[KEY].as_u64().filter(|&size| size < least) {
        let cause = format!("`{KEY}` is {size}, and the reactors' caches need at least {least}");
        return Err(Fault::new(-libc::EINVAL, cause));
    }
    call.proceed()
        .inspect(|_| IS_CONFIGURED.store(true, SeqCst))
}

pub(super) fn size_unless_configured() -> Result<(), Error> {
    let has_iscsi = rpc::is_for_the_start(METHOD).is_some();
    if has_iscsi && !IS_CONFIGURED.load(SeqCst) && wanted()? > USUAL {
        rpc::call::<bool>(METHOD, &json!({}))?;
    }
    Ok(())
}
