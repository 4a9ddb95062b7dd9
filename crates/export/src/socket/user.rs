//! A user of this machine, by name or by number.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::str::FromStr;
use std::{io, ptr};

use rmi_io::raw::off_reactor;

/// A user for [`ServerBuilder::allow_user`](crate::nbd::ServerBuilder::allow_user). It is made from a
/// uid, or parsed from a uid or a name. Parsing a name parks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User(u32);

impl From<u32> for User {
    fn from(uid: u32) -> Self {
        Self(uid)
    }
}

impl From<User> for u32 {
    fn from(user: User) -> Self {
        user.0
    }
}

impl FromStr for User {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let uid = match text.parse() {
            Ok(uid) => Some(uid),
            Err(_) => off_reactor(|| uid_of(text))?,
        };
        uid.map(Self).ok_or_else(|| {
            let message = format!("there is no user `{text}`; write a user's name or uid");
            io::Error::new(io::ErrorKind::InvalidInput, message)
        })
    }
}

fn uid_of(name: &str) -> io::Result<Option<u32>> {
    let name = CString::new(name)?;
    let (mut entry, mut strings) = (MaybeUninit::uninit(), vec![0; 64 << 10]);
    let mut found = ptr::null_mut();
    // SAFETY: the name ends in a NUL, and the call writes only to `entry`, to `found`, and to as
    // much of `strings` as it is told of.
    let status = unsafe {
        libc::getpwnam_r(
            name.as_ptr(),
            entry.as_mut_ptr(),
            strings.as_mut_ptr(),
            strings.len(),
            &mut found,
        )
    };
    match status {
        // SAFETY: after a success `found` is null, or points to `entry`, which has been filled in.
        0 => Ok(unsafe { found.as_ref() }.map(|entry| entry.pw_uid)),
        error => Err(io::Error::from_raw_os_error(error)),
    }
}
