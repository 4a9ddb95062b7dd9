//! The `log_*` methods. SPDK has one level for stderr and one for syslog. We have one log, so the
//! level that was set last holds.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CString, c_int};

use serde::Deserialize;

use super::methods::Invalid;
use super::{Method, MethodResult};
use crate::dispatch::on_app_thread;
use crate::internal::text_of;
use crate::{log, sys};

const LEVELS: [(&str, c_int); 5] = [
    ("ERROR", sys::SPDK_LOG_ERROR),
    ("WARNING", sys::SPDK_LOG_WARN),
    ("NOTICE", sys::SPDK_LOG_NOTICE),
    ("INFO", sys::SPDK_LOG_INFO),
    ("DEBUG", sys::SPDK_LOG_DEBUG),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Level {
    level: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Flag {
    flag: String,
}

fn set_level(Level { level }: Level, set: unsafe extern "C" fn(c_int)) -> MethodResult<()> {
    let found = LEVELS
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(&level));
    let unknown = || {
        Invalid(format!(
            "level is `{level}`, but must be ERROR, WARNING, NOTICE, INFO or DEBUG"
        ))
    };
    let (_, level) = *found.ok_or_else(unknown)?;
    log::choose_level(level);
    // SAFETY: the level is one of SPDK's.
    Ok(on_app_thread(|| unsafe { set(level) })?)
}

fn get_level(get: unsafe extern "C" fn() -> c_int) -> MethodResult<&'static str> {
    // SAFETY: the call takes nothing.
    let level = on_app_thread(|| unsafe { get() })?;
    Ok(LEVELS
        .iter()
        .find(|it| it.1 == level)
        .ok_or("the log is off")?
        .0)
}

fn set_flag(Flag { flag }: Flag, is_on: bool) -> MethodResult<()> {
    let name = CString::new(&*flag)?;
    let change = if is_on {
        sys::spdk_log_set_flag
    } else {
        sys::spdk_log_clear_flag
    };
    // SAFETY: SPDK only reads the name.
    match on_app_thread(|| unsafe { change(name.as_ptr()) })? {
        0 => Ok(()),
        _ => Err(Invalid(format!("there is no log flag `{flag}`")).into()),
    }
}

fn get_flags((): ()) -> MethodResult<BTreeMap<String, bool>> {
    // SAFETY: the flags are statics, and only the app thread changes them.
    Ok(on_app_thread(|| unsafe {
        let (mut flags, mut flag) = (BTreeMap::new(), sys::spdk_log_get_first_flag());
        while !flag.is_null() {
            flags.insert(text_of((*flag).name), (*flag).enabled);
            flag = sys::spdk_log_get_next_flag(flag);
        }
        flags
    })?)
}

pub(super) fn methods() -> [Method; 7] {
    [
        Method::new("log_set_level", |it| set_level(it, sys::spdk_log_set_level)),
        Method::new("log_get_level", |()| get_level(sys::spdk_log_get_level)),
        Method::new("log_set_print_level", |it| {
            set_level(it, sys::spdk_log_set_print_level)
        }),
        Method::new("log_get_print_level", |()| {
            get_level(sys::spdk_log_get_print_level)
        }),
        Method::new("log_set_flag", |flag| set_flag(flag, true)),
        Method::new("log_clear_flag", |flag| set_flag(flag, false)),
        Method::new("log_get_flags", get_flags),
    ]
    .map(Method::at_any_time)
}
