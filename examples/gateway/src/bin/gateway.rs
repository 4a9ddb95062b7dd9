//! The command `gateway`: the server, and a client for its RPC methods.

#![forbid(unsafe_code)]

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::{Parser, Subcommand};
use rmi::spdk::{Spdk, target};
use rmi_gateway::{Addition, Ceph, Gateway, Name, Portal};
use serde::Deserialize;
use serde_json::{Value, json};

/// Ceph's RBD images, encrypted and exported over NVMe-oF
#[derive(Parser)]
#[command(
    name = "gateway",
    after_help = "\
Example:
  gateway serve --listen 127.0.0.1:4420 &
  (umask 077; openssl rand -hex 32 >vol.key)
  gateway add vol --image rbd/vol --key-file vol.key --host \"$(cat /etc/nvme/hostnqn)\" --format"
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
        /// Options of `rmi target`, such as --config and --cores
        #[arg(last = true)]
        target: Vec<String>,
    },
    /// Have a running gateway export an image
    Add(Addition),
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
            target,
        } => match std::fs::File::open(&ceph.ceph_conf) {
            Ok(_) => {
                let builder =
                    Gateway::install(ceph, portal, Spdk::builder().rpc_socket(rpc_socket));
                return target::main_with(
                    builder,
                    ["gateway serve --".to_owned()].into_iter().chain(target),
                );
            }
            Err(error) => Err(error).context(format!(
                "could not read {} (`--ceph-conf` names another)",
                ceph.ceph_conf.display()
            )),
        },
        Command::Add(addition) => add(&rpc_socket, addition),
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

fn add(socket: &Path, mut addition: Addition) -> Result<()> {
    let key_file = &mut addition.volume.key_file;
    // A key that is given in place of its file goes no further than here.
    key_file
        .metadata()
        .context("could not find the file that --key-file names")?;
    *key_file = std::path::absolute(&key_file)?;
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
        .with_context(absent)?;
    match (&reply["result"], reply["error"]["message"].as_str()) {
        (_, Some(message)) => bail!("{message}"),
        (Value::Bool(_), _) => Ok(()),
        (result, _) => Ok(writeln!(std::io::stdout(), "{result:#}")?),
    }
}
