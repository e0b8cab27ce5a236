//! Files and directories with owner-only permissions, because evidence and records are sensitive. Temporary paths are
//! registered, so that a signal handler can remove them.

use anyhow::Context;
use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File, OpenOptions, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};
use tempfile::NamedTempFile;

const DIRECTORY_MODE: u32 = 0o700;
const FILE_MODE: u32 = 0o600;

/// The lock is also held while a directory is created, so that none reappears after `remove_temp_paths_and_exit`.
static TEMP_PATHS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

fn lock_temp_paths() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    TEMP_PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn create_directory(path: &Path) -> io::Result<()> {
    let _guard = lock_temp_paths();
    DirBuilder::new().recursive(true).mode(DIRECTORY_MODE).create(path)
}

pub fn create_open_options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.mode(FILE_MODE);
    options
}

/// `File::create` with mode 0600.
pub fn create_file(path: &Path) -> io::Result<File> {
    create_open_options().write(true).create(true).truncate(true).open(path)
}

/// Creates `path` with all of `content`, or not at all. Fails if `path` exists.
pub fn write_new_file(path: &Path, content: &[u8]) -> io::Result<()> {
    let output = PendingFile::new(path)?;
    output.as_file().write_all(content)?;
    output.commit_file()
}

/// Removes every registered path and exits. A signal handler needs this, because `process::exit` runs no destructors.
pub fn remove_temp_paths_and_exit(exit_code: i32) -> ! {
    const MAX_ATTEMPTS: usize = 10;
    let temp_paths = lock_temp_paths();
    for path in temp_paths.iter() {
        // Another thread can add a file to a directory during its removal.
        for _ in 0..MAX_ATTEMPTS {
            if fs::remove_file(path).or_else(|_| fs::remove_dir_all(path)).is_ok() {
                break;
            }
        }
    }
    std::process::exit(exit_code)
}

/// An entry of `TEMP_PATHS`. Declare it after the field that owns the path, so that it is dropped later.
struct TempPathRegistration(PathBuf);

impl TempPathRegistration {
    fn create_and_register_path<T: AsRef<Path>>(create_path: impl FnOnce() -> io::Result<T>) -> io::Result<(T, Self)> {
        let mut temp_paths = lock_temp_paths();
        let owner = create_path()?;
        let path = owner.as_ref().to_path_buf();
        temp_paths.insert(path.clone());
        Ok((owner, Self(path)))
    }
}

impl Drop for TempPathRegistration {
    fn drop(&mut self) {
        lock_temp_paths().remove(&self.0);
    }
}

/// A directory with mode 0700 that is removed on drop.
pub struct TempDirectory {
    directory: tempfile::TempDir,
    _registration: TempPathRegistration,
}

impl TempDirectory {
    /// Creates the directory in `$TMPDIR`.
    pub fn new() -> anyhow::Result<Self> {
        let parent_directory = std::env::temp_dir();
        Self::new_in(&parent_directory)
            .with_context(|| format!("cannot create a directory in $TMPDIR ({})", parent_directory.display()))
    }

    pub fn new_in(parent_directory: &Path) -> io::Result<Self> {
        let (directory, _registration) = TempPathRegistration::create_and_register_path(|| {
            let permissions = Permissions::from_mode(DIRECTORY_MODE);
            tempfile::Builder::new().prefix("quorate-").permissions(permissions).tempdir_in(parent_directory)
        })?;
        Ok(Self { directory, _registration })
    }

    pub fn as_path(&self) -> &Path {
        self.directory.path()
    }
}

/// A file with mode 0600 that has a temporary name until `commit_file`, and is removed if dropped uncommitted.
pub struct PendingFile {
    file: NamedTempFile,
    _registration: TempPathRegistration,
    output_path: PathBuf,
}

impl PendingFile {
    pub fn new(output_path: &Path) -> io::Result<Self> {
        let output_path = std::path::absolute(output_path)?;
        let output_directory = output_path.parent().unwrap_or(&output_path);
        let (file, _registration) = TempPathRegistration::create_and_register_path(|| {
            NamedTempFile::with_prefix_in(".quorate-", output_directory)
        })?;
        Ok(Self { file, _registration, output_path })
    }

    pub fn as_file(&self) -> &File {
        self.file.as_file()
    }

    /// Syncs the file and renames it to `output_path`. Fails if `output_path` exists.
    pub fn commit_file(self) -> io::Result<()> {
        self.file.as_file().sync_all()?;
        self.file.persist_noclobber(&self.output_path).map(drop).map_err(|failure| failure.error)
    }
}
