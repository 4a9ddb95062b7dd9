//! The parsers alone: none panics, and what they accept the test client encodes to the same bytes.
#![no_main]

#[allow(dead_code, reason = "the server uses the rest")]
#[path = "../../crates/export/src/nbd/wire/mod.rs"]
mod wire;

use rmi_testkit::nbd;
use wire::{ClientFlags, ContextQuery, Extensions, OptionHeader, Query, Request};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(&flags) = bytes.first_chunk() {
        assert_eq!(
            ClientFlags::parse(flags).is_some(),
            u32::from_be_bytes(flags) < 4
        );
    }
    if let Some(header) = bytes.first_chunk().copied().and_then(OptionHeader::parse) {
        assert_eq!(
            nbd::option(header.option, header.len as usize, &[]),
            bytes[..16]
        );
    }
    if let Some(query) = Query::parse(bytes) {
        let wanted = bytes[query.name.len() + 6..].chunks(2);
        let wanted = Vec::from_iter(wanted.map(|pair| u16::from_be_bytes([pair[0], pair[1]])));
        assert_eq!(query.wants_name, wanted.contains(&1));
        if let Ok(name) = str::from_utf8(query.name) {
            assert_eq!(nbd::query(name, &wanted), bytes);
        }
    }
    for option in [nbd::OPT_LIST_META_CONTEXT, nbd::OPT_SET_META_CONTEXT] {
        if let Some(query) = ContextQuery::parse(option, bytes) {
            assert_eq!(query.name, &bytes[4..][..query.name.len()]);
            let is_named = bytes.windows(5).any(|part| part == b"base:");
            let lists_all =
                option == nbd::OPT_LIST_META_CONTEXT && bytes.len() == query.name.len() + 8;
            assert!(is_named || query.wants_allocation == lists_all);
        }
    }
    if let Some(request) = bytes.first_chunk().copied().and_then(Request::parse) {
        let command = u32::from_be_bytes([bytes[4], bytes[5], bytes[6], bytes[7]]);
        let encoded = nbd::request(
            command,
            request.cookie,
            request.offset,
            request.len as usize,
        );
        assert_eq!(encoded, bytes[..Request::SIZE]);
        let commands = [
            nbd::READ,
            nbd::WRITE,
            nbd::DISC,
            nbd::FLUSH,
            nbd::TRIM,
            nbd::WRITE_ZEROES,
            nbd::CACHE,
            nbd::BLOCK_STATUS,
        ];
        let flags = nbd::FUA | nbd::NO_HOLE | nbd::DF | nbd::REQ_ONE | nbd::FAST_ZERO;
        let is_known = commands.contains(&(command & !flags));
        let all = Extensions {
            is_structured: true,
            has_allocation: true,
        };
        assert!(is_known || !request.is_well_formed(all));
        assert!(request.payload_len() <= request.data_len());
    }
});
