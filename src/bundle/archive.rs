//! Reads an untrusted `.tar.gz` archive.

use crate::util::{
    error::InvalidArchiveError,
    private::{self, TempDirectory},
};
use anyhow::{Context, ensure};
use flate2::bufread::MultiGzDecoder;
use itertools::Itertools;
use std::{
    collections::HashSet,
    fs::File,
    io::{self, BufReader, Read},
    path::{Component, Path},
};

const MAX_UNPACKED_BYTES: u64 = 16 << 30;
const MAX_FILES: usize = 2_000_000;
/// The size limit of a file that is loaded into memory. Logs and salvage files are streamed, and exempt.
pub const MAX_IN_MEMORY_BYTES: u64 = 256 << 20;
const MAX_NAME_BYTES: u64 = 4096;

/// Calls `visit_file` with the path, size and content of each file in `archive`.
pub fn walk_archive(
    archive_path: &Path,
    visit_file: impl FnMut(String, u64, &mut dyn Read) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let file = File::open(archive_path).with_context(|| format!("cannot open {}", archive_path.display()))?;
    walk_entries(file, visit_file).map_err(|error| match error.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge) => {
            error.context("not enough disk space to unpack the archive; set $TMPDIR")
        }
        _ => error.context(InvalidArchiveError(archive_path.into())),
    })
}

fn walk_entries(
    file: File,
    mut visit_file: impl FnMut(String, u64, &mut dyn Read) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut tar = tar::Archive::new(MultiGzDecoder::new(BufReader::with_capacity(128 << 10, file)));
    let (mut total_bytes, mut path_hashes, mut long_name) = (0_u64, HashSet::new(), None);
    // Iterate over raw entries: the `tar` crate would load a long name of any length into memory.
    for (index, entry) in tar.entries()?.raw(true).enumerate() {
        let mut entry = entry?;
        let (entry_type, size) = (entry.header().entry_type(), entry.size());
        total_bytes = total_bytes.saturating_add(size);
        ensure!(
            total_bytes <= MAX_UNPACKED_BYTES && index < MAX_FILES,
            "the archive exceeds {} GiB or {MAX_FILES} files",
            MAX_UNPACKED_BYTES >> 30
        );
        if entry_type.is_gnu_longname() || entry_type.is_pax_local_extensions() || entry_type.is_pax_global_extensions()
        {
            ensure!(size <= MAX_NAME_BYTES, "an entry name exceeds {MAX_NAME_BYTES} bytes");
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes)?;
            let get_pax_path = || {
                tar::PaxExtensions::new(&bytes)
                    .flatten()
                    .find(|field| field.key() == Ok("path"))
                    .map(|field| field.value_bytes())
            };
            let name = if entry_type.is_gnu_longname() { Some(&bytes[..]) } else { get_pax_path() };
            long_name = name.map(|name| String::from_utf8_lossy(name).trim_end_matches('\0').to_owned());
            continue;
        }
        let path = long_name.take().unwrap_or_else(|| String::from_utf8_lossy(&entry.path_bytes()).into());
        let list_components = || Path::new(&path).components().filter(|component| *component != Component::CurDir);
        ensure!(
            list_components().all(|component| matches!(component, Component::Normal(_))),
            "{path} points outside the archive"
        );
        if entry_type.is_dir() {
            continue;
        }
        ensure!(entry_type.is_file(), "{path} is a link or a special file");
        let path = list_components().map(|component| component.as_os_str().display()).join("/");
        let is_streamed = path.contains("/files/") || path.contains("/salvage/");
        ensure!(is_streamed || size <= MAX_IN_MEMORY_BYTES, "{path} exceeds {} MiB", MAX_IN_MEMORY_BYTES >> 20);
        ensure!(path_hashes.insert(xxhash_rust::xxh3::xxh3_128(path.as_bytes())), "{path} occurs twice in the archive");
        visit_file(path, size, &mut entry)?;
    }
    // Read to EOF, because the gzip checksum follows the end of the tar stream.
    let mut trailing_bytes = Vec::new();
    tar.into_inner().take(1 << 20).read_to_end(&mut trailing_bytes)?;
    ensure!(
        trailing_bytes.len() < 1 << 20 && trailing_bytes.iter().all(|&byte| byte == 0),
        "unexpected data after the end of the archive"
    );
    Ok(())
}

/// Unpacks `archive_path` into a private temporary directory. Skips the large `data/files/` unless
/// `should_include_logs`.
pub fn unpack_archive(archive_path: &Path, should_include_logs: bool) -> anyhow::Result<TempDirectory> {
    let temp_directory = TempDirectory::new()?;
    walk_archive(archive_path, |path, _, content| {
        if should_include_logs || !path.contains("data/files/") {
            let output_path = temp_directory.as_path().join(path);
            private::create_directory(output_path.parent().unwrap_or(temp_directory.as_path()))?;
            io::copy(content, &mut private::create_open_options().write(true).create_new(true).open(&output_path)?)?;
        }
        Ok(())
    })?;
    Ok(temp_directory)
}
