//! The command `gateway`: the server, and a client for its RPC methods.

#![forbid(unsafe_code)]

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::{Parser, Subcommand};
use rmi::spdk::{Spdk, target};
use rmi_gateway::{Addition, Admission, Ceph, Gateway, Name, Portal};
use serde::Deserialize;
use serde_json::{Value, json};

/// Ceph's RBD images, encrypted and exported over NVMe-oF
#[derive(Parser)]
#[command(
    name = "gateway",
    after_help = "\
Examples:
  gateway serve --listen 127.0.0.1:4420 &
  (umask 077; openssl rand -hex 32 >vol.key)
  gateway add vol --image rbd/vol --key-file vol.key --host \"$(cat /etc/nvme/hostnqn)\" --format

Beyond loopback, each host proves that it knows a secret:
  gateway serve --listen 192.0.2.1:4420 &
  (umask 077; nvme gen-dhchap-key >host.secret)
  gateway add vol --image rbd/vol --key-file vol.key --host HOST_NQN --secret-file host.secret"
)]
struct Options {
    /// The gateway's JSON-RPC socket
    #[arg(
        short,
        long,
        global = true,
        value_name = "PATH",
        default_value = "/var/tmp/spdk.sock"
    )]
    rpc_socket: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a gateway
    Serve {
        #[command(flatten)]
        ceph: Ceph,
        #[command(flatten)]
        portal: Portal,
        #[command(flatten)]
        admission: Admission,
        /// Serve figures for Prometheus on HOST:PORT, or a PORT of 127.0.0.1, to anyone who can connect
        #[arg(long, value_name = "ADDRESS")]
        metrics: Option<String>,
        /// Options of `rmi target`, such as --config and --cores
        #[arg(last = true)]
        target: Vec<String>,
    },
    /// Have a running gateway export an image
    Add {
        #[command(flatten)]
        addition: Addition,
        /// A host's secret, from `nvme gen-dhchap-key`, in a file that only its owner can read. Give
        /// one for each --host, in the same order. Beyond loopback they are needed
        #[arg(long = "secret-file", value_name = "PATH")]
        secret_files: Vec<PathBuf>,
    },
    /// Have it stop exporting one; the image stays
    Remove(Name),
    /// List its volumes
    List,
}

fn main() -> ExitCode {
    let Options {
        rpc_socket,
        command,
    } = Options::parse();
    let result = match command {
        Command::Serve {
            ceph,
            portal,
            admission,
            metrics,
            target,
        } => {
            let builder = Spdk::builder().rpc_socket(rpc_socket);
            let installed = check_readable(&ceph.ceph_conf)
                .and_then(|()| Gateway::install(ceph, portal, admission, builder));
            match installed {
                Ok(builder) => {
                    let metrics = metrics.map(|address| format!("--metrics={address}"));
                    let arguments = ["gateway serve --".to_owned()]
                        .into_iter()
                        .chain(metrics)
                        .chain(target);
                    return target::main_with(builder, arguments);
                }
                Err(error) => Err(error),
            }
        }
        Command::Add {
            addition,
            secret_files,
        } => add(&rpc_socket, addition, &secret_files),
        Command::Remove(name) => ask(
            &rpc_socket,
            json!({ "method": "gateway_remove_volume", "params": name }),
        ),
        Command::List => ask(&rpc_socket, json!({ "method": "gateway_list_volumes" })),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn check_readable(ceph_conf: &Path) -> Result<()> {
    let path = ceph_conf.display();
    std::fs::File::open(ceph_conf)
        .map(drop)
        .with_context(|| format!("could not read {path} (`--ceph-conf` names another)"))
}

/// A secret that is given in place of its file goes no further than here.
fn locate(file: &Path, option: &str) -> Result<PathBuf> {
    file.metadata()
        .with_context(|| format!("could not find the file that {option} names"))?;
    Ok(std::path::absolute(file)?)
}

fn add(socket: &Path, mut addition: Addition, secret_files: &[PathBuf]) -> Result<()> {
    let Addition { volume, hosts, .. } = &mut addition;
    if ![0, hosts.len()].contains(&secret_files.len()) {
        let (hosts, files) = (hosts.len(), secret_files.len());
        let message = format!(
            "there are {hosts} of --host and {files} of --secret-file; give one file for each host\n"
        );
        clap::Error::raw(clap::error::ErrorKind::WrongNumberOfValues, message).exit();
    }
    volume.key_file = locate(&volume.key_file, "--key-file")?;
    for (host, file) in hosts.iter().zip(secret_files) {
        let file = locate(file, "--secret-file")?;
        volume.secret_files.insert(host.clone(), file);
    }
    ask(
        socket,
        json!({ "method": "gateway_add_volume", "params": serde_json::to_value(addition)? }),
    )
}

/// Makes a call, and prints its result.
fn ask(socket: &Path, mut request: Value) -> Result<()> {
    (request["jsonrpc"], request["id"]) = (json!("2.0"), json!(1));
    let absent = || {
        format!(
            "no gateway answers at {} (`--rpc-socket` names another)",
            socket.display()
        )
    };
    let mut stream = UnixStream::connect(socket).with_context(absent)?;
    stream.write_all(request.to_string().as_bytes())?;
    let reply = Value::deserialize(&mut serde_json::Deserializer::from_reader(stream))
        .context("the gateway stopped before it answered; the call may have taken effect")?;
    match (&reply["result"], reply["error"]["message"].as_str()) {
        (_, Some(message)) => bail!("{message}"),
        (Value::Bool(_), _) => Ok(()),
        (result, _) => Ok(writeln!(std::io::stdout(), "{result:#}")?),
    }
}
