//! What every call passes before SPDK sees it, whether it is from the socket, a file or
//! [`call`](super::call).

use std::fmt;
use std::sync::OnceLock;

use rmi_sync::oneshot::Writer;
use serde::Deserialize;
use serde_json::Value;

use super::MethodResult;
use super::client::exchange;
use super::methods::{INTERNAL_ERROR, INVALID_PARAMS, code_of};
use super::sockets::Visit;
use crate::export::guests;
use crate::{Error, keys, sys};

/// Refuses a call, or changes it and lets it [`proceed`](Call::proceed). It may park, and may call
/// other methods. It runs on a thread, or on the OS thread that made the call.
type Hook = fn(Call) -> Reply;

/// A method's hooks run in this order.
const HOOKS: &[(&str, Hook)] = &[
    // Keep one row to a line.
    ("bdev_aio_create", crate::bdev::adopt_after),
    ("bdev_lvol_create_lvstore", crate::bdev::adopt_after),
    ("bdev_uring_create", crate::bdev::adopt_after),
    (
        "bdev_lvol_decouple_parent",
        crate::bdev::between_allocations,
    ),
    ("bdev_lvol_delete", crate::bdev::between_allocations),
    ("bdev_lvol_inflate", crate::bdev::between_allocations),
    ("bdev_lvol_resize", crate::bdev::between_allocations),
    ("bdev_lvol_snapshot", crate::bdev::between_allocations),
    ("bdev_raid_add_base_bdev", crate::bdev::check_export),
    ("iscsi_create_target_node", crate::bdev::check_export),
    ("iscsi_target_node_add_lun", crate::bdev::check_export),
    ("nbd_start_disk", crate::bdev::check_export),
    ("nvmf_subsystem_add_ns", crate::bdev::check_export),
    ("vhost_create_blk_controller", crate::bdev::check_export),
    (
        "vhost_scsi_controller_add_target",
        crate::bdev::check_export,
    ),
    ("vhost_create_blk_controller", guests::admit_guests),
    ("vhost_create_scsi_controller", guests::admit_guests),
    ("vhost_start_scsi_controller", guests::admit_guests),
    ("bdev_nvme_attach_controller", crate::nvme::check_attach),
    ("iscsi_set_options", crate::pools::size_pdu_pool),
    ("nvmf_create_transport", crate::pools::size_transport),
];

type Check = dyn Fn(&mut Value) -> MethodResult<()> + Send + Sync;

/// A user's check of one method's calls. They run before the hooks.
pub(crate) struct Guard {
    pub(crate) method: String,
    pub(crate) check: Box<Check>,
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.method.fmt(f)
    }
}

static GUARDS: OnceLock<Vec<Guard>> = OnceLock::new();

/// Call it once, when every method has been registered.
pub(crate) fn install_guards(guards: Vec<Guard>) -> Result<(), Error> {
    let is_unknown = |it: &&Guard| super::is_for_the_start(&it.method).is_none();
    if let Some(Guard { method, .. }) = guards.iter().find(is_unknown) {
        let cause = super::no_such_method(method);
        return Err(Error::start("guard an RPC method", cause));
    }
    GUARDS.set(guards).map_err(|_| Error::AlreadyStarted)
}

pub(super) fn is_guarded(method: &str) -> bool {
    let mut guards = GUARDS.get().into_iter().flatten();
    guards.any(|guard| guard.method == method)
}

/// The result's JSON.
pub(crate) type Reply = Result<String, Fault>;

/// An error, as JSON-RPC has it.
#[derive(Debug, Deserialize)]
pub(crate) struct Fault {
    pub(crate) code: i32,
    pub(crate) message: String,
}

impl Fault {
    /// `code` is a negated `errno`, or one of JSON-RPC's.
    pub(crate) fn new(code: i32, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self { code, message }
    }

    pub(super) fn shutting_down() -> Self {
        Self::new(INTERNAL_ERROR, "SPDK is shutting down")
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::new(INTERNAL_ERROR, error)
    }
}

/// A call on its way to SPDK.
pub(crate) struct Call {
    pub(crate) method: String,
    /// Null if there are none.
    pub(crate) params: Value,
    /// The parameters as a client wrote them, in which SPDK refuses a repeated key.
    pub(super) written: Option<String>,
    /// Dropped once SPDK has the call, which lets the next one of the same client go.
    pub(super) turn: Option<Writer<()>>,
    visit: Visit,
    next_hook: usize,
}

impl Call {
    pub(super) fn new(method: String, params: Value, visit: Visit) -> Self {
        Self {
            method,
            params,
            written: None,
            turn: None,
            visit,
            next_hook: 0,
        }
    }

    fn check_keys(&self) -> Result<(), Fault> {
        keys::check(&self.method, self.params.as_object(), sys::DECODERS)
            .map_err(|cause| Fault::new(INVALID_PARAMS, cause))
    }

    /// Takes a new call through every check to its method, and parks until the reply.
    pub(super) fn run(mut self) -> Reply {
        self.check_keys()?;
        for guard in GUARDS.get().into_iter().flatten() {
            if guard.method == self.method {
                (guard.check)(&mut self.params)
                    .map_err(|error| Fault::new(code_of(&*error), error))?;
                self.check_keys()?;
            }
        }
        self.proceed()
    }

    /// Runs the hooks that are left and then the method, and parks until its reply.
    pub(crate) fn proceed(mut self) -> Reply {
        while let Some((method, hook)) = HOOKS.get(self.next_hook) {
            self.next_hook += 1;
            if *method == self.method {
                return hook(self);
            }
        }
        let is_unchanged =
            |text: &String| serde_json::from_str(text).is_ok_and(|it: Value| it == self.params);
        let params = self.written.filter(is_unchanged);
        let params = params.unwrap_or_else(|| self.params.to_string());
        exchange(&self.visit, &self.method, &params, || drop(self.turn))
    }
}
