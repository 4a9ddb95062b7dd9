//! One link with no engine, for the benchmark's shared link.

use std::net::IpAddr;
use std::time::Duration;

use super::{Endpoint, Fabric, LinkId, Opened, Socket, Wire};
use crate::types::Result;

/// A wire of its own, with one link.
pub(crate) struct BareLink {
    pub(crate) wire: Box<dyn Wire>,
    pub(crate) link: LinkId,
    pub(crate) endpoint: Endpoint,
    pub(crate) their_port: usize,
}

impl BareLink {
    pub(crate) fn open(fabric: &dyn Fabric, local: IpAddr) -> Result<Self> {
        let mut wire = fabric.new_wire(None)?;
        let Opened { link, endpoint, .. } = wire.open(0, local)?;
        Ok(Self {
            wire,
            link,
            endpoint,
            their_port: 0,
        })
    }

    /// Parks.
    pub(crate) fn aim(&mut self, theirs: &Endpoint, timeout: Duration) -> Result<()> {
        self.their_port = theirs.port.into();
        self.wire.aim(self.link, theirs, timeout)?.finish()
    }

    pub(crate) fn start(&mut self, socket: Socket) -> Result<()> {
        self.wire.start(self.link, socket)
    }
}
