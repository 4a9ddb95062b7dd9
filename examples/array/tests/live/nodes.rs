//! A pool's processes, and etcd, on a loopback address of their own.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use rmi_array::{Health, Status};
use rmi_testkit::nbd::Client;
use rmi_testkit::process::{Sandbox, Served};

pub struct Nodes {
    pub place: Sandbox,
    /// No other process uses it, so a port is still free when its node comes back.
    pub host: Ipv4Addr,
    /// Node 0's port. The other nodes' follow it, and then those for etcd and for metrics.
    first_port: u16,
}

pub fn wait_for<T>(mut find: impl FnMut() -> Option<T>) -> T {
    loop {
        match find() {
            Some(found) => return found,
            None => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}

impl Nodes {
    /// With a time limit, and no disks yet.
    pub fn within(seconds: u64) -> Self {
        static PORTS: AtomicU16 = AtomicU16::new(21000);
        let limit = Duration::from_secs(seconds);
        Self {
            place: Sandbox::new(
                env!("CARGO_TARGET_TMPDIR"),
                env!("CARGO_BIN_EXE_array"),
                limit,
            ),
            host: Ipv4Addr::from(0x7f40_0000 | std::process::id()),
            first_port: PORTS.fetch_add(10, Relaxed),
        }
    }

    /// Makes the disks `0`, `1` and `2`.
    pub fn formatted(self, size: &str) -> Self {
        self.place.run(&format!("for n in 0 1 2; do \"$RMI\" format $n --pool tank --number $n --of 3 --size {size}; done"));
        self
    }

    pub fn address(&self, number: usize) -> String {
        format!("{}:{}", self.host, self.first_port + number as u16)
    }

    /// The arguments that start a node.
    pub fn serve(&self, number: usize) -> String {
        let nodes = [0, 1, 2].map(|it| self.address(it)).join(",");
        format!("serve {number} --nodes {nodes} --transport tcp")
    }

    pub fn start(&self, number: usize, options: &str) -> Served {
        self.place.serve_as(
            &format!("log{number}"),
            &format!("exec \"$RMI\" {} {options}", self.serve(number)),
        )
    }

    /// Returns once the pool is healthy.
    pub fn start_all(&self, options: &str) -> [Served; 3] {
        let all = [0, 1, 2].map(|number| self.start(number, options));
        self.wait_until(0, |it| it.health == Health::Healthy);
        all
    }

    /// Returns it, and the option that has a node use it.
    pub fn start_etcd(&self) -> (Served, String) {
        let [clients, peers] = [6, 7].map(|it| format!("http://{}", self.address(it)));
        let etcd = self.place.serve_as("etcd.log", &format!(
            "echo starting; exec etcd --data-dir \"$SOCKETS/etcd\" --heartbeat-interval 20 --election-timeout 200 \
             --listen-client-urls {clients} --advertise-client-urls {clients} --listen-peer-urls {peers} \
             --initial-advertise-peer-urls {peers} --initial-cluster default={peers} >&2"
        ));
        (etcd, format!("--etcd {clients}"))
    }

    /// A script that gives a command to a node.
    pub fn script(&self, number: usize, command: &str) -> String {
        format!(
            "export ARRAY_NODE={} ARRAY_TRANSPORT=tcp; \"$RMI\" {command}",
            self.address(number)
        )
    }

    #[track_caller]
    pub fn run(&self, number: usize, command: &str) -> String {
        self.place.run(&self.script(number, command))
    }

    /// Returns the error of a command that must fail.
    #[track_caller]
    pub fn refusal(&self, command: &str) -> String {
        let output = self.place.try_run(&self.script(0, command));
        assert!(
            matches!(output.status.code(), Some(1 | 2)),
            "{command}: {output:?}"
        );
        String::from_utf8(output.stderr).unwrap()
    }

    pub fn wait_until(&self, number: usize, is_met: impl Fn(&Status) -> bool) -> Status {
        let ask = || {
            self.place
                .try_run(&self.script(number, "status --json"))
                .stdout
        };
        wait_for(|| serde_json::from_slice(&ask()).ok().filter(&is_met))
    }

    /// Has a node export a volume, and returns the URI.
    pub fn export(&self, number: usize, volume: &str) -> String {
        let socket = volume.replace('@', "-");
        let command = format!("export {volume} --nbd \"unix:$SOCKETS/{socket}.{number}\"");
        self.run(number, &command).trim().to_owned()
    }

    pub fn client(&self, number: usize, volume: &str) -> Client {
        Client::connect(&self.export(number, volume))
    }
}
