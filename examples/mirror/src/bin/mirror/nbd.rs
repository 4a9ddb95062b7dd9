//! `mirror serve`: the volume over NBD.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use rmi::nbd::{Address, Listener, Server, User};
use rmi::signal::{Signal, Signals};

#[derive(clap::Args)]
#[group(id = "export")]
pub struct Options {
    /// Listen for clients on unix:PATH, HOST:PORT, or a PORT of 127.0.0.1
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:10809")]
    nbd: Address,
    /// Admit this local user's clients too, beside this user's and root's; may be repeated
    #[arg(long, value_name = "USER")]
    allow_user: Vec<User>,
    /// Admit any client that can connect, with no encryption; needed for --nbd beyond loopback
    #[arg(long, conflicts_with = "allow_user")]
    allow_unauthenticated: bool,
}

impl Options {
    /// Runs the node until a signal comes.
    pub fn serve(&self, node: &crate::node::Options) -> Result<()> {
        let signals = Signals::new([Signal::Interrupt, Signal::Terminate])?;
        let listener = Listener::bind_addr(&self.nbd)?;
        ensure!(
            listener.is_local() || self.allow_unauthenticated,
            "anyone on the network could use the volume at {}; give --nbd a loopback address or a \
             Unix socket, or add --allow-unauthenticated",
            self.nbd
        );
        let mirror = node.start()?;
        let server = Server::builder().allow_unauthenticated(self.allow_unauthenticated);
        let server = (self.allow_user.iter()).fold(server, |server, &user| server.allow_user(user));
        let server = server.export("", Arc::clone(&mirror)).start(listener)?;
        println!("{}", server.uri(""));
        signals.wait()?;
        drop(signals);

        mirror.stop_waiting();
        match server.shutdown(Duration::from_secs(10)) {
            // The last flush fails where there is no owner, but this node has nothing to lose by it.
            Err(_) if !mirror.status().is_serving && !mirror.has_unflushed_writes() => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}
