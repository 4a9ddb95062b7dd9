//! What SPDK's vhost target needs from us. It gives bdevs a guest's own memory, which can change at any
//! time, and a device in Rust must not see that.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind::NotFound};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rmi_block::block::{BlockDevice, Result, WriteOptions};
use rmi_io::IoBuf;
use rmi_io::raw::VolatileBufs;
use rmi_runtime::raw::waiting::spend;
use serde_json::{Value, json};

use crate::rpc::{self, Call, Fault, Reply};
use crate::{Error, sys};

/// A request may have come through other bdevs, so there is no telling whose memory it has.
static MAY_HAVE_GUESTS: AtomicBool = AtomicBool::new(false);

#[inline]
pub(crate) fn may_have_guests() -> bool {
    MAY_HAVE_GUESTS.load(Relaxed)
}

/// Chooses the folder of the sockets. Call it before SPDK starts.
pub(crate) fn keep_sockets_in(folder: &Path) -> std::result::Result<(), Error> {
    let set = || {
        if !sys::HAS_VHOST {
            return Err(io::Error::other("this SPDK was built without vhost"));
        }
        // The dot makes a file fail too.
        let path = CString::new(
            fs::canonicalize(folder.join("."))?
                .into_os_string()
                .into_vec(),
        )?;
        // SAFETY: SPDK copies the string, and nothing reads its copy before the start.
        match unsafe { sys::spdk_vhost_set_socket_path(path.as_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::other("its path is too long")),
        }
    };
    set().map_err(|cause| {
        Error::start(
            "use the folder for vhost sockets",
            format!("{}: {cause}", folder.display()),
        )
    })
}

/// The hook of the RPC methods that make a vhost socket. Parks.
pub(crate) fn admit_guests(call: Call) -> Reply {
    MAY_HAVE_GUESTS.store(true, SeqCst);
    let name = json!({ "name": call.params["ctrlr"] });
    let reply = call.proceed()?;
    let controllers: Value = rpc::call("vhost_get_controllers", &name)?;
    let socket = controllers[0]["socket"].as_str().unwrap_or_default();
    // A SCSI controller may make its socket later.
    match fs::set_permissions(socket, Permissions::from_mode(0o600)) {
        Err(error) if error.kind() != NotFound => Err(Fault::new(
            -libc::EIO,
            format!("could not make the socket {socket} private: {error}"),
        )),
        _ => Ok(reply),
    }
}

/// Calls `each` with the start of every piece of a request, and a buffer of its length. The guest chooses how long
/// a request is, so none is held whole. Returns the number of pieces.
fn in_pieces(
    device: &dyn BlockDevice,
    len: usize,
    mut each: impl FnMut(usize, &mut IoBuf) -> Result<()>,
) -> Result<usize> {
    let step = (256usize << 10).next_multiple_of(device.info().block_size as usize);
    let mut buffer = IoBuf::try_unzeroed(len.min(step))?;
    for start in (0..len).step_by(step) {
        buffer.truncate(step.min(len - start));
        each(start, &mut buffer)?;
        spend(1 + (buffer.len() >> 14) as u32);
    }
    Ok(len.div_ceil(step))
}

#[cold]
pub(super) fn read(
    device: &dyn BlockDevice,
    offset: u64,
    len: usize,
    into: VolatileBufs<'_>,
) -> Result<()> {
    let read_piece = |start: usize, buffer: &mut IoBuf| {
        buffer.fill(0);
        device.read(offset + start as u64, buffer.bufs_mut())?;
        into.store(start, buffer);
        Ok(())
    };
    in_pieces(device, len, read_piece).map(drop)
}

#[cold]
pub(super) fn write(
    device: &dyn BlockDevice,
    offset: u64,
    len: usize,
    from: VolatileBufs<'_>,
    options: WriteOptions,
) -> Result<()> {
    let pieces = in_pieces(device, len, |start, buffer| {
        from.load(start, buffer);
        let is_whole = buffer.len() == len;
        device.write(
            offset + start as u64,
            buffer.bufs(),
            options.with_fua(options.fua && is_whole),
        )
    })?;
    if options.fua && pieces > 1 {
        device.flush()
    } else {
        Ok(())
    }
}
