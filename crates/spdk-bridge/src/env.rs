//! DPDK's environment, and reactors on its lcores.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::{io, mem, ptr};

use rmi_runtime::raw::hosting::ReactorBody;
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::log::{self, Mark};
use crate::{Error, dma, layout, sys};

/// [`choose_memory`](crate::pools::choose_memory) fills in what the user has left open.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub(crate) memory: Option<usize>,
    /// `None` uses huge pages if it can.
    pub(crate) huge_pages: Option<bool>,
    pub(crate) no_pci: bool,
}

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn pthread_setattr_default_np(attributes: *const libc::pthread_attr_t) -> c_int;
    fn pthread_getattr_default_np(attributes: *mut libc::pthread_attr_t) -> c_int;
}

/// Whether some thread may still use DPDK's memory.
pub(crate) static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// `IoBuf`s then come from DPDK's memory, and any OS thread may hold one to the end.
static HAS_HUGE_PAGES: AtomicBool = AtomicBool::new(false);

/// SPDK's destructor unmaps DPDK's memory, so it is skipped while that is in use (invariant 5). DPDK's
/// thread for vhost sockets uses it to the end.
extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    if IS_IN_USE.load(SeqCst)
        || HAS_HUGE_PAGES.load(SeqCst)
        || crate::export::guests::may_have_guests()
    {
        // SAFETY: null flushes every stream.
        unsafe {
            libc::fflush(ptr::null_mut());
            libc::_exit(status);
        }
    }
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub(crate) fn numa_node_of(lcore: u32) -> i32 {
    // SAFETY: SPDK checks the number, and reads DPDK's table of lcores.
    unsafe { sys::spdk_env_get_numa_id(lcore) }
}

/// Each reactor and SPDK thread has descriptors, and each host may connect once for each of its
/// cores. The usual soft limit of 1,024 is too few for that.
pub(crate) fn allow_more_descriptors() {
    let mut limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(1 << 20);
    limit.current = limit.current.map(|current| current.max(wanted));
    let _ = setrlimit(Resource::Nofile, limit);
}

/// Loads the modules of a shared SPDK. They bring SPDK's own reactors, whose RPC methods must find
/// their names taken already, and complain of that.
pub(crate) fn load_modules() -> Result<(), Error> {
    std::hint::black_box(sys::ANCHORS);
    let paths = sys::SHARED_MODULES
        .split_terminator(':')
        .filter_map(|path| CString::new(path).ok());
    // SAFETY: the libraries are those that the build found, and `dlerror` follows a failure.
    let load = |path: &CString| unsafe {
        let is_loaded = !libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_GLOBAL).is_null();
        (!is_loaded).then(|| {
            CStr::from_ptr(libc::dlerror())
                .to_string_lossy()
                .into_owned()
        })
    };
    // A library may need the variables of one that comes later in the list.
    let mut left = Vec::from_iter(paths);
    loop {
        let (before, mut cause) = (left.len(), None);
        log::muted(|| left.retain(|path| load(path).map(|error| cause = Some(error)).is_some()));
        match cause {
            None => return Ok(()),
            Some(cause) if left.len() == before => return Err(Error::start("load SPDK", cause)),
            Some(_) => {}
        }
    }
}

/// Sets DPDK up on a new OS thread, which becomes its main lcore and runs the first reactor.
pub(crate) fn launch(
    settings: Settings,
    lcores: Vec<u32>,
    cpus: Vec<usize>,
    allowed: Vec<usize>,
    bodies: Vec<ReactorBody>,
) -> Result<JoinHandle<()>, Error> {
    let (report, outcome) = mpsc::channel();
    let main = move || {
        // DPDK gives its control threads whatever of this the lcores leave.
        drop(rmi_runtime::raw::hosting::pin_to(&allowed));
        if let Err(error) = set_up(&settings, &lcores, &cpus) {
            return drop(report.send(Err(error)));
        }
        keep_new_threads_unpinned(&allowed);
        drop(report.send(Ok(())));
        let mut bodies = lcores.into_iter().zip(bodies);
        let first = bodies.next();
        for (lcore, body) in bodies {
            let body = Box::into_raw(Box::new(body));
            // SAFETY: `run_body` takes the box, unless the launch fails.
            unsafe {
                if sys::spdk_env_thread_launch_pinned(lcore, Some(run_body), body.cast()) != 0 {
                    drop(Box::from_raw(body));
                }
            }
        }
        first.into_iter().for_each(|(_, body)| body());
        // SAFETY: this is the main lcore.
        unsafe { sys::spdk_env_thread_wait_all() };
    };
    let builder = thread::Builder::new()
        .name("rmi-reactor-0".to_owned())
        .stack_size(8 << 20);
    let main = builder
        .spawn(main)
        .map_err(|error| Error::start("start DPDK's thread", error))?;
    outcome
        .recv()
        .unwrap_or(Err(Error::NotRunning))
        .map(|()| main)
}

unsafe extern "C" fn run_body(body: *mut c_void) -> c_int {
    // SAFETY: `launch` passes a box, once.
    let body = unsafe { Box::from_raw(body.cast::<ReactorBody>()) };
    body();
    0
}

fn set_up(settings: &Settings, lcores: &[u32], cpus: &[usize]) -> Result<(), Error> {
    let (has_huge_pages, memory) = (settings.huge_pages == Some(true), settings.memory);
    let map = CString::new(layout::lcore_map(lcores, cpus)).expect("it is digits and signs");
    let mut options = sys::spdk_env_opts::default();
    options.opts_size = size_of_val(&options);
    let mark = Mark::now();
    // SAFETY: the options and their strings outlive the calls, and this runs once in a process.
    let status = unsafe {
        sys::spdk_env_opts_init(&mut options);
        options.name = c"rmi".as_ptr();
        (options.core_mask, options.lcore_map) = (ptr::null(), map.as_ptr());
        options.main_core = lcores[0] as c_int;
        options.mem_size = memory.map_or(-1, |bytes| bytes.div_ceil(1 << 20).min(1 << 30) as c_int);
        (options.no_huge, options.no_pci) = (!has_huge_pages, settings.no_pci);
        sys::spdk_env_init(&options)
    };
    if status != 0 {
        let cause = mark.explain(io::Error::from_raw_os_error(status.abs()));
        let fix = match has_huge_pages {
            _ if status == -libc::ENOTSUP => "build SPDK for this CPU, with --target-arch",
            true => "reserve huge pages with SPDK's setup.sh, or ask for no-huge mode",
            false => "ask for another size of memory",
        };
        return Err(Error::start("set DPDK up", format!("{cause}; {fix}")));
    }
    IS_IN_USE.store(true, SeqCst);
    HAS_HUGE_PAGES.store(has_huge_pages, SeqCst);
    // SAFETY: the handler takes no argument of ours.
    unsafe { on_exit(at_exit, ptr::null_mut()) };
    dma::install(has_huge_pages)
}

/// Modules and their libraries start threads from a reactor, mostly with the default attributes
/// (invariant 9).
fn keep_new_threads_unpinned(allowed: &[usize]) {
    // SAFETY: all-zero is a valid set, every CPU that is added fits it, and the attributes are
    // initialised before they are used.
    unsafe {
        let (mut cpus, mut attributes): (libc::cpu_set_t, _) = mem::zeroed();
        let fitting = allowed
            .iter()
            .filter(|&&cpu| cpu < libc::CPU_SETSIZE as usize);
        fitting.for_each(|&cpu| libc::CPU_SET(cpu, &mut cpus));
        if pthread_getattr_default_np(&mut attributes) == 0 {
            libc::pthread_attr_setaffinity_np(&mut attributes, size_of_val(&cpus), &cpus);
            pthread_setattr_default_np(&attributes);
            libc::pthread_attr_destroy(&mut attributes);
        }
    }
}
