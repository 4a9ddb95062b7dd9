//! A machine's file system: a folder of the host's, and a record of what is not durable in it.

mod contents;
mod names;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use contents::Contents;
use names::Names;
use rmi_io::raw::simulated::{Files, ROOT_NAME};
use rmi_runtime::raw::simulation::random_below;
use rustix::fs::FileType;
use tempfile::TempDir;

/// A device's number and an inode's.
type Inode = (u64, u64);

#[derive(Default)]
pub(crate) struct MachineFiles {
    /// It is made at the first use, and removed with the simulation.
    folder: OnceCell<TempDir>,
    names: RefCell<Names>,
    /// Of the files that have changed since their last sync, in the order of their first changes.
    contents: RefCell<Vec<(Inode, Contents)>>,
    /// The host's folders that have been given to the machine.
    borrowed: RefCell<BTreeSet<PathBuf>>,
}

fn identify(file: BorrowedFd<'_>) -> io::Result<(Inode, FileType)> {
    let found = rustix::fs::fstat(file)?;
    Ok((
        (found.st_dev, found.st_ino),
        FileType::from_raw_mode(found.st_mode),
    ))
}

/// How much of what was not synced one crash keeps.
#[derive(Clone, Copy)]
enum Luck {
    Nothing,
    Some,
}

impl Luck {
    fn draw() -> Self {
        [Self::Nothing, Self::Some][random_below(2)]
    }

    /// The number of `changes` that are kept, from the first on.
    fn kept(self, changes: usize) -> usize {
        match self {
            Self::Nothing => 0,
            Self::Some => random_below(changes + 1),
        }
    }
}

impl MachineFiles {
    fn folder(&self) -> io::Result<&Path> {
        if self.folder.get().is_none() {
            let folder = TempDir::with_prefix("rmi-simulation-")?;
            fs::create_dir(folder.path().join(ROOT_NAME))?;
            self.folder.get_or_init(|| folder);
        }
        Ok(self.folder.get().expect("it has been made").path())
    }
}

impl Files for MachineFiles {
    /// A machine has the host's folders, and none of its files.
    fn locate(&self, path: &Path) -> io::Result<PathBuf> {
        let root = self.folder()?.join(ROOT_NAME);
        let inside = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
        let mut borrowed = self.borrowed.borrow_mut();
        for folder in Vec::from_iter(path.ancestors()).into_iter().rev() {
            if folder.is_dir() && borrowed.insert(folder.to_owned()) {
                // The machine may have made it already, or have moved its parent.
                drop(fs::create_dir(inside(folder)));
            }
        }
        Ok(inside(path))
    }

    fn note_created(&self, path: &Path) -> io::Result<()> {
        self.names.borrow_mut().note_created(path)
    }

    fn relink(&self, from: &Path, to: Option<&Path>) -> io::Result<()> {
        self.names.borrow_mut().relink(from, to, self.folder()?)
    }

    fn before_change(
        &self,
        file: BorrowedFd<'_>,
        range: Range<u64>,
        is_write: bool,
    ) -> io::Result<()> {
        let (inode, FileType::RegularFile) = identify(file)? else {
            return Ok(());
        };
        let mut all = self.contents.borrow_mut();
        let position = match all.iter().position(|it| it.0 == inode) {
            Some(position) => position,
            None => match Contents::new(file, self.folder()?)? {
                Some(contents) => {
                    all.push((inode, contents));
                    all.len() - 1
                }
                None => return Ok(()),
            },
        };
        all[position].1.save(range, is_write)
    }

    fn sync(&self, file: BorrowedFd<'_>) -> io::Result<()> {
        match identify(file)? {
            (inode, FileType::Directory) => self.names.borrow_mut().sync(inode),
            (inode, _) => self.contents.borrow_mut().retain(|it| it.0 != inode),
        }
        Ok(())
    }

    fn crash(&self) -> io::Result<()> {
        for (_, contents) in self.contents.take() {
            contents.crash(Luck::draw())?;
        }
        self.names.take().crash()
    }
}
