//! Reads a user's runbook file, and masks its secrets for the bundle's copy.

use super::session::RecordedIncident;
use crate::{
    engine::{runbook::Runbook, system::SystemAdapter},
    model::event::MaskedRunbook,
    systems,
    util::{
        redact::{LineRedactor, MASK},
        text::read_user_file,
    },
};
use anyhow::{Context, ensure};
use itertools::Itertools;
use regex::Regex;
use std::path::Path;

impl Runbook {
    /// Loads the runbook in `runbook_path`, or the built-in runbook of `system` if `runbook_path` is `None`.
    pub fn load_runbook(system: &'static SystemAdapter, runbook_path: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = runbook_path else { return Ok(Self::load_built_in_runbook(system)?) };
        let mut runbook =
            Self::parse_checked_source(&path.display().to_string(), &read_user_file(path)?, &systems::list_adapters())?;
        let (actual_system, expected_system) = (runbook.system.spec.name, system.spec.name);
        ensure!(
            actual_system == expected_system,
            "{} is a runbook for {actual_system}, and the cluster is {expected_system}",
            path.display()
        );
        runbook.file_path = Some(std::path::absolute(path)?);
        Ok(runbook)
    }

    /// Returns the text to store in a bundle and, if it differs from `source`, where to find the original.
    pub(super) fn mask_source(&self) -> (String, Option<MaskedRunbook>) {
        let Some(path) = self.file_path.clone() else { return (self.source.clone(), None) };
        let (mut redactor, mut masked_source, mut line_numbers) = (LineRedactor::default(), String::new(), Vec::new());
        for (line_number, line) in (1..).zip(self.source.lines()) {
            // After "the password:", a code block's delimiter looks like a value. Masking it would merge two tasks.
            let is_delimiter = line.trim().trim_end_matches(char::is_alphabetic).chars().all(|c| "`~".contains(c))
                && line.contains(['`', '~']);
            let masked_line = redactor.mask_line(line);
            let masked_line = if is_delimiter { line } else { &masked_line };
            line_numbers.extend((masked_line != line).then_some(line_number));
            masked_source.extend([masked_line, "\n"]);
        }
        (masked_source, (!line_numbers.is_empty()).then_some(MaskedRunbook { path, line_numbers }))
    }
}

impl RecordedIncident {
    /// Parses the bundle's copy, for display only. `None` if anonymization removed it, or masking broke its syntax.
    pub fn load_stored_runbook(&self) -> anyhow::Result<Option<Runbook>> {
        let header = &self.incident.header;
        let source = self.bundle.read_verified_file(&header.runbook)?;
        match Runbook::parse_unchecked_source(header.runbook.as_str(), &source, &[self.system]) {
            Err(_) if source.is_empty() || header.masked_runbook.is_some() => Ok(None),
            parse_result => Ok(Some(parse_result?)),
        }
    }

    /// Loads the runbook with its real commands. If the bundle's copy is masked, reads `runbook_path`, or else the
    /// file with which the incident began.
    pub fn load_original_runbook(&self, runbook_path: Option<&Path>) -> anyhow::Result<Runbook> {
        let header = &self.incident.header;
        let (recorded_path, masked_line_numbers) =
            header.masked_runbook.as_ref().map(|masked| (masked.path.as_path(), &masked.line_numbers[..])).unzip();
        let Some(path) = runbook_path.or(recorded_path) else {
            return self.load_stored_runbook()?.context("this bundle is anonymized, and has no runbook");
        };
        let stored_source = self.bundle.read_verified_file(&header.runbook)?;
        let read_runbook = || {
            let (source, file_name) = (read_user_file(path)?, path.display().to_string());
            compare_sources(&source, &stored_source, masked_line_numbers.unwrap_or_default())
                .with_context(|| format!("{file_name} is not this incident's runbook"))?;
            anyhow::Ok(Runbook::parse_unchecked_source(&file_name, &source, &[self.system])?)
        };
        read_runbook().map_err(|error| match masked_line_numbers {
            Some(line_numbers) => error.context(format!(
                "the incident's copy of its runbook has masked secrets, so `resume` needs the original. Name it with \
                 --runbook; or copy {}, replace {MASK} on line {}, and name that file",
                self.bundle.get_directory().join(header.runbook.as_str()).display(),
                line_numbers.iter().join(", ")
            )),
            None => error,
        })
    }
}

/// Fails unless `source` is `stored_source` with a value for each mask on `masked_line_numbers`. The journal refers to
/// tasks by index, so any other change could attribute its entries to the wrong task.
fn compare_sources(source: &str, stored_source: &str, masked_line_numbers: &[usize]) -> anyhow::Result<()> {
    for (line_number, lines) in (1..).zip(source.trim_end().lines().zip_longest(stored_source.trim_end().lines())) {
        let is_match = match lines.both() {
            Some((line, stored_line)) if masked_line_numbers.contains(&line_number) => {
                ensure!(line != stored_line, "line {line_number} still has {MASK}");
                Regex::new(&format!("^{}$", stored_line.split(MASK).map(regex::escape).join(".*")))?.is_match(line)
            }
            lines => lines.is_some_and(|(line, stored_line)| line == stored_line),
        };
        ensure!(is_match, "line {line_number} differs from the incident's copy");
    }
    Ok(())
}
