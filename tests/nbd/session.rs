//! Sends any bytes to a server, and checks all that it answers. The fuzzer includes this by path.

use std::io::{Read, Write};
use std::net::Shutdown;

use rmi::Runtime;
use rmi::block::{BlockDevice, Extent, Info, MemoryDevice, Result, WriteOptions};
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

    fn extent_at(&self, offset: u64, len: u64) -> Result<Extent> {
        Ok(self.0.extent_at(offset, len).unwrap())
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
        if let Some(is_structured) = check_options(&mut input, &mut output) {
            check_requests(input, &mut output, is_structured);
        }
        assert_eq!(output, b"", "the server said too much");
    }
}

/// `Some` if the handshake ends in an export, with whether replies are structured.
fn check_options(input: &mut &[u8], output: &mut &[u8]) -> Option<bool> {
    let mut is_structured = false;
    let flags = number(input, 4).filter(|&flags| flags < 4)?;
    loop {
        take(input, 8).filter(|magic| magic == b"IHAVEOPT")?;
        let (option, len) = (number(input, 4)? as u32, number(input, 4)? as usize);
        let data = take(input, len);
        if option == OPT_EXPORT_NAME {
            data.filter(|name| matches!(*name, b"" | b"r"))?;
            take(output, if flags & 2 == 0 { 134 } else { 10 }).unwrap();
            return Some(is_structured);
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
            if ![REP_INFO, REP_SERVER, REP_META_CONTEXT].contains(&answer) {
                break answer;
            }
        };
        match (option, answer, data) {
            (OPT_GO, REP_ACK, _) => return Some(is_structured),
            (OPT_ABORT, REP_ACK, _) | (_, _, None) => return None,
            (OPT_STRUCTURED_REPLY, REP_ACK, _) => is_structured = true,
            _ => {}
        }
    }
}

#[derive(Clone, Copy)]
struct Asked {
    cookie: u64,
    command: u32,
    offset: u64,
    len: u64,
    /// Only then must a reply come.
    is_whole: bool,
}

fn check_error(error: u64) {
    assert!(
        [EPERM, EINVAL, ENOSPC, ENOTSUP].contains(&(error as u32)),
        "error {error}"
    );
}

/// Takes the rest of a structured reply. No read here is long enough to need several chunks.
fn check_chunk(asked: Asked, kind: u16, output: &mut &[u8]) {
    let len = number(output, 4).unwrap() as usize;
    let data = &mut take(output, len).unwrap();
    match (kind, asked.command) {
        (CHUNK_ERROR, _) => {
            check_error(number(data, 4).unwrap());
            assert_eq!(number(data, 2), Some(data.len() as u64));
        }
        (CHUNK_NONE, READ) => assert_eq!((len, asked.len), (0, 0)),
        (CHUNK_OFFSET_DATA, READ) => assert_eq!(
            (number(data, 8), data.len() as u64),
            (Some(asked.offset), asked.len)
        ),
        (CHUNK_BLOCK_STATUS, BLOCK_STATUS) => {
            let extents = Vec::from_iter(
                data[4..]
                    .chunks(8)
                    .map(|mut it| number(&mut it, 8).unwrap()),
            );
            assert!(extents.iter().all(|it| it >> 32 > 0 && (*it as u32) < 4));
            assert!((1..=asked.len).contains(&extents.iter().map(|it| it >> 32).sum()));
        }
        _ => panic!("a chunk of type {kind} for the command {}", asked.command),
    }
}

/// Every whole request has exactly one reply.
fn check_requests(mut input: &[u8], output: &mut &[u8], is_structured: bool) {
    let mut open = Vec::new();
    while let Some(mut header) = take(&mut input, 28) {
        let [magic, _flags, command, cookie, offset, len] =
            [4, 2, 2, 8, 8, 4].map(|len| number(&mut header, len).unwrap());
        let command = command as u32;
        if magic != 0x2560_9513 || command == DISC {
            break;
        }
        let is_whole = command != WRITE || take(&mut input, len as usize).is_some();
        open.push(Asked {
            cookie,
            command,
            offset,
            len,
            is_whole,
        });
        if !is_whole {
            break;
        }
    }
    // Replies come in any order, so with a repeated cookie their shapes may be unknown.
    let shape = |it: &Asked| {
        matches!(it.command, READ | BLOCK_STATUS).then_some((it.command, it.offset, it.len))
    };
    let differs =
        |one: &Asked, other: &Asked| one.cookie == other.cookie && shape(one) != shape(other);
    if open
        .iter()
        .any(|one| open.iter().any(|other| differs(one, other)))
    {
        *output = &[];
        return;
    }
    while !output.is_empty() {
        let [magic, middle, cookie] = [4, 4, 8].map(|len| number(output, len).unwrap());
        let position = open.iter().position(|request| request.cookie == cookie);
        let asked = open.remove(position.expect("a reply to no request"));
        if is_structured && shape(&asked).is_some() {
            assert_eq!((magic, middle >> 16), (0x668e_33ef, 1));
            check_chunk(asked, middle as u16, output);
            continue;
        }
        assert_eq!(magic, 0x6744_6698);
        match middle {
            0 if asked.command == READ => drop(take(output, asked.len as usize).unwrap()),
            0 => {}
            error => check_error(error),
        }
    }
    assert!(
        open.iter().all(|asked| !asked.is_whole),
        "a request has no reply"
    );
}
