//! What the types promise and refuse.
//!
//! Any thread may use and drop the handles.
//!
//! ```
//! use rmi_spdk::{Bdev, Done, Error, Spdk, accel, nvme};
//! fn shared<T: Send + Sync>() {}
//! shared::<(Spdk, Bdev, Error, accel::XtsKey, nvme::Controller, nvme::Namespace)>();
//! fn sent<T: Send>() {}
//! sent::<Done<std::cell::Cell<u8>>>();
//! ```
//!
//! `call` runs its closure on another OS thread.
//!
//! ```compile_fail,E0277
//! let local = std::rc::Rc::new(());
//! rmi_spdk::call(move |done| done.finish(drop(local)));
//! ```
//!
//! A `Done` may be finished anywhere, so its value is `Send`, even for `call_here`.
//!
//! ```compile_fail,E0277
//! rmi_spdk::call_here(|done| done.finish(std::rc::Rc::new(())));
//! ```
//!
//! It may outlive its call, so its value borrows nothing.
//!
//! ```compile_fail,E0597
//! let local = 0;
//! let borrowed = &local;
//! rmi_spdk::call(|done| done.finish(borrowed));
//! ```
//!
//! It is used once.
//!
//! ```compile_fail,E0382
//! rmi_spdk::call(|done| {
//!     done.into_raw();
//!     done.finish(());
//! });
//! ```
//!
//! It cannot be forged.
//!
//! ```compile_fail,E0133
//! rmi_spdk::Done::<()>::from_raw(std::ptr::null_mut());
//! ```
//!
//! Every reactor calls a shard function.
//!
//! ```compile_fail,E0277
//! let next = std::cell::Cell::new(0);
//! rmi_spdk::Registration::new("disk").shard(move |_| next.replace(1));
//! ```
//!
//! Calls of one RPC method run side by side.
//!
//! ```compile_fail,E0277
//! let last = std::cell::Cell::new(0);
//! rmi_spdk::Spdk::builder().rpc_method("swap", move |()| Ok(last.replace(1)));
//! ```
//!
//! What accel writes to is lent to it alone.
//!
//! ```compile_fail,E0502
//! let mut bytes = [0; 64];
//! rmi_spdk::accel::xor(&mut bytes, &[&bytes, &[0; 64]]);
//! ```
