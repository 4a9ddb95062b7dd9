//! Serves any `BlockDevice` to VMs, tools and the kernel. Programs use it through the `rmi` crate.
//!
//! | Module | Job |
//! | --- | --- |
//! | `engine` | range checks, splitting, limits, cancellation, draining and figures |
//! | `socket` | listening, and who may connect |
//! | [`nbd`], [`vhost_user`], [`ublk`] | one protocol each, in front of the engine |

mod engine;
pub mod nbd;
mod socket;
pub mod ublk;
pub mod vhost_user;

#[cfg(feature = "clap")]
mod options;
#[cfg(feature = "clap")]
pub use options::{ExportOptions, PrepareError, PreparedExports, Servers};
