//! A disk with a GUID partition table. The usual tools make one only for blocks of 512 bytes.

use crate::BLOCK;

/// 6527994e-2c5a-4eec-9613-8f5944074e8b, the type of partition that SPDK makes a bdev of.
const SPDK: [u8; 16] = *b"\x4e\x99\x27\x65\x5a\x2c\xec\x4e\x96\x13\x8f\x59\x44\x07\x4e\x8b";

fn crc32(bytes: &[u8]) -> [u8; 4] {
    let step = |crc: u32, _| crc >> 1 ^ ((crc & 1) * 0xEDB8_8320);
    let add = |crc, &byte| (0..8).fold(crc ^ u32::from(byte), step);
    (!bytes.iter().fold(!0, add)).to_le_bytes()
}

/// It has one partition, and no second copy of the table.
pub fn disk(blocks: u64) -> Vec<u8> {
    let mut disk = vec![0; blocks as usize * BLOCK];
    let (first, last) = (8u64.to_le_bytes(), (blocks - 8).to_le_bytes());
    let entry = [&SPDK[..], &[1; 16], &first, &last, &[0; 80]].concat();
    let mut header = [
        &b"EFI PART\0\0\x01\0\x5c\0\0\0"[..],
        &[0; 8],
        &1u64.to_le_bytes(),
        &(blocks - 1).to_le_bytes(),
        &first,
        &last,
        &[2; 16],
        &2u64.to_le_bytes(),
        &1u32.to_le_bytes(),
        &128u32.to_le_bytes(),
        &crc32(&entry),
    ]
    .concat();
    let sum = crc32(&header);
    header[16..20].copy_from_slice(&sum);
    let protective = b"\xEE\0\0\0\x01\0\0\0\xFF\xFF\xFF\xFF";
    for (at, bytes) in [
        (450, &protective[..]),
        (510, b"\x55\xAA"),
        (BLOCK, &header),
        (2 * BLOCK, &entry),
    ] {
        disk[at..][..bytes.len()].copy_from_slice(bytes);
    }
    disk
}
