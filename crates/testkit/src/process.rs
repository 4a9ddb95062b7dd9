//! Server processes in a folder of their own.
#![allow(missing_docs, reason = "the names say it")]

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::Duration;

use rustix::process::Pid;
pub use rustix::process::Signal;
use tempfile::TempDir;

use crate::nbd::Client;
use crate::{TimeLimit, time_limit_of};

pub struct Sandbox {
    /// On the build's disk, as `/tmp` may be in memory.
    folder: TempDir,
    /// With a short path.
    sockets: TempDir,
    program: String,
    _limit: TimeLimit,
}

impl Sandbox {
    /// A new folder in `parent`, for testing `program`, which scripts call `$RMI`.
    pub fn new(parent: &str, program: &str, limit: Duration) -> Self {
        let folder = tempfile::tempdir_in(parent).unwrap();
        Self {
            folder,
            sockets: tempfile::tempdir().unwrap(),
            program: program.to_owned(),
            _limit: time_limit_of(limit),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn socket(&self) -> PathBuf {
        self.sockets.path().join("socket")
    }

    /// The folder of the control sockets.
    pub fn control(&self) -> PathBuf {
        self.sockets.path().join("control")
    }

    /// `$SERVE` in `script` starts the server, and `$NBD` has it listen on this place's socket.
    /// `$SOCKETS` is a folder for others.
    fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        let script = script.replace("$SERVE", r#"exec "$RMI" serve"#);
        command
            .args(["-ec", &script])
            .current_dir(self.folder.path())
            .env("RMI", &self.program)
            .env("SOCKETS", self.sockets.path())
            .env("RMI_CONTROL_DIR", self.control());
        command.env("NBD", format!("--nbd=unix:{}", self.socket().display()));
        command
    }

    pub fn try_run(&self, script: &str) -> Output {
        self.shell(script).output().unwrap()
    }

    /// Returns the output of a script that must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let Output {
            status,
            stdout,
            stderr,
        } = self.try_run(script);
        let [stdout, stderr] = [stdout, stderr].map(|text| String::from_utf8(text).unwrap());
        assert!(status.success(), "{script}\n{status}\n{stdout}{stderr}");
        stdout
    }

    #[track_caller]
    pub fn serve(&self, script: &str) -> Served {
        self.serve_as("log", script)
    }

    /// Starts a server whose stderr is the file `log`, and waits for its first line. Its stdin ends
    /// with this process.
    #[track_caller]
    pub fn serve_as(&self, log: &str, script: &str) -> Served {
        let log = self.path(log);
        let mut command = self.shell(script);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(fs::File::create(&log).unwrap());
        let mut served = Served {
            child: command.spawn().unwrap(),
            uri: String::new(),
            log,
        };
        let stdout = served.child.stdout.take().unwrap();
        let line = BufReader::new(stdout).lines().next();
        served.uri = line
            .unwrap_or_else(|| panic!("{script}: {}", served.log()))
            .unwrap();
        served
    }
}

pub struct Served {
    pub child: Child,
    /// The first line of its output.
    pub uri: String,
    log: PathBuf,
}

impl Served {
    pub fn client(&self) -> Client {
        Client::connect(&self.uri)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.child.wait().unwrap()
    }

    #[track_caller]
    pub fn stop(&mut self) {
        assert_eq!(self.end(Signal::TERM).code(), Some(0), "{}", self.log());
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        drop((self.child.kill(), self.child.wait()));
        if std::thread::panicking() {
            let log = fs::read_to_string(&self.log).unwrap_or_default();
            let lines = Vec::from_iter(log.lines());
            let end = lines[lines.len().saturating_sub(30)..].join("\n");
            eprintln!("the end of {}:\n{end}", self.log.display());
        }
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    parts
        .iter()
        .for_each(|part| assert!(text.contains(part), "`{part}` is not in:\n{text}"));
}

pub fn free_port() -> u16 {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port()
}

/// The reply of a metrics endpoint on loopback.
pub fn scrape(port: u16) -> String {
    let mut client = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    client.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    std::io::read_to_string(client).unwrap()
}
