//! Recognising files that hold a disk in some format, and so are not the disk's own bytes.

/// Every signature lies within this many bytes of the file's start or end.
pub(super) const SPAN: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Head,
    Tail,
}

/// What a file is, and how to get a raw disk from it.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub(super) name: &'static str,
    pub(super) remedy: &'static str,
}

const fn image(name: &'static str) -> Format {
    let remedy = "convert it with `qemu-img convert -O raw`";
    Format { name, remedy }
}

const fn packed(name: &'static str) -> Format {
    let remedy = "unpack it";
    Format { name, remedy }
}

const MIRROR: Format = Format {
    name: "one copy of a mirrored volume",
    remedy: "serve it with `mirror`",
};

const ARRAY: Format = Format {
    name: "one disk of an array",
    remedy: "serve it with `array`",
};

/// Each with its offset. File systems, partition tables and LUKS are what raw disks hold, so they
/// do not belong here.
const HEADERS: &[(usize, &[u8], Format)] = &[
    (0, b"QFI\xfb\0\0\0\x01", image("a qcow image")),
    (0, b"QFI\xfb", image("a qcow2 image")),
    (0, b"QED\0", image("a QED image")),
    (0, b"KDMV", image("a VMDK image")),
    (0, b"COWD", image("a VMDK image")),
    (0, b"\xbe\xba\xfe\xca\0\0\0\0", image("a VMDK image")),
    (0, b"# Disk DescriptorFile", image("a VMDK descriptor")),
    (64, b"\x7f\x10\xda\xbe", image("a VDI image")),
    (0, b"conectix", image("a VHD image")),
    (0, b"vhdxfile", image("a VHDX image")),
    (0, b"WithoutFreeSpace", image("a Parallels image")),
    (0, b"WithouFreSpacExt", image("a Parallels image")),
    (0, b"Bochs Virtual HD Image", image("a Bochs image")),
    (0, b"#!/bin/sh\n#V2.0 Format", image("a cloop image")),
    (0, b"sprs\0\0\0", packed("an Apple sparse image")),
    (0, b"\x3a\xff\x26\xed", packed("an Android sparse image")),
    (0, b"EVF\t\r\n\xff\0", packed("an EWF image")),
    (0, b"MSWIM\0\0\0", packed("a WIM image")),
    (0, b"VMA\0\0\0\0\x01", packed("a VMA archive")),
    (257, b"ustar", packed("a tar or OVA archive")),
    (0, b"PK\x03\x04", packed("a zip archive")),
    (0, b"7z\xbc\xaf\x27\x1c", packed("a 7z archive")),
    (0, b"Rar!\x1a\x07", packed("a RAR archive")),
    (0, b"\x1f\x8b\x08", packed("compressed with gzip")),
    (4, b"1AY&SY", packed("compressed with bzip2")),
    (0, b"\xfd7zXZ\0", packed("compressed with xz")),
    (0, b"\x28\xb5\x2f\xfd", packed("compressed with zstd")),
    (0, b"\x04\x22\x4d\x18", packed("compressed with lz4")),
    (0, b"\x89LZO\0\r\n\x1a\n", packed("compressed with lzop")),
    (0, b"LZIP\x01", packed("compressed with lzip")),
    (0, b"RMIMIROR", MIRROR),
    (0, b"RMIARRAY", ARRAY),
];

const FOOTERS: &[(usize, &[u8], Format)] = &[
    (0, b"conectix", image("a VHD image")),
    // The earliest had a footer of 511 bytes.
    (1, b"conectix", image("a VHD image")),
    (0, b"koly\0\0\0\x04", image("a DMG image")),
];

/// `bytes` are the file's first or last [`SPAN`], or all of a shorter file.
pub(super) fn recognise(end: End, bytes: &[u8]) -> Option<Format> {
    let signatures = match end {
        End::Head => HEADERS,
        End::Tail => FOOTERS,
    };
    let is_at = |at: usize, magic| bytes.get(at..).is_some_and(|rest| rest.starts_with(magic));
    let found = signatures.iter().find(|(at, magic, _)| is_at(*at, magic));
    found.map(|&(_, _, format)| format)
}
