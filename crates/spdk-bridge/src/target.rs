//! A whole SPDK target as a function: `rmi target`, for your own crate.
//!
//! ```no_run
//! # use rmi_spdk as spdk;
//! fn main() -> std::process::ExitCode {
//!     spdk::target::main(spdk::Spdk::builder().rpc_method("ping", |()| Ok("pong")))
//! }
//! ```

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::Duration;

use clap::Parser;
use rmi_io::Endpoint;
use rmi_io::signal::{Signal, Signals};
use rmi_values::Cores;
use serde_json::json;

use crate::export::guests;
use crate::{Error, Spdk, SpdkBuilder, rpc};

/// Run SPDK's targets and bdevs on rmi's reactors, as spdk_tgt does
#[derive(Parser)]
#[command(after_help = "\
Examples:
  rmi target --config target.json
  rmi target -m 0x3 -r /tmp/spdk.sock --no-huge -s 2048
  rmi target --config target.json --scheduler dynamic

It prints one line once the configuration is applied, and runs until SIGTERM, SIGINT or SIGHUP.
It then flushes its devices. A second signal ends it at once, without that.")]
struct Options {
    /// Apply this JSON configuration file
    #[arg(short, long, visible_alias = "json", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Answer JSON-RPC on this socket, which only this user and root can use [default: /var/tmp/spdk.sock]
    #[arg(short, long, value_name = "PATH")]
    rpc_socket: Option<PathBuf>,
    /// Make vhost's sockets in this folder [default: the current one]
    #[arg(short = 'S', long, value_name = "FOLDER")]
    vhost_sockets: Option<PathBuf>,
    /// CPUs to run on, such as 0x3, 0-1 or [0,1] [default: all allowed, up to 128]
    #[arg(long, value_name = "LIST", value_parser = rmi_values::cores)]
    cores: Option<Cores>,
    /// The same, where bare digits are a hexadecimal mask, as in SPDK
    #[arg(short = 'm', long, value_name = "MASK", conflicts_with = "cores", value_parser = rmi_values::mask)]
    cpumask: Option<Cores>,
    /// DPDK's memory, in MiB or with a suffix [default without huge pages: 1024, and about 30 for each core past two]
    #[arg(short = 's', long, value_name = "SIZE", value_parser = memory)]
    mem_size: Option<usize>,
    /// Use ordinary memory even if there are huge pages
    #[arg(long)]
    no_huge: bool,
    /// Leave PCI devices alone
    #[arg(short = 'u', long)]
    no_pci: bool,
    /// Let idle reactors nap, which adds up to 0.2 ms to the next request
    #[arg(long)]
    nap: bool,
    /// Start with this scheduler: static, or dynamic, which lets idle cores rest [default: static]
    #[arg(long, value_name = "NAME")]
    scheduler: Option<String>,
    /// The most that resting under `dynamic` may add to a request [default: 1000]
    #[arg(long, value_name = "MICROSECONDS")]
    wake_latency: Option<u64>,
    /// Leave the CPUs' frequencies alone under `dynamic`
    #[arg(long)]
    no_governor: bool,
    /// Have idle reactors sleep until there is work, where SPDK's modules allow that
    #[arg(long)]
    interrupt_mode: bool,
    /// Start the subsystems only at the RPC call framework_start_init
    #[arg(long)]
    wait_for_rpc: bool,
    /// Serve figures for Prometheus on HOST:PORT, or a PORT of 127.0.0.1, to anyone who can connect
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<String>,
    /// Log this much: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: tracing::Level,
    /// Give up a shutdown after this long, and exit with status 1
    #[arg(long, value_name = "SECONDS", default_value = "30")]
    shutdown_timeout: u64,
}

fn memory(text: &str) -> Result<usize, String> {
    let is_bare = text.bytes().all(|byte| byte.is_ascii_digit());
    let bytes = rmi_values::size(&if is_bare {
        format!("{text}M")
    } else {
        text.to_owned()
    })?;
    Some(bytes)
        .filter(|&bytes| bytes > 0)
        .ok_or_else(|| "it must be more than 0".to_owned())
}

/// Reads the process's arguments, starts SPDK, serves until a signal, and stops. Blocks.
///
/// The arguments are those of `rmi target`, and override `builder`. The log goes to stderr, unless a
/// `tracing` subscriber has been set. The status is 2 for a usage error, and 1 for any other.
pub fn main(builder: SpdkBuilder) -> ExitCode {
    main_with(builder, std::env::args_os())
}

/// Like [`main`], with these arguments. The first is the program's name. Blocks.
pub fn main_with(
    builder: SpdkBuilder,
    arguments: impl IntoIterator<Item = impl Into<OsString>>,
) -> ExitCode {
    let options = match Options::try_parse_from(arguments.into_iter().map(Into::into)) {
        Ok(options) => options,
        Err(error) => {
            drop(error.print());
            return ExitCode::from(error.exit_code() as u8);
        }
    };
    if let Some(Err(error)) = options
        .scheduler
        .as_ref()
        .map(|it| builder.schedulers.check_name(it))
    {
        eprintln!("error: {error}");
        return ExitCode::from(2);
    }
    drop(
        tracing_subscriber::fmt()
            .with_max_level(options.log_level)
            .with_writer(std::io::stderr)
            .log_internal_errors(false)
            .try_init(),
    );
    let Err(error) = run(builder, options) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error}");
    use rmi_runtime::Error::{CoreNotAllowed, InvalidSetting};
    ExitCode::from(
        if let Error::Runtime(CoreNotAllowed { .. } | InvalidSetting { .. }) = error {
            2
        } else {
            1
        },
    )
}

fn run(mut builder: SpdkBuilder, options: Options) -> Result<(), Error> {
    let hangup = Some(Signal::Hangup).filter(|hangup| !hangup.is_ignored());
    let signals = Signals::new(
        [Signal::Interrupt, Signal::Terminate]
            .into_iter()
            .chain(hangup),
    );
    let signals = signals.map_err(|error| Error::start("catch signals", error))?;
    builder.has_interrupts |= options.interrupt_mode;
    builder.schedulers.no_governor |= options.no_governor;
    builder.wait_for_rpc = options.wait_for_rpc.then_some(give_up);
    builder.runtime = builder
        .runtime
        .always_poll(!options.nap && !builder.has_interrupts);
    if let Some(Cores(cores)) = options.cores.or(options.cpumask) {
        builder.runtime = builder.runtime.cores(cores);
    }
    let socket = options.rpc_socket.or(builder.rpc_socket.take());
    let socket = socket.unwrap_or_else(|| "/var/tmp/spdk.sock".into());
    builder.config = options.config.or(builder.config);
    builder.env.memory = options.mem_size.or(builder.env.memory);
    builder.env.huge_pages = options.no_huge.then_some(false).or(builder.env.huge_pages);
    builder.env.no_pci |= options.no_pci;
    if let Some(folder) = &options.vhost_sockets {
        guests::keep_sockets_in(folder)?;
    }
    let spdk = builder.rpc_socket(&socket).start()?;
    let _control = rmi_io::raw::open_diagnostics(spdk.handle());
    let metrics = options
        .metrics
        .map(|address| Endpoint::start(spdk.handle(), address));
    let metrics = metrics
        .transpose()
        .map_err(|error| Error::start("open the endpoint", error))?;
    metrics
        .iter()
        .for_each(|it| tracing::info!("the figures are at {}", it.url()));
    choose_scheduler(&spdk, options.scheduler, options.wake_latency)?;
    drop(std::io::Write::write_fmt(
        &mut std::io::stdout(),
        format_args!("ready; RPC is on {}\n", socket.display()),
    ));
    // It fails only if it is cancelled, which is as good as a signal.
    drop(signals.wait());
    drop(signals);
    tracing::info!("stopping; a second signal ends the process at once");
    let stopped = spdk.shutdown(Duration::from_secs(options.shutdown_timeout));
    match FAILED_START.get() {
        Some(cause) => Err(Error::start("finish the start", cause)),
        None => stopped,
    }
}

/// Why a start that waited for `framework_start_init` failed.
static FAILED_START: OnceLock<String> = OnceLock::new();

fn give_up(error: &Error) {
    FAILED_START.get_or_init(|| error.to_string());
    rpc::signal_this_process(libc::SIGTERM);
}

/// The options go over what the configuration has chosen.
fn choose_scheduler(spdk: &Spdk, name: Option<String>, latency: Option<u64>) -> Result<(), Error> {
    let name = match latency {
        Some(micros) => {
            rpc::set_wake_latency(Duration::from_micros(micros));
            let present = spdk.handle().scheduler_status()?.scheduler;
            name.or(Some(present).filter(|it| it == "dynamic"))
        }
        None => name,
    };
    name.map_or(Ok(()), |name| {
        rpc::call::<bool>("framework_set_scheduler", &json!({ "name": name })).map(drop)
    })
}
