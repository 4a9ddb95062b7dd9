//! Looking up names without holding the reactor.

use std::net::{self, IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use std::{io, vec};

use crate::fs::helpers::off_reactor;
use crate::simulated::Network;

type Addresses = io::Result<vec::IntoIter<SocketAddr>>;

mod sealed {
    pub trait Sealed {}
}

/// Like `std::net::ToSocketAddrs`, for the same types.
pub trait ToSocketAddrs: sealed::Sealed {
    /// The addresses. For a name this parks while a helper thread looks it up, which neither a
    /// timeout nor a cancellation cuts short.
    #[track_caller]
    fn to_socket_addrs(&self) -> Addresses;
}

fn listed(addresses: impl net::ToSocketAddrs) -> Addresses {
    Ok(Vec::from_iter(net::ToSocketAddrs::to_socket_addrs(&addresses)?).into_iter())
}

/// A simulation knows its machines' names, and no others.
#[track_caller]
fn look_up(name: String, addresses: impl net::ToSocketAddrs + Send) -> Addresses {
    match Network::get() {
        Some(network) => listed(network.resolve(&name)?),
        None => off_reactor(|| listed(addresses)),
    }
}

/// `$name` is `HOST:PORT` if the host is a name.
macro_rules! implement {
    ($($type:ty),+ => |$this:ident| $name:expr) => {$(
        impl sealed::Sealed for $type {}

        impl ToSocketAddrs for $type {
            fn to_socket_addrs(&self) -> Addresses {
                let $this = self;
                match $name {
                    Some(name) => look_up(name, self),
                    None => listed(self),
                }
            }
        }
    )+};
}

implement!(SocketAddr, SocketAddrV4, SocketAddrV6, &[SocketAddr] => |_address| None);
implement!((IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16) => |_address| None);
implement!(str, String => |text| text.parse::<SocketAddr>().is_err().then(|| text.to_owned()));
implement!((&str, u16), (String, u16) => |pair| {
    pair.0.parse::<IpAddr>().is_err().then(|| format!("{}:{}", pair.0, pair.1))
});

impl<T: ToSocketAddrs + ?Sized> sealed::Sealed for &T {}

impl<T: ToSocketAddrs + ?Sized> ToSocketAddrs for &T {
    fn to_socket_addrs(&self) -> Addresses {
        (**self).to_socket_addrs()
    }
}
