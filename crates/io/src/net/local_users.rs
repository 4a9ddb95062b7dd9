//! Admitting some of this machine's users, and nobody else.

use std::net::SocketAddr;
use std::path::Path;
use std::{fs, io};

use rustix::net::sockopt::socket_peercred;

use super::{TcpStream, UnixStream, tcp_peer};
use crate::fs::helpers::off_reactor;

const ROOT: u32 = 0;

/// The users whom a server admits: its own, root, and any others that it names.
///
/// A check fails unless the peer is known to be one of them. The kind of its error is
/// `PermissionDenied` for another user, and `ConnectionReset` for a peer that has gone.
#[derive(Clone, Debug)]
pub struct LocalUsers {
    uids: Vec<u32>,
    /// What the kernel reports for every user whom this user namespace does not map.
    unmapped: Option<u32>,
}

impl LocalUsers {
    /// Reads /proc, and never parks.
    ///
    /// # Errors
    /// If this process's own user cannot be told from others.
    pub fn new(others: &[impl Into<u32> + Copy]) -> io::Result<Self> {
        let (own, unmapped) = (rustix::process::geteuid().as_raw(), unmapped_uid());
        if unmapped == Some(own) {
            let message = "this user namespace does not tell the server's user from others; map \
                           that user to another uid, or allow unauthenticated clients";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let uids = others.iter().map(|&user| user.into()).chain([own, ROOT]);
        let uids = uids.collect();
        Ok(Self { uids, unmapped })
    }

    /// Never parks.
    pub fn check_unix(&self, stream: &UnixStream) -> io::Result<()> {
        self.check_uid(socket_peercred(stream)?.uid.as_raw())
    }

    /// Parks.
    #[track_caller]
    pub fn check_tcp(&self, stream: &TcpStream) -> io::Result<()> {
        self.check_uid(off_reactor(|| tcp_peer::uid(stream))?)
    }

    /// For a TCP connection that this process holds open, but of which the caller has only the
    /// addresses. It makes blocking system calls, and never parks.
    pub fn check(&self, local: SocketAddr, peer: SocketAddr) -> io::Result<()> {
        self.check_uid(tcp_peer::uid_between(local, peer, None)?)
    }

    fn check_uid(&self, uid: u32) -> io::Result<()> {
        let message = if self.unmapped == Some(uid) {
            "its user is outside this user namespace; to admit it, allow unauthenticated clients"
                .to_owned()
        } else if !self.uids.contains(&uid) {
            format!("its uid is {uid}, not the server's or root's; to admit it, allow that user")
        } else {
            return Ok(());
        };
        Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
    }
}

/// `None` if every user is mapped, as outside containers.
fn unmapped_uid() -> Option<u32> {
    const USUAL: u32 = 65534;
    let maps_all = match fs::read_to_string("/proc/self/uid_map") {
        Ok(map) => {
            let counts = map.lines().map(|line| line.split_whitespace().nth(2));
            let counts = counts.filter_map(|count| count?.parse::<u64>().ok());
            counts.sum::<u64>() >= u32::MAX.into()
        }
        // Such a kernel has no user namespaces.
        Err(error) => error.kind() == io::ErrorKind::NotFound && Path::new("/proc/self").exists(),
    };
    let chosen = || {
        let text = fs::read_to_string("/proc/sys/kernel/overflowuid").ok()?;
        text.trim().parse().ok()
    };
    (!maps_all).then(|| chosen().unwrap_or(USUAL))
}
