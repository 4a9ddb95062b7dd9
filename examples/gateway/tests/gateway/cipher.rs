//! The layer, its header and its key files, without a cluster.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use aes::cipher::{BlockCipher, BlockDecrypt, BlockEncrypt, KeyInit};
use aes::{Aes128, Aes256};
use rmi::block::{BlockDevice, DeviceId, MemoryDevice, conformance};
use rmi::spdk::accel::XtsKey;
use rmi_gateway::{DATA_START, Encrypted, Header, HostSecret, RawImage, SECTOR, Secret};
use rmi_testkit::process::{Sandbox, assert_mentions};
use xts_mode::Xts128;

use crate::rig::*;

/// IEEE 1619's keys are the digits of e and of pi. Its 128-bit keys are the first halves.
const E: &str = "2718281828459045235360287471352662497757247093699959574966967627";
const PI: &str = "3141592653589793238462643383279502884197169399375105820974944592";

fn image() -> Arc<MemoryDevice> {
    Arc::new(MemoryDevice::new(DATA_START + (4 << 20), 512).unwrap())
}

/// Memory as an image that has one user.
struct Raw<'a>(&'a Arc<MemoryDevice>);

impl RawImage for Raw<'_> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.info().size)
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        into.copy_from_slice(&read(self.0, offset, into.len()));
        Ok(())
    }

    fn allocated(&self, within: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        Ok(vec![within])
    }

    fn write_first_if_blank(&self, sector: &[u8; SECTOR]) -> io::Result<bool> {
        let is_blank = read(self.0, 0, SECTOR) == [0; SECTOR];
        Ok(is_blank.then(|| write(self.0, 0, sector)).is_some())
    }
}

fn secret(place: &Sandbox, file: &str) -> anyhow::Result<Secret> {
    spdk().block_on(|| Secret::read(&place.path(file)))
}

/// An independent AES-XTS, for the data unit `number`.
fn reference(key: &[u8], number: u128, plain: &[u8]) -> Vec<u8> {
    fn with<C: KeyInit + BlockCipher + BlockEncrypt + BlockDecrypt>(
        key: &[u8],
        number: u128,
        bytes: &mut [u8],
    ) {
        let (data, tweak) = key.split_at(key.len() / 2);
        let xts = Xts128::new(
            C::new_from_slice(data).unwrap(),
            C::new_from_slice(tweak).unwrap(),
        );
        xts.encrypt_sector(bytes, number.to_le_bytes());
    }
    let mut bytes = plain.to_vec();
    (if key.len() == 32 {
        with::<Aes128>
    } else {
        with::<Aes256>
    })(key, number, &mut bytes);
    bytes
}

#[test]
fn the_image_holds_what_ieee_1619_says() {
    let _place = place(60);
    let plain = Vec::from_iter((0..512).map(|index| index as u8));
    let key_of = |digits: usize| hex::decode([&E[..digits], &PI[..digits]].concat()).unwrap();
    let ends = |bytes: &[u8]| [hex::encode(&bytes[..16]), hex::encode(&bytes[496..])];
    // Vectors 4, 5 and 10 vouch for the reference. SPDK can give only the first of their numbers.
    let fourth = reference(&key_of(32), 0, &plain);
    assert_eq!(
        ends(&fourth),
        [
            "27a7479befa1d476489f308cd4cfa6e2",
            "0a282df920147beabe421ee5319d0568"
        ]
    );
    let fifth = reference(&key_of(32), 1, &fourth);
    assert_eq!(
        ends(&fifth),
        [
            "264d3ca8512194fec312c8c9891f279f",
            "fd2a89ccb45e001a03a867b187f225dd"
        ]
    );
    let tenth = reference(&key_of(64), 0xff, &plain);
    assert_eq!(
        ends(&tenth),
        [
            "1c3b3a102f770386e4836c99e370cf9b",
            "c4f36ffda9fcea70b9c6e693e148c151"
        ]
    );

    spdk().block_on(|| {
        for key in [key_of(32), key_of(64)] {
            let (image, header) = (
                image(),
                Header {
                    id: DeviceId::random(),
                    block_size: 512,
                },
            );
            let (data, tweak) = key.split_at(key.len() / 2);
            let volume = Encrypted::new(
                Arc::clone(&image),
                &header,
                XtsKey::new(data, tweak).unwrap(),
            );
            write(&volume, 0, &plain.repeat(300));
            let sealed = read(&image, DATA_START, 512 * 300);
            assert!(key.len() == 64 || sealed[..512] == fourth);
            for (block, sealed) in (0..).zip(sealed.chunks(512)) {
                assert!(
                    sealed == reference(&key, block << 64, &plain),
                    "block {block}"
                );
            }
        }
    });
}

#[test]
fn the_layer_keeps_the_contract_of_a_device_and_starts_as_zeroes() {
    let place = place(60);
    let secret = secret(&place, "key").unwrap();
    spdk().block_on(|| {
        for block_size in [512, 4096] {
            let image = image();
            let header = Header::write(&Raw(&image), &secret, block_size).unwrap();
            let stored = read(&image, 0, 4096);
            assert_eq!(stored[8..12], [1, 0, 0, 0], "it is still format 1");
            assert_eq!(
                stored[4092..],
                crc32c::crc32c(&stored[..4092]).to_le_bytes()
            );
            let volume =
                Encrypted::new(Arc::clone(&image), &header, secret.key(header.id).unwrap());
            write(&volume, 4096, &[1; 4096]);
            assert_eq!(
                read(&volume, 0, 3 * 4096),
                [[0; 4096], [1; 4096], [0; 4096]].concat()
            );
            conformance::check(&volume).assert_passed();
            assert_eq!(Header::read(&image, &secret).unwrap().id, header.id);
        }
    });
}

/// Format 1, byte by byte, as `docs/gateway.md` gives it. Every later release must open this.
fn image_of_format_1(change: impl FnOnce(&mut [u8])) -> Arc<MemoryDevice> {
    let (image, id, mut fingerprint, mut key) = (image(), [0xab; 16], [0; 32], [0; 64]);
    let source = hkdf::Hkdf::<sha2::Sha256>::new(Some(&id), &hex::decode(KEY).unwrap());
    source
        .expand(b"rmi gateway fingerprint", &mut fingerprint)
        .unwrap();
    source.expand(b"rmi gateway key", &mut key).unwrap();
    let mut header = [
        &b"RMIGATEW\x01\0\0\0\0\x10\0\0"[..],
        &id,
        &fingerprint,
        &[0; 4028],
    ]
    .concat();
    change(&mut header);
    header.extend(crc32c::crc32c(&header).to_le_bytes());
    write(&image, 0, &header);
    write(
        &image,
        DATA_START + 3 * 4096,
        &reference(&key, 3 << 64, &[7; 4096]),
    );
    image
}

#[test]
fn an_image_of_format_1_opens_and_a_wrong_damaged_or_newer_one_is_refused() {
    let place = place(60);
    let (secret, wrong) = (
        secret(&place, "key").unwrap(),
        secret(&place, "other-key").unwrap(),
    );
    spdk().block_on(|| {
        let good = image_of_format_1(|_| ());
        let header = Header::read(&good, &secret).unwrap();
        let volume = Encrypted::new(Arc::clone(&good), &header, secret.key(header.id).unwrap());
        assert_eq!(read(&volume, 3 * 4096, 4096), [7; 4096]);

        let (damaged, used) = (image_of_format_1(|_| ()), image());
        write(&damaged, 512, &[1; 512]);
        write(&used, 64 << 10, &[1; 512]);
        let headless = image_of_format_1(|_| ());
        write(&headless, 0, &[0; 4096]);
        for (result, cause) in [
            (Header::read(&good, &wrong), "key is wrong"),
            (Header::read(&damaged, &secret), "damaged"),
            (
                Header::read(&image_of_format_1(|header| header[13] = 0), &secret),
                "damaged",
            ),
            (
                Header::read(&image_of_format_1(|header| header[8] = 2), &secret),
                "format 2",
            ),
            (Header::read(&image(), &secret), "no gateway's header"),
            (Header::write(&Raw(&good), &wrong, 4096), "a volume already"),
            (Header::write(&Raw(&used), &secret, 4096), "other data"),
            (Header::write(&Raw(&headless), &secret, 4096), "other data"),
            (Header::write(&Raw(&image()), &secret, 1024), "512 or 4096"),
        ] {
            assert_mentions(&result.unwrap_err().to_string(), &[cause]);
        }
        assert_eq!(Header::read(&good, &secret).unwrap().id, header.id);
    });
}

#[test]
fn a_key_file_is_private_hexadecimal_text_that_no_error_quotes() {
    let place = place(60);
    let (image, (front, back)) = (image_of_format_1(|_| ()), KEY.split_at(32));
    place.run(&format!(
        "umask 077; printf '\\357\\273\\277{front}\\r\\n{}\\r\\n' >windows
         echo {front} >short; echo {KEY}z >odd; echo {KEY}zz >letters; : >empty; mkfifo pipe
         cp key shared; chmod 640 shared",
        back.to_uppercase()
    ));
    Header::read(&image, &secret(&place, "windows").unwrap()).unwrap();
    let causes = [
        ("shared", "chmod 600"),
        ("pipe", "regular file"),
        ("absent", "No such file"),
    ];
    for (file, cause) in ["short", "odd", "letters", "empty"]
        .map(|file| (file, "hexadecimal"))
        .into_iter()
        .chain(causes)
    {
        let message = format!("{:#}", secret(&place, file).err().unwrap());
        assert!(
            message.contains(cause) && !message.contains(front),
            "{message}"
        );
    }
    let mistaken = spdk()
        .block_on(|| Secret::read(KEY.as_ref()))
        .err()
        .unwrap();
    assert!(!format!("{mistaken:#}").contains(front));
}

#[test]
fn a_hosts_secret_is_private_and_whole_and_no_error_quotes_it() {
    let (place, [plain, hashed]) = (place(60), SECRETS);
    let (front, back) = plain.split_at(20);
    place.run(&format!(
        "umask 077; printf %s {plain} >bare; printf '\\357\\273\\277{hashed}\\r\\n\\r\\n' >windows
         echo {front}AAAA{} >changed; echo {front}: >short; echo {front} >cut; cat bare bare >two
         cp bare shared; chmod 604 shared",
        &back[4..]
    ));
    let read = |file| spdk().block_on(|| HostSecret::read(&place.path(file)));
    assert!(read("bare").is_ok() && read("windows").is_ok());
    for (file, cause) in [
        ("changed", "damaged"),
        ("short", "damaged"),
        ("cut", "gen-dhchap-key"),
        ("two", "one secret"),
        ("key", "gen-dhchap-key"),
        ("shared", "chmod 600"),
    ] {
        let message = format!("{:#}", read(file).err().unwrap());
        assert!(
            message.contains(cause) && !message.contains(&front[10..]),
            "{message}"
        );
    }
}
