//! Listening, and deciding who may connect.

mod accept;
mod access;
mod address;
mod listener;
mod stream;
mod unsent;
mod user;

pub(crate) use accept::accept_until_stopped;
pub(crate) use access::Access;
pub use address::Address;
pub use listener::Listener;
pub(crate) use stream::{Stream, is_hang_up, is_our_timeout};
pub(crate) use unsent::unsent_bytes;
pub use user::User;
