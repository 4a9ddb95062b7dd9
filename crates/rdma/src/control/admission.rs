//! Whom a node without a key trusts: its own user and root, on this machine.

use std::io::ErrorKind;

use rmi_io::raw::LocalUsers;
use rmi_runtime::raw::simulation;

use super::Timed;
use crate::{Error, NodeBuilder, Result};

const ADVICE: &str = "give both nodes a key, or allow unauthenticated peers";

/// `None` if the key decides, anyone is allowed, or the network is simulated.
pub(crate) struct Admission(Option<LocalUsers>);

impl Admission {
    pub(crate) fn new(settings: &NodeBuilder) -> Result<Self> {
        if settings.key.is_some() || settings.allows_anyone || simulation::is_simulated() {
            return Ok(Self(None));
        }
        let unclear = |_| {
            Error::invalid(format!(
                "this user namespace does not tell the node's user from others; {ADVICE}"
            ))
        };
        Ok(Self(Some(LocalUsers::new(&[0u32; 0]).map_err(unclear)?)))
    }

    /// The other side must have accepted the connection, and must still hold it open. Parks.
    pub(crate) fn check(&self, stream: &Timed) -> Result<()> {
        let Some((users, socket)) = self.0.as_ref().zip(stream.real_socket()) else {
            return Ok(());
        };
        users.check_tcp(socket).map_err(|error| {
            let found = match error.kind() {
                _ if rmi_io::is_cancellation(&error) => return Error::cancelled(),
                ErrorKind::ConnectionReset => {
                    return Error::down("the other side hung up in the handshake");
                }
                ErrorKind::PermissionDenied => "the two nodes belong to different users".to_owned(),
                // What follows the cause is advice for a server's clients.
                _ => error.to_string().split(';').take(1).collect(),
            };
            Error::refused(format!(
                "a node without a key trusts only its own user and root on its own machine ({found}); {ADVICE}"
            ))
        })
    }
}
