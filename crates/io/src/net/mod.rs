//! TCP and Unix sockets, shaped like those of `std::net` and `std::os::unix::net`.
//!
//! A call that has to wait parks its thread, and the reactor runs others. A socket can move between
//! reactors, be shared by several, and be used from a plain OS thread, which then blocks.
//!
//! ```
//! # use rmi_runtime as rmi;
//! # use rmi_io::net;
//! use net::{TcpListener, TcpStream};
//! use std::io::{Read, Write};
//!
//! # fn main() -> std::io::Result<()> {
//! rmi::Runtime::new()?.block_on(|| {
//!     let listener = TcpListener::bind("127.0.0.1:0")?;
//!     let mut client = TcpStream::connect(listener.local_addr()?)?;
//!     rmi::spawn(move || listener.accept()?.0.write_all(b"hello"));
//!     let mut greeting = String::new();
//!     client.read_to_string(&mut greeting)?;
//!     assert_eq!(greeting, "hello");
//!     Ok(())
//! })
//! # }
//! ```
//!
//! # Timeouts and cancellation
//!
//! A timeout gives the kind `TimedOut`. Once a thread's token is cancelled, its reads, accepts and
//! connects fail at once, and its writes fail if they would have to wait; `rmi::io::is_cancellation`
//! recognises the error. Neither loses data, and the socket stays usable. No call fails with
//! `Interrupted`, and none raises `SIGPIPE`.

mod common;
mod datagram;
pub(crate) mod local_users;
mod resolve;
mod tcp;
mod tcp_peer;
mod unix;

pub use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, SocketAddrV4, SocketAddrV6};

pub(crate) use common::new_stream;
pub use datagram::UnixDatagram;
pub use resolve::ToSocketAddrs;
pub use tcp::{TcpListener, TcpStream};
pub use unix::{UnixListener, UnixStream};
