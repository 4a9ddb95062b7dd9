//! The passive end: a thread for each pair that sends messages back, and memory to read and write.

use std::time::Duration;

use rmi::io::IoBuf;
use rmi::rdma::{Access, Exposure, Node, Peer, Result};
use rmi::sync::Mutex;
use rmi::{Builder, CancelToken, Handle};
use rmi_rdma::raw::SharedLink;

/// Its request is a number of echoing threads, and whether they use the shared link that has just
/// been made. It ends the run before it, and its reply is the exposed memory.
pub const BEGIN: u16 = 0;

/// The threads of one run, which dropping this ends.
struct Run {
    client: Peer,
    stop: CancelToken,
    shared: Option<SharedLink>,
}

impl Drop for Run {
    fn drop(&mut self) {
        self.stop.cancel();
        self.shared.iter().for_each(SharedLink::close);
    }
}

pub struct Server {
    pub node: Node,
    _memory: Exposure,
}

fn echo(peer: &Peer, shared: Option<&SharedLink>, pair: u8) -> Result<()> {
    loop {
        match shared {
            Some(link) => link.send(pair, &link.recv(pair)?)?,
            None => peer.send(pair.into(), &peer.recv(pair.into())?)?,
        }
    }
}

pub fn start(node: Node) -> Result<Server> {
    let memory = node.expose(IoBuf::new(SharedLink::MOST_BYTES), Access::ReadWrite)?;
    let (remote, next_shared, current) = (
        memory.remote().to_bytes(),
        SharedLink::listen(&node),
        Mutex::new(None::<Run>),
    );
    node.serve(BEGIN, move |request| {
        let &[pairs @ ..=64, is_shared] = &request[..] else {
            return Err("this is no request of rmi bench rdma".into());
        };
        let mut current = current.lock();
        if let Some(run) = current
            .as_ref()
            .filter(|run| run.client != *request.peer() && run.client.is_up())
        {
            return Err(
                format!("it is busy with the client {}; try again later", run.client).into(),
            );
        }
        *current = None;
        let shared = (is_shared != 0)
            .then(|| next_shared(Duration::from_secs(5)))
            .transpose()?;
        let run = current.insert(Run {
            client: request.peer().clone(),
            stop: CancelToken::new(),
            shared,
        });
        for pair in 0..pairs {
            let (peer, shared) = (request.peer().clone(), run.shared.clone());
            let thread = Builder::new()
                .cancel_token(&run.stop)
                .reactor(usize::from(pair) % Handle::current().reactors());
            thread.spawn(move || drop(echo(&peer, shared.as_ref(), pair)))?;
        }
        Ok(remote.clone())
    })?;
    Ok(Server {
        node,
        _memory: memory,
    })
}
