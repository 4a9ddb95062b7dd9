//! The accel framework, on its software module.

use std::io::{IoSlice, IoSliceMut};

use rmi::block::ErrorKind;
use rmi::io::IoBuf;
use rmi::scheduler::Static;
use rmi::spdk::accel::{self, XtsKey};
use rmi::sync::IVar;
use serde_json::json;

use crate::rig::*;
use crate::support::*;

fn text(len: usize) -> Vec<u8> {
    Vec::from_iter((0..len).map(|index| (index * index / 977 % 23) as u8))
}

#[test]
fn copy_crc_and_xor_give_the_known_answers() {
    run_spdk(|| {
        let (from, mut into) = (IoBuf::from(&text(5000)[..]), IoBuf::new(5000));
        accel::copy(into.bufs_mut(), from.bufs()).unwrap();
        assert_eq!((&into, accel::bounces()), (&from, 0));
        let (pieces, mut plain) = (
            Vec::from_iter(from.chunks(333).map(IoSlice::new)),
            vec![0; 5000],
        );
        accel::copy(
            (&mut Vec::from_iter(plain.chunks_mut(500).map(IoSliceMut::new))).into(),
            (&pieces).into(),
        )
        .unwrap();
        assert_eq!(plain, *from);

        // The check value of CRC-32C.
        assert_eq!(accel::crc32c(b"123456789".into(), 0).unwrap(), 0xE306_9283);
        let front = accel::crc32c(b"1234".into(), 0)
            .and_then(|crc| accel::crc32c(b"".into(), crc))
            .unwrap();
        assert_eq!(accel::crc32c(b"56789".into(), front).unwrap(), 0xE306_9283);
        assert_eq!(
            accel::crc32c((&pieces).into(), 0).unwrap(),
            accel::crc32c(from.bufs(), 0).unwrap()
        );

        for len in [0, 1, 31, 4096, 5000] {
            accel::xor(
                &mut into[..len],
                &[&from[..len], &vec![0xF0; len], &plain[..len]],
            )
            .unwrap();
            assert_eq!(into[..len], vec![0xF0; len]);
        }
        assert_mentions(accel::xor(&mut into, &[&from]).unwrap_err(), &["2 to 32"]);
        assert_mentions(
            accel::copy(into.bufs_mut(), b"short".into()).unwrap_err(),
            &["5000 and 5"],
        );
    });
}

#[test]
fn compression_round_trips_and_refuses_what_would_hang() {
    run_spdk(|| {
        for len in [0, 1, 100, 300_000] {
            let (data, mut packed, mut unpacked) = (text(len), vec![0; len + 1000], vec![0; len]);
            let size = accel::compress(&mut packed, &data).unwrap();
            assert!(len < 1000 || size < len / 2);
            assert_eq!(
                (
                    accel::decompress(&mut unpacked, &packed[..size]).unwrap(),
                    &unpacked
                ),
                (len, &data)
            );
            let kind = |into: &mut [u8], from| accel::decompress(into, from).unwrap_err().kind();
            assert_eq!(
                kind(&mut vec![0; len + 9], &packed[..size - 1]),
                ErrorKind::Corrupted
            );
            assert_eq!(kind(&mut unpacked, &[0xFF; 9]), ErrorKind::Corrupted);
            if len > 0 {
                assert_eq!(
                    kind(&mut unpacked[1..], &packed[..size]),
                    ErrorKind::NoSpace
                );
            }
            // Every size of buffer around the end either holds the whole stream or is refused.
            for room in size.saturating_sub(20)..size + 20 {
                let mut tight = vec![0; room];
                match accel::compress(&mut tight, &data) {
                    Ok(size) => assert_eq!(
                        accel::decompress(&mut unpacked, &tight[..size]).unwrap(),
                        len
                    ),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::NoSpace),
                }
            }
        }
    });
}

#[test]
fn xts_gives_the_standards_answer_for_any_segments() {
    run_spdk(|| {
        // IEEE 1619's fourth vector, whose tweak is zero.
        let halves = [
            0x27182818284590452353602874713526u128,
            0x31415926535897932384626433832795,
        ]
        .map(u128::to_be_bytes);
        let key = XtsKey::new(&halves[0], &halves[1]).unwrap();
        let plain = Vec::from_iter((0..1024).map(|index| index as u8));
        let (mut sealed, mut again, mut opened) = (vec![0; 1024], vec![0; 1024], vec![0; 512]);
        key.encrypt((&mut sealed).into(), (&plain).into(), 0, 512)
            .unwrap();
        assert_eq!(
            sealed[..16],
            0x27a7479befa1d476489f308cd4cfa6e2u128.to_be_bytes()
        );
        assert_ne!(sealed[..512], sealed[512..]);

        let pooled = IoBuf::from(&plain[..]);
        let pieces = Vec::from_iter(pooled.chunks(96).map(IoSlice::new));
        key.encrypt((&mut again).into(), (&pieces).into(), 0, 512)
            .unwrap();
        key.decrypt((&mut opened).into(), sealed[512..].into(), 1, 512)
            .unwrap();
        assert_eq!((&again, &opened[..]), (&sealed, &plain[512..]));

        assert_mentions(
            key.encrypt((&mut again).into(), (&plain).into(), 0, 1000)
                .unwrap_err(),
            &["whole units"],
        );
        for tweak_key in [&halves[0][..], b"short", b""] {
            assert_mentions(
                XtsKey::new(&halves[0], tweak_key).unwrap_err(),
                &["two different halves"],
            );
        }
        assert_eq!(rpc("accel_crypto_keys_get", json!({})), json!([]));
    });
}

#[test]
fn calls_are_refused_until_the_framework_has_started() {
    static OUTCOME: IVar<Result<u32, ErrorKind>> = IVar::new();
    let crc = || accel::crc32c(b"123456789".into(), 0).map_err(|error| error.kind());
    let insist = move || loop {
        match crc() {
            Err(ErrorKind::Offline) => rmi::yield_now(),
            outcome => break OUTCOME.write(outcome),
        }
    };
    rmi_testkit::alone(|| {
        // A scheduler is made before the subsystems start.
        let make = move |()| {
            assert_eq!(crc(), Err(ErrorKind::Offline));
            drop(rmi::spawn_on(1, insist));
            Ok(Static)
        };
        let file = config_file(json!([{ "subsystem": "scheduler", "config": [
            { "method": "framework_set_scheduler", "params": { "name": "early" } },
        ] }]));
        let builder = spdk_builder().scheduler("early", make);
        let spdk = builder.config_file(file.path()).start().unwrap();
        assert_eq!(*OUTCOME.read(), Ok(0xE306_9283));
        spdk.shutdown(LONG).unwrap();
    });
}
