//! From a new connection to a chosen export.

use std::io::{self, IoSlice, Read, Write};
use std::time::{Duration, Instant};

use rmi_block::block::{Durability, Info};
use rmi_runtime::raw::waiting::{deadline_after, now};

use super::channel::Channel;
use super::shared::Shared;
use super::wire::{
    self, ClientFlags, ContextQuery, Extensions, Offer, OptionHeader, Query, answer, export_flag,
    option,
};
use crate::engine::{Export, LONGEST_PAYLOAD};
use crate::socket::{is_hang_up, is_our_timeout};

/// The data of an option that is kept: room for the longest name, and any sensible requests.
const LONGEST_OPTION: u32 = 8192;

const NEEDS_TLS: &str = "this server needs TLS; use an nbds:// URI, with your certificates";
const WRONG_LENGTHS: &str = "the lengths in the option do not add up";

/// The export, its info as the client was told it, and what the client has asked for.
pub(super) type Choice = (Export, Info, Extensions);

/// A stream on which every call fails once a deadline has passed.
struct Hurried<'a>(&'a mut Channel, Option<Instant>);

fn time_until(deadline: Option<Instant>) -> io::Result<Duration> {
    let left = deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(now()));
    Some(left)
        .filter(|left| !left.is_zero())
        .ok_or_else(|| io::ErrorKind::TimedOut.into())
}

impl Read for Hurried<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buf, Some(time_until(self.1)?)) {
                Err(error) if is_our_timeout(&error) => {}
                outcome => return outcome,
            }
        }
    }
}

impl Write for Hurried<'_> {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        self.0.write(&[IoSlice::new(buf)], time_until(self.1)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn violation(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

/// `None` if the client leaves without choosing.
pub(super) fn negotiate(server: &Shared, stream: &mut Channel) -> io::Result<Option<Choice>> {
    let limit = server.limits.handshake;
    haggle(server, &mut Hurried(stream, deadline_after(limit))).or_else(|error| {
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

fn haggle(server: &Shared, stream: &mut Hurried<'_>) -> io::Result<Option<Choice>> {
    let (exports, mut is_structured) = (&server.engine.exports, false);
    // The export for which the client has chosen `base:allocation`.
    let mut mapped: Option<Vec<u8>> = None;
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
        if option == option::SET_META_CONTEXT {
            mapped = None;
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
            let has_allocation = mapped.as_deref() == Some(name);
            Some((
                export.clone(),
                export.info(),
                Extensions {
                    is_structured,
                    has_allocation,
                },
            ))
        };
        let ack = || wire::option_reply(option, answer::ACK, &[]);
        let needed_tls = server.tls.as_ref().filter(|_| !stream.0.has_tls());
        let reply = match option {
            option::ABORT => {
                stream.write_all(&ack())?;
                return Ok(None);
            }
            option::STARTTLS if server.tls.is_some() => match needed_tls.filter(|_| len == 0) {
                Some(config) => {
                    stream.write_all(&ack())?;
                    let deadline = stream.1;
                    stream.0.start_tls(config, || time_until(deadline))?;
                    continue;
                }
                None => refusal(answer::INVALID, "STARTTLS comes once, and takes no data"),
            },
            option::EXPORT_NAME if needed_tls.is_some() => return Err(violation(NEEDS_TLS)),
            _ if needed_tls.is_some() => refusal(answer::TLS_REQUIRED, NEEDS_TLS),
            option::LIST | option::STRUCTURED_REPLY if len > 0 => {
                refusal(answer::INVALID, "that option takes no data")
            }
            option::STRUCTURED_REPLY => {
                is_structured = true;
                ack()
            }
            option::SET_META_CONTEXT if !is_structured => {
                refusal(answer::INVALID, "a context needs structured replies")
            }
            option::LIST_META_CONTEXT | option::SET_META_CONTEXT => {
                match ContextQuery::parse(option, &data) {
                    None => refusal(answer::INVALID, WRONG_LENGTHS),
                    Some(query) if find(query.name).is_none() => {
                        refusal(answer::UNKNOWN, &no_such_export(query.name))
                    }
                    Some(query) => {
                        if option == option::SET_META_CONTEXT && query.wants_allocation {
                            mapped = Some(query.name.to_vec());
                        }
                        query.answer(option)
                    }
                }
            }
            option::EXPORT_NAME => {
                let choice = find(&data).ok_or_else(|| violation(no_such_export(&data)))?;
                stream.write_all(&offer(&choice).describe_briefly(client))?;
                return Ok(Some(choice));
            }
            option::LIST => {
                let entries = exports
                    .iter()
                    .flat_map(|export| wire::listed_export(&export.name));
                entries.chain(ack()).collect()
            }
            option::INFO | option::GO => match Query::parse(&data).map(|it| (it, find(it.name))) {
                None => refusal(answer::INVALID, WRONG_LENGTHS),
                Some((query, None)) => refusal(answer::UNKNOWN, &no_such_export(query.name)),
                Some((query, Some(choice))) if option == option::GO => {
                    stream.write_all(&offer(&choice).describe(option, query))?;
                    return Ok(Some(choice));
                }
                Some((query, Some(choice))) => offer(&choice).describe(option, query),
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
        option::LIST | option::STRUCTURED_REPLY => (answer::INVALID, &*text),
        option::INFO | option::GO | option::LIST_META_CONTEXT | option::SET_META_CONTEXT => {
            (answer::TOO_BIG, &*text)
        }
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

fn offer((_, info, agreed): &Choice) -> Offer {
    // A flush covers the writes of every caller, so several connections are safe.
    let mut flags = export_flag::HAS_FLAGS | export_flag::CAN_MULTI_CONN | export_flag::SEND_CACHE;
    if agreed.is_structured {
        flags |= export_flag::SEND_DF;
    }
    flags |= match info.read_only {
        true => export_flag::READ_ONLY,
        false => {
            export_flag::SEND_TRIM | export_flag::SEND_WRITE_ZEROES | export_flag::SEND_FAST_ZERO
        }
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
