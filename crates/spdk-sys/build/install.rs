//! What pkg-config knows of SPDK.

use std::fs;
use std::path::{Path, PathBuf};

/// The year and the month.
const OLDEST: (u32, u32) = (26, 1);

/// The first release whose headers declare `spdk_add_subsystem`.
const PUBLIC_SUBSYSTEMS: (u32, u32) = (26, 5);

const NEEDED: &[&str] = &[
    "spdk_bdev",
    "spdk_env_dpdk",
    "spdk_init",
    "spdk_event_bdev",
    "spdk_event_nvmf",
    "spdk_bdev_modules",
    "spdk_accel_modules",
    "spdk_sock_modules",
    "spdk_keyring_modules",
    "spdk_syslibs",
];

const OPTIONAL: &[&str] = &[
    "spdk_event_iscsi",
    "spdk_event_nbd",
    "spdk_event_vhost_blk",
    "spdk_event_vhost_scsi",
    "spdk_env_dpdk_rpc",
];

pub struct Install {
    pub include_folders: Vec<PathBuf>,
    pub library_folders: Vec<PathBuf>,
    /// Without repeats, and without `lib` and a suffix.
    pub libraries: Vec<String>,
}

fn probe(package: &str) -> Result<pkg_config::Library, pkg_config::Error> {
    pkg_config::Config::new()
        .statik(true)
        .cargo_metadata(false)
        .probe(package)
}

fn add_new<T: PartialEq>(list: &mut Vec<T>, items: Vec<T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

impl Install {
    pub fn find() -> Result<Self, String> {
        let (year, month) = OLDEST;
        let need = format!(
            "The feature `spdk` needs SPDK {year}.{month:02} or later, installed where pkg-config \
             finds it; see https://spdk.io/doc/getting_started.html, and set PKG_CONFIG_PATH if need be."
        );
        let mut install = Self {
            include_folders: vec![],
            library_folders: vec![],
            libraries: vec![],
        };
        for &package in NEEDED.iter().chain(OPTIONAL) {
            match probe(package) {
                Ok(found) => {
                    add_new(&mut install.include_folders, found.include_paths);
                    add_new(&mut install.library_folders, found.link_paths);
                    add_new(&mut install.libraries, found.libs);
                    found
                        .link_files
                        .iter()
                        .for_each(|path| install.add_file(path));
                }
                Err(_) if OPTIONAL.contains(&package) => {}
                Err(_) => return Err(format!("pkg-config found no `{package}`. {need}")),
            }
            if package == NEEDED[0] {
                install
                    .check_release()
                    .map_err(|found| format!("{found}. {need}"))?;
            }
        }
        Ok(install)
    }

    /// ISA-L is named by its path in SPDK's source tree, and may have been installed as well.
    fn add_file(&mut self, path: &Path) {
        let name = path
            .file_stem()
            .and_then(|stem| stem.to_str()?.strip_prefix("lib"));
        add_new(&mut self.libraries, Vec::from_iter(name.map(str::to_owned)));
        add_new(
            &mut self.library_folders,
            Vec::from_iter(path.parent().map(Path::to_owned)),
        );
    }

    /// The packages' versions are those of their libraries, and say nothing of the release.
    fn check_release(&self) -> Result<(), String> {
        let mut headers = self
            .include_folders
            .iter()
            .map(|folder| folder.join("spdk/version.h"));
        let header = headers
            .find(|path| path.exists())
            .ok_or("Found no spdk/version.h")?;
        println!("cargo::rerun-if-changed={}", header.display());
        let text = fs::read_to_string(&header).map_err(|error| error.to_string())?;
        let number = |name: &str| {
            let values = text
                .lines()
                .filter_map(|line| line.strip_prefix("#define ")?.strip_prefix(name));
            values
                .filter_map(|value| value.trim().parse().ok())
                .next()
                .unwrap_or(0)
        };
        match (number("SPDK_VERSION_MAJOR"), number("SPDK_VERSION_MINOR")) {
            release if release >= PUBLIC_SUBSYSTEMS => Ok(()),
            release if release >= OLDEST => {
                println!("cargo::rustc-cfg=has_private_subsystems");
                Ok(())
            }
            (year, month) => Err(format!(
                "Found SPDK {year}.{month:02} in {}",
                header.display()
            )),
        }
    }

    pub fn path_of(&self, library: &str, suffix: &str) -> Option<PathBuf> {
        let mut paths = self
            .library_folders
            .iter()
            .map(|it| it.join(format!("lib{library}.{suffix}")));
        paths.find(|path| path.exists())
    }
}
