//! The methods for schedulers and governors, and their part of a saved configuration.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{LazyLock, Mutex, MutexGuard, Once};
use std::time::Duration;

use rmi_runtime::scheduler::{CpuFreq, Dynamic, Scheduler, Static};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::methods::Invalid;
use super::{Method, MethodResult, threads};
use crate::host::{Host, host};
use crate::lock::Locked;
use crate::{internal, sys};

type Options = Map<String, Value>;
type Maker = dyn Fn(&Options) -> MethodResult<Box<dyn Scheduler>> + Send + Sync;

/// What `framework_set_scheduler` can choose from, besides `static` and `dynamic`.
#[derive(Default)]
pub(crate) struct Schedulers {
    makers: BTreeMap<String, Box<Maker>>,
    pub(crate) no_governor: bool,
}

/// What earlier calls have left.
#[derive(Default)]
struct Chosen {
    /// Its settings last from one call to the next, as in SPDK.
    dynamic: Dynamic,
    has_started_governor: bool,
    /// The parameters of a call that would have the same effect as all of them.
    saved: Option<Options>,
}

fn chosen() -> MutexGuard<'static, Chosen> {
    static CHOSEN: LazyLock<Mutex<Chosen>> = LazyLock::new(Mutex::default);
    CHOSEN.locked()
}

/// For the next choice of `dynamic`.
pub(crate) fn set_wake_latency(latency: Duration) {
    let dynamic = &mut chosen().dynamic;
    *dynamic = dynamic.clone().wake_latency(latency);
}

#[derive(Deserialize)]
struct Choice {
    name: String,
    /// In microseconds. 0 leaves it as it is.
    #[serde(default)]
    period: u64,
    #[serde(flatten)]
    options: Options,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DynamicOptions {
    load_limit: Option<u8>,
    core_limit: Option<u8>,
    core_busy: Option<u8>,
    wake_latency: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StaticOptions {
    #[serde(default)]
    mappings: String,
}

fn parse<P: DeserializeOwned>(options: &Options) -> Result<P, Invalid> {
    super::methods::parse(Value::Object(options.clone()))
}

fn dynamic_with(options: &Options) -> Result<Dynamic, Invalid> {
    let (options, mut dynamic) = (parse::<DynamicOptions>(options)?, chosen().dynamic.clone());
    dynamic = options
        .load_limit
        .into_iter()
        .fold(dynamic, Dynamic::load_limit);
    dynamic = options
        .core_limit
        .into_iter()
        .fold(dynamic, Dynamic::core_limit);
    dynamic = options
        .core_busy
        .into_iter()
        .fold(dynamic, Dynamic::core_busy);
    let latency = options.wake_latency.map(Duration::from_micros);
    Ok(latency.into_iter().fold(dynamic, Dynamic::wake_latency))
}

/// From `thread:lcore,...` to groups and reactors.
fn homes_in(host: &Host, options: &Options) -> MethodResult<Vec<(u64, usize)>> {
    let StaticOptions { mappings } = parse(options)?;
    let home = |mapping: &str| {
        let pair = mapping.trim().split_once(':');
        let pair =
            pair.and_then(|(id, lcore)| Some((id.parse().ok()?, lcore.parse::<u32>().ok()?)));
        let (id, lcore) = pair
            .ok_or_else(|| Invalid::because(format!("mapping `{mapping}` is not THREAD:LCORE")))?;
        let group = threads::find(host, id)?.group;
        let reactor = group
            .reactors
            .iter()
            .find(|&&it| host.lcores[it].id == lcore);
        let outside = || {
            Invalid::because(format!(
                "lcore {lcore} is not in the cpumask of thread {id}"
            ))
        };
        Ok((group.id, *reactor.ok_or_else(outside)?))
    };
    mappings.split_terminator(',').map(home).collect()
}

impl Schedulers {
    pub(crate) fn add<P: DeserializeOwned, S: Scheduler>(
        &mut self,
        name: String,
        make: impl Fn(P) -> MethodResult<S> + Send + Sync + 'static,
    ) {
        let make =
            move |options: &Options| Ok(Box::new(make(parse(options)?)?) as Box<dyn Scheduler>);
        self.makers.insert(name, Box::new(make));
    }

    pub(crate) fn check_name(&self, name: &str) -> Result<(), String> {
        let names = ["static", "dynamic"]
            .into_iter()
            .chain(self.makers.keys().map(String::as_str));
        match Vec::from_iter(names) {
            names if names.contains(&name) => Ok(()),
            names => Err(format!(
                "there is no scheduler `{name}`; choose one of {}",
                names.join(", ")
            )),
        }
    }

    /// Changes nothing unless all of the parameters are right.
    fn choose(
        &self,
        Choice {
            name,
            period,
            mut options,
        }: Choice,
    ) -> MethodResult<()> {
        let (host, mut homes, mut dynamic) = (host()?, Vec::new(), None);
        self.check_name(&name).map_err(Invalid)?;
        let scheduler: Box<dyn Scheduler> = match (self.makers.get(&name), &*name) {
            (Some(make), _) => make(&options)?,
            (None, "dynamic") => {
                let made = dynamic.insert(dynamic_with(&options)?).clone();
                options = made
                    .settings()
                    .into_iter()
                    .map(|(key, value)| (key.into(), value.into()))
                    .collect();
                Box::new(made)
            }
            (None, _) => {
                // They are not saved, since the next process numbers its threads anew.
                homes = homes_in(host, &std::mem::take(&mut options))?;
                Box::new(Static)
            }
        };
        scheduler.check().map_err(Invalid::because)?;
        if period != 0 {
            host.runtime
                .set_scheduler_period(Duration::from_micros(period))
                .map_err(Invalid::because)?;
        }
        host.runtime.set_scheduler(scheduler)?;
        for (group, reactor) in homes {
            host.runtime.move_group(group, reactor)?;
        }
        let status = host.runtime.scheduler_status()?;
        let is_ours = chosen().has_started_governor;
        let has_started_governor = match (dynamic.is_some() && !self.no_governor, status.governor) {
            (true, None) => {
                let started = host.runtime.set_governor(CpuFreq::new());
                static TOLD: Once = Once::new();
                started
                    .inspect_err(|error| {
                        TOLD.call_once(|| tracing::info!("going on without a governor: {error}"))
                    })
                    .is_ok()
            }
            (false, Some(_)) if is_ours => host.runtime.remove_governor().is_err(),
            (_, governor) => is_ours && governor.is_some(),
        };
        options.insert("name".into(), name.into());
        options.insert("period".into(), micros(status.period).into());
        let mut chosen = chosen();
        chosen.dynamic = dynamic.unwrap_or_else(|| chosen.dynamic.clone());
        (chosen.has_started_governor, chosen.saved) = (has_started_governor, Some(options));
        Ok(())
    }
}

impl fmt::Debug for Schedulers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.makers.keys().fmt(f)
    }
}

fn micros(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}

fn get_scheduler((): ()) -> MethodResult<Value> {
    let host = host()?;
    let status = host.runtime.scheduler_status()?;
    let mut reply = json!({
        "scheduler_name": status.scheduler,
        "scheduler_period": micros(status.period),
        "isolated_core_mask": "0",
        "scheduling_core": host.lcores[0].id,
    });
    for (key, value) in status.settings {
        reply[key] = value.into();
    }
    if let Some(governor) = status.governor {
        reply["governor_name"] = governor.name.into();
    }
    Ok(reply)
}

fn get_governor((): ()) -> MethodResult<Value> {
    let host = host()?;
    let Some(governor) = host.runtime.scheduler_status()?.governor else {
        return Ok(json!({}));
    };
    // SPDK lists the highest first.
    let cores = governor
        .cores
        .iter()
        .zip(&host.lcores)
        .map(|(core, lcore)| {
            json!({
                "lcore_id": lcore.id,
                "available_frequencies": Vec::from_iter(core.available.iter().rev()),
                "current_frequency": core.current,
            })
        });
    Ok(
        json!({ "governor_name": governor.name, "module_specific": {}, "cores": Vec::from_iter(cores) }),
    )
}

pub(super) fn methods(schedulers: Schedulers) -> [Method; 3] {
    let one_at_a_time = rmi_sync::Mutex::new(schedulers);
    let set_scheduler = move |choice| one_at_a_time.lock().choose(choice);
    [
        Method::new("framework_set_scheduler", set_scheduler).at_any_time(),
        Method::new("framework_get_scheduler", get_scheduler).at_any_time(),
        Method::new("framework_get_governor", get_governor),
    ]
}

unsafe extern "C" fn write_config(writer: *mut sys::spdk_json_write_ctx) {
    let params = chosen()
        .saved
        .clone()
        .map_or_else(|| json!({ "name": "static" }), Value::Object);
    let json = json!([{ "method": "framework_set_scheduler", "params": params }]).to_string();
    // SAFETY: SPDK passes a writer that awaits a value.
    unsafe { sys::spdk_json_write_val_raw(writer, json.as_ptr().cast(), json.len()) };
}

/// # Safety
/// The caller is the app thread, and the subsystems have not begun to start.
pub(crate) unsafe fn add_scheduler_subsystem() {
    // SAFETY: passed on from the caller. A shared SPDK brings a subsystem of the usual name.
    unsafe {
        let is_taken = sys::spdk_subsystem_exists(c"scheduler".as_ptr());
        internal::add_subsystem(
            if is_taken {
                c"rmi_scheduler"
            } else {
                c"scheduler"
            },
            write_config,
        );
    }
}
