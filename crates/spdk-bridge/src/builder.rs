//! SPDK's settings, and its start.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rmi_runtime::RuntimeBuilder;
use rmi_runtime::raw::hosting::build_with;
use rmi_runtime::scheduler::Scheduler;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::Config;
use crate::rpc::{self, Guard, Method, MethodResult, Schedulers};
use crate::{Error, Spdk, env, framework, host, layout, log, pools};

/// The settings of [`Spdk`]. Only [`start`](Self::start) parks or blocks.
#[derive(Debug, Default)]
#[must_use]
pub struct SpdkBuilder {
    pub(crate) runtime: RuntimeBuilder,
    pub(crate) env: env::Settings,
    pub(crate) config: Option<PathBuf>,
    pub(crate) rpc_socket: Option<PathBuf>,
    pub(crate) methods: Vec<Method>,
    guards: Vec<Guard>,
    first_calls: Vec<(String, Value)>,
    pub(crate) schedulers: Schedulers,
    pub(crate) has_interrupts: bool,
    /// Leaves the subsystems to `framework_start_init`, and calls this if they then fail.
    pub(crate) wait_for_rpc: Option<fn(&Error)>,
}

impl SpdkBuilder {
    /// Sets the cores and the runtime's other settings. SPDK's app thread is on the first core.
    /// DPDK can use 128 cores, so by default a larger machine runs reactors on its first 128.
    pub fn runtime(mut self, runtime: RuntimeBuilder) -> Self {
        self.runtime = runtime;
        self
    }

    /// Applies one of SPDK's JSON configuration files at the start.
    pub fn config_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.config = Some(path.into());
        self
    }

    /// Answers JSON-RPC on this Unix socket, as for SPDK's `rpc.py`. By default there is none.
    ///
    /// It is made with mode 0600, so only the process's user and root can connect.
    pub fn rpc_socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.rpc_socket = Some(path.into());
        self
    }

    /// The memory that DPDK takes at the start. Without huge pages it is all that SPDK's pools and
    /// malloc bdevs can have, and the default is 1 GiB and what the pools of more than two reactors
    /// add. Where there is less, each thread caches fewer buffers.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.env.memory = Some(bytes);
        self
    }

    /// Insists on huge pages, or does without. By default they are used if the process is root's
    /// and enough are free, and otherwise a warning says why not. A few reactors need 864 MiB.
    pub fn huge_pages(mut self, huge_pages: bool) -> Self {
        self.env.huge_pages = Some(huge_pages);
        self
    }

    /// Whether DPDK may use PCI devices that are bound to it. By default it may.
    pub fn pci(mut self, pci: bool) -> Self {
        self.env.no_pci = !pci;
        self
    }

    /// Starts SPDK in its interrupt mode, where an idle reactor sleeps until there is work. Threads
    /// with a module that only polls are still polled, and NVMe bdevs take only PCIe controllers.
    pub fn interrupt_mode(mut self, interrupt_mode: bool) -> Self {
        self.has_interrupts = interrupt_mode;
        self
    }

    /// Whether choosing `dynamic` through `framework_set_scheduler` also starts the cpufreq
    /// governor, if there is no other. By default it does, as in SPDK.
    pub fn cpufreq(mut self, cpufreq: bool) -> Self {
        self.schedulers.no_governor = !cpufreq;
        self
    }

    /// Lets `framework_set_scheduler` choose a scheduler of yours by `name`. `make` gets the call's
    /// parameters other than `name` and `period`. It runs on a thread, and may park.
    pub fn scheduler<P, S>(
        mut self,
        name: impl Into<String>,
        make: impl Fn(P) -> MethodResult<S> + Send + Sync + 'static,
    ) -> Self
    where
        P: DeserializeOwned,
        S: Scheduler,
    {
        self.schedulers.add(name.into(), make);
        self
    }

    /// Adds an RPC method, for the socket, configuration files and [`rpc::call`].
    ///
    /// Each call runs on a thread, and may park. A result of `()` is sent as `true`, as SPDK's are.
    /// An error or a panic is sent as an error.
    ///
    /// ```
    /// # use rmi_spdk as spdk;
    /// # let _limit = rmi_testkit::time_limit();
    /// #[derive(serde::Deserialize)]
    /// #[serde(deny_unknown_fields)]
    /// struct Greet {
    ///     name: String,
    /// }
    /// let builder = spdk::Spdk::builder().rpc_method("greet", |it: Greet| Ok(it.name + ", hello"));
    /// # let builder = builder.pci(false).huge_pages(false);
    /// let _spdk = builder.start()?;
    /// let reply: String = spdk::rpc::call("greet", &serde_json::json!({ "name": "Ada" }))?;
    /// assert_eq!(reply, "Ada, hello");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn rpc_method<P, R>(
        mut self,
        name: impl Into<String>,
        handler: impl Fn(P) -> MethodResult<R> + Send + Sync + 'static,
    ) -> Self
    where
        P: DeserializeOwned,
        R: Serialize,
    {
        self.methods.push(Method::new(name, handler));
        self
    }

    /// Checks each call of `method` before it is carried out, whether it comes from the socket, a
    /// configuration file or [`rpc::call`].
    ///
    /// `check` gets the parameters, which are null if there are none, and may change them. Its error
    /// refuses the call. It may park, and may call other methods. Guarded calls from the socket run
    /// one at a time. The start fails if there is no such method.
    pub fn rpc_guard(
        mut self,
        method: impl Into<String>,
        check: impl Fn(&mut Value) -> MethodResult<()> + Send + Sync + 'static,
    ) -> Self {
        let (method, check) = (method.into(), Box::new(check));
        self.guards.push(Guard { method, check });
        self
    }

    /// Calls a method that SPDK takes only before its subsystems start, such as `nvmf_set_config`.
    /// The call comes before those of the configuration file, and its error fails the start.
    pub fn call_at_start(mut self, method: impl Into<String>, params: Value) -> Self {
        self.first_calls.push((method.into(), params));
        self
    }

    /// Starts DPDK, the reactors and SPDK's subsystems, and applies the configuration. Blocks.
    ///
    /// # Errors
    /// If any of that fails, or SPDK has been started in this process before. A start that failed
    /// counts too, unless its fault was in the runtime's settings or the syntax of the file.
    pub fn start(self) -> Result<Spdk, Error> {
        static HAS_STARTED: AtomicBool = AtomicBool::new(false);
        let Self {
            runtime,
            mut env,
            config,
            rpc_socket,
            methods,
            guards,
            first_calls,
            schedulers,
            has_interrupts,
            wait_for_rpc,
        } = self;
        let config = config
            .as_deref()
            .map_or_else(|| Ok(Config::default()), Config::read)?;
        let (mut lcores, mut allowed_cpus, mut failure) = (Vec::new(), Vec::new(), None);
        env::allow_more_descriptors();
        let runtime = build_with(
            runtime,
            layout::MOST_LCORES,
            |cpus: &[usize], allowed: &[usize], bodies| {
                allowed_cpus = allowed.to_vec();
                let launch = || {
                    let too_many = || {
                        Error::start(
                            "give each reactor an lcore",
                            "DPDK has 128; use fewer cores",
                        )
                    };
                    lcores = layout::lcores(cpus).ok_or_else(too_many)?;
                    if HAS_STARTED.swap(true, SeqCst) {
                        return Err(Error::AlreadyStarted);
                    }
                    log::install();
                    rpc::register_built_in(schedulers)?;
                    env::load_modules()?;
                    rpc::register(methods)?;
                    rpc::install_guards(guards)?;
                    pools::choose_memory(&mut env, lcores.len(), &config);
                    env::launch(env, lcores.clone(), cpus.to_vec(), allowed.to_vec(), bodies)
                };
                let launched = launch().map_err(|error| failure = Some(error));
                launched
                    .map(|main| vec![main])
                    .map_err(|()| rmi_runtime::Error::ShutDown)
            },
        );
        let runtime = runtime.map_err(|error| failure.unwrap_or(error.into()))?;
        host::start(runtime.handle(), &lcores, allowed_cpus, has_interrupts)?;
        // From here on, dropping it stops what has been started.
        let spdk = Spdk::new(runtime);
        rpc::open_private_sockets()?;
        for (method, params) in &first_calls {
            rpc::call::<Value>(method, params)?;
        }
        let rest = framework::prepare(config)?;
        match wait_for_rpc {
            Some(on_failure) => framework::defer(rest, on_failure),
            None => framework::start(&rest)?,
        }
        if let Some(socket) = &rpc_socket {
            // SPDK's tools expect the threads' times to have been counted all along.
            spdk.handle().metrics()?;
            rpc::open_public_socket(socket)?;
        }
        Ok(spdk)
    }
}
