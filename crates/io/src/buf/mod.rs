//! I/O buffers.

mod owned;
mod pool;
pub(crate) mod registry;
pub(crate) mod scatter;
mod span;
pub(crate) mod volatile;

pub use owned::IoBuf;
pub use scatter::{Bufs, BufsMut};
