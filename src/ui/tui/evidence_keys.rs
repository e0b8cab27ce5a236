//! Handles the actions that collect, attach and export evidence.

use super::app::{TerminalRequest, TuiApp};
use crate::app::{
    collect::{Attachment, MissingAttachOption},
    export::ExportOptions,
    report::format_status_update,
};
use anyhow::{Context, anyhow};
use std::path::PathBuf;

pub const ATTACH_HELP_TEXT: &str = "A log (plain, JSON or .gz), a configuration file, or a colleague's archive. Optionally follow the path with a node name and a time zone such as UTC.";

/// The schedule of automatic log collection, and the step that is due when a collection finishes.
#[derive(Clone, Copy, PartialEq)]
pub enum CollectionState {
    AfterFirstPoll,
    AfterClose,
    ExportPending,
    Requested,
    Done,
}

impl TuiApp {
    pub(super) fn collect_logs_if_due(&mut self, is_newly_closed: bool) {
        let (session, is_collection_running) = (self.get_session(), self.driver.pending_collection_count > 0);
        let (can_execute, is_live_session) =
            (session.config.can_execute, self.drill_controls.is_none() && !session.is_replay());
        self.collection_state = match self.collection_state {
            _ if is_newly_closed && is_live_session => CollectionState::AfterClose,
            _ if is_newly_closed => CollectionState::ExportPending,
            due_state @ (CollectionState::AfterFirstPoll | CollectionState::AfterClose)
                if is_live_session && !is_collection_running && session.latest_poll.is_some() =>
            {
                self.driver.start_collection(can_execute);
                if due_state == CollectionState::AfterClose {
                    CollectionState::ExportPending
                } else {
                    CollectionState::Done
                }
            }
            CollectionState::Requested if !is_collection_running => {
                self.show_notice(self.get_session().incident.collected_logs.format_summary());
                CollectionState::Done
            }
            other_state => other_state,
        };
        if self.collection_state == CollectionState::ExportPending && self.driver.pending_collection_count == 0 {
            self.collection_state = CollectionState::Done;
            self.export_archive();
        }
    }

    /// Exports the archive that is due after closing, without waiting for the final log collection.
    pub(super) fn export_pending_archive(&mut self) {
        if matches!(self.collection_state, CollectionState::AfterClose | CollectionState::ExportPending) {
            self.export_archive();
        }
    }

    pub(super) fn start_collection(&mut self) {
        if self.drill_controls.is_some() {
            return self.show_error("Simulated nodes have no logs.");
        }
        self.driver.start_collection(true);
        if matches!(self.collection_state, CollectionState::AfterFirstPoll | CollectionState::Done) {
            self.collection_state = CollectionState::Requested;
        }
        self.show_notice("Collecting logs and configuration…");
    }

    pub(super) fn attach_file(&mut self, user_input: &str) -> anyhow::Result<()> {
        let literal_path = PathBuf::from(user_input.trim());
        let arguments = if literal_path.exists() {
            vec![user_input.trim().into()]
        } else {
            shlex::split(user_input).unwrap_or_default()
        };
        let (path, remainder) = arguments.split_first().context("Enter a file path.")?;
        let path = path
            .strip_prefix("~/")
            .zip(std::env::home_dir())
            .map_or(path.into(), |(remainder, home_directory)| home_directory.join(remainder));
        let is_time_zone = |argument: &&String| argument.parse::<crate::engine::logs::LogTimeZone>().is_ok();
        let (node_name, time_zone) = (
            remainder.iter().find(|argument| !is_time_zone(argument)),
            remainder.iter().find_map(|argument| argument.parse().ok()),
        );
        let attach_result = self.driver.session.attach_file(&Attachment {
            path: &path,
            node_name: node_name.map(String::as_str),
            time_zone,
        });
        // The dialog takes these options as words after the path, and not as flags.
        let message = attach_result.map_err(|error| match error.downcast_ref() {
            Some(MissingAttachOption::Node { node_names }) => {
                anyhow!("{error}: unknown source node; add one of: {node_names}")
            }
            Some(MissingAttachOption::TimeZone) => anyhow!(
                "{error}: neither the log nor the host has a known time zone. Add one, such as UTC or Europe/Berlin"
            ),
            None => error,
        })?;
        self.show_notice(message);
        Ok(())
    }

    pub(super) fn copy_status(&mut self) -> Option<TerminalRequest> {
        self.copy_to_clipboard(
            self.get_session().get_evaluator().map(|evaluator| format_status_update(&evaluator)),
            false,
        )
    }

    /// Writes an archive next to the bundle directory, with a numeric suffix if the file name already exists.
    pub(super) fn export_archive(&mut self) {
        let bundle_directory = std::path::absolute(self.get_session().get_directory())
            .unwrap_or_else(|_| self.get_session().get_directory().into());
        let path_stem = bundle_directory.components().as_path().display().to_string();
        let suffixes = std::iter::once(String::new()).chain((2..=10_000).map(|number| format!("-{number}")));
        let mut candidate_paths = suffixes.map(|suffix| PathBuf::from(format!("{path_stem}{suffix}.tar.gz")));
        let Some(output_path) = candidate_paths.find(|candidate_path| !candidate_path.exists()) else { return };
        match ExportOptions::default().export_bundle(&bundle_directory, &output_path) {
            Ok(()) => {
                self.show_notice(format!("Wrote {}", output_path.display()));
                self.archive_path = Some(output_path);
            }
            Err(error) => self.show_error(error),
        }
    }
}
