//! An NVMe/TCP host with one command in flight, or one fused pair.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::{BLOCK, BLOCKS, Client, LEN, Outcome};

pub const NQN: &str = "nqn.2016-06.io.spdk:durable";

const FABRICS: u32 = 0x7F;

/// A command's 16 words.
type Command = [u32; 16];

struct Queue(TcpStream);

impl Queue {
    /// Returns the controller's id too.
    fn connect(port: u16, id: u32, controller: u16) -> (Self, u16) {
        let mut queue = Self(TcpStream::connect(("127.0.0.1", port)).unwrap());
        queue.0.set_nodelay(true).unwrap();
        let mut hello = [0; 128];
        (hello[2], hello[4]) = (128, 128);
        queue.0.write_all(&hello).unwrap();
        queue.0.read_exact(&mut hello).unwrap();

        let (mut command, mut data) = (Command::default(), [0; 1024]);
        (command[0], command[1], command[10], command[11]) = (FABRICS, 1, id << 16, 31);
        data[0] = 1;
        data[16..18].copy_from_slice(&controller.to_le_bytes());
        for (at, name) in [(256, NQN), (512, "nqn.2016-06.io.spdk:host")] {
            data[at..][..name.len()].copy_from_slice(name.as_bytes());
        }
        queue.send(command, &data);
        let controller = queue.receive().unwrap() as u16;
        (queue, controller)
    }

    /// The data goes in the capsule.
    fn send(&mut self, mut command: Command, data: &[u8]) {
        const HAS_SGL: u32 = 1 << 14;
        command[0] |= HAS_SGL;
        (command[8], command[9]) = (data.len() as u32, 1 << 24);
        let mut capsule = vec![4, 0, 72, if data.is_empty() { 0 } else { 72 }];
        capsule.extend((72 + data.len() as u32).to_le_bytes());
        capsule.extend(command.iter().flat_map(|word| word.to_le_bytes()));
        capsule.extend(data);
        self.0.write_all(&capsule).unwrap();
    }

    /// The result, or the status code below its type.
    fn receive(&mut self) -> Result<u32, u16> {
        let mut reply = [0; 24];
        self.0.read_exact(&mut reply).unwrap();
        assert_eq!(reply[0], 5, "this is no response: {reply:?}");
        match u16::from_le_bytes([reply[22], reply[23]]) >> 1 & 0x7FF {
            0 => Ok(u32::from_le_bytes(reply[8..12].try_into().unwrap())),
            status => Err(status),
        }
    }

    fn call(&mut self, command: Command, data: &[u8]) -> Outcome {
        self.send(command, data);
        self.receive().map(drop)
    }
}

pub struct Host {
    admin: Queue,
    io: Queue,
}

/// `count` is of blocks, or for a copy of ranges.
fn change(opcode: u32, disk: usize, block: u32, count: u16, fua: bool) -> Command {
    let mut command = Command::default();
    (command[0], command[1], command[10]) = (opcode, disk as u32 + 1, block);
    command[12] = u32::from(fua) << 30 | u32::from(count - 1);
    command
}

impl Host {
    pub fn connect(port: u16) -> Self {
        let (mut admin, controller) = Queue::connect(port, 0, 0xFFFF);
        // Sets the property CC: enabled, with entries of 64 and 16 bytes.
        let mut enable = Command::default();
        (enable[0], enable[11], enable[12]) = (FABRICS, 0x14, 0x0046_0001);
        admin.call(enable, &[]).unwrap();
        let (io, _) = Queue::connect(port, 1, controller);
        Self { admin, io }
    }

    pub fn write_zeroes(&mut self, disk: usize, block: u32, fua: bool) -> Outcome {
        self.io.call(change(0x08, disk, block, BLOCKS, fua), &[])
    }

    pub fn copy(&mut self, disk: usize, from: u8, to: u32, fua: bool) -> Outcome {
        let mut range = [0; 32];
        (range[8], range[16]) = (from, BLOCKS as u8 - 1);
        self.io.call(change(0x19, disk, to, 1, fua), &range)
    }

    /// For one block.
    pub fn compare_and_write(&mut self, disk: usize, block: u32, bytes: [u8; 2], fua: bool) {
        // With the fused operation's first and second mark, and an id for each.
        let compare = change(0x1_0105, disk, block, 1, false);
        self.io.send(compare, &[bytes[0]; BLOCK]);
        let write = change(0x2_0201, disk, block, 1, fua);
        self.io.send(write, &[bytes[1]; BLOCK]);
        self.io.receive().and(self.io.receive()).unwrap();
    }

    pub fn set_write_cache(&mut self, is_on: bool) -> Outcome {
        let mut command = Command::default();
        (command[0], command[10], command[11]) = (0x09, 0x06, is_on.into());
        self.admin.call(command, &[])
    }
}

impl Client for Host {
    fn write(&mut self, disk: usize, block: u32, byte: u8, fua: bool) -> Outcome {
        self.io
            .call(change(0x01, disk, block, BLOCKS, fua), &[byte; LEN])
    }

    fn flush(&mut self, disk: usize) -> Outcome {
        self.io.call(change(0x00, disk, 0, 1, false), &[])
    }
}
