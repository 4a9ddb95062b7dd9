//! The requests of one turn, which are posted as one chain for each link.
#![allow(unsafe_code)]

use std::ptr;

use super::pair::Pair;
use super::sys;
use crate::types::Error;
use crate::wire::{LinkId, Sink};

pub(super) struct Request {
    pub(super) link: LinkId,
    pub(super) work: sys::ibv_send_wr,
    pub(super) element: sys::ibv_sge,
    /// From [`Batch::keep_inline`].
    pub(super) inline_at: Option<usize>,
}

#[derive(Default)]
pub(super) struct Batch {
    requests: Vec<Request>,
    inline_bytes: Vec<u8>,
}

impl Batch {
    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Keeps a packet until it has been posted, and says where.
    #[inline]
    pub(super) fn keep_inline(&mut self, header: &[u8], body: &[u8]) -> usize {
        let start = self.inline_bytes.len();
        self.inline_bytes.extend_from_slice(header);
        self.inline_bytes.extend_from_slice(body);
        start
    }

    #[inline]
    pub(super) fn push(&mut self, request: Request) {
        self.requests.push(request);
    }

    pub(super) fn forget(&mut self, link: LinkId) {
        self.requests.retain(|request| request.link != link);
    }

    #[inline]
    pub(super) fn post(&mut self, pairs: &mut [Option<Pair>], sink: &mut dyn Sink) {
        let (first, count) = (self.requests.as_mut_ptr(), self.requests.len());
        // SAFETY: the indices are within `requests`, which is reached only through `first` meanwhile.
        // The chains and the inline bytes are read during the call, and other memory is in `posted`
        // or has been lent.
        unsafe {
            for request in (0..count).rev().map(|index| first.add(index)) {
                let Some(pair) = &mut pairs[(*request).link] else {
                    continue;
                };
                if let Some(start) = (*request).inline_at {
                    (*request).element.addr =
                        self.inline_bytes[start..].as_ptr().expose_provenance() as u64;
                }
                (*request).work.sg_list = &raw mut (*request).element;
                (*request).work.next = std::mem::replace(&mut pair.chain, &raw mut (*request).work);
            }
            for link in (0..count).map(|index| (*first.add(index)).link) {
                let Some(pair) = pairs[link].as_mut().filter(|pair| !pair.chain.is_null()) else {
                    continue;
                };
                let status = sys::rmi_post_send(
                    pair.raw,
                    std::mem::replace(&mut pair.chain, ptr::null_mut()),
                );
                if status != 0 {
                    sink.broke(
                        link,
                        Error::down(format!("could not post: {}", sys::error_of(status))),
                    );
                }
            }
        }
        self.requests.clear();
        self.inline_bytes.clear();
    }
}
