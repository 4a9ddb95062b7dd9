//! Bindings to the installed SPDK, generated at build time. They follow its version, not ours.
#![cfg(feature = "spdk")]
#![allow(unsafe_code)]

#[allow(
    warnings,
    missing_docs,
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    reason = "generated"
)]
mod bindings {
    pub use libc::iovec;

    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

pub use bindings::*;

/// SPDK 26.01 exports this, but only later releases declare it in a header that they install.
#[cfg(has_private_subsystems)]
#[allow(missing_docs, non_camel_case_types, reason = "as in SPDK's header")]
mod subsystems {
    use std::ffi::c_char;

    #[repr(C)]
    #[derive(Default)]
    pub struct spdk_subsystem {
        pub name: *const c_char,
        pub init: Option<unsafe extern "C" fn()>,
        pub fini: Option<unsafe extern "C" fn()>,
        pub write_config_json: Option<unsafe extern "C" fn(*mut crate::spdk_json_write_ctx)>,
        pub tailq: [usize; 2],
    }

    unsafe extern "C" {
        pub fn spdk_add_subsystem(subsystem: *mut spdk_subsystem);
    }
}

#[cfg(has_private_subsystems)]
pub use subsystems::*;

/// The name and the keys of each table by which the install decodes a JSON object. Empty if its
/// libraries have been stripped.
#[doc(hidden)]
pub static DECODERS: &[(&str, &[&str])] = include!(concat!(env!("OUT_DIR"), "/decoders.rs"));

/// What the thread library exports. Empty if that could not be read.
#[doc(hidden)]
pub const THREAD_FUNCTIONS: &[&str] = include!(concat!(env!("OUT_DIR"), "/thread_functions.rs"));

/// Whether the install was built with its vhost target.
#[doc(hidden)]
pub const HAS_VHOST: bool = cfg!(has_vhost);

/// The shared libraries to load before SPDK starts, with `:` between. Empty in a static build.
#[doc(hidden)]
pub const SHARED_MODULES: &str = env!("SHARED_MODULES");

/// A function of each other library that a shared SPDK needs. They are never called.
#[doc(hidden)]
#[allow(clashing_extern_declarations, reason = "only their addresses are used")]
pub static ANCHORS: &[unsafe extern "C" fn()] = include!(concat!(env!("OUT_DIR"), "/anchors.rs"));
