//! The public calls, and typed services.

mod call;
mod exposure;
mod fuzz;
mod inbox;
mod local;
mod node;
mod options;
mod peer;
mod serve;
mod shared_link;
#[cfg(doctest)]
mod type_checks;
mod typed;

pub use call::Call;
pub use exposure::{ExposeError, Exposure};
pub use fuzz::{check_frames, check_handshake};
pub use inbox::Inbox;
pub use node::Node;
pub use options::Options;
pub use shared_link::SharedLink;
pub use typed::{Answer, CallError, Context, Fate, NoQuorum, Pending, Replies, Request, Service};
