//! Tests the system-independent salvage comparison against fully known write histories.

use crate::{
    memory_store::{MemoryDataset, StorePair},
    support::{create_temp_directory, drill_runner::block_on, join_path, run_quorate},
};
use itertools::Itertools;
use quorate::{
    model::records::{DatasetFilter, DifferenceCause, SalvageDirectory, SalvageSummary},
    salvage::{CatalogObject, RecordDifference, SalvageJob, run_salvage},
};
use serde_json::{Value, json};
use std::{collections::BTreeMap, path::Path, time::Duration};

pub async fn salvage_stores(
    store_pair: &StorePair,
    base_directory: &Path,
    dataset_patterns: &[&str],
) -> SalvageSummary {
    let ([loser, winner], dataset_patterns) =
        (StorePair::build_sources(), DatasetFilter(dataset_patterns.iter().map(|name| name.to_string()).collect()));
    let (now, progress) = (Default::default(), Default::default());
    run_salvage(&SalvageJob {
        store_provider: store_pair,
        sources: [&loser, &winner],
        filter: &dataset_patterns,
        base_directory,
        now,
        progress: &progress,
    })
    .await
    .unwrap()
}

pub fn read_differences(base_directory: &Path, summary: &SalvageSummary) -> BTreeMap<String, RecordDifference> {
    let differences = SalvageDirectory::from_name(base_directory, &summary.directory_name).read_differences().unwrap();
    differences.map(Result::unwrap).map(|difference| (difference.key.clone(), difference)).collect()
}

/// Creates two stores with the datasets `a` and `b`, identical until `apply_writes(loser, winner)` modifies them.
pub fn create_forked_stores(apply_writes: impl Fn(&mut MemoryDataset, &mut MemoryDataset)) -> StorePair {
    let mut base_dataset = MemoryDataset::default();
    base_dataset.commit_transaction(1, &[("old", Some(1))]);
    let (mut loser, mut winner) = (base_dataset.clone(), base_dataset);
    apply_writes(&mut loser, &mut winner);
    StorePair::from_datasets(
        [loser, winner].map(|dataset| ["a", "b"].map(|name| (name.into(), dataset.clone())).into()),
    )
}

#[test]
fn classifies_random_histories_correctly_and_undoes_no_delete() {
    let (mut causes, mut restorable_count) = (Vec::new(), 0);
    for seed in 0..400 {
        let (mut rng, mut transaction_id) = (fastrand::Rng::with_seed(seed), 0);
        let keys = (0..rng.usize(3..30)).map(|key_index| format!("k{key_index}")).collect_vec();
        let mut write_random_keys = |dataset: &mut MemoryDataset| {
            let mut written_keys = Vec::new();
            for _ in 0..rng.usize(..25) {
                let key = &keys[rng.usize(..keys.len())];
                transaction_id += 1;
                dataset.commit_transaction(
                    transaction_id,
                    &[(key, (dataset.get_value(key).is_none() || rng.u8(..3) > 0).then_some(transaction_id))],
                );
                written_keys.push(key.clone());
            }
            written_keys
        };
        let mut base_dataset = MemoryDataset::default();
        write_random_keys(&mut base_dataset);
        let (mut loser, mut winner) = (base_dataset.clone(), base_dataset.clone());
        let (loser_keys, winner_keys) = (write_random_keys(&mut loser), write_random_keys(&mut winner));
        let stores = StorePair::from_datasets([&loser, &winner].map(|dataset| [("a".into(), dataset.clone())].into()));
        // Odd seeds have operation logs, each complete or compacted. Half of those seeds have differing cluster ids.
        for (store, cluster_id) in stores.0.iter().zip(["first", "second"]).filter(|_| seed % 2 == 1) {
            store.lock_state().log_start_position = Some(if rng.bool() { 0 } else { rng.u64(..50) });
            store.lock_state().cluster_id = (seed % 4 == 1).then_some(cluster_id);
        }
        let temp_directory = create_temp_directory();
        let summary = block_on(salvage_stores(&stores, temp_directory.path(), &[]));
        let differences = read_differences(temp_directory.path(), &summary);
        let differing_keys = keys.iter().filter(|key| loser.get_value(key) != winner.get_value(key)).sorted();
        assert_eq!(differences.keys().collect_vec(), differing_keys.collect_vec(), "seed {seed}");
        for (key, difference) in &differences {
            let (is_written_on_loser, is_written_on_winner) = (loser_keys.contains(key), winner_keys.contains(key));
            // A deleted and re-created record counts as a new record, which never existed on the other side.
            let is_new_record = |dataset: &MemoryDataset| {
                dataset.records.get(key).map(|(_, [created_version, _])| *created_version)
                    != base_dataset.records.get(key).map(|(_, [created_version, _])| *created_version)
            };
            let is_cause_correct = match difference.cause {
                DifferenceCause::CreatedOnLoser => is_written_on_loser && is_new_record(&loser),
                DifferenceCause::CreatedOnWinner => is_written_on_winner && is_new_record(&winner),
                DifferenceCause::ChangedOnLoser => !is_written_on_winner,
                DifferenceCause::ChangedOnWinner => !is_written_on_loser,
                DifferenceCause::DeletedOnLoser => !is_written_on_winner && base_dataset.get_value(key).is_some(),
                DifferenceCause::DeletedOnWinner => !is_written_on_loser && base_dataset.get_value(key).is_some(),
                DifferenceCause::ChangedOnBoth => is_written_on_loser && is_written_on_winner,
                DifferenceCause::Undecided => true,
            };
            let is_restorable = difference.cause == DifferenceCause::CreatedOnLoser && !is_written_on_winner;
            assert!(is_cause_correct && (is_restorable || !difference.should_restore), "seed {seed}: {difference:?}");
            restorable_count += usize::from(difference.should_restore);
            causes.push(difference.cause);
        }
    }
    assert!(restorable_count > 200, "{restorable_count}");
    assert_eq!(causes.iter().sorted().dedup().count(), 8);
    assert!(causes.iter().filter(|cause| **cause == DifferenceCause::Undecided).count() * 2 < causes.len());
}

#[test]
fn reports_partial_read_as_incomplete() {
    let temp_directory = create_temp_directory();
    let complete_summary = block_on(salvage_stores(&create_forked_stores(|_, _| ()), temp_directory.path(), &[]));
    assert_eq!(complete_summary.format_summary("rows"), "loser and winner hold the same 2 rows");
    for (side_index, has_read_error, expected_reason) in [
        (0, true, "b could not be read on loser: the cursor expired"),
        (1, true, "b could not be read on winner"),
        (0, false, "loser took writes while it was read"),
        (1, false, "winner took writes while it was read"),
    ] {
        let (stores, temp_directory) = (create_forked_stores(|_, _| ()), create_temp_directory());
        stores.0[side_index].lock_state().failing_dataset = has_read_error.then_some("b");
        stores.0[side_index].lock_state().mutating_dataset = (!has_read_error).then_some("b");
        let summary = block_on(salvage_stores(&stores, temp_directory.path(), &[]));
        let summary_text = summary.format_summary("rows");
        assert!(summary_text.contains("INCOMPLETE") && summary_text.contains(expected_reason), "{summary_text}");
        assert_eq!(summary.is_loser_fully_salvaged, side_index == 1 && !has_read_error, "{summary_text}");
    }
    let unmatched_summary = block_on(salvage_stores(&create_forked_stores(|_, _| ()), temp_directory.path(), &["c"]));
    assert!(unmatched_summary.format_summary("rows").contains("nothing on either side matches `c`"));
}

#[test]
fn resumes_interrupted_salvage_and_never_overwrites_finished_salvage() {
    let (stores, temp_directory) =
        (create_forked_stores(|loser, _| loser.commit_transaction(2, &[("new", Some(2))])), create_temp_directory());
    stores.0[0].lock_state().blocking_dataset = Some("b");
    block_on(async {
        let listing_future = async {
            while !stores.0[1].lock_state().listed_datasets.contains(&"b".into()) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::select! { _ = salvage_stores(&stores, temp_directory.path(), &[]) => panic!("expected a hang"), () = listing_future => {} }
    });
    stores.0[0].lock_state().blocking_dataset = None;
    let first_summary = block_on(salvage_stores(&stores, temp_directory.path(), &[]));
    assert_eq!((first_summary.counts.restorable_count, first_summary.incomplete_reasons.len()), (2, 0));
    assert_eq!(stores.0[0].lock_state().listed_datasets, ["a", "b"]);

    stores.0[0].lock_state().datasets.clear();
    let second_summary = block_on(salvage_stores(&stores, temp_directory.path(), &[]));
    assert!(
        second_summary.directory_name != first_summary.directory_name
            && read_differences(temp_directory.path(), &first_summary)["new"].should_restore
    );
}

fn read_inventory(base_directory: &Path, summary: &SalvageSummary) -> Vec<Value> {
    let path = SalvageDirectory::from_name(base_directory, &summary.directory_name).0.join("inventory.json");
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn reports_incomplete_when_listing_differs_from_server_count() {
    let (stores, temp_directory) = (
        create_forked_stores(|loser, _| loser.commit_transaction(2, &[("unrefreshed", Some(2))])),
        create_temp_directory(),
    );
    stores.0[0].lock_state().unlisted_key = Some("unrefreshed");
    let summary = block_on(salvage_stores(&stores, temp_directory.path(), &["a"]));
    assert_eq!(summary.incomplete_reasons, ["loser counts 2 records in a, but 1 were listed"]);
    assert!(!summary.is_loser_fully_salvaged);
    let entry = &read_inventory(temp_directory.path(), &summary)[0];
    assert_eq!(entry["coverage"], "not-covered");
    assert_eq!(entry["loser"], json!({ "listed": 1, "counted_by_server": 2 }));
}

#[test]
fn reports_coverage_of_every_catalog_object() {
    let (stores, temp_directory) = (create_forked_stores(|_, _| ()), create_temp_directory());
    let create_role = |name: &str, grant: &str| CatalogObject::new("role", name, json!({ "grant": grant }));
    stores.0[0].lock_state().catalog_objects =
        vec![create_role("equal", "read"), create_role("changed", "write"), create_role("new", "read")];
    stores.0[1].lock_state().catalog_objects =
        vec![create_role("equal", "read"), create_role("changed", "read"), create_role("dropped", "read")];
    let summary = block_on(salvage_stores(&stores, temp_directory.path(), &["a"]));
    assert_eq!(
        (summary.counts.review_count, summary.counts.restorable_count, summary.incomplete_reasons.len()),
        (3, 0, 0)
    );
    assert!(
        summary.format_summary("rows").ends_with("; 3 catalog objects differ"),
        "{}",
        summary.format_summary("rows")
    );
    assert_eq!(read_differences(temp_directory.path(), &summary).keys().collect_vec(), ["changed", "dropped", "new"]);

    stores.0[0].lock_state().catalog_objects.push(CatalogObject::create_uncovered_object(
        "trigger",
        "*",
        "its kind is unknown",
    ));
    let summary = block_on(salvage_stores(&stores, temp_directory.path(), &["a"]));
    assert_eq!(summary.incomplete_reasons, ["on loser, trigger * is not covered: its kind is unknown"]);
    assert!(!summary.is_loser_fully_salvaged);
    let inventory = read_inventory(temp_directory.path(), &summary);
    let coverage = inventory.iter().map(|entry| format!("{}={}", entry["name"], entry["coverage"]).replace('"', ""));
    assert_eq!(
        coverage.collect_vec().join(" "),
        "a=compared changed=compared dropped=exported equal=compared new=exported *=not-covered"
    );
}

#[test]
fn withholds_key_created_on_both_sides_and_deleted_on_winner() {
    let stores = create_forked_stores(|loser, winner| {
        winner.commit_transaction(2, &[("both", Some(2))]);
        winner.commit_transaction(3, &[("both", None)]);
        (4..7).for_each(|transaction_id| loser.commit_transaction(transaction_id, &[("filler", Some(transaction_id))]));
        loser.commit_transaction(7, &[("both", Some(7))]);
    });
    let temp_directory = create_temp_directory();
    let difference = &read_differences(
        temp_directory.path(),
        &block_on(salvage_stores(&stores, temp_directory.path(), &["a"])),
    )["both"];
    assert_eq!((difference.cause, difference.should_restore), (DifferenceCause::CreatedOnLoser, false));
    assert!(difference.review_reason.as_ref().unwrap().contains("deleted it"), "{difference:?}");
}

#[test]
fn withholds_whole_transaction_when_one_fetched_record_needs_review() {
    for log_start_position in [None, Some(0)] {
        let stores = create_forked_stores(|loser, _| {
            loser.commit_transaction(2, &[("a-order", Some(2)), ("z-lock", Some(2))]);
            loser.commit_transaction(3, &[("b-order", Some(3)), ("c-order", Some(3))]);
        });
        stores.0.iter().for_each(|store| store.lock_state().log_start_position = log_start_position);
        let temp_directory = create_temp_directory();
        let summary = block_on(salvage_stores(&stores, temp_directory.path(), &["a"]));
        let differences = read_differences(temp_directory.path(), &summary);
        let restorable_differences = differences.values().filter(|difference| difference.should_restore);
        assert_eq!(restorable_differences.map(|difference| &difference.key).collect_vec(), ["b-order", "c-order"]);
        assert_eq!((summary.counts.restorable_count, summary.counts.review_count), (2, 2));
        let import_path =
            SalvageDirectory::from_name(temp_directory.path(), &summary.directory_name).0.join("created/a.json");
        assert_eq!(std::fs::read_to_string(import_path).unwrap().lines().count(), 2);
    }
}

#[test]
fn restores_from_disjoint_dataset_only_with_proof_from_winner_log() {
    for (winner_log_start_position, expected_keys) in [(0, vec!["new"]), (3, vec![])] {
        let (mut loser, mut winner) = (MemoryDataset::default(), MemoryDataset::default());
        (loser.id, winner.id) = ("copy", "original");
        winner.commit_transaction(1, &[("deleted", Some(1))]);
        winner.commit_transaction(2, &[("deleted", None)]);
        winner.commit_transaction(3, &[("other", Some(3))]);
        loser.commit_transaction(4, &[("new", Some(4))]);
        loser.commit_transaction(5, &[("deleted", Some(1))]);
        let stores = StorePair::from_datasets([loser, winner].map(|dataset| [("a".into(), dataset)].into()));
        for (side_index, cluster_id, log_start_position) in [(0, "copy", 0), (1, "original", winner_log_start_position)]
        {
            let mut state = stores.0[side_index].lock_state();
            (state.cluster_id, state.log_start_position) = (Some(cluster_id), Some(log_start_position));
        }
        let temp_directory = create_temp_directory();
        let differences =
            read_differences(temp_directory.path(), &block_on(salvage_stores(&stores, temp_directory.path(), &[])));
        assert_eq!(
            differences
                .values()
                .filter(|difference| difference.should_restore)
                .map(|difference| &difference.key)
                .collect_vec(),
            expected_keys
        );
        assert!(differences["deleted"].needs_review());
    }
}

#[test]
fn excludes_possible_winner_deletes_from_new_records() {
    let missed_delete_stores = create_forked_stores(|loser, winner| {
        loser.commit_transaction(2, &[]);
        winner.commit_transaction(2, &[("old", None)]);
        [loser, winner].into_iter().for_each(|side| side.commit_transaction(3, &[("later", Some(3))]));
    });
    let restored_backup_stores = create_forked_stores(|loser, winner| {
        loser.commit_transaction(2, &[("x", Some(2)), ("y", Some(2))]);
        *winner = MemoryDataset::default();
        winner.id = "copy";
        winner.commit_transaction(3, &[("old", Some(1)), ("x", Some(2)), ("y", Some(2))]);
        winner.commit_transaction(4, &[("old", None)]);
    });
    for stores in [missed_delete_stores, restored_backup_stores] {
        let temp_directory = create_temp_directory();
        let difference = &read_differences(
            temp_directory.path(),
            &block_on(salvage_stores(&stores, temp_directory.path(), &[])),
        )["old"];
        assert!(
            matches!(difference.cause, DifferenceCause::DeletedOnWinner | DifferenceCause::Undecided)
                && !difference.should_restore,
            "{difference:?}"
        );
    }
}

#[test]
fn reports_reason_when_salvage_or_restore_cannot_start() {
    let (temp_directory, closed_target) =
        (create_temp_directory(), format!("zk://127.0.0.1:{}", crate::mock::get_closed_port(0)));
    run_quorate(&["salvage", &closed_target, "--dir", &join_path(&temp_directory, "out")])
        .expect_output(3, "connection refused");
    run_quorate(&["salvage", &closed_target, "--dir", &join_path(&temp_directory, "out"), "--rate", "0"])
        .expect_output(64, "--rate");
    run_quorate(&["restore", &join_path(&temp_directory, ""), "--to", &closed_target])
        .expect_output(64, "the directory that `quorate salvage` printed");
}

#[test]
fn resolves_keep_option_by_name_or_url_within_one_cluster() {
    let (temp_directory, ports) = (create_temp_directory(), crate::mock::start_three_nodes("8.19.3", |_, _| ()));
    let (url, output_directory) = (ports[0].get_url(), join_path(&temp_directory, "out"));
    // The mock nodes serve no records, so any salvage that starts is incomplete.
    for winner_node in ["a", &url] {
        run_quorate(&["salvage", &url, "--dir", &output_directory, "--keep", winner_node])
            .expect_output(3, "INCOMPLETE");
    }
    run_quorate(&["salvage", &url, "--dir", &output_directory, "--keep", "127.0.0.1"])
        .expect_output(64, "more than one node");
}
