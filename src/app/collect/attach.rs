//! Imports a log or configuration file that the user supplies.

use crate::{
    bundle::BundleRecorder,
    engine::{
        incident::Incident,
        logs::{LogParser, LogScanner, LogTimeZone, NodeAliasIndex},
    },
    model::{
        collected::{CollectedItem, CollectionEntry},
        diagnosis::Diagnosis,
        log::LogPeer,
    },
    util::{redact, text::suggest_name},
};
use anyhow::{Context, bail, ensure};
use flate2::read::MultiGzDecoder;
use itertools::Itertools;
use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
};

const MAX_LINE_BYTES: u64 = 4 << 20;
const CONFIG_EXTENSIONS: [&str; 9] = ["yml", "yaml", "cfg", "conf", "properties", "options", "toml", "env", "service"];

pub struct Attachment<'a> {
    pub path: &'a Path,
    /// The name of the source node. If `None`, `path` must contain exactly one node name.
    pub node_name: Option<&'a str>,
    pub time_zone: Option<LogTimeZone>,
}

/// A field of `Attachment` that is `None` and cannot be inferred.
#[derive(Debug, thiserror::Error)]
pub enum MissingAttachOption {
    #[error("unknown source node; give --node, with one of: {node_names}")]
    Node { node_names: String },
    #[error("neither the log nor the host has a known time zone. Give --zone, such as UTC or Europe/Berlin")]
    TimeZone,
}

impl Attachment<'_> {
    fn resolve_node(&self, alias_index: &NodeAliasIndex, diagnosis: &Diagnosis) -> anyhow::Result<LogPeer> {
        let list_node_names = || diagnosis.nodes.iter().map(|node| node.get_name());
        if let Some(node_name) = self.node_name {
            return alias_index.find_node(node_name).cloned().with_context(|| {
                format!("there is no node `{node_name}`; {}", suggest_name(node_name, list_node_names()))
            });
        }
        let path_text = self.path.to_string_lossy();
        let is_in_path = |name: &&str| {
            let is_boundary = |adjacent_char: Option<char>| adjacent_char.is_none_or(|c| !c.is_alphanumeric());
            path_text.match_indices(name).any(|(offset, _)| {
                is_boundary(path_text[..offset].chars().next_back())
                    && is_boundary(path_text[offset + name.len()..].chars().next())
            })
        };
        let matched_node =
            list_node_names().filter(is_in_path).exactly_one().ok().and_then(|name| alias_index.find_node(name));
        matched_node
            .cloned()
            .with_context(|| MissingAttachOption::Node { node_names: list_node_names().take(20).join(", ") })
    }

    fn open_reader(&self) -> anyhow::Result<impl BufRead> {
        let file = File::open(self.path).context("cannot open the file")?;
        let is_gzipped = self.path.extension().is_some_and(|extension| extension == "gz");
        let byte_reader: Box<dyn Read> = if is_gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
        Ok(BufReader::with_capacity(
            64 << 10,
            encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(byte_reader),
        ))
    }

    /// Redacts the file and stores it in the bundle. Returns the entry for the caller to append to the journal.
    pub fn store_redacted_file(
        &self,
        recorder: &mut BundleRecorder,
        log_parser: &dyn LogParser,
        diagnosis: &Diagnosis,
        incident: &Incident,
    ) -> anyhow::Result<CollectionEntry> {
        let alias_index = NodeAliasIndex::new(log_parser, diagnosis);
        let (mut reader, LogPeer { address, name }) =
            (self.open_reader()?, self.resolve_node(&alias_index, diagnosis)?);
        let file_name = self.path.file_name().unwrap_or_default().to_string_lossy();
        let extension = file_name.trim_end_matches(".gz").rsplit_once('.').map(|(_, extension)| extension);
        let is_config = extension.is_some_and(|extension| CONFIG_EXTENSIONS.contains(&extension));
        let time_zone = self
            .time_zone
            .clone()
            .or_else(|| incident.collected_logs.get_clock_offset(&address)?.time_zone.as_ref()?.parse().ok());
        let mut scanner = LogScanner::new(log_parser, &alias_index, &address, time_zone.as_ref())?;
        let (file, log) = recorder.store_stream(|output| {
            let (mut line_bytes, mut redactor, mut stored_line_count) =
                (Vec::new(), redact::LineRedactor::default(), 0);
            while reader
                .by_ref()
                .take(MAX_LINE_BYTES)
                .read_until(b'\n', &mut line_bytes)
                .context("cannot read the whole file")?
                > 0
            {
                let line = String::from_utf8_lossy(&line_bytes);
                ensure!((line_bytes.len() as u64) < MAX_LINE_BYTES, "a line exceeds {} MiB", MAX_LINE_BYTES >> 20);
                ensure!(
                    stored_line_count > 0 || !line.trim_matches('\0').contains('\0'),
                    "the file is not text; a gzipped file's name must end in .gz"
                );
                let text = line.trim_end_matches(['\r', '\n']);
                if is_config || log_parser.should_store_line(&line) {
                    let masked_line = redactor.mask_line(text);
                    scanner.scan_line(&masked_line);
                    writeln!(output, "{masked_line}")?;
                    stored_line_count += 1;
                } else {
                    redactor.skip_line(text);
                }
                line_bytes.clear();
            }
            match scanner.into_log() {
                _ if stored_line_count == 0 => bail!("the file is empty, or is not a log of this system"),
                log if log.unknown_time_count > 0 && time_zone.is_none() && !is_config => {
                    bail!(MissingAttachOption::TimeZone)
                }
                log => Ok(log),
            }
        })?;
        let item = if is_config { CollectedItem::Config } else { CollectedItem::Log(log) };
        Ok(CollectionEntry {
            node: address,
            name,
            source: redact::mask_and_truncate_text(&file_name, 100),
            file: Some(file),
            item,
        })
    }
}
