//! Restore against an in-memory store: input and target checks, per-record outcomes, and reruns.

use crate::{
    memory_store::{MemoryDataset, MemoryStore, StorePair},
    salvage::{create_forked_stores, read_differences, salvage_stores},
    support::{create_temp_directory, drill_runner::block_on},
};
use anyhow::Result;
use itertools::Itertools;
use quorate::{
    model::records::{RecordSource, SalvageDirectory, SalvageSummary},
    salvage::{CatalogObject, RestoreJob, RestoreReport, WriteOutcome, run_restore},
    util::error::ErrorClass,
};
use serde_json::{Value, json};
use std::{fs, path::PathBuf};

struct RestoreFixture {
    stores: StorePair,
    summary: SalvageSummary,
    temp_directory: tempfile::TempDir,
}

impl RestoreFixture {
    fn from_store_pair(stores: StorePair) -> Self {
        let temp_directory = create_temp_directory();
        let summary = block_on(salvage_stores(&stores, temp_directory.path(), &["a"]));
        Self { stores, summary, temp_directory }
    }

    /// Both sides keep a complete log.
    fn from_fork(apply_writes: impl Fn(&mut MemoryDataset, &mut MemoryDataset)) -> Self {
        let stores = create_forked_stores(apply_writes);
        stores.0.iter().for_each(|side| side.lock_state().log_start_position = Some(0));
        Self::from_store_pair(stores)
    }

    /// The loser has the new keys `k00` and up, and neither side keeps a log.
    fn with_new_keys(key_count: u64) -> Self {
        Self::from_store_pair(create_forked_stores(|loser, _| {
            (0..key_count)
                .for_each(|index| loser.commit_transaction(index + 2, &[(&format!("k{index:02}"), Some(index))]));
        }))
    }

    fn get_path(&self, file_name: &str) -> PathBuf {
        SalvageDirectory::from_name(self.temp_directory.path(), &self.summary.directory_name).0.join(file_name)
    }

    fn get_winner(&self) -> &MemoryStore {
        &self.stores.0[1]
    }

    fn restore_into_target(
        &self,
        store: &MemoryStore,
        target: &RecordSource,
        accepted_identity: Option<&str>,
        is_dry_run: bool,
    ) -> Result<RestoreReport> {
        let (directory, progress) = (&SalvageDirectory(self.get_path("")), &Default::default());
        block_on(run_restore(&RestoreJob { store, target, directory, accepted_identity, is_dry_run, progress }))
    }

    fn run_restore(&self) -> Result<RestoreReport> {
        self.restore_into_target(self.get_winner(), &self.summary.winner, None, false)
    }

    fn assert_restore_summary(&self, expected_summary: &str) {
        assert_eq!(self.run_restore().unwrap().totals.format_summary(), expected_summary);
    }

    fn write_to_winner(&self, key: &str, value: Option<u64>) {
        self.get_winner().lock_state().datasets.get_mut("a").unwrap().commit_transaction(99, &[(key, value)]);
    }

    fn list_winner_keys(&self) -> String {
        self.get_winner().lock_state().datasets["a"].records.keys().join(" ")
    }

    fn read_json_lines(&self, file_name: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.get_path(file_name)).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Rewrites `summary.json` without `checksums` and `winner_identity`, as in the earliest format 1 files.
    fn remove_checksums(&self) {
        let mut summary = serde_json::to_value(&self.summary).unwrap();
        summary.as_object_mut().unwrap().retain(|key, _| key != "checksums" && key != "winner_identity");
        fs::write(self.get_path("summary.json"), summary.to_string()).unwrap();
    }
}

#[test]
fn restores_only_creates_and_complete_transactions() {
    let fixture = RestoreFixture::from_fork(|loser, winner| {
        winner.commit_transaction(9, &[("theirs", Some(9))]);
        loser.commit_transaction(2, &[("taken", Some(2))]);
        loser.commit_transaction(3, &[("whole-1", Some(3)), ("whole-2", Some(3))]);
        loser.commit_transaction(4, &[("moved", Some(4)), ("old", None)]);
        loser.commit_transaction(5, &[("guarded", Some(5)), ("lock", Some(5))]);
        loser.commit_transaction(6, &[("raced-1", Some(6)), ("raced-2", Some(6))]);
    });
    let differences = read_differences(fixture.temp_directory.path(), &fixture.summary);
    assert!(differences["moved"].review_reason.as_ref().unwrap().contains("transaction"));
    fixture.write_to_winner("taken", Some(7));
    fixture.write_to_winner("raced-2", Some(7));
    fixture.assert_restore_summary("2 restored, 7 waiting for a decision");
    assert_eq!(fixture.list_winner_keys(), "old raced-2 taken theirs whole-1 whole-2");
    assert_eq!(fixture.get_winner().lock_state().datasets["a"].get_value("taken"), Some(7));
    assert_eq!(fixture.read_json_lines("not-restored.jsonl").len(), 3);
}

#[test]
fn rejects_truncated_or_altered_input_before_any_write() {
    let fixture = RestoreFixture::with_new_keys(6);
    let original_text = fs::read_to_string(fixture.get_path("differences.jsonl")).unwrap();
    let truncated_text = original_text.lines().take(3).map(|line| format!("{line}\n")).join("");
    let assert_restore_rejected = |content: &str| {
        fs::write(fixture.get_path("differences.jsonl"), content).unwrap();
        let error = fixture.run_restore().unwrap_err();
        assert_eq!(ErrorClass::from_error(&error), ErrorClass::DamagedInput, "{error:#}");
        assert_eq!(fixture.list_winner_keys(), "old");
    };
    [&truncated_text, "", &original_text.replace(",5]", ",7]")].into_iter().for_each(assert_restore_rejected);
    fixture.remove_checksums();
    [&truncated_text, ""].into_iter().for_each(assert_restore_rejected);
    fs::write(fixture.get_path("differences.jsonl"), original_text).unwrap();
    fixture.assert_restore_summary("6 restored");
}

#[test]
fn rejects_other_cluster_and_tracks_progress_per_target() {
    let fixture = RestoreFixture::with_new_keys(3);
    let (target, unrelated_store) = (&fixture.summary.winner, MemoryStore::default());
    unrelated_store.lock_state().datasets.insert("a".into(), MemoryDataset::default());
    let assert_restore_rejected =
        |store: &MemoryStore, target: &RecordSource, accepted_identity, expected_detail: &str| {
            let error = fixture.restore_into_target(store, target, accepted_identity, false).unwrap_err().to_string();
            assert!(error.contains(expected_detail), "{error}");
            assert!(store.lock_state().batch_sizes.is_empty());
        };
    assert_restore_rejected(&unrelated_store, target, None, "at position 0, and the winner had reached 1");
    assert_restore_rejected(&fixture.stores.0[0], &fixture.summary.loser, None, "none of the winner's nodes");
    unrelated_store.lock_state().cluster_id = Some("other");
    assert_restore_rejected(&unrelated_store, target, None, "its cluster id is other, not shop");
    assert_restore_rejected(&unrelated_store, target, Some("shop"), "--accept-identity other");

    assert_eq!(
        fixture.restore_into_target(&unrelated_store, target, Some("other"), false).unwrap().totals.restored_count,
        3
    );
    assert_eq!(fixture.run_restore().unwrap().previously_completed_count, 0);
    assert_eq!(fixture.list_winner_keys(), "k00 k01 k02 old");
}

#[test]
fn skips_rejected_record_and_retries_overloaded_record() {
    let fixture = RestoreFixture::with_new_keys(10);
    fixture.get_winner().lock_state().queued_outcomes = [
        ("k01".into(), vec![WriteOutcome::Rejected("request is too large".into())]),
        ("k02".into(), vec![WriteOutcome::Overloaded("queue is full".into())]),
    ]
    .into();
    fixture.assert_restore_summary("9 restored, 1 rejected by the server");
    assert_eq!(
        fixture.read_json_lines("outstanding.jsonl"),
        [json!({ "line": 2, "dataset": "a", "key": "k01", "outcome": "rejected", "reason": "request is too large" })]
    );
    assert_eq!(fixture.get_winner().lock_state().batch_sizes.iter().sorted().collect_vec(), [&1, &2, &4, &4]);

    fixture.write_to_winner("k00", None);
    fixture.assert_restore_summary("10 restored");
    assert!(fixture.list_winner_keys().starts_with("k01 k02"));
    assert_eq!(fixture.read_json_lines("outcomes.jsonl").len(), 10);
    assert!(fixture.read_json_lines("not-restored.jsonl").is_empty());
}

#[test]
fn resumes_interrupted_restore_without_undoing_later_delete() {
    let fixture = RestoreFixture::with_new_keys(10);
    fixture.get_winner().lock_state().remaining_batch_count = Some(1);
    assert!(format!("{:#}", fixture.run_restore().unwrap_err()).contains("connection reset"));
    let totals = SalvageDirectory(fixture.get_path("")).read_restore_totals(None).unwrap().unwrap();
    assert_eq!((totals.restored_count, totals.is_finished), (4, false));

    let outcomes_text = fs::read_to_string(fixture.get_path("outcomes.jsonl")).unwrap();
    fixture.get_winner().lock_state().remaining_batch_count = None;
    fixture.write_to_winner("k00", None);
    fs::write(fixture.get_path("outcomes.jsonl"), "").unwrap();
    assert!(fixture.run_restore().unwrap_err().to_string().contains("lists 0 records"));
    fs::write(fixture.get_path("outcomes.jsonl"), outcomes_text + r#"{"line":5,"data"#).unwrap();
    fixture.assert_restore_summary("10 restored");
    assert!(fixture.list_winner_keys().starts_with("k01"));
}

#[test]
fn predicts_outcomes_in_dry_run_without_writing() {
    let fixture = RestoreFixture::with_new_keys(5);
    fixture.write_to_winner("k00", Some(0));
    fixture.write_to_winner("k01", Some(7));
    let list_files =
        || fs::read_dir(fixture.get_path("")).unwrap().map(|entry| entry.unwrap().path()).sorted().collect_vec();
    let initial_files = list_files();
    let dry_run_report =
        fixture.restore_into_target(fixture.get_winner(), &fixture.summary.winner, None, true).unwrap();
    assert_eq!((list_files(), fixture.list_winner_keys().as_str()), (initial_files, "k00 k01 old"));
    assert_eq!(dry_run_report.totals.format_summary(), "3 restored, 1 already present, 1 waiting for a decision");
    assert_eq!(fixture.run_restore().unwrap().totals, dry_run_report.totals);
}

#[test]
fn counts_manually_applied_changes_on_rerun() {
    let stores = create_forked_stores(|loser, _| {
        loser.commit_transaction(2, &[("lock", Some(2))]);
        loser.commit_transaction(3, &[("old", None)]);
    });
    let role = CatalogObject::new("role", "auditor", json!({ "grant": "read" }));
    stores.0[0].lock_state().catalog_objects.push(role.clone());
    let fixture = RestoreFixture::from_store_pair(stores);
    fixture.assert_restore_summary("0 restored, 3 waiting for a decision");
    fixture.write_to_winner("lock", Some(2));
    fixture.write_to_winner("old", None);
    fixture.get_winner().lock_state().catalog_objects.push(role);
    fixture.assert_restore_summary("0 restored, 3 already present");
}

#[test]
fn withholds_key_or_dataset_deleted_on_winner_after_salvage() {
    let fixture = RestoreFixture::from_fork(|loser, _| {
        loser.commit_transaction(2, &[("kept", Some(2))]);
        loser.commit_transaction(3, &[("retried", Some(3)), ("retried-item", Some(3))]);
    });
    fixture.write_to_winner("retried", Some(3));
    fixture.write_to_winner("retried", None);
    fixture.assert_restore_summary("1 restored, 2 waiting for a decision");
    assert_eq!(fixture.list_winner_keys(), "kept old");

    let fixture = RestoreFixture::with_new_keys(2);
    fixture.remove_checksums();
    fixture.get_winner().lock_state().datasets.clear();
    fixture.assert_restore_summary("0 restored, 2 waiting for a decision");
    assert!(fixture.get_winner().lock_state().datasets.is_empty());
}

#[test]
fn resumes_from_progress_file_with_only_counts() {
    let fixture = RestoreFixture::with_new_keys(6);
    fixture.remove_checksums();
    fs::write(fixture.get_path("restored.json"), r#"{"restored":2,"left":1,"is_finished":false}"#).unwrap();
    let rejected_line = &fixture.read_json_lines("differences.jsonl")[1];
    fs::write(fixture.get_path("not-restored.jsonl"), format!("{rejected_line}\n")).unwrap();
    fixture.assert_restore_summary("6 restored");
    assert_eq!(fixture.list_winner_keys(), "k01 k03 k04 k05 old");
}
