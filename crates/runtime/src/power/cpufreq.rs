//! The governor for Linux's cpufreq.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use super::governor::{Frequencies, Governor};
use super::topology;

const CAP: &str = "scaling_max_freq";

/// For drivers that take any frequency in a range.
const STEP_KHZ: usize = 100_000;

/// Caps each CPU's frequency through `scaling_max_freq`, which every cpufreq driver has. The
/// kernel's own governor goes on working below the cap. It needs the right to write those files.
///
/// CPUs that share a policy get the highest frequency that any of them is asked for. The caps that
/// were found are put back when it is stopped or dropped, and when the process exits. A signal that
/// kills the process leaves them as they are.
#[derive(Debug)]
pub struct CpuFreq {
    root: PathBuf,
    /// By CPU: its policy's folder, and its wish.
    cpus: BTreeMap<usize, (PathBuf, Option<u32>)>,
}

/// The cap that was found in each policy that this process controls.
fn found() -> MutexGuard<'static, BTreeMap<PathBuf, u32>> {
    static FOUND: Mutex<BTreeMap<PathBuf, u32>> = Mutex::new(BTreeMap::new());
    FOUND.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn restore_all() {
    let mut found = found();
    for (policy, khz) in std::mem::take(&mut *found) {
        drop(write_cap(&policy, khz));
    }
}

fn explain(action: &str, path: &Path, error: &io::Error) -> io::Error {
    let fix = match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            "; that needs root, and a writable /sys"
        }
        _ => "",
    };
    let message = format!("could not {action} {}: {error}{fix}", path.display());
    io::Error::new(error.kind(), message)
}

fn read(policy: &Path, file: &str) -> io::Result<Vec<u32>> {
    let path = policy.join(file);
    let parse = |text: String| {
        let numbers = text.split_whitespace().map(|word| word.parse().ok());
        let numbers = numbers
            .collect::<Option<Vec<u32>>>()
            .filter(|it| !it.is_empty());
        numbers.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "it holds no frequency"))
    };
    (fs::read_to_string(&path).and_then(parse)).map_err(|error| explain("read", &path, &error))
}

fn write_cap(policy: &Path, khz: u32) -> io::Result<()> {
    let path = policy.join(CAP);
    let file = OpenOptions::new().write(true).truncate(true).open(&path);
    file.and_then(|mut file| file.write_all(format!("{khz}\n").as_bytes()))
        .map_err(|error| explain("write", &path, &error))
}

impl CpuFreq {
    /// For this machine's CPUs.
    pub fn new() -> Self {
        Self::at(topology::CPUS)
    }

    /// For a tree like `/sys/devices/system/cpu` somewhere else.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self {
            root: root.into(),
            cpus: BTreeMap::new(),
        }
    }

    fn take(&mut self, cpu: usize) -> io::Result<()> {
        let link = self.root.join(format!("cpu{cpu}/cpufreq"));
        let policy = fs::canonicalize(&link).map_err(|error| match error.kind() {
            ErrorKind::NotFound => io::Error::new(
                ErrorKind::Unsupported,
                format!(
                    "CPU {cpu} has no frequency control, as is usual in a virtual machine: there \
                     is no {}",
                    link.display()
                ),
            ),
            _ => explain("find", &link, &error),
        })?;
        if !self.cpus.values().any(|(taken, _)| *taken == policy) {
            let mut found = found();
            if found.contains_key(&policy) {
                let message = format!("another runtime of this process governs CPU {cpu}");
                return Err(io::Error::new(ErrorKind::ResourceBusy, message));
            }
            let cap = read(&policy, CAP)?[0];
            // So that a missing right shows now.
            let path = policy.join(CAP);
            let opened = OpenOptions::new().write(true).open(&path);
            opened.map_err(|error| explain("write", &path, &error))?;
            found.insert(policy.clone(), cap);
        }
        self.cpus.insert(cpu, (policy, None));
        Ok(())
    }

    fn entry(&mut self, cpu: usize) -> io::Result<&mut (PathBuf, Option<u32>)> {
        let missing = || io::Error::other(format!("it has not been started for CPU {cpu}"));
        self.cpus.get_mut(&cpu).ok_or_else(missing)
    }
}

impl Default for CpuFreq {
    fn default() -> Self {
        Self::new()
    }
}

impl Governor for CpuFreq {
    fn name(&self) -> &str {
        "cpufreq"
    }

    fn start(&mut self, cpus: &[usize]) -> io::Result<()> {
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| crate::sys::at_exit(restore_all));
        let taken = cpus.iter().try_for_each(|&cpu| self.take(cpu));
        taken.inspect_err(|_| drop(self.stop()))
    }

    fn frequencies(&mut self, cpu: usize) -> io::Result<Frequencies> {
        let (policy, _) = self.entry(cpu)?;
        let one = |file| read(policy, file).map(|numbers| numbers[0]);
        // The top is the hardware's, with its boost, and not a cap that a killed process has left.
        let (least, most) = (one("cpuinfo_min_freq")?, one("cpuinfo_max_freq")?);
        let listed = read(policy, "scaling_available_frequencies");
        let steps = listed.unwrap_or_else(|_| (least..most).step_by(STEP_KHZ).collect());
        // An offline or idle CPU may not say.
        let current = one("scaling_cur_freq").or_else(|_| one(CAP))?;
        Ok(Frequencies::new(steps.into_iter().chain([most]), current))
    }

    fn set_frequency(&mut self, cpu: usize, khz: u32) -> io::Result<()> {
        let (policy, wish) = self.entry(cpu)?;
        *wish = Some(khz);
        let policy = policy.clone();
        let sharers = self.cpus.values().filter(|(it, _)| *it == policy);
        let khz = sharers.filter_map(|(_, wish)| *wish).max().unwrap_or(khz);
        let khz = read(&policy, "scaling_min_freq").map_or(khz, |floor| khz.max(floor[0]));
        // Held while writing, so that nothing follows the restoration at exit.
        let found = found();
        match found.contains_key(&policy) {
            true => write_cap(&policy, khz),
            false => Ok(()),
        }
    }

    fn stop(&mut self) -> io::Result<()> {
        let (mut found, mut outcome) = (found(), Ok(()));
        for (policy, _) in std::mem::take(&mut self.cpus).into_values() {
            if let Some(khz) = found.remove(&policy) {
                outcome = outcome.and(write_cap(&policy, khz));
            }
        }
        outcome
    }
}

impl Drop for CpuFreq {
    fn drop(&mut self) {
        drop(self.stop());
    }
}
