//! A time in which two nodes work together. Any failure ends it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use fixedbitset::FixedBitSet;
use rmi::CancelToken;
use rmi::sync::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::link::{Failure, InSession, Result};
use crate::volume::Volume;

/// Every call names its session, so one that arrives late is refused.
pub type SessionId = [u8; 16];

pub struct Session {
    pub id: SessionId,
    /// Cancelling it ends the session, and every wait for a reply in it.
    pub life: CancelToken,
    /// False if the follower cannot use its disk. It then only passes its clients' requests on.
    pub has_copy: bool,
    /// For the owner: the regions in which the follower may lack changes that clients were told of.
    pub lagging: Mutex<FixedBitSet>,
}

impl Volume {
    pub fn session(&self) -> Option<Arc<Session>> {
        let session = self.session.lock().clone();
        session.filter(|it| !it.life.is_cancelled())
    }

    /// The session, if the follower takes changes in it.
    pub fn mirroring(&self) -> Option<Arc<Session>> {
        self.session().filter(|it| it.has_copy)
    }

    /// The present session, if it is `id`.
    pub fn in_session(&self, id: SessionId) -> Result<Arc<Session>> {
        let session = self.session().filter(|it| it.id == id);
        session.ok_or_else(|| Failure::NotNow("the session has ended".into()))
    }

    /// The caller holds the gate for writing.
    pub fn start_session(
        &self,
        id: SessionId,
        has_copy: bool,
        lagging: FixedBitSet,
    ) -> Arc<Session> {
        self.end_session();
        self.is_released.store(false, SeqCst);
        let session = Arc::new(Session {
            id,
            life: self.stop.child(),
            has_copy,
            lagging: Mutex::new(lagging),
        });
        Arc::clone(self.session.lock().insert(session))
    }

    pub fn end_session(&self) {
        self.session.lock().iter().for_each(|it| it.life.cancel());
    }

    pub fn give_up(&self, session: &Session, cause: &dyn std::fmt::Display) {
        if !session.life.is_cancelled() {
            session.life.cancel();
            tracing::warn!("the session with {} has ended: {cause}", self.link.address);
        }
    }

    /// Makes a call to the follower, whose failure ends the session.
    pub fn with_follower<R>(
        &self,
        session: &Session,
        call: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        session.life.run(call).inspect_err(|failure| {
            if let Failure::NotNow(_) = failure {
                // It may have been promoted, and then nothing more may be acknowledged here.
                drop(session.life.run(|| self.ask_peer()));
            }
            self.give_up(session, failure);
        })
    }

    /// Like [`with_follower`](Self::with_follower), for a call without data.
    pub fn tell<Q: Serialize, R: DeserializeOwned>(
        &self,
        session: &Session,
        service: InSession<Q, R>,
        message: Q,
    ) -> Result<R> {
        let (request, timeout) = ((session.id, message), self.settings.request_timeout);
        self.with_follower(session, || self.link.call(service, &request, timeout))
    }
}
