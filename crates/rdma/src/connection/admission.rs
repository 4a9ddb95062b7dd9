//! Whom a node without a key trusts: its own user and root, on this machine.

use std::io::ErrorKind;

use rmi_io::raw::LocalUsers;
use rmi_runtime::raw::simulation;

use super::Timed;
use crate::shared::Shared;
use crate::types::{Error, NodeBuilder, Result};

const ADVICE: &str = "give both nodes a key, or allow unauthenticated peers";

/// `None` if the key decides, anyone is allowed, or the network is simulated.
pub(crate) fn trusted_users(settings: &NodeBuilder) -> Result<Option<LocalUsers>> {
    if settings.key.is_some() || settings.allows_anyone || simulation::is_simulated() {
        return Ok(None);
    }
    let unclear = |_| {
        Error::invalid(format!(
            "this user namespace does not tell the node's user from others; {ADVICE}"
        ))
    };
    Ok(Some(LocalUsers::new(&[0u32; 0]).map_err(unclear)?))
}

/// The other side must have accepted the connection, and must still hold it open. Parks.
pub(super) fn check_user(node: &Shared, stream: &Timed) -> Result<()> {
    let Some((users, socket)) = node.trusted.as_ref().zip(stream.real_socket()) else {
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
