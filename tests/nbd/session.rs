//! Sends any bytes to a server, and checks all that it answers. The fuzzer includes this by path.

use std::io::{Read, Write};
use std::net::Shutdown;

use rmi::Runtime;
use rmi::block::{BlockDevice, Info, MemoryDevice, Result, WriteOptions};
use rmi::io::{Bufs, BufsMut};
use rmi::nbd::{Listener, Server};
use rmi_testkit::nbd::*;

/// It panics at any request that the server should have refused, which gives `EIO`.
struct Strict(MemoryDevice);

impl BlockDevice for Strict {
    fn info(&self) -> Info {
        self.0.info().with_max_transfer(4096)
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        self.info().check_read(offset, into.len()).unwrap();
        self.0.read(offset, into)
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        self.info().check_write(offset, from.len()).unwrap();
        self.0.write(offset, from, options)
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }
}

pub struct Target {
    server: Server,
    _runtime: Runtime,
    _folder: tempfile::TempDir,
}

fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Option<&'a [u8]> {
    bytes.split_off(..len)
}

fn number(bytes: &mut &[u8], len: usize) -> Option<u64> {
    Some(
        take(bytes, len)?
            .iter()
            .fold(0, |number, &byte| number << 8 | u64::from(byte)),
    )
}

impl Target {
    pub fn start() -> Self {
        let (_runtime, _folder) = (Runtime::new().unwrap(), tempfile::tempdir().unwrap());
        let disk = |block| Strict(MemoryDevice::new(1 << 16, block).unwrap());
        let listener = Listener::bind(format!("unix:{}/socket", _folder.path().display()));
        let server = Server::builder()
            .export("", disk(4))
            .export_read_only("r", disk(1));
        let server = server
            .runtime(_runtime.handle())
            .start(listener.unwrap())
            .unwrap();
        Self {
            server,
            _runtime,
            _folder,
        }
    }

    /// `input` is all that the client says, and must fit the socket's buffer.
    pub fn check(&self, input: &[u8]) {
        let (Client(mut socket), mut output) = (Client::dial(&self.server.uri("")), Vec::new());
        // The server may hang up at any point. What it has sent is still read.
        drop(
            socket
                .write_all(input)
                .and_then(|()| socket.shutdown(Shutdown::Write)),
        );
        if let Err(error) = socket.read_to_end(&mut output) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
        let (mut input, mut output) = (input, &output[18..]);
        if check_options(&mut input, &mut output).is_some() {
            check_requests(input, &mut output);
        }
        assert_eq!(output, b"", "the server said too much");
    }
}

/// `Some` if the handshake ends in an export.
fn check_options(input: &mut &[u8], output: &mut &[u8]) -> Option<()> {
    let flags = number(input, 4).filter(|&flags| flags < 4)?;
    loop {
        take(input, 8).filter(|magic| magic == b"IHAVEOPT")?;
        let (option, len) = (number(input, 4)? as u32, number(input, 4)? as usize);
        let data = take(input, len);
        if option == OPT_EXPORT_NAME {
            data.filter(|name| matches!(*name, b"" | b"r"))?;
            take(output, if flags & 2 == 0 { 134 } else { 10 }).unwrap();
            return Some(());
        }
        if flags & 1 == 0 || data.is_none() && len <= 8192 {
            return None;
        }
        let answer = loop {
            assert_eq!(number(output, 8), Some(0x3_e889_0455_65a9));
            assert_eq!(number(output, 4), Some(option.into()));
            let (answer, len) = (
                number(output, 4).unwrap() as u32,
                number(output, 4).unwrap(),
            );
            assert!(take(output, len as usize).unwrap().len() <= 4096);
            if answer != REP_INFO && answer != REP_SERVER {
                break answer;
            }
        };
        match (option, answer, data) {
            (OPT_GO, REP_ACK, _) => return Some(()),
            (OPT_ABORT, REP_ACK, _) | (_, _, None) => return None,
            _ => {}
        }
    }
}

/// Every whole request has exactly one reply.
fn check_requests(mut input: &[u8], output: &mut &[u8]) {
    // The cookie and the length of the reply's data, and whether a reply must come.
    let mut open = Vec::new();
    while let Some(mut header) = take(&mut input, 28) {
        let [magic, _flags, command, cookie, _offset, len] =
            [4, 2, 2, 8, 8, 4].map(|len| number(&mut header, len).unwrap());
        let (command, len) = (command as u32, len as usize);
        if magic != 0x2560_9513 || command == DISC {
            break;
        }
        let is_whole = command != WRITE || take(&mut input, len).is_some();
        open.push((cookie, if command == READ { len } else { 0 }, is_whole));
        if !is_whole {
            break;
        }
    }
    // Replies come in any order, so with a repeated cookie their lengths may be unknown.
    let differs =
        |one: &(u64, usize, bool), other: &(u64, usize, bool)| one.0 == other.0 && one.1 != other.1;
    if open
        .iter()
        .any(|one| open.iter().any(|other| differs(one, other)))
    {
        *output = &[];
        return;
    }
    while !output.is_empty() {
        let [magic, error, cookie] = [4, 4, 8].map(|len| number(output, len).unwrap());
        assert_eq!(magic, 0x6744_6698);
        assert!(
            [0, EPERM, EINVAL, ENOSPC].contains(&(error as u32)),
            "error {error}"
        );
        let asked = open.iter().position(|request| request.0 == cookie);
        let len = open.remove(asked.expect("a reply to no request")).1;
        take(output, if error == 0 { len } else { 0 }).unwrap();
    }
    assert!(
        open.iter().all(|&(.., is_whole)| !is_whole),
        "a request has no reply"
    );
}
