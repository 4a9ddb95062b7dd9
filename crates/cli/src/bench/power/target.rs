//! An NVMe/TCP target in a child process.

use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

const TIMEOUT: Duration = Duration::from_secs(60);

/// The unit of the times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

pub(super) struct Target {
    child: Child,
    folder: TempDir,
    /// One for each subsystem.
    pub(super) addresses: Vec<String>,
}

fn configuration(nqns: &[String], port: u16) -> Value {
    let address = json!({ "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": port.to_string() });
    let call = |method: &str, params: Value| json!({ "method": method, "params": params });
    let (mut bdev, mut nvmf) = (
        vec![],
        vec![call("nvmf_create_transport", json!({ "trtype": "TCP" }))],
    );
    for (index, nqn) in nqns.iter().enumerate() {
        let name = format!("disk{index}");
        bdev.push(call(
            "bdev_malloc_create",
            json!({ "name": name, "num_blocks": 512, "block_size": 4096 }),
        ));
        nvmf.extend([
            call(
                "nvmf_create_subsystem",
                json!({ "nqn": nqn, "allow_any_host": true }),
            ),
            call(
                "nvmf_subsystem_add_ns",
                json!({ "nqn": nqn, "namespace": { "bdev_name": name } }),
            ),
            call(
                "nvmf_subsystem_add_listener",
                json!({ "nqn": nqn, "listen_address": address }),
            ),
        ]);
    }
    json!({ "subsystems": [{ "subsystem": "bdev", "config": bdev }, { "subsystem": "nvmf", "config": nvmf }] })
}

impl Target {
    /// Blocks until it serves. The child inherits the calling OS thread's CPUs.
    pub(super) fn start(
        mut command: Command,
        cores: &[usize],
        subsystems: usize,
    ) -> io::Result<Self> {
        let (folder, port) = (
            tempfile::tempdir()?,
            TcpListener::bind("127.0.0.1:0")?.local_addr()?.port(),
        );
        let nqns =
            Vec::from_iter((0..subsystems).map(|it| format!("nqn.2016-06.io.spdk:power{it}")));
        let [config, socket, log] = ["target.json", "rpc", "log"].map(|it| folder.path().join(it));
        fs::write(&config, configuration(&nqns, port).to_string())?;
        let memory = 1024 + 32 * cores.len() + 4 * subsystems;
        command
            .arg("-c")
            .arg(config)
            .arg("-r")
            .arg(socket)
            .args(["-u", "--no-huge"]);
        command.args([
            "-m",
            &format!("{cores:?}").replace(' ', ""),
            "-s",
            &memory.to_string(),
        ]);
        let address =
            |nqn| format!("trtype:TCP adrfam:IPv4 traddr:127.0.0.1 trsvcid:{port} subnqn:{nqn}");
        let mut target = Self {
            child: command
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(File::create(&log)?)
                .spawn()?,
            folder,
            addresses: nqns.iter().map(address).collect(),
        };
        // spdk_tgt answers before it has applied its whole configuration.
        let is_listening = |all: Value| {
            let listeners = all
                .as_array()
                .into_iter()
                .flatten()
                .map(|it| &it["listen_addresses"][0]);
            listeners.filter(|it| it.is_object()).count() >= subsystems
        };
        let began = Instant::now();
        while !target
            .call("nvmf_get_subsystems", json!({}))
            .is_ok_and(is_listening)
        {
            if target.child.try_wait()?.is_some() || began.elapsed() > TIMEOUT {
                let log = fs::read_to_string(log)?;
                return Err(io::Error::other(format!(
                    "it did not start, and wrote:\n{log}"
                )));
            }
            thread::sleep(Duration::from_millis(20));
        }
        Ok(target)
    }

    /// Blocks.
    pub(super) fn call(&self, method: &str, params: Value) -> io::Result<Value> {
        let mut socket = UnixStream::connect(self.folder.path().join("rpc"))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        socket.write_all(request.to_string().as_bytes())?;
        let mut reply = Value::deserialize(&mut serde_json::Deserializer::from_reader(
            BufReader::new(socket),
        ))?;
        match reply.get("error") {
            Some(error) => Err(io::Error::other(format!("`{method}` failed: {error}"))),
            None => Ok(reply["result"].take()),
        }
    }

    /// Of all of its OS threads, in user code and in the kernel.
    pub(super) fn cpu_time(&self) -> io::Result<Duration> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.child.id()))?;
        let fields = stat
            .rsplit(')')
            .next()
            .unwrap_or_default()
            .split_whitespace();
        let ticks: Result<u32, _> = fields.skip(11).take(2).map(str::parse::<u32>).sum();
        Ok(TICK * ticks.map_err(io::Error::other)?)
    }
}

impl Drop for Target {
    /// It is asked first, so that its governor puts the frequencies back.
    fn drop(&mut self) {
        let began = Instant::now();
        if self
            .call("spdk_kill_instance", json!({ "sig_name": "SIGTERM" }))
            .is_ok()
        {
            while matches!(self.child.try_wait(), Ok(None)) && began.elapsed() < TIMEOUT {
                thread::sleep(Duration::from_millis(10));
            }
        }
        drop((self.child.kill(), self.child.wait()));
    }
}
