//! The few calls of Ceph's libraries that SPDK's RBD bdev does not pass on. All of them block.
//!
//! The library is loaded at run time, so the gateway also builds where SPDK has no RBD module.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;
use std::{io, ptr};

use libloading::Library;

use crate::header::{RawImage, SECTOR};

type Handle = *mut c_void;
type Text = *const c_char;
type OnExtent = unsafe extern "C" fn(u64, usize, c_int, *mut c_void) -> c_int;

/// `rbd_config_option_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Setting {
    name: Text,
    value: Text,
    source: c_int,
}

macro_rules! functions {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)+) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)+
            _library: Library,
        }

        fn load() -> Result<Functions, libloading::Error> {
            // SAFETY: librbd's constructors need nothing of the caller. The types are those of its
            // headers, which the `1` keeps fixed, and the library is kept with its functions.
            unsafe {
                let library = Library::new("librbd.so.1")?;
                Ok(Functions {
                    $($name: *library.get(stringify!($name).as_bytes())?,)+
                    _library: library,
                })
            }
        }
    };
}

functions! {
    rados_create(*mut Handle, Text) -> c_int;
    rados_conf_read_file(Handle, Text) -> c_int;
    rados_conf_get(Handle, Text, *mut u8, usize) -> c_int;
    rados_conf_set(Handle, Text, Text) -> c_int;
    rados_connect(Handle) -> c_int;
    rados_shutdown(Handle);
    rados_cluster_fsid(Handle, *mut u8, usize) -> c_int;
    rados_ioctx_create(Handle, Text, *mut Handle) -> c_int;
    rados_ioctx_destroy(Handle);
    rbd_open(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_close(Handle) -> c_int;
    rbd_get_features(Handle, *mut u64) -> c_int;
    rbd_get_size(Handle, *mut u64) -> c_int;
    rbd_config_image_list(Handle, *mut Setting, *mut c_int) -> c_int;
    rbd_config_image_list_cleanup(*mut Setting, c_int);
    rbd_read(Handle, u64, usize, *mut u8) -> isize;
    rbd_diff_iterate2(Handle, Text, u64, u64, u8, u8, OnExtent, *mut c_void) -> c_int;
    rbd_compare_and_write(Handle, u64, usize, *const u8, *const u8, *mut u64, c_int) -> isize;
}

static LOADED: LazyLock<Result<Functions, libloading::Error>> = LazyLock::new(load);

/// A negative result is an `errno`.
fn check(result: c_int) -> io::Result<()> {
    match result {
        ..0 => Err(io::Error::from_raw_os_error(-result)),
        _ => Ok(()),
    }
}

/// A client of a cluster, which is configured first and then connected.
pub struct Client {
    library: &'static Functions,
    raw: Handle,
}

impl Client {
    pub fn new(user: &str) -> io::Result<Self> {
        let library = LOADED.as_ref().map_err(io::Error::other)?;
        let (user, mut raw) = (CString::new(user)?, ptr::null_mut());
        // SAFETY: it copies the name, and writes one handle.
        check(unsafe { (library.rados_create)(&mut raw, user.as_ptr()) })?;
        Ok(Self { library, raw })
    }

    /// What has been [`set`](Self::set) goes over the file.
    pub fn read_configuration(&self, path: &Path) -> io::Result<()> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the client is not connected yet, and it copies the path.
        check(unsafe { (self.library.rados_conf_read_file)(self.raw, path.as_ptr()) })
    }

    /// A setting, with variables such as `$name` filled in.
    pub fn get(&self, name: &str) -> io::Result<String> {
        let (name, mut value) = (CString::new(name)?, vec![0; 8192]);
        // SAFETY: it writes no more than the length that it is given.
        check(unsafe {
            (self.library.rados_conf_get)(self.raw, name.as_ptr(), value.as_mut_ptr(), value.len())
        })?;
        let value = CStr::from_bytes_until_nul(&value).map_err(io::Error::other)?;
        Ok(value.to_string_lossy().into_owned())
    }

    pub fn set(&self, name: &str, value: &str) -> io::Result<()> {
        let (name, value) = (CString::new(name)?, CString::new(value)?);
        // SAFETY: it copies both strings.
        check(unsafe { (self.library.rados_conf_set)(self.raw, name.as_ptr(), value.as_ptr()) })
    }

    pub fn connect(self) -> io::Result<Connection> {
        // SAFETY: this takes the client, so it is connected once.
        check(unsafe { (self.library.rados_connect)(self.raw) })?;
        Ok(Connection(self))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: images borrow the connection, so they and their pools are closed.
        unsafe { (self.library.rados_shutdown)(self.raw) };
    }
}

/// A client that has reached its cluster.
pub struct Connection(Client);

impl Connection {
    /// The cluster's `fsid`, as its monitors give it.
    pub fn cluster_id(&self) -> io::Result<String> {
        let (client, mut id) = (&self.0, [0; 64]);
        // SAFETY: the client is connected, and it writes no more than the length that it is given.
        check(unsafe {
            (client.library.rados_cluster_fsid)(client.raw, id.as_mut_ptr(), id.len())
        })?;
        let id = CStr::from_bytes_until_nul(&id).map_err(io::Error::other)?;
        Ok(id.to_string_lossy().into_owned())
    }

    pub fn open(&self, pool: &str, image: &str) -> io::Result<Image<'_>> {
        let (library, pool, name) = (self.0.library, CString::new(pool)?, CString::new(image)?);
        let (mut context, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the client is connected. It copies the name, and writes one handle.
        check(unsafe { (library.rados_ioctx_create)(self.0.raw, pool.as_ptr(), &mut context) })?;
        let pool = Pool { library, context };
        // SAFETY: the pool is open, and a null snapshot means the image itself.
        check(unsafe { (library.rbd_open)(context, name.as_ptr(), &mut raw, ptr::null()) })?;
        Ok(Image {
            library,
            raw,
            _pool: pool,
            _connection: PhantomData,
        })
    }
}

struct Pool {
    library: &'static Functions,
    context: Handle,
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: its one image has been closed, or was never opened.
        unsafe { (self.library.rados_ioctx_destroy)(self.context) };
    }
}

/// An open RBD image.
pub struct Image<'a> {
    library: &'static Functions,
    raw: Handle,
    _pool: Pool,
    _connection: PhantomData<&'a Connection>,
}

impl Image<'_> {
    /// Its `RBD_FEATURE_*` bits.
    pub(crate) fn features(&self) -> io::Result<u64> {
        let mut features = 0;
        // SAFETY: the image is open, and it writes one number.
        check(unsafe { (self.library.rbd_get_features)(self.raw, &mut features) })?;
        Ok(features)
    }

    /// A setting as it holds for this image, whose own and whose pool's go over the client's.
    pub(crate) fn setting(&self, name: &str) -> io::Result<Option<String>> {
        let unset = Setting {
            name: ptr::null(),
            value: ptr::null(),
            source: 0,
        };
        let (mut settings, mut count) = (vec![unset; 1024], 1024);
        // SAFETY: it fills at most `count` entries, and sets `count` to their number. Their strings
        // are valid until the clean-up, which gets the same entries.
        unsafe {
            let list = self.library.rbd_config_image_list;
            check(list(self.raw, settings.as_mut_ptr(), &mut count))?;
            let value = settings[..count as usize]
                .iter()
                .find(|it| CStr::from_ptr(it.name).to_bytes() == name.as_bytes())
                .map(|it| CStr::from_ptr(it.value).to_string_lossy().into_owned());
            (self.library.rbd_config_image_list_cleanup)(settings.as_mut_ptr(), count);
            Ok(value)
        }
    }
}

impl RawImage for Image<'_> {
    fn size(&self) -> io::Result<u64> {
        let mut size = 0;
        // SAFETY: the image is open, and it writes one number.
        check(unsafe { (self.library.rbd_get_size)(self.raw, &mut size) })?;
        Ok(size)
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        // SAFETY: it writes no more than the length that it is given, and only until it returns.
        let len =
            unsafe { (self.library.rbd_read)(self.raw, offset, into.len(), into.as_mut_ptr()) };
        match usize::try_from(len) {
            Ok(len) if len == into.len() => Ok(()),
            Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(_) => check(len as c_int),
        }
    }

    fn allocated(&self, within: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        unsafe extern "C" fn note(offset: u64, len: usize, _: c_int, list: *mut c_void) -> c_int {
            // SAFETY: this is the vector below, and librbd calls from the thread that iterates.
            unsafe { (*list.cast::<Vec<Range<u64>>>()).push(offset..offset + len as u64) };
            0
        }
        let mut extents = Vec::<Range<u64>>::new();
        let (since_creation, with_parent, whole_objects) = (ptr::null(), 1, 0);
        // SAFETY: the vector outlives the call, which is the only one to use the callback.
        check(unsafe {
            (self.library.rbd_diff_iterate2)(
                self.raw,
                since_creation,
                within.start,
                within.end - within.start,
                with_parent,
                whole_objects,
                note,
                (&raw mut extents).cast(),
            )
        })?;
        Ok(extents)
    }

    fn write_first_if_blank(&self, sector: &[u8; SECTOR]) -> io::Result<bool> {
        let (blank, mut mismatch) = ([0; SECTOR], 0);
        let write = self.library.rbd_compare_and_write;
        // SAFETY: both buffers have the length that it is given, and it writes one number.
        let result = unsafe {
            write(
                self.raw,
                0,
                SECTOR,
                blank.as_ptr(),
                sector.as_ptr(),
                &mut mismatch,
                0,
            )
        };
        match result as c_int {
            code if code == -rustix::io::Errno::ILSEQ.raw_os_error() => Ok(false),
            code => check(code).map(|()| true),
        }
    }
}

impl Drop for Image<'_> {
    fn drop(&mut self) {
        // SAFETY: every call on it has returned, and its pool is closed only after this.
        unsafe { (self.library.rbd_close)(self.raw) };
    }
}
