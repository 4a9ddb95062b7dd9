//! From a new connection to a chosen export.

use std::io::{self, IoSlice, Read, Write};
use std::time::{Duration, Instant};

use rmi_runtime::raw::{deadline_after, now};

use super::shared::{Export, LONGEST_PAYLOAD, Shared};
use super::stream::{Stream, is_hang_up};
use super::wire::{self, ClientFlags, Offer, OptionHeader, Query, answer, export_flag, option};
use crate::block::{Durability, Info};

/// The data of an option that is kept: room for the longest name, and any sensible requests.
const LONGEST_OPTION: u32 = 8192;

/// The export, and its info as the client was told it.
pub(super) type Choice = (Export, Info);

/// A stream on which every call fails once a deadline has passed.
struct Hurried<'a>(&'a Stream, Option<Instant>);

impl Hurried<'_> {
    fn time_left(&self) -> io::Result<Duration> {
        let left = self
            .1
            .map_or(Duration::MAX, |at| at.saturating_duration_since(now()));
        Some(left)
            .filter(|left| !left.is_zero())
            .ok_or_else(|| io::ErrorKind::TimedOut.into())
    }
}

impl Read for Hurried<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        self.0.read(buf, Some(self.time_left()?))
    }
}

impl Write for Hurried<'_> {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        self.0.write(&[IoSlice::new(buf)], self.time_left()?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn violation(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

/// `None` if the client leaves without choosing.
pub(super) fn negotiate(server: &Shared, stream: &Stream) -> io::Result<Option<Choice>> {
    let limit = server.limits.handshake;
    haggle(&server.exports, &mut Hurried(stream, deadline_after(limit))).or_else(|error| {
        use io::ErrorKind::TimedOut;
        match error.kind() {
            _ if is_hang_up(&error) => Ok(None),
            TimedOut => Err(io::Error::new(
                TimedOut,
                format!("it chose no export in {limit:?}"),
            )),
            _ => Err(error),
        }
    })
}

fn receive<const N: usize>(stream: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

fn haggle(exports: &[Export], stream: &mut Hurried<'_>) -> io::Result<Option<Choice>> {
    let not_nbd = || violation("it does not speak NBD");
    stream.write_all(&wire::greeting())?;
    let client = ClientFlags::parse(receive(stream)?).ok_or_else(not_nbd)?;
    loop {
        let OptionHeader { option, len } =
            OptionHeader::parse(receive(stream)?).ok_or_else(not_nbd)?;
        let refusal = |answer, text: &str| wire::option_reply(option, answer, &[text.as_bytes()]);
        if !client.is_fixed && option != option::EXPORT_NAME {
            return Err(violation(
                "it sent an option without agreeing to fixed newstyle",
            ));
        }
        if len > LONGEST_OPTION {
            skip_long_option(stream, option, len)?;
            if option == option::ABORT {
                return Ok(None);
            }
            continue;
        }
        let mut data = vec![0; len as usize];
        stream.read_exact(&mut data)?;
        let find = |name: &[u8]| {
            let export = exports
                .iter()
                .find(|export| export.name.as_bytes() == name)?;
            Some((export.clone(), export.info()))
        };
        let reply = match option {
            option::EXPORT_NAME => {
                let choice = find(&data).ok_or_else(|| violation(no_such_export(&data)))?;
                stream.write_all(&offer(&choice.1).describe_briefly(client))?;
                return Ok(Some(choice));
            }
            option::ABORT => {
                stream.write_all(&wire::option_reply(option, answer::ACK, &[]))?;
                return Ok(None);
            }
            option::LIST if len > 0 => refusal(answer::INVALID, "LIST takes no data"),
            option::LIST => {
                let entries = exports
                    .iter()
                    .flat_map(|export| wire::listed_export(&export.name));
                entries
                    .chain(wire::option_reply(option, answer::ACK, &[]))
                    .collect()
            }
            option::INFO | option::GO => match Query::parse(&data).map(|it| (it, find(it.name))) {
                None => refusal(answer::INVALID, "the lengths in the option do not add up"),
                Some((query, None)) => refusal(answer::UNKNOWN, &no_such_export(query.name)),
                Some((query, Some(choice))) if option == option::GO => {
                    stream.write_all(&offer(&choice.1).describe(option, query))?;
                    return Ok(Some(choice));
                }
                Some((query, Some((_, info)))) => offer(&info).describe(option, query),
            },
            _ => refusal(answer::UNSUPPORTED, "this server does not have that option"),
        };
        stream.write_all(&reply)?;
    }
}

/// Answers at once, and then skips the data unless that would be a waste.
fn skip_long_option(stream: &mut Hurried<'_>, option: u32, len: u32) -> io::Result<()> {
    let text = format!("an option of {len} bytes is over the limit of {LONGEST_OPTION}");
    let (answer, said) = match option {
        option::EXPORT_NAME => return Err(violation(text)),
        option::ABORT => (answer::ACK, ""),
        option::LIST => (answer::INVALID, &*text),
        option::INFO | option::GO => (answer::TOO_BIG, &*text),
        _ => (answer::UNSUPPORTED, &*text),
    };
    stream.write_all(&wire::option_reply(option, answer, &[said.as_bytes()]))?;
    if len as usize > LONGEST_PAYLOAD {
        return Err(violation(text));
    }
    io::copy(&mut stream.take(len.into()), &mut io::sink()).map(drop)
}

fn no_such_export(name: &[u8]) -> String {
    let shown = String::from_utf8_lossy(&name[..name.len().min(100)]);
    format!("there is no export named {shown:?}; `nbdinfo --list` shows those that exist")
}

fn offer(info: &Info) -> Offer {
    // A flush covers the writes of every caller, so several connections are safe.
    let mut flags = export_flag::HAS_FLAGS | export_flag::CAN_MULTI_CONN;
    flags |= match info.read_only {
        true => export_flag::READ_ONLY,
        false => export_flag::SEND_TRIM | export_flag::SEND_WRITE_ZEROES,
    };
    if info.durability != Durability::Unflushable {
        flags |= export_flag::SEND_FLUSH | export_flag::SEND_FUA;
    }
    let longest = LONGEST_PAYLOAD as u32;
    let preferred = info
        .preferred_block_size
        .clamp(512, longest)
        .next_power_of_two();
    Offer {
        size: info.size,
        flags,
        sizes: [info.block_size, preferred, longest],
    }
}
