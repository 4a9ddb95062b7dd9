//! Joining packets into messages.

use rustc_hash::FxHashMap;

use crate::types::packet::{ABORTED, FIRST, Header, Kind, LONGEST_REASON};

/// `T` is whatever pays for a message's memory.
pub(crate) struct Assembly<T> {
    max_message: usize,
    /// By flow: the start of a message, and its whole length.
    partial: FxHashMap<(Kind, u16), (Vec<u8>, u32, T)>,
}

impl<T> Assembly<T> {
    pub(crate) fn new(max_message: usize) -> Self {
        let partial = FxHashMap::default();
        Self {
            max_message,
            partial,
        }
    }

    /// Takes a packet of a message, a request or a reply, and calls `admit` before it allocates for a new
    /// one. Returns one that is whole. An error is a breach of the protocol.
    #[inline]
    pub(crate) fn join(
        &mut self,
        header: Header,
        body: &[u8],
        admit: impl FnOnce() -> Result<T, &'static str>,
    ) -> Result<Option<(Vec<u8>, T)>, &'static str> {
        let (flow, len) = ((header.kind, header.tag), header.len as usize);
        let started = (!self.partial.is_empty()).then(|| self.partial.remove(&flow));
        let reason = if header.kind == Kind::Reply {
            LONGEST_REASON
        } else {
            0
        };
        let (mut bytes, paid) = match started.flatten() {
            _ if len > self.max_message.max(reason) => return Err("too long a message"),
            None if header.has(FIRST) => admit().map(|paid| (Vec::with_capacity(len), paid))?,
            Some(_) if header.has(ABORTED) => return Ok(None),
            Some((bytes, whole, paid)) if whole == header.len && !header.has(FIRST) => {
                (bytes, paid)
            }
            _ => return Err("a packet out of place in its message"),
        };
        if bytes.len() + body.len() > len {
            return Err("a message that runs past its length");
        }
        bytes.extend_from_slice(body);
        if bytes.len() < len {
            self.partial.insert(flow, (bytes, header.len, paid));
            return Ok(None);
        }
        Ok(Some((bytes, paid)))
    }
}
