//! SPDK's blobstore, whose calls all take callbacks, as blocking code through `spdk::call`.
#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{c_int, c_void};
use std::time::Duration;
use std::{io, ptr};

use rmi::io::IoBuf;
use rmi::spdk::{self, Done, Spdk, sys};

/// Makes one call, whose closure gets the argument for one of the callbacks below.
fn wait(start: impl FnOnce(*mut c_void)) -> Result<usize, Box<dyn Error + Send + Sync>> {
    match spdk::call_here(|done: Done<(usize, c_int)>| start(done.into_raw()))? {
        (value, 0) => Ok(value),
        (_, status) => Err(io::Error::from_raw_os_error(-status).into()),
    }
}

unsafe extern "C" fn with_id(done: *mut c_void, id: u64, status: c_int) {
    // SAFETY: `wait` made the argument, and SPDK calls back once.
    unsafe { Done::from_raw(done) }.finish((id as usize, status));
}

unsafe extern "C" fn with_handle<T>(done: *mut c_void, handle: *mut T, status: c_int) {
    // SAFETY: SPDK passes the argument that `wait` made, once.
    unsafe { with_id(done, handle.expose_provenance() as u64, status) };
}

unsafe extern "C" fn plain(done: *mut c_void, status: c_int) {
    // SAFETY: SPDK passes the argument that `wait` made, once.
    unsafe { with_id(done, 0, status) };
}

extern "C" fn ignore_event(_: sys::spdk_bdev_event_type, _: *mut sys::spdk_bdev, _: *mut c_void) {}

fn store_and_load() -> Result<IoBuf, Box<dyn Error + Send + Sync>> {
    let disk = serde_json::json!({ "name": "disk", "num_blocks": 8192, "block_size": 4096 });
    spdk::rpc::call::<String>("bdev_malloc_create", &disk)?;
    let (mut page, mut copy) = (IoBuf::new(4096), IoBuf::new(4096));
    page[..11].copy_from_slice(b"hello, blob");

    // SAFETY: a thread stays on its reactor, so every call is on one SPDK thread. Each has finished
    // before the next begins, and before its buffer is used again.
    unsafe {
        let mut device = ptr::null_mut();
        let status = sys::spdk_bdev_create_bs_dev_ext(
            c"disk".as_ptr(),
            Some(ignore_event),
            ptr::null_mut(),
            &mut device,
        );
        assert_eq!(status, 0);
        let store =
            wait(|done| sys::spdk_bs_init(device, ptr::null_mut(), Some(with_handle), done))?;
        let store = ptr::with_exposed_provenance_mut(store);
        let id = wait(|done| sys::spdk_bs_create_blob(store, Some(with_id), done))?;
        let blob = wait(|done| sys::spdk_bs_open_blob(store, id as u64, Some(with_handle), done))?;
        let blob = ptr::with_exposed_provenance_mut(blob);
        wait(|done| sys::spdk_blob_resize(blob, 1, Some(plain), done))?;

        let channel = sys::spdk_bs_alloc_io_channel(store);
        let (from, into) = (page.as_mut_ptr().cast(), copy.as_mut_ptr().cast());
        wait(|done| sys::spdk_blob_io_write(blob, channel, from, 0, 1, Some(plain), done))?;
        wait(|done| sys::spdk_blob_io_read(blob, channel, into, 0, 1, Some(plain), done))?;
        sys::spdk_bs_free_io_channel(channel);

        wait(|done| sys::spdk_blob_close(blob, Some(plain), done))?;
        wait(|done| sys::spdk_bs_unload(store, Some(plain), done))?;
    }
    assert_eq!(copy, page);
    Ok(copy)
}

fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let spdk = Spdk::builder().pci(false).start()?;
    let page = spdk.block_on(store_and_load)?;
    println!("{}", String::from_utf8_lossy(&page[..11]));
    Ok(spdk.shutdown(Duration::from_secs(60))?)
}
