//! Verifies a bundle's integrity, and reports each invalid file. An archive is streamed once and never unpacked.

use super::{
    Bundle, HEAD_FILE, JOURNAL_FILE, SshSignature, TEMP_FILE, archive,
    bag::{BAG_DECLARATION_FILE, MANIFEST_FILE, PAYLOAD_DIRECTORY, SIGNATURE_FILE, TAG_MANIFEST_FILE},
    journal::Journal,
    reader::format_missing_journal_error,
};
use crate::{
    model::{journal::BlobName, records::SALVAGE_DIRECTORY},
    util::hashing::{compute_sha256, hash_bytes},
};
use anyhow::{Context, ensure};
use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    path::Path,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("{file} {detail}")]
pub struct IntegrityError {
    pub file: String,
    pub detail: String,
}

impl IntegrityError {
    pub(super) fn new(file: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { file: file.into(), detail: detail.into() }
    }
}

pub struct VerificationReport {
    pub entry_count: u64,
    pub file_count: usize,
    /// Whether the bundle's writer is still running, or crashed.
    pub is_open: bool,
    pub integrity_errors: Vec<IntegrityError>,
    pub signature: Option<SshSignature>,
}

/// Each file's SHA-256 by path: empty for a symlink or a device, and `None` for a file that was not read.
type HashesByPath = BTreeMap<String, Option<String>>;

/// The files that contain the expected hashes, and the signature.
const METADATA_FILES: [&str; 5] = [JOURNAL_FILE, HEAD_FILE, MANIFEST_FILE, TAG_MANIFEST_FILE, SIGNATURE_FILE];

pub fn verify_bundle(path: &Path) -> anyhow::Result<VerificationReport> {
    if !path.is_dir() {
        return verify_archive(path);
    }
    let bundle = Bundle::open_unverified_bundle(path, false)?;
    let actual_hashes = hash_directory_tree(bundle.bag_directory.as_ref().unwrap_or(&bundle.directory), true)?;
    let read_bag_file = |name: &str| std::fs::read(bundle.bag_directory.as_ref()?.join(name)).ok();
    Ok(check_integrity(
        &bundle.journal,
        &actual_hashes,
        bundle.bag_directory.as_ref().map(|_| [MANIFEST_FILE, TAG_MANIFEST_FILE, SIGNATURE_FILE].map(read_bag_file)),
    ))
}

/// Returns the integrity errors that are detectable without hashing file contents.
pub(super) fn check_file_names(bundle: &Bundle) -> anyhow::Result<Vec<IntegrityError>> {
    Ok(check_integrity(&bundle.journal, &hash_directory_tree(&bundle.directory, false)?, None).integrity_errors)
}

fn verify_archive(archive_path: &Path) -> anyhow::Result<VerificationReport> {
    let (mut all_hashes, mut metadata_files, mut buffered_bytes) = (HashesByPath::new(), HashMap::new(), 0);
    archive::walk_archive(archive_path, |path, size, content| {
        let hash = if path.matches('/').count() <= 2
            && METADATA_FILES.contains(&path.rsplit('/').next().unwrap_or_default())
        {
            buffered_bytes += size;
            ensure!(
                buffered_bytes <= 2 * archive::MAX_IN_MEMORY_BYTES,
                "the journal and manifests exceed {} MiB",
                (2 * archive::MAX_IN_MEMORY_BYTES) >> 20
            );
            let mut bytes = Vec::new();
            content.read_to_end(&mut bytes)?;
            hash_bytes(metadata_files.entry(path.clone()).or_insert(bytes))
        } else {
            compute_sha256(content, size)?
        };
        all_hashes.insert(path, Some(hash));
        Ok(())
    })?;
    let find_bag_root = |path: &String| {
        [BAG_DECLARATION_FILE.to_owned(), format!("{PAYLOAD_DIRECTORY}/{JOURNAL_FILE}")]
            .iter()
            .find_map(|name| path.strip_suffix(name).map(str::to_owned))
    };
    let bag_root = all_hashes
        .keys()
        .filter_map(find_bag_root)
        .min_by_key(String::len)
        .with_context(|| format_missing_journal_error(archive_path))?;
    let mut take_metadata_file = |name: &str| metadata_files.remove(&format!("{bag_root}{name}"));
    let journal = Journal::from_bytes(
        take_metadata_file(&format!("{PAYLOAD_DIRECTORY}/{HEAD_FILE}")),
        take_metadata_file(&format!("{PAYLOAD_DIRECTORY}/{JOURNAL_FILE}")),
    )?;
    let (mut actual_hashes, mut outside_bag_errors) = (HashesByPath::new(), Vec::new());
    for (path, hash) in all_hashes {
        match path.strip_prefix(&bag_root) {
            Some(relative_path) => drop(actual_hashes.insert(relative_path.into(), hash)),
            None => outside_bag_errors.push(IntegrityError::new(path, "was added outside the bag")),
        }
    }
    let mut verification = check_integrity(
        &journal,
        &actual_hashes,
        Some([MANIFEST_FILE, TAG_MANIFEST_FILE, SIGNATURE_FILE].map(take_metadata_file)),
    );
    verification.integrity_errors.extend(outside_bag_errors);
    Ok(verification)
}

/// `bag_files` contains the manifest, the tag manifest and the signature, if the bundle is in a bag.
fn check_integrity(
    journal: &Journal,
    actual_hashes: &HashesByPath,
    bag_files: Option<[Option<Vec<u8>>; 3]>,
) -> VerificationReport {
    let prefix = if bag_files.is_some() { format!("{PAYLOAD_DIRECTORY}/") } else { String::new() };
    let mut errors: Vec<IntegrityError> = journal
        .integrity_errors
        .iter()
        .map(|error| IntegrityError::new(format!("{prefix}{}", error.file), &error.detail))
        .collect();
    let expected_hashes = journal.files.iter().map(|name| (name.as_str(), name.get_hash())).collect();
    let payload_hashes =
        actual_hashes.iter().filter_map(|(path, hash)| Some((path.strip_prefix(&prefix)?, hash))).collect();
    let is_unlisted_path_allowed = |name: &str| {
        // A writer creates `TEMP_FILE` before it can set `head.is_open`. That file is never read or exported, and in a
        // bag the manifest check still reports it.
        [JOURNAL_FILE, HEAD_FILE, TEMP_FILE].contains(&name)
            || name.split('/').next() == Some(SALVAGE_DIRECTORY)
            || journal.head.is_open && BlobName::try_from(name.to_owned()).is_ok()
    };
    errors.extend(
        compare_hashes(&expected_hashes, &payload_hashes, is_unlisted_path_allowed)
            .into_iter()
            .map(|error| IntegrityError { file: format!("{prefix}{}", error.file), ..error }),
    );

    let mut signature = None;
    if let Some([manifest, tag_manifest, armored_signature]) = bag_files {
        let (mut expected_hashes, is_manifest_missing) =
            (BTreeMap::new(), manifest.is_none() || tag_manifest.is_none());
        for (name, bytes) in [(MANIFEST_FILE, &manifest), (TAG_MANIFEST_FILE, &tag_manifest)] {
            let Some(text) = bytes.as_ref().and_then(|bytes| str::from_utf8(bytes).ok()) else {
                errors.push(IntegrityError::new(name, "is missing"));
                continue;
            };
            for line in text.lines() {
                match line.split_once("  ") {
                    Some((hash, path)) => drop(expected_hashes.insert(path, hash)),
                    None => errors.push(IntegrityError::new(name, "was changed")),
                }
            }
        }
        let actual_hashes = actual_hashes.iter().map(|(path, hash)| (path.as_str(), hash)).collect();
        errors.extend(compare_hashes(&expected_hashes, &actual_hashes, |path| {
            [TAG_MANIFEST_FILE, SIGNATURE_FILE].contains(&path) || is_manifest_missing
        }));
        signature = armored_signature.map(|armored_signature| SshSignature {
            armored_signature,
            message: tag_manifest.clone().unwrap_or_default(),
        });
    }
    errors.sort();
    errors.dedup();
    VerificationReport {
        entry_count: journal.head.entry_count,
        file_count: actual_hashes.len(),
        is_open: journal.head.is_open,
        integrity_errors: errors,
        signature,
    }
}

fn compare_hashes(
    expected_hashes: &BTreeMap<&str, &str>,
    actual_hashes: &BTreeMap<&str, &Option<String>>,
    is_unlisted_path_allowed: impl Fn(&str) -> bool,
) -> Vec<IntegrityError> {
    let mismatches = expected_hashes.iter().filter_map(|(path, hash)| match actual_hashes.get(path) {
        None => Some(IntegrityError::new(*path, "is missing")),
        Some(Some(actual_hash)) if actual_hash != hash => Some(IntegrityError::new(*path, "was changed")),
        Some(_) => None,
    });
    let unlisted_paths =
        actual_hashes.keys().filter(|path| !expected_hashes.contains_key(*path) && !is_unlisted_path_allowed(path));
    mismatches.chain(unlisted_paths.map(|path| IntegrityError::new(*path, "was added: it is not listed"))).collect()
}

fn hash_directory_tree(root: &Path, should_hash_files: bool) -> anyhow::Result<HashesByPath> {
    let mut hashes = HashesByPath::new();
    // The journal does not list salvage files. In a bag, the manifest covers them.
    for entry in
        walkdir::WalkDir::new(root).into_iter().filter_entry(|entry| entry.path() != root.join(SALVAGE_DIRECTORY))
    {
        let entry = entry?;
        let hash = match entry.file_type() {
            file_type if file_type.is_dir() || entry.depth() == 0 => continue,
            file_type if file_type.is_file() && entry.file_name() != TEMP_FILE => {
                let hash_file = || compute_sha256(File::open(entry.path())?, entry.metadata()?.len());
                should_hash_files
                    .then(hash_file)
                    .transpose()
                    .with_context(|| format!("cannot read {}", entry.path().display()))?
            }
            _ => Some(String::new()),
        };
        hashes.insert(entry.path().strip_prefix(root)?.to_string_lossy().into_owned(), hash);
    }
    Ok(hashes)
}
