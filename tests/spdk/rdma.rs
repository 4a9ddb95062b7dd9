//! SPDK's buffers on an RDMA adapter.

use std::sync::Arc;

use rmi::Handle;
use rmi::block::{BlockDevice, Error, ErrorKind, Info, MemoryDevice, Result, WriteOptions};
use rmi::io::{Bufs, BufsMut, IoBuf};
use rmi::rdma::{Access, Node, Peer, Port, RemoteBuf};
use rmi::spdk::Registration;
use rmi::spdk::nvme::Controller;

use crate::rig::*;

const SIZE: usize = 1 << 20;

/// A disk in a peer's memory.
struct FarMemory(Peer, RemoteBuf, Info);

impl BlockDevice for FarMemory {
    fn info(&self) -> Info {
        self.2
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        let read = self.0.read(&self.1, offset as usize, into);
        read.map_err(|error| Error::new(ErrorKind::Offline, error.to_string()))
    }

    fn write(&self, offset: u64, from: Bufs<'_>, _: WriteOptions) -> Result<()> {
        let written = self.0.write(&self.1, offset as usize, from);
        written.map_err(|error| Error::new(ErrorKind::Offline, error.to_string()))
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn needs_roce_for_a_targets_buffers_to_reach_a_peer_with_no_copy() {
    run_spdk(|| {
        let node = |builder: rmi::rdma::NodeBuilder| {
            let builder = builder
                .port(Port::new("rxe_a0"))
                .peer_timeout(crate::support::LONG);
            builder.receive_slots(16).build(&Handle::current()).unwrap()
        };
        let (near, far) = (
            node(Node::builder()),
            node(Node::builder().listen("127.0.0.1:0")),
        );
        let memory = far.expose(IoBuf::new(SIZE), Access::ReadWrite).unwrap();
        let (peer, info) = (
            near.connect(far.local_addrs()[0]).unwrap(),
            MemoryDevice::new(SIZE as u64, 512).unwrap().info(),
        );
        Registration::new("far")
            .register(Arc::new(FarMemory(peer, memory.remote().clone(), info)))
            .unwrap();
        let port = export_over_tcp("far")["trsvcid"].take();
        let address = format!(
            "trtype:TCP traddr:127.0.0.1 trsvcid:{} subnqn:{NQN}",
            port.as_str().unwrap()
        );
        let namespace = Controller::connect(&address).unwrap().namespace(1).unwrap();

        let (written, mut read) = (IoBuf::from(&[7; 32 << 10][..]), IoBuf::new(32 << 10));
        namespace
            .write(4096, written.bufs(), WriteOptions::default())
            .unwrap();
        namespace.read(4096, read.bufs_mut()).unwrap();
        assert!(read == written && memory.revoke()[4096..][..written.len()] == *written);
        assert_eq!(near.bounces(), 0);
    });
}
