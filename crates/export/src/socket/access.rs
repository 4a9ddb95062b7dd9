//! Who may connect.

use std::io;

use rmi_io::raw::{LocalUsers, off_reactor};
use rmi_runtime::raw::simulation::is_simulated;

use super::stream::Stream;
use super::{Listener, User};

pub(crate) enum Access {
    Anyone,
    Users(LocalUsers),
}

impl Access {
    /// Decides who may use `listener`, and gives its socket's file a mode to match. Parks.
    pub(crate) fn new(listener: &Listener, others: &[User], is_open: bool) -> io::Result<Self> {
        if !is_open && !listener.is_local() {
            let message = format!(
                "listening on {} would let anyone on the network use the exports, as plain NBD has \
                 no authentication; listen on loopback or a Unix socket, use TLS, or allow \
                 unauthenticated clients",
                listener.address()
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        // A simulated machine has one user.
        if is_simulated() {
            return Ok(Self::Anyone);
        }
        let is_private = !is_open && others.is_empty();
        off_reactor(|| {
            listener.set_mode(if is_private { 0o600 } else { 0o666 })?;
            match is_open {
                true => Ok(Self::Anyone),
                false => LocalUsers::new(others).map(Self::Users),
            }
        })
    }

    /// Fails unless the client is known to be one who may connect. Parks for TCP.
    pub(crate) fn check(&self, stream: &Stream) -> io::Result<()> {
        match (self, stream) {
            (Self::Anyone, _) => Ok(()),
            (Self::Users(users), Stream::Unix(stream)) => users.check_unix(stream),
            (Self::Users(users), Stream::Tcp(stream)) => users.check_tcp(stream),
        }
    }
}
