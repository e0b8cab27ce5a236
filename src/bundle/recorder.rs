//! Writes a bundle. When `append_entry` returns, the entry and its files are durable.

use super::{
    FORMAT_VERSION, HEAD_FILE, JOURNAL_FILE, TEMP_FILE,
    journal::{Journal, JournalHead},
};
use crate::{
    model::{
        journal::{BlobCategory, BlobName, JournalEntry},
        request::UtcTime,
    },
    util::{
        error::{DamagedInputError, RuntimeError, UsageError},
        hashing::{HashingStream, hash_bytes},
        private,
    },
};
use anyhow::{Context, bail, ensure};
use serde::Serialize;
use std::{
    collections::HashSet,
    fs::{self, File, Permissions, TryLockError},
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};
use strum::VariantArray;

pub struct BundleRecorder {
    directory: PathBuf,
    /// Holds the file lock, which the kernel releases even if the process crashes.
    journal_file: File,
    journal_length: u64,
    head: JournalHead,
    stored_blobs: HashSet<BlobName>,
    /// Blobs that are written, and that the next journal entry will list.
    staged_blobs: Vec<BlobName>,
    /// `directory` may have a partial journal line or unlisted files, which are valid only while `head.is_open`.
    is_recovery_needed: bool,
}

impl BundleRecorder {
    pub fn create_bundle(directory: &Path) -> anyhow::Result<Self> {
        let display_path = directory.display();
        let journal_length = fs::metadata(directory.join(JOURNAL_FILE)).map(|journal| journal.len()).ok();
        ensure!(
            journal_length.is_none_or(|journal_length| journal_length == 0),
            "{display_path} already contains an incident; continue with `quorate resume {display_path}`, or give another --dir"
        );
        let create_journal = || {
            private::create_directory(directory)?;
            // A crash before the first entry leaves an empty journal, and that directory may be reused.
            if journal_length.is_none() && fs::read_dir(directory)?.next().is_some() {
                return Err(anyhow::Error::new(UsageError("the directory is not empty; give another --dir".into())));
            }
            fs::set_permissions(directory, Permissions::from_mode(0o700))?;
            Ok(private::create_open_options().append(true).create(true).open(directory.join(JOURNAL_FILE))?)
        };
        let journal = create_journal().with_context(|| format!("cannot start an incident in {display_path}"))?;
        let mut recorder = Self::acquire_lock(directory, journal)?;
        ensure!(
            recorder.journal_file.metadata()?.len() == 0,
            RuntimeError(format!("another process has just started an incident in {display_path}"))
        );
        recorder
            .prepare_directory()
            .and_then(|()| recorder.stage_orphaned_blobs())
            .with_context(|| format!("cannot write to {display_path}"))?;
        recorder.is_recovery_needed = false;
        Ok(recorder)
    }

    /// Reopens the bundle in `directory`. A partial line or unlisted blobs from a crash are staged for the next entry.
    pub fn resume_bundle(directory: &Path) -> anyhow::Result<Self> {
        let display_path = directory.display();
        let file = private::create_open_options()
            .append(true)
            .open(directory.join(JOURNAL_FILE))
            .with_context(|| format!("cannot open the incident in {display_path}"))?;
        let mut recorder = Self::acquire_lock(directory, file)?;
        let journal = Journal::from_directory(directory)?;
        if let Some(integrity_error) = journal.integrity_errors.first() {
            // Appending would write a valid head, and so hide the corruption.
            bail!(DamagedInputError(format!(
                "the incident in {display_path} is damaged: {integrity_error}. Nothing was changed; start a new one with `quorate run`"
            )));
        }
        recorder.journal_length = journal.bytes.len() as u64;
        recorder.stored_blobs = journal.files.into_iter().collect();
        let is_unclean_shutdown = journal.head.is_open;
        recorder.head = journal.head;
        let mut recover_bundle = || {
            recorder.prepare_directory()?;
            if !journal.partial_line.is_empty() {
                recorder.store_blob(BlobCategory::Responses, &journal.partial_line)?;
                recorder.journal_file.set_len(recorder.journal_length)?;
            }
            if is_unclean_shutdown { recorder.stage_orphaned_blobs() } else { Ok(()) }
        };
        recover_bundle().with_context(|| format!("cannot write to {display_path}"))?;
        recorder.is_recovery_needed = false;
        Ok(recorder)
    }

    fn acquire_lock(directory: &Path, journal_file: File) -> anyhow::Result<Self> {
        match journal_file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!(RuntimeError(format!(
                "another quorate process has {} open; quit it first. `diagnose` and `export` need no lock",
                directory.display()
            ))),
            Err(TryLockError::Error(error)) => {
                return Err(error).context(format!("cannot lock the journal in {}", directory.display()));
            }
        }
        let head = JournalHead { format_version: FORMAT_VERSION, ..JournalHead::default() };
        Ok(Self {
            directory: directory.into(),
            journal_file,
            journal_length: 0,
            head,
            stored_blobs: HashSet::new(),
            staged_blobs: Vec::new(),
            is_recovery_needed: true,
        })
    }

    fn prepare_directory(&mut self) -> io::Result<()> {
        self.head.is_open = true;
        self.write_head()?;
        BlobCategory::VARIANTS.iter().try_for_each(|category| {
            private::create_directory(&self.directory.join(category.get_directory_and_extension().0))
        })
    }

    fn stage_orphaned_blobs(&mut self) -> io::Result<()> {
        for &category in BlobCategory::VARIANTS {
            let subdirectory = category.get_directory_and_extension().0;
            for file in fs::read_dir(self.directory.join(subdirectory))? {
                let file = file?;
                let name = BlobName::try_from(format!("{subdirectory}/{}", file.file_name().display()));
                if let Some(name) = name.ok().filter(|name| !self.stored_blobs.contains(name)) {
                    // After a power failure, the content may not match the hash in `name`.
                    if self.store_blob(category, &fs::read(file.path())?)? != name {
                        fs::remove_file(file.path())?;
                    }
                }
            }
        }
        Ok(())
    }

    pub fn get_directory(&self) -> &Path {
        &self.directory
    }

    /// Stores `content` unless it is already stored, and stages it for the next journal entry.
    pub fn store_blob(&mut self, category: BlobCategory, content: &[u8]) -> io::Result<BlobName> {
        let name = BlobName::new(category, &hash_bytes(content));
        if !self.stored_blobs.contains(&name) {
            self.write_file_atomically(name.as_str(), content, false)?;
            self.stage_blob(&name);
        }
        Ok(name)
    }

    /// Streams the output of `write_content` into a blob. Stores nothing if `write_content` fails.
    pub fn store_stream<T>(
        &mut self,
        write_content: impl FnOnce(&mut dyn Write) -> anyhow::Result<T>,
    ) -> anyhow::Result<(BlobName, T)> {
        let temp_path = self.directory.join(TEMP_FILE);
        let write_and_rename_file = || {
            let mut output = BufWriter::with_capacity(64 << 10, HashingStream::new(self.create_temp_file()?));
            let callback_result = write_content(&mut output)?;
            let name = BlobName::new(
                BlobCategory::Files,
                &output.into_inner().map_err(|error| error.into_error())?.finalize_hash().1,
            );
            fs::rename(&temp_path, self.directory.join(name.as_str()))?;
            anyhow::Ok((name, callback_result))
        };
        let (name, callback_result) = write_and_rename_file().inspect_err(|_| drop(fs::remove_file(&temp_path)))?;
        self.stage_blob(&name);
        Ok((name, callback_result))
    }

    fn stage_blob(&mut self, name: &BlobName) {
        if self.stored_blobs.insert(name.clone()) {
            self.staged_blobs.push(name.clone());
        }
    }

    fn create_temp_file(&self) -> io::Result<File> {
        private::create_file(&self.directory.join(TEMP_FILE))
    }

    pub fn append_entry<E: Serialize>(&mut self, timestamp: UtcTime, event: E) -> io::Result<JournalEntry<E>> {
        if !self.staged_blobs.is_empty() {
            let subdirectories = BlobCategory::VARIANTS.iter().map(|category| category.get_directory_and_extension().0);
            let mut paths = self.staged_blobs.iter().map(BlobName::as_str).chain(subdirectories);
            paths.try_for_each(|path| File::open(self.directory.join(path))?.sync_all())?;
        }
        let entry = JournalEntry {
            sequence_number: self.head.entry_count + 1,
            timestamp,
            previous_hash: self.head.last_hash.clone(),
            files: self.staged_blobs.clone(),
            event,
        };
        let mut line = serde_json::to_vec(&entry)?;
        let hash = hash_bytes(&line);
        line.push(b'\n');
        if let Err(error) = self.journal_file.write_all(&line).and_then(|()| self.journal_file.sync_data()) {
            // Truncate the partial line, which would corrupt the next entry.
            self.journal_file.set_len(self.journal_length).inspect_err(|_| self.is_recovery_needed = true)?;
            return Err(error);
        }
        self.journal_length += line.len() as u64;
        self.staged_blobs.clear();
        (self.head.entry_count, self.head.last_hash) = (entry.sequence_number, hash);
        // The entry is durable. A stale head is valid while the bundle is open, and the next write updates it.
        let _ = self.write_head();
        Ok(entry)
    }

    fn write_head(&self) -> io::Result<()> {
        self.write_file_atomically(HEAD_FILE, &serde_json::to_vec(&self.head)?, true)
    }

    fn write_file_atomically(&self, name: &str, content: &[u8], should_sync: bool) -> io::Result<()> {
        let temp_path = self.directory.join(TEMP_FILE);
        let write_and_rename_file = || {
            let mut file = self.create_temp_file()?;
            file.write_all(content)?;
            if should_sync {
                file.sync_data()?;
            }
            fs::rename(&temp_path, self.directory.join(name))
        };
        write_and_rename_file().inspect_err(|_| drop(fs::remove_file(&temp_path)))
    }
}

impl Drop for BundleRecorder {
    fn drop(&mut self) {
        // If blobs are unlisted or recovery is needed, `is_open` stays set, as after a crash.
        if self.head.is_open && self.staged_blobs.is_empty() && !self.is_recovery_needed {
            self.head.is_open = false;
            let _ = self.write_head();
        }
    }
}
