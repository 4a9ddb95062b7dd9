//! Ids, infos and errors.

use std::io;

use rmi::block::{DeviceId, Error, ErrorKind, Info};

use crate::support::*;

#[test]
fn an_id_from_a_name_never_changes() {
    let _limit = time_limit();
    let id = DeviceId::from_name("disk");
    // From Python's uuid.uuid5.
    assert_eq!(id.to_string(), "cbd438b8-df8a-5af0-966c-45cb292e45bf");
    assert_eq!(
        id.derive("part").to_string(),
        "58217a48-6f52-52ad-9188-d6b4e2c5afc6"
    );
    assert_eq!(
        id.to_string().parse::<DeviceId>().unwrap(),
        DeviceId::from_bytes(id.to_bytes())
    );
    assert_ne!(DeviceId::random(), DeviceId::random());
    assert_mentions(
        "disk".parse::<DeviceId>().unwrap_err(),
        &["`disk` is not a UUID"],
    );
}

#[test]
fn the_checks_name_what_is_wrong() {
    let _limit = time_limit();
    let info = Info::new(DeviceId::random(), 8192, 512).with_max_transfer(1024);
    assert!(info.check_write(7168, 1024).is_ok() && info.check_change(0, 8192).is_ok());
    for (outcome, kind, text) in [
        (
            info.check_read(8192, 512),
            ErrorKind::OutOfRange,
            "past the end, at 8192",
        ),
        (
            info.check_change(512, u64::MAX - 511),
            ErrorKind::OutOfRange,
            "past the end",
        ),
        (
            info.check_write(1, 512),
            ErrorKind::InvalidInput,
            "blocks of 512",
        ),
        (
            info.check_read(0, 2048),
            ErrorKind::InvalidInput,
            "limit of 1024",
        ),
        (
            info.with_read_only(true).check_change(0, 512),
            ErrorKind::ReadOnly,
            "read-only",
        ),
    ] {
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), kind);
        assert_mentions(error, &[text]);
    }
}

#[test]
fn the_kernels_errors_map_onto_nbds_and_nvmes() {
    let _limit = time_limit();
    for (errno, nbd, nvme) in [
        (libc::EIO, 5, (0, 0x06)),
        (libc::ENOSPC, 28, (0, 0x81)),
        (libc::EDQUOT, 28, (0, 0x81)),
        (libc::EFBIG, 28, (0, 0x81)),
        (libc::EROFS, 1, (0, 0x20)),
        (libc::EINVAL, 22, (0, 0x02)),
        (libc::EOPNOTSUPP, 22, (0, 0x01)),
        (libc::ENOMEM, 12, (0, 0x82)),
        (libc::ENODEV, 5, (0, 0x0B)),
        (libc::ENODATA, 5, (2, 0x81)),
    ] {
        let kind = Error::from(io::Error::from_raw_os_error(errno)).kind();
        assert_eq!(
            (kind.nbd_code(), kind.nvme_status()),
            (nbd, nvme),
            "errno {errno}"
        );
    }
}

#[test]
fn an_error_survives_a_trip_through_stds() {
    let _limit = time_limit();
    let back = Error::from(io::Error::from(Error::new(
        ErrorKind::OutOfRange,
        "too far",
    )));
    assert_eq!(
        (back.kind(), back.to_string()),
        (ErrorKind::OutOfRange, "too far".to_owned())
    );
    let missing = io::Error::from(Error::from(io::Error::from(io::ErrorKind::NotFound)));
    assert_eq!(missing.kind(), io::ErrorKind::NotFound);
    let cancelled = Error::from(rmi::Error::Cancelled);
    assert_eq!(cancelled.kind(), ErrorKind::Cancelled);
    assert!(rmi::io::is_cancellation(&cancelled.into()));
}

#[test]
fn an_error_survives_a_trip_through_serde() {
    let _limit = time_limit();
    let text = serde_json::to_string(&Error::new(ErrorKind::NoSpace, "full")).unwrap();
    assert_eq!(text, r#"["NoSpace","full"]"#);
    let back: Error = serde_json::from_str(&text).unwrap();
    assert_eq!(
        (back.kind(), &*back.to_string()),
        (ErrorKind::NoSpace, "full")
    );
}
