//! The changes to names that no sync of their folders has made durable.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::{Inode, Luck, identify};

struct Change {
    /// The folder whose sync makes it durable. Holding it open keeps its inode from being reused.
    folder: (Inode, File),
    /// The name in that folder that has been made, replaced or removed.
    path: PathBuf,
    /// Where a rename has taken it from.
    moved_from: Option<PathBuf>,
    /// A second link to the file that the name had.
    displaced: Option<TempPath>,
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Names(Vec<Change>);

fn folder_of(path: &Path) -> io::Result<(Inode, File)> {
    let folder = File::open(path.parent().unwrap_or(path))?;
    Ok((identify(folder.as_fd())?.0, folder))
}

impl Names {
    pub(super) fn note_created(&mut self, path: &Path) -> io::Result<()> {
        self.0.push(Change {
            folder: folder_of(path)?,
            path: path.to_owned(),
            moved_from: None,
            displaced: None,
        });
        Ok(())
    }

    /// Keeps the file that loses its name in `spare`.
    pub(super) fn relink(
        &mut self,
        from: &Path,
        to: Option<&Path>,
        spare: &Path,
    ) -> io::Result<()> {
        let path = to.unwrap_or(from);
        let link = || tempfile::Builder::new().make_in(spare, |link| fs::hard_link(path, link));
        let displaced = path.is_file().then(link).transpose()?;
        to.map_or_else(|| fs::remove_file(from), |to| fs::rename(from, to))?;
        if to != Some(from) {
            self.0.push(Change {
                folder: folder_of(path)?,
                path: path.to_owned(),
                moved_from: to.map(|_| from.to_owned()),
                displaced: displaced.map(|it| it.into_temp_path()),
            });
        }
        Ok(())
    }

    pub(super) fn sync(&mut self, folder: Inode) {
        self.0.retain(|it| it.folder.0 != folder);
    }

    /// Undoes the last changes, as a file system with a journal would.
    pub(super) fn crash(self) -> io::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let kept = Luck::draw().kept(self.0.len());
        self.0
            .into_iter()
            .skip(kept)
            .rev()
            .try_for_each(Change::undo)
    }
}

impl Change {
    /// A later change that is durable may have moved what this one made. It is then kept.
    fn undo(mut self) -> io::Result<()> {
        // The folder itself may have been moved.
        let folder = fs::read_link(format!("/proc/self/fd/{}", self.folder.1.as_raw_fd()))?;
        let before = self.path.parent().map(Path::to_owned);
        for path in self.moved_from.iter_mut().chain([&mut self.path]) {
            if let Some(name) = path
                .file_name()
                .filter(|_| path.parent() == before.as_deref())
            {
                *path = folder.join(name);
            }
        }
        let inode = |it: fs::Metadata| (it.dev(), it.ino());
        let parent = self.path.parent().and_then(|it| it.metadata().ok());
        if parent.map(inode) != Some(self.folder.0) {
            return Ok(());
        }
        match &self.moved_from {
            Some(from) if from.exists() || fs::rename(&self.path, from).is_err() => return Ok(()),
            None if self.path.is_dir() => fs::remove_dir_all(&self.path)?,
            None if self.path.exists() => fs::remove_file(&self.path)?,
            _ => {}
        }
        (self.displaced).map_or(Ok(()), |link| fs::hard_link(link, &self.path))
    }
}
