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

/// The shared libraries to load before SPDK starts, with `:` between. Empty in a static build.
#[doc(hidden)]
pub const SHARED_MODULES: &str = env!("SHARED_MODULES");

/// A function of each other library that a shared SPDK needs. They are never called.
#[doc(hidden)]
#[allow(clashing_extern_declarations, reason = "only their addresses are used")]
pub static ANCHORS: &[unsafe extern "C" fn()] = include!(concat!(env!("OUT_DIR"), "/anchors.rs"));
