//! Where `fs` meets a simulated machine's own files.
//!
//! They are real files in a folder of the simulation's. `rmi::sim` hears of each change beforehand, so that a
//! crash can undo it.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rmi_runtime::raw::simulation::{is_simulated, local, machine, random_below};

/// One machine's files. The paths that it is given are those that [`locate`](Self::locate) has returned. No
/// method parks.
pub trait Files {
    /// Where the host keeps what the machine knows as `path`, which is absolute and has no `..`.
    fn locate(&self, path: &Path) -> io::Result<PathBuf>;
    /// The file or folder has just been made.
    fn note_created(&self, path: &Path) -> io::Result<()>;
    /// Renames a file or a folder, or with no `to` removes a file.
    fn relink(&self, from: &Path, to: Option<&Path>) -> io::Result<()>;
    /// The range is about to be written, or else zeroed or cut off.
    fn before_change(
        &self,
        file: BorrowedFd<'_>,
        range: Range<u64>,
        is_write: bool,
    ) -> io::Result<()>;
    /// Makes the changes to a file or a folder durable.
    fn sync(&self, file: BorrowedFd<'_>) -> io::Result<()>;
    /// Undoes some of what is not durable.
    fn crash(&self) -> io::Result<()>;
}

/// What must happen at a crash, since the kernel would do it for a dead process. It holds while this lives.
pub type CrashHook = Arc<Hook>;
type Hook = dyn Fn() + Send + Sync;

/// A simulation's one table of them. The main machine is not in it, and has the host's files.
#[derive(Default)]
pub struct FilesOfMachines {
    files: RefCell<BTreeMap<usize, Rc<dyn Files>>>,
    hooks: RefCell<Vec<(usize, Weak<Hook>)>>,
    /// The files that have been numbered, by device, inode and time of birth.
    numbers: RefCell<BTreeMap<String, usize>>,
}

impl FilesOfMachines {
    /// Gives a machine files of its own.
    pub fn add(&self, machine: usize, files: Rc<dyn Files>) {
        self.files.borrow_mut().insert(machine, files);
    }

    /// For a machine whose threads have been halted.
    pub fn crash(&self, machine: usize) -> io::Result<()> {
        let hooks = Vec::from_iter(self.hooks.borrow_mut().extract_if(.., |it| it.0 == machine));
        hooks
            .iter()
            .filter_map(|it| it.1.upgrade())
            .for_each(|hook| hook());
        self.files
            .borrow()
            .get(&machine)
            .map_or(Ok(()), |it| it.crash())
    }
}

/// Calls `f` with the files of the caller's machine, if it has its own. `f` does not park, since a crash
/// would then keep them from being removed.
pub(crate) fn with_files<R>(f: impl FnOnce(&dyn Files) -> R) -> Option<R> {
    let all = is_simulated().then(local::<FilesOfMachines>)??;
    let files = all.files.borrow().get(&machine()).cloned();
    Some(f(&*files?))
}

#[inline]
pub(crate) fn has_own_files() -> bool {
    is_simulated() && with_files(|_| ()).is_some()
}

/// Lets the time pass that a machine's disk takes for half a request.
pub(crate) fn delay() {
    rmi_runtime::sleep(Duration::from_micros(5 + random_below(96) as u64));
}

/// From the machine's root, which is also its current folder.
pub(super) fn normalised(path: &Path) -> PathBuf {
    let mut whole = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::Normal(name) => whole.push(name),
            Component::ParentDir => drop(whole.pop()),
            _ => {}
        }
    }
    whole
}

/// What to give to the kernel for `path`. It differs only on a simulated machine.
pub fn host_path(path: &Path) -> io::Result<Cow<'_, Path>> {
    let located = with_files(|files| files.locate(&normalised(path)));
    match located.filter(|_| !path.as_os_str().is_empty()) {
        Some(located) => located.map(Cow::Owned),
        None => Ok(path.into()),
    }
}

/// The name of the host's folder that holds a machine's files.
pub const ROOT_NAME: &str = "root of a simulated machine";

/// The reverse of [`host_path`], for any machine.
pub(crate) fn shown(path: PathBuf) -> PathBuf {
    let root = path.ancestors().find(|it| it.ends_with(ROOT_NAME));
    let inside = root
        .and_then(|root| path.strip_prefix(root).ok())
        .map(|it| Path::new("/").join(it));
    inside.unwrap_or(path)
}

/// Has a crash of the caller's machine call `hook`. `None` outside a simulation.
pub fn at_crash(hook: impl Fn() + Send + Sync + 'static) -> Option<CrashHook> {
    let (all, hook) = (local::<FilesOfMachines>()?, Arc::new(hook) as CrashHook);
    let mut hooks = all.hooks.borrow_mut();
    hooks.retain(|it| it.1.strong_count() > 0);
    hooks.push((machine(), Arc::downgrade(&hook)));
    Some(hook)
}

/// In a simulation: a number for the file that the host knows by `identity`, which follows from the seed.
pub fn file_number(identity: &str) -> Option<usize> {
    let all = local::<FilesOfMachines>()?;
    let mut numbers = all.numbers.borrow_mut();
    let next = numbers.len();
    Some(*numbers.entry(identity.to_owned()).or_insert(next))
}
