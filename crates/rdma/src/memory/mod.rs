//! Memory that peers may read or write.

mod exposure;
mod remote;

pub use exposure::{ExposeError, Exposure};
pub use remote::{Access, RemoteBuf};
pub(crate) use remote::{Keys, Segment};
