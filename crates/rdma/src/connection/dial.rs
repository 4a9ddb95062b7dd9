//! Connecting.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_runtime::CancelToken;
use rmi_runtime::raw::waiting::{Wait, now};

use super::Timed;
use super::admission::check_user;
use super::handshake::{Handshake, Intro, Purpose, Welcome};
use super::reconnect::{Backoff, Reconnector, SHORTEST_PAUSE};
use crate::shared::{Contact, Member, Peer, Shared, listens_at};
use crate::types::{Error, ErrorKind, Profile, Result, lock};

pub(crate) fn shake_hands(
    node: &Shared,
    stream: Timed,
    purpose: Purpose,
) -> Result<(Timed, Welcome)> {
    let intro = Intro {
        profile: node.profile.clone(),
        purpose,
    };
    let admit = |stream: &Timed| check_user(node, stream);
    Handshake::dial(stream, node.settings.key.as_deref(), admit, &intro)
}

pub(crate) fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    super::net::resolve(address).map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidInput => Error::invalid(format!("{error}; write HOST:PORT")),
        _ => Error::down(error),
    })
}

/// Asks who is at the first of the addresses that answers.
pub(super) fn meet(
    node: &Shared,
    addresses: &[SocketAddr],
    deadline: Option<Instant>,
) -> Result<(Profile, SocketAddr)> {
    let mut result = Err(Error::down("the name has no address"));
    for &address in addresses {
        let left = deadline.map_or(Duration::MAX, |deadline| {
            deadline.saturating_duration_since(now())
        });
        let stream = Timed::connect(
            address,
            left.clamp(SHORTEST_PAUSE, node.settings.peer_timeout),
        );
        result = stream
            .and_then(|stream| Ok((shake_hands(node, stream, Purpose::Meet)?.1.profile, address)));
        if !result
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::PeerDown)
        {
            break;
        }
    }
    result
}

/// The peer at `text`, which is dialed from now on. `None` if that is the node itself.
pub(crate) fn name(node: &Arc<Shared>, text: &str) -> Result<Option<Peer>> {
    let addresses = match resolve(text) {
        // The name of a host that has not started may not resolve yet.
        Err(error) if error.kind() == ErrorKind::PeerDown => Vec::new(),
        resolved => {
            resolved.map_err(|error| error.within(format_args!("`{text}` is no peer's address")))?
        }
    };
    let is_own = |&address: &SocketAddr| {
        listens_at(&node.profile, Contact::From(address), &[address])
            && super::net::is_own(address.ip())
    };
    if addresses.iter().any(is_own) {
        return Ok(None);
    }
    let (member, stop) = node.roster.name(node, text, addresses)?;
    if let Some(stop) = stop {
        Reconnector::start(&member, text, None, &stop).inspect_err(|_| member.disconnect())?;
    }
    Ok(Some(Peer::new(&member)))
}

pub(crate) fn connect(node: &Arc<Shared>, address: String, wait: Wait) -> Result<Peer> {
    let attempt = || {
        if node.closing.is_cancelled() {
            return Err(Error::closed());
        }
        let (profile, reached) = meet(node, &resolve(&address)?, wait.deadline())?;
        let (member, stop) = node.roster.meet(node, &profile, reached)?;
        let failures = lock(&member.state).failures;
        let paths = node.profile.paths(&profile, reached);
        let started = stop.as_ref().map_or(Ok(()), |stop| {
            Reconnector::start(
                &member,
                &address,
                Some((paths.clone(), profile.incarnation)),
                stop,
            )
        });
        let up = started.and_then(|()| wait_for_links(&member, failures, paths.len(), wait));
        if up.is_err() && stop.is_some() {
            member.disconnect();
        }
        up.map(|()| Peer::new(&member))
    };
    attempt().map_err(|error| error.within(format_args!("could not connect to {address}")))
}

/// Gives up when nothing has moved for two timeouts, or when each link has failed a few times.
fn wait_for_links(member: &Member, earlier_failures: u64, paths: usize, wait: Wait) -> Result<()> {
    let terms = member.terms();
    let most_failures = earlier_failures + 4 * u64::from(terms.lanes) * paths as u64;
    let (mut links, mut deadline) = (0, now() + 2 * terms.timeout);
    loop {
        let seen = member.changes.count();
        let state = lock(&member.state);
        let up = state
            .claims
            .values()
            .filter(|taken| taken.info.is_some())
            .count();
        if up > links {
            (links, deadline) = (up, now() + 2 * terms.timeout);
        }
        let why = state.last_failure.clone();
        // One dead path fails often, while the others are still coming up.
        let is_telling = why
            .as_ref()
            .is_some_and(|why| up == 0 || why.kind() != ErrorKind::PeerDown);
        let has_failed = is_telling && state.failures >= most_failures;
        if state.is_up {
            return Ok(());
        } else if member.node.closing.is_cancelled() {
            return Err(Error::closed());
        } else if has_failed || deadline <= now() || wait.is_over() {
            return Err(why.unwrap_or_else(|| Error::down("its links did not come up")));
        }
        drop(state);
        let until = wait
            .deadline()
            .map_or(deadline, |given| given.min(deadline));
        match member.changes.wait_past(seen, &wait.until(Some(until))) {
            Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
            _ => {}
        }
    }
}

pub(crate) fn connect_patiently(node: &Arc<Shared>, address: &str, wait: Wait) -> Result<Peer> {
    let mut backoff = Backoff::new();
    loop {
        backoff.note_attempt();
        match connect(node, address.to_owned(), wait) {
            Err(error) if error.kind() == ErrorKind::PeerDown => {
                let until = wait
                    .deadline()
                    .map_or(backoff.due, |deadline| deadline.min(backoff.due));
                if CancelToken::current().wait_deadline(until) {
                    return Err(Error::cancelled());
                } else if wait.is_over() {
                    return Err(error);
                }
            }
            result => return result,
        }
    }
}
