//! Exports a bundle as an archive, optionally anonymized and signed.

mod anonymize;
mod pseudonyms;

use super::{
    report::{Postmortem, ReportFormat},
    session::RecordedIncident,
};
use crate::{
    bundle::{ArchiveWriter, Bundle},
    util::private::{PendingFile, TempDirectory},
};
use anyhow::{Context, ensure};
use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

#[derive(Default)]
pub struct ExportOptions<'a> {
    pub should_include_salvage: bool,
    pub should_anonymize: bool,
    pub signing_key_path: Option<&'a Path>,
}

/// Returns the path of the file that maps the pseudonyms in `archive_path` to real names.
pub fn get_key_file_path(archive_path: &Path) -> PathBuf {
    format!("{}.key.json", archive_path.to_string_lossy().trim_end_matches(".tar.gz")).into()
}

impl ExportOptions<'_> {
    pub fn export_bundle(&self, bundle_path: &Path, output_path: &Path) -> anyhow::Result<()> {
        let bundle = Bundle::open_bundle_with_logs(bundle_path)?;
        ArchiveWriter::check_output_path(&bundle, output_path)?;
        let recording = RecordedIncident::from_bundle(bundle)?;
        if !self.should_anonymize {
            return self.write_archive(&recording, output_path);
        }
        let key_path = get_key_file_path(output_path);
        ensure!(!key_path.exists(), "{} exists; give another name with -o", key_path.display());
        let temp_directory = TempDirectory::new()?;
        let anonymized_directory = temp_directory.as_path().join("anonymous");
        let real_names = anonymize::anonymize_bundle(&recording, &anonymized_directory)?;
        // The key file is written first and committed last, so that a failure leaves neither file.
        let describe_failure = || format!("cannot write {}", key_path.display());
        let key_output = PendingFile::new(&key_path).with_context(describe_failure)?;
        key_output.as_file().write_all(&serde_json::to_vec_pretty(&real_names)?).with_context(describe_failure)?;
        self.write_archive(&RecordedIncident::from_path(&anonymized_directory)?, output_path)?;
        key_output.commit_file().inspect_err(|_| drop(fs::remove_file(output_path))).with_context(describe_failure)
    }

    fn write_archive(&self, recording: &RecordedIncident, output_path: &Path) -> anyhow::Result<()> {
        // A report failure must not block the export: the archive then has the error in `report.txt`.
        let report = Postmortem::from_recorded_incident(recording).and_then(|report| {
            Ok(vec![
                ("report.html", report.render_report(ReportFormat::Html)?),
                ("report.md", report.render_report(ReportFormat::Markdown)?),
            ])
        });
        let report_files =
            report.unwrap_or_else(|error| vec![("report.txt", format!("There is no report: {error:#}\n"))]);
        ArchiveWriter {
            bundle: &recording.bundle,
            report_files,
            should_include_salvage: self.should_include_salvage,
            signing_key: self.signing_key_path,
        }
        .write_archive(output_path)
    }
}
