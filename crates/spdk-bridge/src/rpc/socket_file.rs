//! The RPC socket's place in the file system. Whoever can connect to it can read and write every
//! disk, so it is its owner's alone from the first moment, whatever the umask.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::SocketAddr;
use std::path::{self, Path, PathBuf};

/// The lock that SPDK's own programs take for a socket's path.
struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    fn take(socket: &Path) -> io::Result<Self> {
        let mut path = socket.to_owned();
        path.as_mut_os_string().push(".lock");
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let file = options.custom_flags(libc::O_NOFOLLOW).open(&path);
        let file = file.map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", path.display()))
        })?;
        match file.try_lock() {
            Ok(()) => Ok(Self { path, _file: file }),
            Err(TryLockError::WouldBlock) => Err(io::Error::other(
                "it is in use by another process; choose another path",
            )),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.path));
    }
}

/// Dropping it removes the socket.
pub(super) struct SocketFile {
    path: PathBuf,
    _lock: Lock,
}

impl SocketFile {
    /// `bind` listens on the path that it is given, where nobody else can reach the socket until its
    /// mode has been set and it has been moved to `path`.
    pub(super) fn create<T>(
        path: &Path,
        bind: impl FnOnce(&str) -> io::Result<T>,
    ) -> io::Result<(Self, T)> {
        // Clients could not name a path that is too long.
        SocketAddr::from_pathname(path)?;
        let path = path::absolute(path)?;
        if fs::symlink_metadata(&path).is_ok_and(|found| !found.file_type().is_socket()) {
            return Err(io::Error::other(
                "a file that is not a socket is there; choose another path",
            ));
        }
        let lock = Lock::take(&path)?;
        let folder = tempfile::Builder::new()
            .prefix(".rmi")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(path.parent().unwrap_or(&path))?;
        // The folder's own path may be too long for a socket's address.
        let handle = File::open(folder.path())?;
        let hidden = format!("/proc/self/fd/{}/rpc", handle.as_raw_fd());
        let server = bind(&hidden)?;
        // systemd's cleaning of /var/tmp spares a socket that is listed under its path, which this
        // one is not, or that has the sticky bit.
        fs::set_permissions(&hidden, Permissions::from_mode(0o1600))?;
        fs::rename(&hidden, &path)?;
        Ok((Self { path, _lock: lock }, server))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.path));
    }
}
