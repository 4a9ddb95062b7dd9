//! An OS thread that takes a listener's clients, for what must answer while the reactors are stuck.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rmi_runtime::Handle;
use rmi_runtime::raw::hosting::spawn_unpinned;
use rustix::event::{PollFd, PollFlags, poll};

/// Dropping it ends the thread.
#[derive(Debug)]
pub(crate) struct Acceptor(UnixStream);

impl Acceptor {
    /// Calls `accept` whenever `listener`, which does not block, may have a client.
    pub(crate) fn start<L: AsFd + Send + 'static>(
        runtime: &Handle,
        name: &str,
        listener: L,
        accept: impl Fn(&L) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let (stop, stopped) = UnixStream::pair()?;
        spawn_unpinned(runtime, name, move || {
            loop {
                let mut watched = [
                    PollFd::new(&stopped, PollFlags::IN),
                    PollFd::new(&listener, PollFlags::IN),
                ];
                if poll(&mut watched, None).is_ok() && !watched[0].revents().is_empty() {
                    return;
                } else if accept(&listener).is_err() {
                    // As when the process has no descriptor left.
                    std::thread::sleep(Duration::from_millis(50));
                }
            }
        })?;
        Ok(Self(stop))
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        drop(self.0.shutdown(std::net::Shutdown::Both));
    }
}
