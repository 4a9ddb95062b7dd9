//! The endpoint from which Prometheus takes a runtime's figures.
//!
//! OS threads serve it, so it answers while the reactors are stuck.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_runtime::Handle;

use crate::acceptor::Acceptor;
use crate::fs::helpers::off_reactor;

/// Each has an OS thread. Further clients are turned away.
const MOST_CLIENTS: usize = 32;
const LONGEST_REQUEST: usize = 16 << 10;
/// For a client to send its request, and again to take the reply.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves a runtime's figures over HTTP at `/metrics`, until it is dropped.
///
/// Whoever can connect can read them, and can do nothing else. Only [`start`](Self::start) parks.
///
/// ```
/// # use rmi_io::Endpoint;
/// # use rmi_runtime as rmi;
/// let runtime = rmi::Runtime::new()?;
/// let endpoint = Endpoint::start(runtime.handle(), "127.0.0.1:0")?;
/// println!("curl {}", endpoint.url());
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping it closes the endpoint"]
pub struct Endpoint {
    address: SocketAddr,
    listener: TcpListener,
    _acceptor: Acceptor,
}

impl Drop for Endpoint {
    /// Frees the port at once, although the acceptor closes its copy a little later.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

impl Endpoint {
    /// Listens on `address`, which is `HOST:PORT`, or a `PORT` of 127.0.0.1. Parks while it looks up the host.
    ///
    /// # Errors
    /// If the address is malformed, in use or not this machine's; and in a simulation.
    #[track_caller]
    pub fn start(runtime: &Handle, address: impl Display) -> io::Result<Self> {
        let given = address.to_string();
        let start = || {
            let listener = off_reactor(|| TcpListener::bind(&*resolve(&given)?))?;
            listener.set_nonblocking(true)?;
            let (address, served) = (listener.local_addr()?, Arc::new(runtime.clone()));
            let accept = move |listener: &TcpListener| admit(&served, listener.accept()?.0);
            let _acceptor = Acceptor::start(runtime, "rmi-metrics", listener.try_clone()?, accept)?;
            Ok(Self {
                address,
                listener,
                _acceptor,
            })
        };
        start().map_err(|error: io::Error| {
            let message = format!("could not serve metrics on {given:?}: {error}");
            io::Error::new(error.kind(), message)
        })
    }

    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// What to give to a client.
    pub fn url(&self) -> String {
        format!("http://{}/metrics", self.address)
    }
}

fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
    let is_port = |text: &str| text.parse::<u16>().is_ok();
    let whole = match address.rsplit_once(':') {
        None if is_port(address) => format!("127.0.0.1:{address}"),
        Some((host, port)) if is_port(port) && !host.is_empty() && !host.contains('/') => {
            address.to_owned()
        }
        _ => {
            let fix = "write HOST:PORT, or a PORT of 127.0.0.1";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, fix));
        }
    };
    Ok(whole.to_socket_addrs()?.collect())
}

/// Each client's thread has a clone of `runtime`.
fn admit(runtime: &Arc<Handle>, client: TcpStream) -> io::Result<()> {
    if Arc::strong_count(runtime) <= MOST_CLIENTS {
        let (runtime, thread) = (Arc::clone(runtime), std::thread::Builder::new());
        let serve = move || drop(answer(&runtime, &client));
        thread.name("rmi-metrics".into()).spawn(serve)?;
    }
    Ok(())
}

fn time_left(since: Instant) -> io::Result<Option<Duration>> {
    let left = CLIENT_TIMEOUT.checked_sub(since.elapsed());
    Ok(Some(left.ok_or(io::ErrorKind::TimedOut)?))
}

/// The method and the path, or `None` for what is not HTTP.
fn read_request(mut client: &TcpStream) -> io::Result<Option<(String, String)>> {
    let (began, mut bytes, mut len) = (Instant::now(), vec![0; LONGEST_REQUEST], 0);
    loop {
        client.set_read_timeout(time_left(began)?)?;
        match client.read(&mut bytes[len..])? {
            0 => return Ok(None),
            more => len += more,
        }
        let mut headers = [httparse::EMPTY_HEADER; 128];
        let mut request = httparse::Request::new(&mut headers);
        match (
            request.parse(&bytes[..len]),
            request.method.zip(request.path),
        ) {
            (Ok(httparse::Status::Partial), _) if len < LONGEST_REQUEST => {}
            (Ok(httparse::Status::Complete(_)), Some((method, target))) => {
                let path = target.split_once('?').map_or(target, |(path, _)| path);
                return Ok(Some((method.to_owned(), path.to_owned())));
            }
            _ => return Ok(None),
        }
    }
}

fn answer(runtime: &Handle, mut client: &TcpStream) -> io::Result<()> {
    let request = read_request(client)?;
    let request = request.as_ref().map(|(method, path)| (&**method, &**path));
    let (status, body) = match request {
        Some(("GET" | "HEAD", "/metrics")) => ("200 OK", runtime.stats().to_prometheus()),
        Some(("GET" | "HEAD", _)) => ("404 Not Found", "The figures are at /metrics.\n".into()),
        Some(_) => ("405 Method Not Allowed", "Use GET.\n".into()),
        None => ("400 Bad Request", "Send HTTP, of at most 16 KiB.\n".into()),
    };
    let reply = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if let Some(("HEAD", _)) = request {
            ""
        } else {
            &body
        },
    );
    let (began, mut rest) = (Instant::now(), reply.as_bytes());
    while !rest.is_empty() {
        client.set_write_timeout(time_left(began)?)?;
        rest = &rest[client.write(rest)?..];
    }
    Ok(())
}
