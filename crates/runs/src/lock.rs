//! Keeps a second run out of a folder, and notices when the folder is moved.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ferl_base::{Error, IoContext, Result};

use crate::Console;

const FILE: &str = ".lock";
const RUN_KEY: &str = "trainer.default_local_dir";

/// A lock on a folder. The system releases it when the process ends, however that happens.
pub struct Lock {
    file: File,
    /// The folder itself, which this handle follows through a rename.
    folder: File,
}

impl Lock {
    /// Locks a folder that a run has used before, so that it cannot change while this one plans.
    pub fn of_used_folder(folder: &Path, console: &dyn Console) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        let open = || File::options().write(true).open(&path).at(&path, "lock the run's folder");
        path.exists().then(|| Self::of_run(open()?, folder, console)).transpose()
    }

    /// Makes and locks a folder that no run had used when this one began to plan.
    pub fn of_new_folder(folder: &Path, console: &dyn Console) -> Result<Self> {
        fs::create_dir_all(folder).at(folder, &format!("make the run's folder ({RUN_KEY})"))?;
        match File::create_new(folder.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Err(in_use(folder, RUN_KEY))
            }
            file => Self::of_run(file.at(folder, "write to the run's folder")?, folder, console),
        }
    }

    fn of_run(file: File, folder: &Path, console: &dyn Console) -> Result<Self> {
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(in_use(folder, RUN_KEY)),
            Err(TryLockError::Error(error)) => console.warn(&format!(
                "{} cannot be locked ({error}), so make sure that no other run uses it",
                folder.display()
            )),
        }
        Ok(Self { file, folder: File::open(folder).at(folder, "open the run's folder")? })
    }

    /// Locks a folder of `STEP.jsonl` files, where its file system can, and adds no file to it.
    pub fn of_records(folder: &Path) -> Result<Self> {
        let opened = fs::create_dir_all(folder).and_then(|()| File::open(folder));
        let file = opened.at(folder, "make the folder")?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(in_use(folder, "trainer.rollout_data_dir or trainer.validation_data_dir"));
        }
        Ok(Self { folder: file.try_clone().at(folder, "open the folder")?, file })
    }

    /// Where the folder that was locked as `path` is now. `None` if it has been removed.
    pub fn locate(&self, path: &Path) -> Option<PathBuf> {
        let held = self.folder.metadata().ok()?;
        let is_held = |path: &PathBuf| {
            fs::metadata(path).is_ok_and(|it| (it.dev(), it.ino()) == (held.dev(), held.ino()))
        };
        let followed = fs::read_link(format!("/proc/self/fd/{}", self.folder.as_raw_fd()));
        [path.to_owned()].into_iter().chain(followed).find(is_held)
    }
}

impl Drop for Lock {
    /// Closing is not enough if a plug-in has forked, since the child shares the lock.
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

fn in_use(folder: &Path, key: &str) -> Error {
    let remedy = format!("wait for it to end, or choose another {key}");
    Error::new(folder.display(), "another run is using this folder", remedy)
}
