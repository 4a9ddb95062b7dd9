//! SPDK, hosted on `rmi`'s reactors. It needs the feature `spdk`.
//!
//! [`Spdk`] is a runtime whose reactors are DPDK's lcores, and poll SPDK's threads. A process can
//! start one, once.
//!
//! | Item | Use |
//! | --- | --- |
//! | [`Bdev`] | any bdev as a `BlockDevice` |
//! | [`Registration`] | any `BlockDevice` as a bdev |
//! | [`rpc`] | calling SPDK's RPC methods, and adding your own |
//! | [`nvme`] | the NVMe driver, without the bdev layer |
//! | [`accel`] | copy, CRC-32C, XOR, compression and AES-XTS |
//! | [`call`], [`sys`] | any other call of SPDK's, made blocking |
//! | [`target`] | a whole `spdk_tgt` as a function |
//!
//! A call that parks a thread blocks an OS thread, and panics in scheduler context.
#![cfg_attr(
    not(feature = "spdk"),
    allow(dead_code, rustdoc::broken_intra_doc_links)
)]

// These need no SPDK, and are always tested.
mod config;
mod error;
mod keys;
mod layout;
mod sizing;
mod status;

pub use error::Error;

#[cfg(feature = "spdk")]
pub mod accel;
#[cfg(feature = "spdk")]
mod bdev;
#[cfg(feature = "spdk")]
mod builder;
#[cfg(feature = "spdk")]
mod channels;
#[cfg(feature = "spdk")]
mod completion;
#[cfg(feature = "spdk")]
mod crowding;
#[cfg(feature = "spdk")]
mod dispatch;
#[cfg(feature = "spdk")]
mod dma;
#[cfg(feature = "spdk")]
mod env;
#[cfg(feature = "spdk")]
mod export;
#[cfg(feature = "spdk")]
mod framework;
#[cfg(feature = "spdk")]
mod handles;
#[cfg(feature = "spdk")]
mod host;
#[cfg(feature = "spdk")]
mod internal;
#[cfg(feature = "spdk")]
mod interrupts;
#[cfg(feature = "spdk")]
pub mod keyring;
#[cfg(feature = "spdk")]
mod lock;
#[cfg(feature = "spdk")]
mod log;
#[cfg(feature = "spdk")]
pub mod nvme;
#[cfg(feature = "spdk")]
mod pools;
#[cfg(feature = "spdk")]
pub mod rpc;
#[cfg(feature = "spdk")]
mod spdk;
#[cfg(feature = "spdk")]
mod spdk_thread;
#[cfg(feature = "spdk")]
pub mod target;
#[cfg(feature = "spdk")]
mod tcp_filter;
#[cfg(all(doctest, feature = "spdk"))]
mod type_checks;

#[cfg(feature = "spdk")]
pub use {
    bdev::Bdev,
    builder::SpdkBuilder,
    dispatch::{Done, call, call_here},
    export::{Registration, resize, unregister},
    rmi_spdk_sys as sys,
    spdk::Spdk,
    tcp_filter::filter_nvme_tcp,
};
