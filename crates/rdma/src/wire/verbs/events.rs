//! An adapter's asynchronous events. Whichever reactor reads one passes it to all that use the adapter.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::device::Device;
use super::sys;
use crate::types::{Error, Result, lock};

/// What an event means for links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum News {
    /// The port's state, or one of its tables, has changed.
    PortChanged(u8),
    /// The queue pair of this number has failed.
    PairFailed(u32),
    /// The completion queue or the receive queue at this address has failed.
    QueueFailed(usize),
    DeviceGone,
}

pub(super) type Subscription = Arc<Mutex<Vec<News>>>;

/// How often the device's entry in sysfs is looked at.
const REMOVAL_PERIOD: Duration = Duration::from_millis(500);

pub(super) struct Events(Mutex<Reader>);

struct Reader {
    subscribers: Vec<Weak<Mutex<Vec<News>>>>,
    looked_at: Instant,
}

/// # Safety
/// The event has not been acknowledged, so the object that it names is alive.
unsafe fn interpret(event: &sys::ibv_async_event, device: &str) -> Option<News> {
    // SAFETY: each type of event sets the member of the union that is read for it.
    unsafe {
        Some(match event.event_type {
            sys::IBV_EVENT_PORT_ERR => {
                tracing::warn!("port {} of {device} is down", event.element.port_num);
                News::PortChanged(event.element.port_num as u8)
            }
            sys::IBV_EVENT_PORT_ACTIVE => {
                tracing::info!("port {} of {device} is up", event.element.port_num);
                News::PortChanged(event.element.port_num as u8)
            }
            sys::IBV_EVENT_GID_CHANGE | sys::IBV_EVENT_LID_CHANGE | sys::IBV_EVENT_PKEY_CHANGE => {
                News::PortChanged(event.element.port_num as u8)
            }
            sys::IBV_EVENT_QP_FATAL | sys::IBV_EVENT_QP_REQ_ERR | sys::IBV_EVENT_QP_ACCESS_ERR => {
                News::PairFailed((*event.element.qp).qp_num)
            }
            sys::IBV_EVENT_CQ_ERR => News::QueueFailed(event.element.cq.addr()),
            sys::IBV_EVENT_SRQ_ERR => News::QueueFailed(event.element.srq.addr()),
            sys::IBV_EVENT_DEVICE_FATAL => News::DeviceGone,
            _ => return None,
        })
    }
}

impl Events {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let context = device.context()?;
        // SAFETY: the context keeps its descriptor open.
        let fd = unsafe { BorrowedFd::borrow_raw((*context.raw.as_ptr()).async_fd) };
        rustix::io::ioctl_fionbio(fd, true).map_err(Error::unavailable)?;
        Ok(Self(Mutex::new(Reader {
            subscribers: Vec::new(),
            looked_at: Instant::now(),
        })))
    }

    pub(super) fn subscribe(&self) -> Subscription {
        let (all, subscription) = (&mut lock(&self.0).subscribers, Subscription::default());
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&subscription));
        subscription
    }

    /// Reads what has happened, unless another reactor is doing that.
    pub(super) fn read(&self, device: &Device) {
        let (Ok(mut reader), Ok(context)) = (self.0.try_lock(), device.context()) else {
            return;
        };
        let mut removal = None;
        if reader.looked_at.elapsed() >= REMOVAL_PERIOD {
            reader.looked_at = Instant::now();
            removal = device.is_being_removed().then_some(News::DeviceGone);
        }
        let mut event = MaybeUninit::uninit();
        // SAFETY: the descriptor does not block. A call that succeeds fills the event, which is acknowledged
        // once, at once, since its object cannot be destroyed until then.
        let mut next = || unsafe {
            (sys::ibv_get_async_event(context.raw.as_ptr(), event.as_mut_ptr()) == 0).then(|| {
                let news = interpret(event.assume_init_ref(), &device.name);
                sys::ibv_ack_async_event(event.as_mut_ptr());
                news
            })
        };
        for news in std::iter::from_fn(&mut next).flatten().chain(removal) {
            if news == News::DeviceGone {
                device.note_gone();
            }
            reader
                .subscribers
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|it| lock(&it).push(news));
        }
    }
}
