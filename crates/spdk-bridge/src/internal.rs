//! What SPDK exports but declares only in headers that it does not install.
//!
//! These are accessors of opaque types, and are the same in 26.01 and 26.05. If a release lacks one,
//! none is used, and so none is linked.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::iter;

use serde::Serialize;

use crate::spdk_thread::Thread;
use crate::sys;

pub(crate) const IS_26_05_OR_LATER: bool =
    sys::SPDK_VERSION_MAJOR * 100 + sys::SPDK_VERSION_MINOR >= 2605;

type Poller = *mut sys::spdk_poller;
type Channel = *mut sys::spdk_io_channel;
/// The runs and the busy runs, and room for what a later release may add.
type Counts = [u64; 32];
type First<T> = unsafe extern "C" fn(*mut sys::spdk_thread) -> *mut T;
type Next<T> = unsafe extern "C" fn(*mut T) -> *mut T;
pub(crate) type WriteConfig = unsafe extern "C" fn(*mut sys::spdk_json_write_ctx);

/// Declares the functions, and `MISSING`: the first that the install lacks.
macro_rules! optional_functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)+) => {
        unsafe extern "C" {
            $(fn $name($($argument: $type),*) $(-> $result)?;)+
        }
        const MISSING: Option<&str> = first_missing(&[$(stringify!($name)),+]);
    };
}

const fn first_missing(mut wanted: &[&'static str]) -> Option<&'static str> {
    const fn is_among(name: &str, mut names: &[&str]) -> bool {
        while let [first, rest @ ..] = names {
            if first.as_bytes().eq_ignore_ascii_case(name.as_bytes()) {
                return true;
            }
            names = rest;
        }
        false
    }
    while let [name, rest @ ..] = wanted {
        if !sys::THREAD_FUNCTIONS.is_empty() && !is_among(name, sys::THREAD_FUNCTIONS) {
            return Some(name);
        }
        wanted = rest;
    }
    None
}

optional_functions! {
    fn spdk_thread_get_first_active_poller(thread: *mut sys::spdk_thread) -> Poller;
    fn spdk_thread_get_next_active_poller(previous: Poller) -> Poller;
    fn spdk_thread_get_first_timed_poller(thread: *mut sys::spdk_thread) -> Poller;
    fn spdk_thread_get_next_timed_poller(previous: Poller) -> Poller;
    fn spdk_thread_get_first_paused_poller(thread: *mut sys::spdk_thread) -> Poller;
    fn spdk_thread_get_next_paused_poller(previous: Poller) -> Poller;
    fn spdk_thread_get_first_io_channel(thread: *mut sys::spdk_thread) -> Channel;
    fn spdk_thread_get_next_io_channel(previous: Channel) -> Channel;
    fn spdk_poller_get_name(poller: Poller) -> *const c_char;
    fn spdk_poller_get_id(poller: Poller) -> u64;
    fn spdk_poller_get_state_str(poller: Poller) -> *const c_char;
    fn spdk_poller_get_period_ticks(poller: Poller) -> u64;
    fn spdk_poller_get_stats(poller: Poller, counts: *mut Counts);
    fn spdk_io_channel_get_io_device_name(channel: Channel) -> *const c_char;
    fn spdk_io_channel_get_ref_count(channel: Channel) -> c_int;
}

/// A thread's pollers and channels, with the names that SPDK's RPC methods give them.
#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) active_pollers: Vec<PollerFacts>,
    pub(crate) timed_pollers: Vec<PollerFacts>,
    pub(crate) paused_pollers: Vec<PollerFacts>,
    pub(crate) io_channels: Vec<ChannelFacts>,
}

#[derive(Serialize)]
pub(crate) struct PollerFacts {
    pub(crate) name: String,
    pub(crate) id: u64,
    pub(crate) state: String,
    pub(crate) run_count: u64,
    pub(crate) busy_count: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) period_ticks: Option<u64>,
}

#[derive(Serialize)]
pub(crate) struct ChannelFacts {
    name: String,
    r#ref: c_int,
}

/// # Safety
/// `text` is null, or a C string.
pub(crate) unsafe fn text_of(text: *const c_char) -> String {
    // SAFETY: passed on from the caller.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

/// # Safety
/// The caller is `thread`, between polls.
pub(crate) unsafe fn contents_of(thread: Thread) -> Result<Contents, String> {
    /// # Safety
    /// As for the function around it.
    unsafe fn list<T>(thread: Thread, first: First<T>, next: Next<T>) -> Vec<*mut T> {
        let some = |item: *mut T| (!item.is_null()).then_some(item);
        // SAFETY: only the thread changes its lists.
        unsafe {
            iter::successors(some(first(thread.as_ptr())), |&item| some(next(item))).collect()
        }
    }
    if const { MISSING.is_some() } {
        let function = MISSING.unwrap_or_default();
        return Err(format!(
            "this needs the function `{function}`, which the installed SPDK does not export"
        ));
    }
    // SAFETY: the items are alive, since their thread runs nothing else meanwhile.
    unsafe {
        let poller = |poller: Poller| {
            let mut counts = Counts::default();
            spdk_poller_get_stats(poller, &mut counts);
            PollerFacts {
                name: text_of(spdk_poller_get_name(poller)),
                id: spdk_poller_get_id(poller),
                state: text_of(spdk_poller_get_state_str(poller)),
                run_count: counts[0],
                busy_count: counts[1],
                period_ticks: Some(spdk_poller_get_period_ticks(poller)).filter(|&it| it > 0),
            }
        };
        let pollers = |first, next| list(thread, first, next).into_iter().map(poller).collect();
        let channel = |channel: Channel| ChannelFacts {
            name: text_of(spdk_io_channel_get_io_device_name(channel)),
            r#ref: spdk_io_channel_get_ref_count(channel),
        };
        let channels = list(
            thread,
            spdk_thread_get_first_io_channel,
            spdk_thread_get_next_io_channel,
        );
        Ok(Contents {
            active_pollers: pollers(
                spdk_thread_get_first_active_poller,
                spdk_thread_get_next_active_poller,
            ),
            timed_pollers: pollers(
                spdk_thread_get_first_timed_poller,
                spdk_thread_get_next_timed_poller,
            ),
            paused_pollers: pollers(
                spdk_thread_get_first_paused_poller,
                spdk_thread_get_next_paused_poller,
            ),
            io_channels: channels.into_iter().map(channel).collect(),
        })
    }
}

/// Adds a subsystem that only writes its part of a saved configuration.
///
/// # Safety
/// The caller is the app thread, and the subsystems have not begun to start.
pub(crate) unsafe fn add_subsystem(name: &'static CStr, write_config: WriteConfig) {
    let subsystem = Box::new(sys::spdk_subsystem {
        name: name.as_ptr(),
        write_config_json: Some(write_config),
        ..Default::default()
    });
    // SAFETY: SPDK keeps the subsystem for good.
    unsafe { sys::spdk_add_subsystem(Box::into_raw(subsystem)) };
}
