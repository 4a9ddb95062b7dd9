//! Nodes for tests, here and in other processes.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use rmi::rdma::{Error, ErrorKind, Node, NodeBuilder, Outcome, Peer, Port, RemoteBuf, Transport};
use rmi::{Handle, RuntimeBuilder};
use rustix::process::{Pid, Signal, WaitOptions};
use serde::{Deserialize, Serialize};

pub use crate::remote::{ECHO, HOLD, MIRROR, Order, WHERE};
pub use crate::support::{LONG, SHORT, assert_mentions};

const SETUP: &str = "RMI_TEST_REMOTE";

pub fn is_verbs() -> bool {
    env::var("RMI_TEST_TRANSPORT").is_ok_and(|name| name == "verbs")
}

/// The settings of a node, which can be passed to another process.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub name: String,
    pub reactors: usize,
    pub threads: usize,
    /// How many nodes a remote process has.
    pub nodes: usize,
    pub listen: Vec<String>,
    pub ports: usize,
    pub key: Option<String>,
    /// `None` for the default.
    pub slots: Option<usize>,
    pub memory: Option<usize>,
    pub window: usize,
    pub max_message: usize,
    pub timeout: Duration,
}

pub fn setup() -> Setup {
    Setup {
        name: String::new(),
        reactors: 2,
        threads: 2048,
        nodes: 1,
        listen: vec!["127.0.0.1:0".to_owned()],
        ports: 1,
        key: None,
        slots: Some(64),
        memory: None,
        window: 1 << 20,
        max_message: 1 << 20,
        timeout: Duration::from_secs(40),
    }
}

/// For tests that wait for a peer to be given up. An emulated node can be slow to answer.
pub fn impatient() -> Setup {
    Setup {
        timeout: Duration::from_secs(if is_verbs() { 5 } else { 2 }),
        ..setup()
    }
}

impl Setup {
    /// `side` picks the ends of the Soft-RoCE links.
    pub fn builder(&self, side: char) -> NodeBuilder {
        let mut builder = Node::builder()
            .name(&self.name)
            .tag_window(self.window)
            .max_message(self.max_message)
            .peer_timeout(self.timeout);
        builder = self.listen.iter().fold(builder, NodeBuilder::listen);
        builder = self
            .slots
            .into_iter()
            .fold(builder, NodeBuilder::receive_slots);
        builder = self
            .memory
            .into_iter()
            .fold(builder, NodeBuilder::peer_memory);
        builder = self.key.iter().fold(builder, NodeBuilder::key);
        match is_verbs() {
            true => (0..self.ports)
                .map(|path| Port::new(format!("rxe_{side}{path}")))
                .fold(builder, NodeBuilder::port),
            false => {
                let more = (self.listen.len()..self.ports).map(|_| "127.0.0.1:0");
                more.fold(builder, NodeBuilder::listen)
                    .transport(Transport::Tcp)
            }
        }
    }

    pub fn runtime(&self) -> RuntimeBuilder {
        // Reactors sleep at once, which tries the wake-ups, and spares the few CPUs.
        crate::support::builder(self.reactors)
            .max_threads(self.threads)
            .idle_poll(Duration::ZERO)
    }

    /// A node on the caller's runtime.
    pub fn node(&self) -> Node {
        self.builder('a').build(&Handle::current()).unwrap()
    }

    /// Runs `test` on reactor 0 with a node, under a time limit. In a remote process it serves.
    pub fn run(&self, test: impl FnOnce(&Node) + Send) {
        serve_if_remote();
        let _limit =
            rmi_testkit::time_limit_of(Duration::from_secs(if is_verbs() { 300 } else { 90 }));
        let runtime = self.runtime().build().unwrap();
        let name = thread::current().name().unwrap().to_owned();
        let outcome = runtime.handle().scope(|s| {
            let thread = rmi::Builder::new().name(name).reactor(0);
            thread
                .spawn_scoped(s, || test(&self.node()))
                .unwrap()
                .join()
        });
        outcome.unwrap_or_else(|payload| std::panic::resume_unwind(payload));
        runtime.shutdown(LONG).unwrap();
    }

    /// Runs `test` with a node that is connected to a remote one of the same settings.
    pub fn run_pair(&self, test: impl FnOnce(&Node, &Peer, &mut Remote) + Send) {
        self.run(|node| {
            let mut remote = self.remote();
            test(node, &remote.connect(node), &mut remote);
        });
    }

    /// Runs the calling test again in another process, where it serves instead.
    pub fn remote(&self) -> Remote {
        self.remote_under(&[], |_| {})
    }

    /// Like `remote`, through a command such as `unshare`, and with a step that gets its id.
    pub fn remote_under(&self, wrapper: &[&str], prepare: impl FnOnce(u32) + Send) -> Remote {
        let (program, test) = (
            env::current_exe().unwrap(),
            rmi::current().name().unwrap().to_owned(),
        );
        let words = [
            wrapper,
            &[
                program.to_str().unwrap(),
                &test,
                "--exact",
                "--nocapture",
                "--include-ignored",
            ],
        ]
        .concat();
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .env(SETUP, serde_json::to_string(self).unwrap());
        let mut child = blocking(move || {
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap()
        });
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let after = |mut stdout: BufReader<_>, mark: &'static str| {
            blocking(move || {
                let line = (&mut stdout)
                    .lines()
                    .map(Result::unwrap)
                    .find(|line| line.contains(mark));
                (
                    line.expect("the remote node starts")
                        .split_once(mark)
                        .unwrap()
                        .1
                        .to_owned(),
                    stdout,
                )
            })
        };
        let (_, stdout) = after(stdout, "remote has started");
        prepare(child.id());
        std::io::Write::write_all(child.stdin.as_mut().unwrap(), b"\n").unwrap();
        let (addresses, stdout) = after(stdout, "remote listens on ");
        child.stdout = Some(stdout.into_inner());
        Remote {
            child,
            addresses: addresses.split(' ').map(str::to_owned).collect(),
        }
    }
}

pub fn serve_if_remote() {
    if let Ok(setup) = env::var(SETUP) {
        crate::remote::serve(&serde_json::from_str(&setup).unwrap());
    }
}

/// Keeps a reactor from being held up, which its peers would take for its death.
pub fn blocking<T: Send + 'static>(f: impl FnOnce() -> T + Send + 'static) -> T {
    rmi::spawn_blocking(f).join().unwrap()
}

pub fn shell(script: &str) {
    let mut command = Command::new("bash");
    command.args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")]);
    assert!(
        blocking(move || command.status().unwrap()).success(),
        "{script}"
    );
}

pub struct Remote {
    child: Child,
    /// The first of each node.
    pub addresses: Vec<String>,
}

impl Remote {
    pub fn connect(&self, node: &Node) -> Peer {
        node.connect(&self.addresses[0]).unwrap()
    }

    /// Stops the process. An adapter goes on serving its memory.
    pub fn freeze(&self) {
        let pid = Pid::from_child(&self.child);
        rustix::process::kill_process(pid, Signal::STOP).unwrap();
        blocking(move || rustix::process::waitpid(Some(pid), WaitOptions::UNTRACED).unwrap());
    }

    pub fn thaw(&self) {
        rustix::process::kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    /// Until the result is dropped, nothing gets an answer from the remote host.
    pub fn silence(&self) -> impl Sized + '_ {
        self.freeze();
        let cut = is_verbs().then(|| cut_link(0));
        (cut, crate::support::OnDrop(|| self.thaw()))
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        let pid = Pid::from_child(&self.child);
        let exit = rustix::process::WaitIdOptions::EXITED | rustix::process::WaitIdOptions::NOWAIT;
        blocking(move || rustix::process::waitid(rustix::process::WaitId::Pid(pid), exit).is_ok());
        self.child.wait().unwrap();
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Drops the packets of one Soft-RoCE link, until the result is dropped.
pub fn cut_link(path: usize) -> impl Sized {
    shell(&format!(
        "for end in a b; do tc qdisc add dev ${{end}}{path} root netem loss 100%; done"
    ));
    crate::support::OnDrop(move || {
        shell(&format!(
            "for end in a b; do tc qdisc del dev ${{end}}{path} root; done"
        ))
    })
}

/// For what no event tells of. The test's limit ends the wait.
pub fn eventually(mut condition: impl FnMut() -> bool) {
    while !condition() {
        rmi::sleep(SHORT);
    }
}

pub fn pattern(len: usize, seed: u8) -> Vec<u8> {
    let period = Vec::from_iter((0..251).map(|byte: u8| byte.wrapping_add(seed)));
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// Has the peer expose `pattern(len, 0)`.
pub fn exposed_by(peer: &Peer, len: usize, access: rmi::rdma::Access) -> RemoteBuf {
    let (readable, writable) = (
        access != rmi::rdma::Access::Write,
        access != rmi::rdma::Access::Read,
    );
    RemoteBuf::from_bytes(
        &Order::Expose {
            len,
            readable,
            writable,
        }
        .give(peer),
    )
    .unwrap()
}

#[track_caller]
pub fn failure<T: std::fmt::Debug>(result: Result<T, Error>) -> (ErrorKind, Outcome) {
    let error = result.unwrap_err();
    (error.kind(), error.outcome())
}
