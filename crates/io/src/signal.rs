//! Waiting for signals.
//!
//! ```no_run
//! # use rmi_io::signal;
//! use signal::{Signal, Signals};
//!
//! let signals = Signals::new([Signal::Interrupt, Signal::Terminate])?;
//! // Start the service here, so that a signal that comes meanwhile is kept.
//! let signal = signals.wait()?;
//! println!("stopping on {signal}");
//! # Ok::<(), std::io::Error>(())
//! ```
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, mem, ptr};

use libc::c_int;
use signal_hook::{SigId, flag, low_level};

use crate::readiness::Source;

/// A signal that can be waited for. It displays as its usual name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Signal {
    /// `SIGINT`, as from Ctrl-C.
    Interrupt,
    /// `SIGTERM`, as from `kill` or a service manager.
    Terminate,
    /// `SIGHUP`.
    Hangup,
}

impl Signal {
    /// Whether the process ignores the signal, as it does `Hangup` under `nohup`. [`Signals`]
    /// catches it all the same. Never parks.
    pub fn is_ignored(self) -> bool {
        handler_of(self.number()) == libc::SIG_IGN
    }

    fn number(self) -> c_int {
        match self {
            Self::Interrupt => libc::SIGINT,
            Self::Terminate => libc::SIGTERM,
            Self::Hangup => libc::SIGHUP,
        }
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(low_level::signal_name(self.number()).unwrap_or("a signal"))
    }
}

/// Catches some signals, and keeps them until they are waited for.
///
/// Every `Signals` gets its own copy of a signal. One that comes twice before a wait counts once.
/// When the last `Signals` for a signal is dropped, that signal ends the process again, if it did
/// before.
///
/// ```
/// # use rmi_io::signal::{Signal, Signals};
/// let signals = Signals::new([Signal::Hangup])?;
/// # signal_hook::low_level::raise(libc::SIGHUP)?;
/// if signals.wait_timeout(std::time::Duration::from_secs(60))? == Some(Signal::Hangup) {
///     println!("reading the settings again");
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Signals {
    watches: Vec<Watch>,
    /// A handler sets its watch's flag, and then writes a byte to this.
    bell: Source<UnixStream>,
}

struct Watch {
    signal: Signal,
    is_pending: Arc<AtomicBool>,
    actions: Vec<SigId>,
}

impl Signals {
    /// Starts catching `signals`. Never parks.
    pub fn new(signals: impl IntoIterator<Item = Signal>) -> io::Result<Self> {
        let (bell, ringer) = UnixStream::pair()?;
        let mut watches: Vec<Watch> = Vec::new();
        for signal in signals {
            if watches.iter().all(|watch| watch.signal != signal) {
                watches.push(Watch::new(signal, ringer.try_clone()?)?);
            }
        }
        if watches.is_empty() {
            let message = "no signals were given; name at least one to wait for";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let bell = Source::new(bell)?;
        Ok(Self { watches, bell })
    }

    /// Parks until one of the signals has come. It works on OS threads too.
    ///
    /// # Errors
    /// If the caller's token is cancelled.
    #[track_caller]
    pub fn wait(&self) -> io::Result<Signal> {
        self.bell.read(&"Signals::wait", |_| self.attempt())
    }

    /// Like [`wait`](Self::wait), for at most `timeout`, after which it returns `None`.
    #[track_caller]
    pub fn wait_timeout(&self, timeout: Duration) -> io::Result<Option<Signal>> {
        match self
            .bell
            .read_within(Some(timeout), &"Signals::wait", |_| self.attempt())
        {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Takes a signal that has come. Never parks.
    pub fn try_wait(&self) -> Option<Signal> {
        let mut watches = self.watches.iter();
        let pending = watches.find(|watch| watch.is_pending.swap(false, SeqCst))?;
        Some(pending.signal)
    }

    /// Takes one byte at a time, so that another waiter is still woken for another signal.
    fn attempt(&self) -> io::Result<Signal> {
        loop {
            let rung = (&self.bell.io).read_exact(&mut [0]);
            match self.try_wait() {
                Some(signal) => return Ok(signal),
                None => rung?,
            }
        }
    }
}

impl Watch {
    fn new(signal: Signal, ringer: UnixStream) -> io::Result<Self> {
        let number = signal.number();
        count_watches(number, 1)?;
        let (is_pending, actions) = (Arc::default(), Vec::new());
        let mut watch = Self {
            signal,
            is_pending,
            actions,
        };
        let is_pending = Arc::clone(&watch.is_pending);
        watch.actions.push(flag::register(number, is_pending)?);
        watch
            .actions
            .push(low_level::pipe::register(number, ringer)?);
        Ok(watch)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // Only the first watch can fail to be counted.
        let _ = count_watches(self.signal.number(), -1);
        for &action in &self.actions {
            low_level::unregister(action);
        }
    }
}

/// A handler stays installed for good, so it takes the default action while there is no watch.
fn count_watches(number: c_int, change: isize) -> io::Result<()> {
    static WATCHES: Mutex<BTreeMap<c_int, (isize, Arc<AtomicBool>)>> = Mutex::new(BTreeMap::new());
    let mut watches = WATCHES.lock().unwrap_or_else(PoisonError::into_inner);
    let (count, is_unwatched) = watches.entry(number).or_default();
    if handler_of(number) == libc::SIG_DFL {
        flag::register_conditional_default(number, Arc::clone(is_unwatched))?;
    }
    *count += change;
    is_unwatched.store(*count == 0, SeqCst);
    Ok(())
}

fn handler_of(number: c_int) -> libc::sighandler_t {
    // SAFETY: all-zero is a valid `sigaction`, and without a new action the call changes nothing.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(number, ptr::null(), &mut action);
        action.sa_sigaction
    }
}

impl fmt::Debug for Signals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let signals = self.watches.iter().map(|watch| watch.signal);
        f.debug_set().entries(signals).finish()
    }
}
