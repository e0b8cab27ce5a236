//! Writes a bundle as a BagIt 1.0 bag (RFC 8493) in a `.tar.gz`.

use super::{Bundle, HEAD_FILE, JOURNAL_FILE, journal::JournalHead, signature, verify};
use crate::{
    model::records::{SALVAGE_DIRECTORY, SUMMARY_FILE},
    util::{
        hashing::{HashingStream, create_buffered_reader},
        private::PendingFile,
    },
};
use anyhow::{Context, ensure};
use flate2::{Compression, write::GzEncoder};
use std::{
    fmt::Write as _,
    fs::File,
    io::{self, BufWriter, Read, Write},
    path::Path,
};

pub const BAG_DECLARATION_FILE: &str = "bagit.txt";
pub const PAYLOAD_DIRECTORY: &str = "data";
pub const MANIFEST_FILE: &str = "manifest-sha256.txt";
pub const TAG_MANIFEST_FILE: &str = "tagmanifest-sha256.txt";
pub const SIGNATURE_FILE: &str = "tagmanifest-sha256.txt.sig";

const README: &str = "\
The evidence of one incident, written by quorate. Start with report.html.

data/journal.jsonl   observations and actions, one JSON object per line, in order
data/captures/       each poll of the cluster: the requests, their times and outcomes
data/replies/        the raw responses, each named by its SHA-256
data/files/          logs and configuration files, named likewise
data/runbook/        the runbook that was followed
data/salvage/        only if requested: the records on which the sides differed

To check it, run `quorate verify` on the archive, or in this directory:

    sha256sum -c manifest-sha256.txt tagmanifest-sha256.txt

Hashes detect corruption; only a signature detects tampering. If the bag is signed, also run:

    ssh-keygen -Y verify -f ALLOWED_SIGNERS -I SIGNER -n quorate \\
        -s tagmanifest-sha256.txt.sig < tagmanifest-sha256.txt
";

pub struct ArchiveWriter<'a> {
    pub bundle: &'a Bundle,
    /// The name and content of each human-readable report. They go in the bag's root directory.
    pub report_files: Vec<(&'static str, String)>,
    pub should_include_salvage: bool,
    pub signing_key: Option<&'a Path>,
}

struct BagBuilder<'a, W: Write> {
    tar: tar::Builder<W>,
    name: &'a str,
    modified_at: u64,
    /// One manifest line per file added since this field was last reset.
    manifest: String,
    byte_count: u64,
}

impl<W: Write> BagBuilder<'_, W> {
    /// Appends `size` bytes of `content` at `path`, and returns their SHA-256.
    fn add_entry(&mut self, path: &str, size: u64, content: impl Read) -> io::Result<String> {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o600);
        header.set_mtime(self.modified_at);
        self.byte_count += size;
        let mut content = create_buffered_reader(HashingStream::new(content.take(size)), size);
        self.tar.append_data(&mut header, format!("{}/{path}", self.name), &mut content)?;
        let hash = content.into_inner().finalize_hash().1;
        let _ = writeln!(self.manifest, "{hash}  {path}");
        Ok(hash)
    }

    fn add_bytes(&mut self, path: &str, content: impl AsRef<[u8]>) -> io::Result<()> {
        self.add_entry(path, content.as_ref().len() as u64, content.as_ref()).map(drop)
    }

    fn add_file(&mut self, name: &str, path: &Path) -> io::Result<String> {
        let file = File::open(path)?;
        self.add_entry(&format!("{PAYLOAD_DIRECTORY}/{name}"), file.metadata()?.len(), file)
    }
}

impl ArchiveWriter<'_> {
    /// Writes the archive to a temporary file, and renames that to `output_path` on success.
    pub fn write_archive(&self, output_path: &Path) -> anyhow::Result<()> {
        let display_path = output_path.display();
        if let Some(integrity_error) = verify::check_file_names(self.bundle)?.first() {
            return Err(self.bundle.build_integrity_error(integrity_error));
        }
        let name = output_path.file_name().unwrap_or_default().to_string_lossy();
        let name = Some(name.trim_end_matches(".tar.gz").trim_end_matches(".tgz").trim_start_matches('.'))
            .filter(|name| !name.is_empty());
        let write_and_commit_archive = || {
            let file = PendingFile::new(output_path)?;
            self.write_bag(name.unwrap_or("incident"), file.as_file())?;
            anyhow::Ok(file.commit_file()?)
        };
        write_and_commit_archive().with_context(|| format!("cannot write {display_path}"))
    }

    /// Fails if `output_path` exists, has no parent directory, or is inside `bundle`.
    pub fn check_output_path(bundle: &Bundle, output_path: &Path) -> anyhow::Result<()> {
        let display_path = output_path.display();
        ensure!(!output_path.exists(), "{display_path} exists; give another name with -o");
        let parent_directory = std::path::absolute(output_path)?
            .parent()
            .map(Path::canonicalize)
            .transpose()
            .with_context(|| format!("cannot write {display_path}"))?;
        let is_inside_bundle = parent_directory.unwrap_or_default().starts_with(bundle.directory.canonicalize()?);
        ensure!(
            !is_inside_bundle,
            "{display_path} is inside the bundle, which would then fail verification; give another path with -o"
        );
        Ok(())
    }

    fn write_bag(&self, name: &str, output: impl Write) -> anyhow::Result<()> {
        let (now, Bundle { directory: bundle_directory, journal, .. }) = (chrono::Utc::now(), self.bundle);
        let gzip = GzEncoder::new(BufWriter::with_capacity(256 << 10, output), Compression::fast());
        let tar = tar::Builder::new(BufWriter::with_capacity(256 << 10, gzip));
        let mut bag = BagBuilder {
            tar,
            name,
            modified_at: now.timestamp().cast_unsigned(),
            manifest: String::new(),
            byte_count: 0,
        };
        // Export the loaded journal and only the files that it lists: a running process may have appended more.
        bag.add_bytes(&format!("{PAYLOAD_DIRECTORY}/{JOURNAL_FILE}"), &journal.bytes)?;
        bag.add_bytes(
            &format!("{PAYLOAD_DIRECTORY}/{HEAD_FILE}"),
            serde_json::to_vec(&JournalHead { is_open: false, ..journal.head.clone() })?,
        )?;
        for name in &journal.files {
            if bag.add_file(name.as_str(), &bundle_directory.join(name.as_str()))? != name.get_hash() {
                return Err(self
                    .bundle
                    .build_integrity_error(&super::IntegrityError::new(name.as_str(), "was changed")));
            }
        }
        let salvage_directories = std::fs::read_dir(bundle_directory.join(SALVAGE_DIRECTORY))
            .into_iter()
            .flatten()
            .filter(|_| self.should_include_salvage);
        for salvage_directory in salvage_directories
            .flatten()
            .filter(|salvage_directory| salvage_directory.path().join(SUMMARY_FILE).exists())
        {
            for file in walkdir::WalkDir::new(salvage_directory.path()).sort_by_file_name() {
                let file = file?;
                if let Some(name) =
                    file.path().strip_prefix(bundle_directory).ok().filter(|_| file.file_type().is_file())
                {
                    // `%` is an escape character in a BagIt manifest.
                    bag.add_file(&name.display().to_string().replace('%', "_"), file.path())?;
                }
            }
        }
        let manifest = std::mem::take(&mut bag.manifest);
        let bag_info = format!(
            "Bag-Software-Agent: quorate {}\nBagging-Date: {}\nPayload-Oxum: {}.{}\n",
            env!("CARGO_PKG_VERSION"),
            now.date_naive(),
            bag.byte_count,
            manifest.lines().count(),
        );
        bag.add_bytes(BAG_DECLARATION_FILE, "BagIt-Version: 1.0\nTag-File-Character-Encoding: UTF-8\n")?;
        bag.add_bytes("bag-info.txt", bag_info)?;
        bag.add_bytes("README.txt", README)?;
        self.report_files.iter().try_for_each(|(name, text)| bag.add_bytes(name, text))?;
        bag.add_bytes(MANIFEST_FILE, manifest)?;
        let tag_manifest = std::mem::take(&mut bag.manifest);
        bag.add_bytes(TAG_MANIFEST_FILE, &tag_manifest)?;
        if let Some(key) = self.signing_key {
            bag.add_bytes(SIGNATURE_FILE, signature::sign_message(key, tag_manifest.as_bytes())?)?;
        }
        Ok(bag.tar.into_inner()?.into_inner().map_err(|error| error.into_error())?.finish()?.flush()?)
    }
}
