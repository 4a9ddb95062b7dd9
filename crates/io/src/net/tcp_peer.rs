//! The user at the other end of a TCP connection within this machine. These calls block.
//!
//! TCP carries no credentials, but the kernel knows who owns each of its sockets. So the client's
//! socket is looked up by the connection's two addresses.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use super::TcpStream;

// The kernel's numbers for TCP's states.
const ESTABLISHED: u8 = 1;
const FIN_WAIT1: u8 = 4;
const FIN_WAIT2: u8 = 5;

/// What the kernel says about one socket.
struct Entry {
    state: u8,
    uid: u32,
    inode: u32,
}

impl Entry {
    /// A socket that has been closed lingers with no inode, and may be reported as root's.
    fn is_held_and_connected(&self) -> bool {
        self.inode != 0 && matches!(self.state, ESTABLISHED | FIN_WAIT1 | FIN_WAIT2)
    }
}

/// Finds the socket that has the first address, and is connected to the second.
type Lookup = fn(SocketAddr, SocketAddr) -> io::Result<Option<Entry>>;

/// The kind of error is `ConnectionReset` if the client has gone.
pub(super) fn uid(stream: &TcpStream) -> io::Result<u32> {
    let theirs = stream.peer_addr().map_err(|_| gone())?;
    let inode = rustix::fs::fstat(stream)?.st_ino as u32;
    let found = uid_between(stream.local_addr()?, theirs, Some(inode));
    found.map_err(|error| stream.peer_addr().map_or_else(|_| gone(), |_| error))
}

fn gone() -> io::Error {
    io::ErrorKind::ConnectionReset.into()
}

/// `inode` is that of our own end, if it is known.
pub(super) fn uid_between(
    ours: SocketAddr,
    theirs: SocketAddr,
    inode: Option<u32>,
) -> io::Result<u32> {
    let (ours, theirs) = (canonical(ours), canonical(theirs));
    let is_ours = |own: &Entry| inode.map_or(own.inode != 0, |inode| own.inode == inode);
    let mut cause = "the connection is not in this network namespace".to_owned();
    // Netlink is quick, but a sandbox may forbid it, and a kernel may lack its module.
    for look_up in [ask_netlink as Lookup, search_proc] {
        // Finding our own end afterwards shows that this is the right table, and that the addresses
        // had not passed to another connection.
        match look_up(theirs, ours).and_then(|peer| Ok((peer, look_up(ours, theirs)?))) {
            Ok((peer, Some(own))) if is_ours(&own) => match peer {
                Some(peer) if peer.is_held_and_connected() => return Ok(peer.uid),
                None if own.state == ESTABLISHED => {
                    cause = "its socket is not on this machine".to_owned();
                    break;
                }
                _ => return Err(gone()),
            },
            Ok(_) => {}
            // Opening the server to everyone is no remedy for this.
            Err(error) if is_out_of_descriptors(&error) => {
                let message = "no file descriptors are left; raise `ulimit -n`";
                return Err(io::Error::other(message));
            }
            Err(error) => cause = error.to_string(),
        }
    }
    let message = format!(
        "could not learn who its user is: {cause}; to admit it, allow unauthenticated clients"
    );
    Err(io::Error::other(message))
}

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// An IPv6 socket may have an IPv4 peer, and the two then write the same address differently.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// See sock_diag(7).
fn ask_netlink(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<Entry>> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const REQUEST_SIZE: u32 = 72;
    const LOOPBACK_INTERFACE: u32 = 1;
    const ANY_COOKIE: [u8; 8] = [0xFF; 8];
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let family = match local {
        SocketAddr::V4(_) => libc::AF_INET,
        SocketAddr::V6(_) => libc::AF_INET6,
    };
    let ports = [local.port().to_be_bytes(), remote.port().to_be_bytes()];
    let request = [
        // `nlmsghdr`, with no sequence number and no sender.
        &REQUEST_SIZE.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        // `inet_diag_req_v2`, for a socket in any state.
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &u32::MAX.to_ne_bytes(),
        ports.as_flattened(),
        &padded(local),
        &padded(remote),
        &LOOPBACK_INTERFACE.to_ne_bytes(),
        &ANY_COOKIE,
    ];
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    rustix::net::send(&socket, &request.concat(), SendFlags::empty())?;
    // The kernel has answered by the time that `send` returns.
    let mut reply = [0; 1024];
    let (len, _) = rustix::net::recv(&socket, &mut reply, RecvFlags::DONTWAIT)?;
    let word = |at: usize| u32::from_ne_bytes(std::array::from_fn(|index| reply[at + index]));
    // An `nlmsghdr` of 16 bytes, and then an `inet_diag_msg` or a negative error number.
    if len >= 88 && reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        // For want of a connection, the kernel offers a listener on the same port.
        let is_exact = reply[20..24] == *ports.as_flattened();
        return Ok(is_exact.then(|| Entry {
            state: reply[17],
            uid: word(80),
            inode: word(84),
        }));
    }
    match word(16).wrapping_neg() as i32 {
        libc::ENOENT => Ok(None),
        error => Err(io::Error::from_raw_os_error(error)),
    }
}

fn search_proc(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<Entry>> {
    for table in ["/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"] {
        let file = match File::open(table) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && table.ends_with('6') => break,
            Err(error) if is_out_of_descriptors(&error) => return Err(error),
            file => file.map_err(|it| io::Error::new(it.kind(), format!("{table}: {it}")))?,
        };
        for line in BufReader::new(file).lines() {
            if let Some((addresses, entry)) = parse_line(&line?)
                && addresses == [local, remote]
            {
                return Ok(Some(entry));
            }
        }
    }
    Ok(None)
}

fn parse_line(line: &str) -> Option<([SocketAddr; 2], Entry)> {
    let fields = Vec::from_iter(line.split_whitespace());
    let [_, local, remote, state, _, _, _, uid, _, inode, ..] = fields[..] else {
        return None;
    };
    let entry = Entry {
        state: u8::from_str_radix(state, 16).ok()?,
        uid: uid.parse().ok()?,
        inode: inode.parse::<u64>().ok()? as u32,
    };
    Some(([parse_address(local)?, parse_address(remote)?], entry))
}

/// The address is printed as 32-bit words in the machine's own byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for at in (0..words.len()).step_by(8) {
        let word = u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?;
        bytes.extend(word.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&*bytes) {
        Ok(four) => IpAddr::from(four),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    let port = u16::from_str_radix(port, 16).ok()?;
    Some(canonical(SocketAddr::new(ip, port)))
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener};

    use rmi_testkit::kernel::confined;

    use super::*;

    fn pair(listen: &str, dial: &str) -> Option<(std::net::TcpStream, TcpStream)> {
        // The machine may have no IPv6.
        let listener = TcpListener::bind((listen, 0)).ok()?;
        let client = std::net::TcpStream::connect((dial, listener.local_addr().unwrap().port()));
        let accepted = || TcpStream::from_std(listener.accept().unwrap().0).unwrap();
        Some((client.ok()?, accepted()))
    }

    /// Runs `check` with netlink alone, and with /proc alone.
    fn with_each_lookup(check: impl Fn() + Sync) {
        confined(&[libc::SYS_openat], &check);
        confined(&[libc::SYS_socket], &check);
    }

    #[test]
    fn a_client_has_a_user_in_each_family_until_it_closes() {
        let _limit = rmi_testkit::time_limit();
        let own = rustix::process::geteuid().as_raw();
        let mapped = "::ffff:127.0.0.1";
        let plain = pair("127.0.0.2", "127.0.0.2").unwrap();
        let others = [("::1", "::1"), (mapped, "127.0.0.1"), ("127.0.0.1", mapped)];
        let others = others.map(|(listen, dial)| pair(listen, dial));
        for (client, accepted) in others.into_iter().flatten().chain([plain]) {
            with_each_lookup(|| assert_eq!(uid(&accepted).unwrap(), own));
            client.shutdown(Shutdown::Write).unwrap();
            with_each_lookup(|| assert_eq!(uid(&accepted).unwrap(), own));
            drop(client);
            let gone = io::ErrorKind::ConnectionReset;
            with_each_lookup(|| assert_eq!(uid(&accepted).unwrap_err().kind(), gone));
        }
    }

    #[test]
    fn a_client_that_cannot_be_looked_up_has_no_user() {
        let _limit = rmi_testkit::time_limit();
        let (_client, accepted) = pair("127.0.0.1", "127.0.0.1").unwrap();
        let error = confined(&[libc::SYS_socket, libc::SYS_openat], || uid(&accepted));
        assert!(error.unwrap_err().to_string().contains("could not learn"));
    }

    #[test]
    fn a_listener_is_not_taken_for_a_client() {
        let _limit = rmi_testkit::time_limit();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        assert!(ask_netlink(address, address).unwrap().is_none());
    }
}
