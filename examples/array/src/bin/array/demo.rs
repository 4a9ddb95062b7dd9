//! `array demo`: three nodes on loopback, each in a process of its own.

use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rmi::rdma::{Node, Transport};
use rmi_array::{Layout, Order, Outcome, Remote};
use rustix::process::{Pid, Signal, kill_process};

use crate::daemon::{LOCAL, Local};
use crate::disk::{Format, Role};

pub const FIRST_NODE: &str = "127.0.0.1:7101";

#[derive(clap::Args)]
#[group(id = "demo")]
pub struct Options {
    /// For the disks, the logs and the socket. A second run goes on with the same pool
    #[arg(default_value = "array-demo")]
    folder: PathBuf,
    /// Of each new disk
    #[arg(long, default_value = "1G", value_parser = rmi_values::size::<u64>)]
    size: u64,
    /// The first of the nodes' three ports
    #[arg(long, default_value = "7101", value_parser = clap::value_parser!(u16).range(1..=65533))]
    port: u16,
}

/// A node's process, which is stopped when this is dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        if self.0.try_wait().is_ok_and(|status| status.is_none()) {
            // It may have been paused, to try that out.
            let _ = [Signal::TERM, Signal::CONT]
                .map(|signal| kill_process(Pid::from_child(&self.0), signal));
            drop(self.0.wait());
        }
    }
}

impl Options {
    pub fn run(&self) -> Result<()> {
        let folder = &self.folder;
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .with_context(|| format!("could not make {}", folder.display()))?;
        let lock = std::fs::File::open(folder)?;
        lock.try_lock()
            .with_context(|| format!("is another demo running in {}?", folder.display()))?;
        for port in (0..3).map(|number| self.port + number) {
            std::net::TcpListener::bind(("127.0.0.1", port))
                .with_context(|| format!("could not use the port {port}; `--port` names others"))?;
        }
        let addresses = [0, 1, 2].map(|number| format!("127.0.0.1:{}", self.port + number));
        let signals = crate::daemon::stop_signals()?;
        let mut nodes = (0..3)
            .map(|number| self.start(number, &addresses))
            .collect::<Result<Vec<_>>>()?;
        let runtime = rmi::Runtime::new()?;
        let client = Node::builder()
            .transport(Transport::Tcp)
            .build(runtime.handle())?;
        let remote = Remote(client.peer(&addresses[0])?);

        let socket = std::path::absolute(folder.join("demo.nbd"))?;
        self.wait_for(&mut nodes, || {
            Ok(remote.0.is_up() && remote.status()?.nodes.iter().all(|it| it.problem.is_none()))
        })?;
        if !matches!(remote.order(&Order::List)?, Outcome::Volumes(all) if all.iter().any(|it| it.name == "demo"))
        {
            remote.order(&Order::Create("demo".into(), 10 << 30))?;
        }
        let export = Local::Export(vec![
            "demo".into(),
            format!("--nbd=unix:{}", socket.display()),
        ]);
        let uri = LOCAL
            .call(&remote.0, &export)
            .map_err(|error| anyhow!("{error}"))?
            .concat();

        let program = std::env::args().next().unwrap_or_default();
        let program = shlex::try_quote(&program)?;
        let node = if addresses[0] == FIRST_NODE {
            String::new()
        } else {
            format!("  export ARRAY_NODE={}\n", addresses[0])
        };
        crate::say(format_args!(
            "A pool of three nodes is running in {}, with the volume `demo` of 10 GiB. In another terminal:\n\n{node}  \
             qemu-io -f raw -c 'write -P 7 0 64M' {}\n  \
             {program} status\n  \
             {program} snapshot demo demo@first\n  \
             kill -9 {}    # node 2; the volume goes on\n\n\
             Ctrl-C stops the nodes. Their data stays in that folder.",
            folder.display(),
            shlex::try_quote(&uri)?,
            nodes[2].0.id(),
        ));
        signals.wait()?;
        // The node that exports goes first, while it still has the others.
        nodes.into_iter().for_each(drop);
        Ok(())
    }

    fn log_of(&self, number: usize) -> PathBuf {
        self.folder.join(format!("node{number}.log"))
    }

    fn start(&self, number: usize, addresses: &[String]) -> Result<Process> {
        let disk = format!("node{number}.img");
        if !self.folder.join(&disk).exists() {
            let role = Role {
                pool: "demo".into(),
                number,
                of: 3,
                layout: Layout::TwoPlusOne,
                size: Some(self.size),
                force: false,
            };
            Format {
                disk: self.folder.join(&disk),
                role,
            }
            .run()?;
        }
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "serve",
            &disk,
            "--with-parent",
            "--transport",
            "tcp",
            "--nodes",
            &addresses.join(","),
        ]);
        let cpus = crate::allowed_cpus()?;
        command.arg(format!("--cores={}", cpus[number.min(cpus.len() - 1)]));
        // In a group of its own, so that Ctrl-C reaches only this process, which stops the nodes in order.
        command
            .current_dir(&self.folder)
            .env_remove("ARRAY_KEY_FILE")
            .process_group(0);
        Ok(Process(
            command
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(std::fs::File::create(self.log_of(number))?)
                .spawn()?,
        ))
    }

    fn wait_for(&self, nodes: &mut [Process], is_met: impl Fn() -> Result<bool>) -> Result<()> {
        for _ in 0..600 {
            std::thread::sleep(Duration::from_millis(100));
            if let Some(number) = nodes
                .iter_mut()
                .position(|it| !it.0.try_wait().is_ok_and(|status| status.is_none()))
            {
                bail!(
                    "node {number} has stopped: {}",
                    std::fs::read_to_string(self.log_of(number))?.trim()
                );
            } else if is_met()? {
                return Ok(());
            }
        }
        bail!(
            "the pool has not come up; see the logs in {}",
            self.folder.display()
        )
    }
}
