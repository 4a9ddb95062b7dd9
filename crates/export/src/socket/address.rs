//! Where a server listens, and the URI that reaches it.

use std::fmt::{self, Write};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

/// IANA's port for NBD.
const PORT: u16 = 10809;

/// Where a server listens.
///
/// | Text | Meaning |
/// | --- | --- |
/// | `unix:PATH` | a Unix socket |
/// | `HOST:PORT`, `[::1]:PORT` | TCP; port 0 is any free one |
/// | `HOST` | TCP, on port 10809 |
/// | `PORT`, `:PORT` | TCP, on 127.0.0.1 |
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address {
    /// The path of a Unix socket.
    Unix(PathBuf),
    /// A host name or an IP address, and a port.
    Tcp(String, u16),
}

impl Address {
    /// The URI of an export here, as `qemu-img` and libnbd take it.
    pub(crate) fn uri(&self, export: &str, has_tls: bool) -> String {
        let scheme = if has_tls { "nbds" } else { "nbd" };
        let export = escape(export.as_bytes());
        match self {
            Self::Unix(path) => {
                format!(
                    "{scheme}+unix:///{export}?socket={}",
                    escape(path.as_os_str().as_bytes())
                )
            }
            Self::Tcp(host, port) => {
                // No client can connect to "every address", and loopback is one of them.
                let host = match host.parse::<IpAddr>() {
                    Ok(IpAddr::V4(Ipv4Addr::UNSPECIFIED)) => "127.0.0.1",
                    Ok(IpAddr::V6(Ipv6Addr::UNSPECIFIED)) => "::1",
                    _ => host,
                };
                let slash = if export.is_empty() { "" } else { "/" };
                format!(
                    "{scheme}://{}{slash}{export}",
                    Self::Tcp(host.to_owned(), *port)
                )
            }
        }
    }
}

fn escape(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, &byte| {
        if byte.is_ascii_alphanumeric() || b"-._~/".contains(&byte) {
            text.push(byte.into());
        } else {
            let _ = write!(text, "%{byte:02X}");
        }
        text
    })
}

fn parse(text: &str) -> Result<Address, &'static str> {
    if let Some(path) = text.strip_prefix("unix:") {
        let is_given = !path.is_empty();
        return is_given
            .then(|| Address::Unix(path.into()))
            .ok_or("the path is missing");
    }
    if text.contains("://") {
        return Err("it is a URI, which is for clients");
    }
    if text.contains('/') || text.ends_with(".sock") {
        return Err("a path needs `unix:` before it");
    }
    let unbracketed = |text: &str| {
        let inside = text
            .strip_prefix('[')
            .and_then(|text| text.strip_suffix(']'));
        inside.unwrap_or(text).to_owned()
    };
    if unbracketed(text).parse::<IpAddr>().is_ok() {
        return Ok(Address::Tcp(unbracketed(text), PORT));
    }
    let (host, port) = match text.rsplit_once(':') {
        Some(both) => both,
        None if text.is_empty() => return Err("it is empty"),
        None if text.bytes().all(|byte| byte.is_ascii_digit()) => ("", text),
        None => return Ok(Address::Tcp(text.to_owned(), PORT)),
    };
    let port = port
        .parse()
        .map_err(|_| "the port must be a number up to 65535")?;
    let host = if host.is_empty() { "127.0.0.1" } else { host };
    Ok(Address::Tcp(unbracketed(host), port))
}

impl FromStr for Address {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        parse(text).map_err(|cause| {
            let message = format!(
                "`{text}` is not an address to listen on: {cause}; write unix:PATH, HOST:PORT or \
                 PORT"
            );
            io::Error::new(io::ErrorKind::InvalidInput, message)
        })
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::Tcp(address.ip().to_string(), address.port())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
        }
    }
}
