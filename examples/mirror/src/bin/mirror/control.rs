//! The socket on which a running node takes its operator's commands.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rmi::CancelToken;
use rmi::net::{UnixListener, UnixStream};
use rmi_mirror::Mirror;
use serde::{Deserialize, Serialize};

use crate::orders::{Answer, Order};

/// A node that is silent for this long is taken to be hung.
const MOST_SILENCE: Duration = Duration::from_secs(5);
const NEWS_INTERVAL: Duration = Duration::from_millis(250);

/// What a node sends, each after its length in two bytes.
#[derive(Serialize, Deserialize)]
enum News {
    /// The client gives its order only now. A hung node must not find one later, and carry it out.
    Ready,
    Working {
        done: u64,
        total: u64,
    },
    Finished(Answer),
}

#[derive(Clone, clap::Args)]
pub struct NodePaths {
    /// The copy's file or raw device
    pub disk: PathBuf,
    /// The node's socket [default: DISK.sock]
    #[arg(long, value_name = "PATH")]
    pub control: Option<PathBuf>,
}

impl NodePaths {
    pub fn socket(&self) -> PathBuf {
        self.control
            .clone()
            .unwrap_or_else(|| self.disk.with_added_extension("sock"))
    }

    /// `None` if no node is running. `progress` gets the bytes that are done, and their total.
    pub fn send(&self, order: Order, progress: impl Fn(u64, u64)) -> Result<Option<Answer>> {
        let (socket, (sender, news)) = (self.socket(), mpsc::channel());
        // Even connecting can block, when a hung node's queue is full.
        let place = self.clone();
        std::thread::spawn(move || {
            let last = place.converse(&order, |news| drop(sender.send(Ok(Some(news)))));
            drop(sender.send(last));
        });
        let mut fate = "nothing was changed";
        loop {
            let Ok(news) = news.recv_timeout(MOST_SILENCE) else {
                bail!(
                    "the node at {} has not answered for {MOST_SILENCE:?}, so it is stopped or hung; \
                     {fate}",
                    socket.display()
                );
            };
            match news? {
                None => return Ok(None),
                Some(News::Ready) => fate = "it may still carry out this command",
                Some(News::Working { done: 0, .. }) => {}
                Some(News::Working { done, total }) => progress(done, total),
                Some(News::Finished(answer)) => return Ok(Some(answer)),
            }
        }
    }

    fn converse(&self, order: &Order, tell: impl Fn(News)) -> Result<Option<News>> {
        let Some(mut stream) = self.connect()? else {
            return Ok(None);
        };
        loop {
            match receive(&mut stream).context("the node gave no answer")? {
                News::Ready => {
                    tell(News::Ready);
                    stream.write_all(&postcard::to_allocvec(order)?)?;
                    stream.shutdown(Shutdown::Write)?;
                }
                news @ News::Working { .. } => tell(news),
                last => return Ok(Some(last)),
            }
        }
    }

    fn connect(&self) -> Result<Option<UnixStream>> {
        match UnixStream::connect(self.socket()) {
            Ok(stream) => Ok(Some(stream)),
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(error).with_context(|| self.advice()),
        }
    }

    pub fn listen(&self) -> Result<Control> {
        let path = self.socket();
        let is_socket = fs::symlink_metadata(&path).is_ok_and(|it| it.file_type().is_socket());
        if is_socket && self.connect()?.is_none() {
            fs::remove_file(&path).with_context(|| self.advice())?;
        }
        let listener = UnixListener::bind(&path).with_context(|| self.advice())?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(Control { listener, path })
    }

    fn advice(&self) -> String {
        format!(
            "could not use the socket {} (`--control` names another)",
            self.socket().display()
        )
    }
}

pub struct Control {
    listener: UnixListener,
    path: PathBuf,
}

impl Control {
    /// Answers on a thread, until the node stops.
    pub fn serve(self, mirror: &Arc<Mirror>) -> Result<()> {
        let (life, mirror) = (mirror.life(), Arc::downgrade(mirror));
        let thread = rmi::Builder::new()
            .name("operator".into())
            .cancel_token(&life);
        thread.spawn(move || {
            while !life.is_cancelled() {
                let (stream, mirror) = (self.listener.accept(), Weak::clone(&mirror));
                // A slow order must not hold up a request for the status.
                let thread = rmi::Builder::new().name("order".into());
                let start = |(stream, _)| thread.spawn(move || drop(answer(stream, &mirror)));
                if stream.and_then(start).is_err() {
                    life.wait_timeout(Duration::from_millis(10));
                }
            }
            drop(self);
        })?;
        Ok(())
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.path));
    }
}

fn answer(mut stream: UnixStream, mirror: &Weak<Mirror>) -> Result<()> {
    let mut bytes = Vec::new();
    stream.set_read_timeout(Some(MOST_SILENCE))?;
    stream.set_write_timeout(Some(MOST_SILENCE))?;
    send(&mut stream, &News::Ready)?;
    Read::by_ref(&mut stream).take(16).read_to_end(&mut bytes)?;
    let order: Order = postcard::from_bytes(&bytes)?;

    let mirror = mirror.upgrade().context("the node is stopping")?;
    let (done, total) = (Arc::new(AtomicU64::new(0)), mirror.status().shape.size());
    let (interest, progress) = (CancelToken::new(), Arc::clone(&done));
    // A comparison stops when its client leaves. Any other order is finished.
    let stops_early = matches!(order, Order::Verify);
    let worker = rmi::Builder::new().name("work".into());
    let mut worker = worker
        .cancel_token(&interest)
        .spawn(move || order.carry_out(&mirror, |done| progress.store(done, Relaxed)))?;
    let answer = loop {
        worker = match worker.join_timeout(NEWS_INTERVAL) {
            Ok(answer) => break answer.ok().context("the order panicked")?,
            Err(worker) => worker,
        };
        let done = done.load(Relaxed);
        send(&mut stream, &News::Working { done, total }).inspect_err(|_| {
            if stops_early {
                interest.cancel();
            }
        })?;
    };
    send(&mut stream, &News::Finished(answer))
}

fn send(stream: &mut UnixStream, news: &News) -> Result<()> {
    let bytes = postcard::to_allocvec(news)?;
    let len = u16::try_from(bytes.len())?.to_le_bytes();
    Ok(stream.write_all(&[&len[..], &bytes].concat())?)
}

fn receive(stream: &mut UnixStream) -> Result<News> {
    let mut len = [0; 2];
    stream.read_exact(&mut len)?;
    let mut bytes = vec![0; u16::from_le_bytes(len).into()];
    stream.read_exact(&mut bytes)?;
    Ok(postcard::from_bytes(&bytes)?)
}
