//! A simulated connection, which behaves as TCP's do.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rmi_runtime::CancelToken;
use rmi_runtime::raw::hosting::reactor_key;
use rmi_runtime::raw::simulation::{self, random_below};
use rmi_runtime::raw::waiting::{Latched, Wait, now, wait_any, watched_token};

use super::lock;
use crate::deadline::{check_cancellation, check_deadline};

/// How often a thread that waits on a cut path looks again.
pub(super) const RETRY: Duration = Duration::from_millis(20);

/// What a socket can have written that the other end has not read.
const WINDOW_BYTES: usize = 256 << 10;

/// Under a limit on bandwidth, a connection sends pieces of this size or of this time, whichever is more.
/// It hands the next to its path when the last has nearly left, so that connections take turns.
const PIECE_BYTES: u64 = 1500;
const PIECE_TIME: Duration = Duration::from_micros(250);

/// One direction between two machines.
pub(super) struct Path {
    pub(super) is_cut: bool,
    pub(super) delay: RangeInclusive<Duration>,
    pub(super) bytes_per_second: Option<u64>,
    /// When the last byte so far will have left.
    busy_until: Instant,
}

impl Default for Path {
    fn default() -> Self {
        Self {
            is_cut: false,
            delay: Duration::from_micros(5)..=Duration::from_micros(50),
            bytes_per_second: None,
            busy_until: now(),
        }
    }
}

impl Path {
    /// When bytes that are sent now arrive.
    fn arrival_of(&mut self, bytes: usize) -> Instant {
        let seconds = self
            .bytes_per_second
            .map_or(0.0, |rate| bytes as f64 / rate as f64);
        self.busy_until = self.busy_until.max(now()) + Duration::from_secs_f64(seconds);
        self.busy_until + self.draw_delay()
    }

    pub(super) fn draw_delay(&self) -> Duration {
        let spread = self.delay.end().saturating_sub(*self.delay.start());
        *self.delay.start() + spread.mul_f64(random_below(1025) as f64 / 1024.0)
    }
}

/// Wakes every thread that waits for a change.
#[derive(Default)]
pub(super) struct Bell(Mutex<Option<CancelToken>>);

impl Bell {
    pub(super) fn ring(&self) {
        let waiters = lock(&self.0).take();
        waiters.iter().for_each(CancelToken::cancel);
    }

    /// Parks until it rings, `due`, the wait's deadline or the caller's cancellation.
    pub(super) fn wait(&self, due: Option<Instant>, wait: &Wait) {
        let rung = lock(&self.0).get_or_insert_default().clone();
        let (wait, token) = (
            wait.until(due.into_iter().chain(wait.deadline()).min()),
            watched_token(),
        );
        wait_any(2, &wait, |enrolment| {
            rung.enrol(enrolment, 0) && token.as_ref().is_none_or(|it| it.enrol(enrolment, 1))
        });
    }
}

/// How one direction has ended.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum End {
    /// Its writer still reads.
    Shutdown,
    Closed,
    Reset,
}

#[derive(Default)]
struct Contents {
    /// Each with when it arrives.
    chunks: VecDeque<(Instant, VecDeque<u8>)>,
    bytes: usize,
    /// It comes after the chunks.
    end: Option<(Instant, End)>,
}

/// One direction of a connection. Nothing is lost or reordered: a cut path holds it back.
pub(super) struct Pipe {
    path: Arc<Mutex<Path>>,
    /// Whether the port that was dialed is blocked.
    is_blocked: Arc<AtomicBool>,
    /// The key of the reactor that polls it, once a link has it.
    reader: AtomicUsize,
    /// When its last byte so far will have left.
    sent_at: Mutex<Instant>,
    contents: Mutex<Contents>,
    /// Both directions share it.
    changed: Arc<Bell>,
}

impl Pipe {
    /// The two directions of a new connection.
    pub(super) fn pair(
        paths: [Arc<Mutex<Path>>; 2],
        is_blocked: &Arc<AtomicBool>,
    ) -> [Arc<Self>; 2] {
        let changed = Arc::default();
        paths.map(|path| {
            Arc::new(Self {
                path,
                is_blocked: Arc::clone(is_blocked),
                reader: AtomicUsize::new(0),
                sent_at: Mutex::new(now()),
                contents: Mutex::default(),
                changed: Arc::clone(&changed),
            })
        })
    }

    /// Has `add` put something behind what is on its way, with when it arrives.
    fn push(&self, len: usize, add: impl FnOnce(&mut Contents, Instant)) {
        let mut contents = lock(&self.contents);
        let due = lock(&self.path).arrival_of(len);
        *lock(&self.sent_at) = lock(&self.path).busy_until;
        let due = contents.chunks.back().map_or(due, |last| last.0.max(due));
        add(&mut contents, due);
        drop(contents);
        simulation::poll_at(self.reader.load(Relaxed), due);
        self.changed.ring();
    }

    pub(super) fn finish(&self, how: End) {
        self.push(0, |contents, due| {
            contents.end = Some(
                contents
                    .end
                    .map_or((due, how), |(due, was)| (due, was.max(how))),
            );
        });
    }

    /// Has its reader look again at whatever is on its way.
    pub(super) fn announce(&self) {
        let contents = lock(&self.contents);
        let times = contents
            .chunks
            .iter()
            .map(|it| it.0)
            .chain(contents.end.map(|it| it.0));
        times.for_each(|due| simulation::poll_at(self.reader.load(Relaxed), due));
    }

    /// Loses some of what is on its way, and ends.
    pub(super) fn reset(&self) {
        let mut contents = lock(&self.contents);
        let kept = random_below(contents.chunks.len() + 1);
        contents.chunks.truncate(kept);
        if let Some((_, last)) = contents.chunks.back_mut() {
            last.truncate(1 + random_below(last.len()));
        }
        contents.bytes = contents.chunks.iter().map(|it| it.1.len()).sum();
        drop(contents);
        self.finish(End::Reset);
    }

    fn is_held(&self) -> bool {
        lock(&self.path).is_cut || self.is_blocked.load(Relaxed)
    }

    /// Fails with when to look again, unless what is due then has arrived.
    fn check_arrived(&self, due: Instant) -> Result<(), Option<Instant>> {
        match self.is_held() {
            true => Err(Some(now() + RETRY)),
            false if due > now() => Err(Some(due)),
            false => Ok(()),
        }
    }

    fn arrived_end(&self) -> Result<End, Option<Instant>> {
        let (due, end) = lock(&self.contents).end.ok_or(None)?;
        self.check_arrived(due).map(|()| end)
    }

    /// The most that the path takes now, or else when it takes more.
    fn room(&self) -> Result<usize, Instant> {
        let Some(rate) = lock(&self.path).bytes_per_second else {
            return Ok(usize::MAX);
        };
        let room_at = match self.is_held() {
            true => now() + RETRY,
            false => *lock(&self.sent_at) - PIECE_TIME,
        };
        let piece = PIECE_BYTES.max((rate as f64 * PIECE_TIME.as_secs_f64()) as u64);
        (room_at <= now()).then_some(piece as usize).ok_or(room_at)
    }
}

/// One end of a connection.
pub struct Stream {
    outgoing: Arc<Pipe>,
    incoming: Arc<Pipe>,
    has_stopped_reading: AtomicBool,
    /// This end's address.
    pub local: SocketAddr,
    pub(super) peer: SocketAddr,
}

/// The result of a call that does not wait, or else when to try again, if that is known.
pub(super) type Attempt = Result<io::Result<usize>, Option<Instant>>;

impl Stream {
    pub(super) fn new(
        [outgoing, incoming]: [Arc<Pipe>; 2],
        local: SocketAddr,
        peer: SocketAddr,
    ) -> Self {
        Self {
            outgoing,
            incoming,
            has_stopped_reading: AtomicBool::new(false),
            local,
            peer,
        }
    }

    /// Has the caller's reactor poll whenever something arrives.
    pub fn watch_from_this_reactor(&self) {
        self.incoming.reader.store(reactor_key(), Relaxed);
        self.incoming.announce();
    }

    /// Takes all of `bytes`, whatever is on its way.
    pub fn send(&self, bytes: &[u8]) -> usize {
        if !bytes.is_empty() {
            self.outgoing.push(bytes.len(), |contents, due| {
                if contents.end.is_none() {
                    contents.chunks.push_back((due, bytes.to_vec().into()));
                    contents.bytes += bytes.len();
                }
            });
        }
        bytes.len()
    }

    /// Takes what the path has room for, and has the caller's reactor poll again when there is more.
    pub fn send_some(&self, bytes: &[u8]) -> usize {
        let mut taken = 0;
        while taken < bytes.len() {
            match self.outgoing.room() {
                Ok(room) => taken += self.send(&bytes[taken..][..room.min(bytes.len() - taken)]),
                Err(room_at) => {
                    simulation::poll_at(reactor_key(), room_at);
                    break;
                }
            }
        }
        taken
    }

    /// As a socket writes: within a window, and not after either end has closed.
    pub(super) fn try_write(&self, bytes: &[u8]) -> Attempt {
        let (unread, own_end) = {
            let contents = lock(&self.outgoing.contents);
            (contents.bytes, contents.end)
        };
        let news_at = match self.incoming.arrived_end() {
            Ok(End::Reset) => return Ok(Err(ErrorKind::ConnectionReset.into())),
            Ok(End::Closed) => return Ok(Err(ErrorKind::BrokenPipe.into())),
            _ if own_end.is_some_and(|it| it.1 != End::Reset) => {
                return Ok(Err(ErrorKind::BrokenPipe.into()));
            }
            end => end.err().flatten(),
        };
        match self
            .outgoing
            .room()
            .map(|it| it.min(WINDOW_BYTES.saturating_sub(unread)))
        {
            _ if bytes.is_empty() => Ok(Ok(0)),
            Ok(0) => Err(news_at),
            Ok(room) => Ok(Ok(self.send(&bytes[..room.min(bytes.len())]))),
            Err(room_at) => Err(Some(room_at)),
        }
    }

    pub(super) fn try_read(&self, into: &mut [u8], consumes: bool) -> Attempt {
        let mut guard = lock(&self.incoming.contents);
        let Contents { chunks, bytes, .. } = &mut *guard;
        let front = chunks.front_mut().ok_or(None);
        let arrived =
            front.and_then(|(due, chunk)| self.incoming.check_arrived(*due).map(|()| chunk));
        let chunk = match arrived {
            Ok(chunk) => chunk,
            Err(_) if self.has_stopped_reading.load(Relaxed) => return Ok(Ok(0)),
            Err(Some(due)) => return Err(Some(due)),
            Err(None) => {
                drop(guard);
                let is_reset = self.incoming.arrived_end()? == End::Reset;
                return Ok(if is_reset {
                    Err(ErrorKind::ConnectionReset.into())
                } else {
                    Ok(0)
                });
            }
        };
        let (count, was_full) = (into.len().min(chunk.len()), *bytes >= WINDOW_BYTES);
        into[..count].copy_from_slice(&chunk.make_contiguous()[..count]);
        if consumes {
            chunk.drain(..count);
            chunks.pop_front_if(|it| it.1.is_empty());
            *bytes -= count;
            drop(guard);
            if was_full {
                self.incoming.changed.ring();
            }
        }
        Ok(Ok(count))
    }

    /// 0 at the end, however that came. The error is when to try again, if that is known.
    pub fn try_recv(&self, into: &mut [u8]) -> Result<usize, Option<Instant>> {
        self.try_read(into, true).map(|read| read.unwrap_or(0))
    }

    /// Like [`try_recv`](Self::try_recv), but parks.
    pub fn recv(&self, into: &mut [u8], deadline: Instant) -> io::Result<usize> {
        loop {
            check_cancellation()?;
            match self.try_recv(into) {
                Ok(count) => return Ok(count),
                Err(due) => {
                    check_deadline(Some(deadline))?;
                    self.bell().wait(
                        due,
                        &Wait::new(&"a simulated connection").until(Some(deadline)),
                    );
                }
            }
        }
    }

    pub(super) fn bell(&self) -> &Bell {
        &self.incoming.changed
    }

    pub(super) fn shut_down(&self, how: Shutdown) {
        self.has_stopped_reading
            .fetch_or(how != Shutdown::Write, Relaxed);
        match how {
            Shutdown::Read => self.bell().ring(),
            Shutdown::Write => self.outgoing.finish(End::Shutdown),
            Shutdown::Both => self.outgoing.finish(End::Closed),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.outgoing.finish(End::Closed);
    }
}
