//! Reading proc and sys. What cannot be read counts as absent.

use std::fs;
use std::path::{Path, PathBuf};

use rmi_values::Cores;

use crate::Failure;

pub(super) struct Host {
    root: PathBuf,
    pub(super) allowed: Vec<usize>,
    /// The reactors' CPUs.
    pub(super) cores: Vec<usize>,
}

/// From the kernel's form, `0-3,8`.
pub(super) fn cpus_in(list: &str) -> Vec<usize> {
    rmi_values::cores(list).map_or_else(|_| Vec::new(), |Cores(cpus)| cpus)
}

/// To the kernel's form.
pub(super) fn list_of(cpus: impl IntoIterator<Item = usize>) -> String {
    let mut cpus = Vec::from_iter(cpus);
    cpus.sort_unstable();
    cpus.dedup();
    rmi_runtime::raw::hosting::cpu_list(&cpus)
}

impl Host {
    pub(super) fn new(root: &Path, cores: Option<&[usize]>) -> Result<Self, Failure> {
        let mut host = Self {
            root: root.to_owned(),
            allowed: Vec::new(),
            cores: Vec::new(),
        };
        host.allowed = cpus_in(
            &host
                .field("proc/self/status", "Cpus_allowed_list:")
                .unwrap_or_default(),
        );
        if host.allowed.is_empty() {
            let status = root.join("proc/self/status");
            return Err(Failure::Usage(format!(
                "{} is missing, or does not list the allowed CPUs",
                status.display()
            )));
        }
        host.cores = cores.unwrap_or(&host.allowed).to_vec();
        Ok(host)
    }

    pub(super) fn is_this_one(&self) -> bool {
        self.root == Path::new("/")
    }

    pub(super) fn read(&self, path: &str) -> Option<String> {
        Some(
            fs::read_to_string(self.root.join(path))
                .ok()?
                .trim()
                .to_owned(),
        )
    }

    /// The first word after `name`, on the line that begins with it.
    pub(super) fn field(&self, path: &str, name: &str) -> Option<String> {
        let text = self.read(path)?;
        let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
        Some(rest.split_whitespace().next()?.to_owned())
    }

    /// Sorted.
    pub(super) fn entries(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.root.join(folder))
            .into_iter()
            .flatten()
            .flatten();
        let mut names =
            Vec::from_iter(entries.map(|it| it.file_name().to_string_lossy().into_owned()));
        names.sort_by_key(|name| (name.len(), name.clone()));
        names
    }

    /// The last part of a link's target.
    pub(super) fn link(&self, path: &str) -> Option<String> {
        Some(
            fs::read_link(self.root.join(path))
                .ok()?
                .file_name()?
                .to_string_lossy()
                .into_owned(),
        )
    }
}
