//! An iSCSI initiator with one command in flight.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::{BLOCKS, Client, LEN, Outcome};

pub const IQN: &str = "iqn.2016-06.io.spdk:durable";

type Header = [u8; 48];

pub struct Initiator {
    socket: TcpStream,
    /// CmdSN, which is also the task's tag.
    number: u32,
    /// ExpStatSN.
    expected: u32,
}

impl Initiator {
    pub fn connect(port: u16) -> Self {
        let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        socket.set_nodelay(true).unwrap();
        let mut this = Self {
            socket,
            number: 1,
            expected: 0,
        };
        let keys = format!(
            "InitiatorName=iqn.2016-06.io.spdk:host\0TargetName={IQN}\0SessionType=Normal\0\
             HeaderDigest=None\0DataDigest=None\0ImmediateData=Yes\0FirstBurstLength={LEN}\0"
        );
        // A login that goes from the operational stage straight to the full-feature one.
        let mut login = [0; 48];
        (login[0], login[1], login[8]) = (0x43, 0x87, 0x80);
        this.send(login, keys.as_bytes());
        let (reply, _) = this.receive();
        assert_eq!((reply[0], reply[1], reply[36]), (0x23, 0x87, 0));
        this
    }

    fn send(&mut self, mut header: Header, data: &[u8]) {
        for (at, word) in [
            (4, data.len() as u32),
            (16, self.number),
            (24, self.number),
            (28, self.expected),
        ] {
            header[at..at + 4].copy_from_slice(&word.to_be_bytes());
        }
        let mut pdu = [&header, data].concat();
        pdu.resize(pdu.len().next_multiple_of(4), 0);
        self.socket.write_all(&pdu).unwrap();
    }

    fn receive(&mut self) -> (Header, Vec<u8>) {
        let mut header = [0; 48];
        self.socket.read_exact(&mut header).unwrap();
        let word = |at: usize| u32::from_be_bytes(header[at..at + 4].try_into().unwrap());
        let mut data = vec![0; (word(4) as usize).next_multiple_of(4)];
        self.socket.read_exact(&mut data).unwrap();
        self.expected = word(24).wrapping_add(1);
        (header, data)
    }

    /// Sends `data`, or else reads up to `wanted` bytes.
    fn call(&mut self, lun: usize, cdb: &[u8], data: &[u8], wanted: u8) -> Result<Vec<u8>, u16> {
        const DATA_IN: u8 = 0x25;
        const RESPONSE: u8 = 0x21;
        let mut header = [0; 48];
        let direction = u8::from(wanted > 0) << 6 | u8::from(!data.is_empty()) << 5;
        (header[0], header[1], header[9]) = (0x01, 0x81 | direction, lun as u8);
        let len = data.len() as u32 + u32::from(wanted);
        header[20..24].copy_from_slice(&len.to_be_bytes());
        header[32..][..cdb.len()].copy_from_slice(cdb);
        self.send(header, data);
        self.number += 1;
        let mut read = Vec::new();
        loop {
            let (reply, data) = self.receive();
            let has_status = match reply[0] {
                DATA_IN => {
                    read.extend(data);
                    reply[1] & 1 != 0
                }
                RESPONSE => true,
                _ => panic!("this is no answer: {reply:?}"),
            };
            match reply[3] {
                _ if !has_status => {}
                0 => return Ok(read),
                status => return Err(status.into()),
            }
        }
    }

    /// The bit WCE of the caching page, without which Linux sends no flush.
    pub fn has_write_cache(&mut self, lun: usize) -> bool {
        let page = self.call(lun, &[0x1A, 0x08, 0x08, 0, 24, 0], &[], 24);
        page.unwrap()[6] & 0x04 != 0
    }
}

impl Client for Initiator {
    /// WRITE (10) or WRITE (16), by the byte.
    fn write(&mut self, disk: usize, block: u32, byte: u8, fua: bool) -> Outcome {
        let (flags, block, count) = (u8::from(fua) << 3, block.to_be_bytes(), BLOCKS as u8);
        let cdb = match byte % 2 {
            0 => [&[0x2A, flags][..], &block, &[0, 0, count]].concat(),
            _ => [&[0x8A, flags, 0, 0, 0, 0][..], &block, &[0, 0, 0, count]].concat(),
        };
        self.call(disk, &cdb, &[byte; LEN], 0).map(drop)
    }

    /// SYNCHRONIZE CACHE (10), for the whole disk.
    fn flush(&mut self, disk: usize) -> Outcome {
        self.call(disk, &[0x35], &[], 0).map(drop)
    }
}
