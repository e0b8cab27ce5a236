//! An independent log of acknowledged writes, used as the expected result of a salvage and a recovery.

use crate::{
    cluster::{LabCluster, LabSystem},
    support::join_path,
};
use itertools::Itertools;
use serde_json::{Value, json};
use std::{collections::BTreeMap, fs};

type RecordMap = BTreeMap<String, String>;

pub struct AcknowledgedWriteLog {
    /// The expected records of the loser (index 0) and the winner (index 1).
    side_records: [RecordMap; 2],
    fork_records: [RecordMap; 2],
}

pub fn write_records(cluster: &LabCluster, node_number: usize, steps: &Value, environment: &str) {
    let output = cluster.run_shell(
        None,
        &format!("echo '{steps}' | {environment} {} 2>&1", cluster.format_client_command(node_number, "write")),
    );
    assert_eq!(output.trim(), steps.as_array().unwrap().len().to_string());
}

pub fn read_records(cluster: &LabCluster, node_number: usize) -> RecordMap {
    let output =
        cluster.run_shell(None, &format!("{} 2>&1 | tail -1", cluster.format_client_command(node_number, "dump")));
    serde_json::from_str(&output).unwrap_or_else(|_| panic!("node {node_number}: {output}"))
}

fn build_loser_steps() -> Value {
    json!([
        { "new-and-changed": "first" }, { "new-and-changed": "l" },
        { "new-and-gone": "l" }, { "new-and-gone": null }, { "new-on-both": "l" }, { "same-on-both": "same" },
        { "changed-on-loser": "l" }, { "changed-on-both": "l" }, { "changed-here-deleted-there": "l" },
        { "deleted-on-loser": null }, { "deleted-on-both": null },
        { "torn-1": "l", "torn-2": "l" },
        { "new-on-loser": "l" }, { "routed-new-on-loser": "l" }, { "whole-1": "l", "whole-2": "l" },
    ])
}

fn build_winner_steps() -> Value {
    json!([
        { "new-on-winner": "w" }, { "new-on-both": "w" }, { "same-on-both": "same" }, { "changed-on-winner": "w" },
        { "changed-on-both": "w" }, { "changed-here-deleted-there": null }, { "deleted-on-winner": null },
        { "deleted-on-both": null }, { "torn-2": "w" },
    ])
}

/// Returns this workload's entries in the latest `differences.jsonl` under `directory`, by key.
fn read_differences(output_directory: &str) -> BTreeMap<String, Value> {
    let salvage_directories =
        fs::read_dir(format!("{output_directory}/salvage")).unwrap().map(|entry| entry.unwrap().path());
    let latest_directory = salvage_directories
        .max_by_key(|salvage_directory| salvage_directory.join("summary.json").metadata().unwrap().modified().unwrap());
    let text = fs::read_to_string(latest_directory.unwrap().join("differences.jsonl")).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let workload_lines = lines.filter(|line| {
        let key = line["key"].as_str().unwrap();
        line["dataset"].as_str().unwrap().ends_with("ledger")
            || key.starts_with("/ledger/")
            || key.starts_with("/append-ledger/")
    });
    workload_lines
        .map(|line| {
            (
                line["key"]
                    .as_str()
                    .unwrap()
                    .trim_start_matches("/ledger/")
                    .trim_start_matches("/append-ledger/")
                    .trim_end_matches("?routing=r")
                    .into(),
                line,
            )
        })
        .collect()
}

fn extract_value(record: &Value) -> Option<String> {
    use base64::prelude::*;
    let decode_binary = || {
        Some(
            String::from_utf8_lossy(
                BASE64_STANDARD
                    .decode(record["base64"].as_str().or(record["value"].as_str())?)
                    .ok()?
                    .strip_suffix(b"\xff\0")?,
            )
            .into(),
        )
    };
    record["_source"]["value"].as_str().or(record["document"]["value"].as_str()).map(Into::into).or_else(decode_binary)
}

impl AcknowledgedWriteLog {
    /// Starts a healthy cluster, writes the base records, and then applies `scenario`.
    pub fn start_scenario(system: LabSystem, node_count: usize, scenario: &str) -> (LabCluster, Self) {
        Self::apply_scenario(LabCluster::start_healthy(system, node_count), scenario)
    }

    pub fn apply_scenario(cluster: LabCluster, scenario: &str) -> (LabCluster, Self) {
        let keys = [
            "changed-on-loser",
            "changed-on-winner",
            "changed-on-both",
            "changed-here-deleted-there",
            "deleted-on-loser",
            "deleted-on-winner",
            "deleted-on-both",
            "untouched",
        ];
        write_records(&cluster, 1, &keys.map(|key| json!({ key: "base" })).into(), "W=3");
        if cluster.system.is_search_engine() {
            let get_health = || cluster.get_json(1, "_cluster/health?wait_for_status=green&timeout=9s");
            assert!((0..12).any(|_| get_health()["status"] == "green"), "{}", get_health());
        }
        cluster.run_script(&["scenario", scenario]);
        let base_records: RecordMap = keys.map(|key| (key.into(), "base".into())).into();
        (
            cluster,
            Self {
                side_records: [base_records.clone(), base_records.clone()],
                fork_records: [base_records.clone(), base_records],
            },
        )
    }

    pub fn clear_loser_records(&mut self) {
        (self.side_records[0], self.fork_records[0]) = Default::default();
    }

    /// `side_index` is 0 for the loser and 1 for the winner.
    pub fn write_to_side(&mut self, side_index: usize, cluster: &LabCluster, node_number: usize, environment: &str) {
        let (records, mut sent_steps) = (&mut self.side_records[side_index], Vec::new());
        for step in if side_index == 0 { build_loser_steps() } else { build_winner_steps() }.as_array().unwrap() {
            let apply_write = |(key, value): (&String, &Value)| match value.as_str() {
                Some(value) => {
                    records.insert(key.clone(), value.into());
                    true
                }
                None => records.remove(key).is_some(),
            };
            if step.as_object().unwrap().iter().all(apply_write) {
                sent_steps.push(step.clone());
            }
        }
        write_records(cluster, node_number, &sent_steps.into(), environment);
    }

    pub fn write_to_both_sides(&mut self, cluster: &LabCluster, loser_node: usize, winner_node: usize) {
        self.write_to_side(0, cluster, loser_node, "");
        self.write_to_side(1, cluster, winner_node, "");
    }

    pub fn swap_sides(&mut self) {
        self.side_records.reverse();
        self.fork_records.reverse();
    }

    /// Inserts a record on the loser through `node_number`, in a dataset without deletes and after all other writes.
    pub fn write_provable_insert(&mut self, cluster: &LabCluster, node_number: usize) {
        write_records(cluster, node_number, &json!([{ "late-new-on-loser": "l" }]), "");
        self.side_records[0].insert("late-new-on-loser".into(), "l".into());
    }

    fn get_expected_cause(&self, key: &String) -> String {
        let [loser_change, winner_change] = [0, 1].map(|side_index| {
            match (self.fork_records[side_index].get(key), self.side_records[side_index].get(key)) {
                (fork_value, final_value) if fork_value == final_value => None,
                (None, _) => Some("created"),
                (_, None) => Some("deleted"),
                _ => Some("changed"),
            }
        });
        let has_unrelated_histories = self.fork_records[0].is_empty();
        match (loser_change, winner_change) {
            (Some(change_kind), _) if has_unrelated_histories && !self.side_records[1].contains_key(key) => {
                format!("{change_kind}-on-loser")
            }
            (None, _) if has_unrelated_histories => "created-on-winner".into(),
            (Some(change_kind), None) if !has_unrelated_histories => format!("{change_kind}-on-loser"),
            (None, Some(change_kind)) => format!("{change_kind}-on-winner"),
            _ => "changed-on-both".into(),
        }
    }

    fn check_differences(&self, system: LabSystem, differences: &BTreeMap<String, Value>) {
        let [loser_records, winner_records] = &self.side_records;
        let differing_keys = loser_records
            .keys()
            .merge(winner_records.keys())
            .dedup()
            .filter(|key| loser_records.get(*key) != winner_records.get(*key));
        assert_eq!(differences.keys().collect_vec(), differing_keys.collect_vec());
        for (key, difference) in differences {
            assert_eq!(
                (extract_value(&difference["loser"]).as_ref(), extract_value(&difference["winner"]).as_ref()),
                (loser_records.get(key), winner_records.get(key)),
                "{difference}"
            );
            // A system with an operation log must determine the cause of every difference.
            let has_log = [LabSystem::MongoDb, LabSystem::Etcd].contains(&system);
            let is_undecided_cause_allowed = !has_log && difference["cause"] == "undecided";
            assert!(
                difference["cause"] == self.get_expected_cause(key) || is_undecided_cause_allowed,
                "{difference}: expected cause {}",
                self.get_expected_cause(key)
            );
            let is_partial_transaction = !system.is_search_engine() && key == "torn-1";
            let is_restorable = difference["cause"] == "created-on-loser" && !is_partial_transaction;
            // Without an operation log, a delete on the winner prevents the proof for its dataset or parent znode.
            let is_review_allowed = !has_log && difference["held"].is_string();
            assert!(
                difference["restore"] == is_restorable || is_review_allowed && difference["restore"] == false,
                "{difference}"
            );
        }
        assert!(differences.values().any(|difference| difference["restore"] == true));
    }

    pub fn check_salvage(&self, cluster: &LabCluster, filter_options: &[&str]) {
        let output_directory = join_path(&cluster.home_directory, "by-hand");
        let salvage_output = cluster.run_against_nodes(
            &[&["salvage", "--timeout", "10s", "--dir", &output_directory], filter_options].concat(),
        );
        // n4, on the forced etcd member's side, has exited, so its data cannot be read.
        match cluster.system {
            LabSystem::Etcd => salvage_output.expect_output(3, "INCOMPLETE n4 could not be read (refused)"),
            _ => salvage_output.expect_output(1, "in conflict"),
        };
        let differences = read_differences(&output_directory);
        self.check_differences(cluster.system, &differences);
        assert!(
            ["new-on-loser", "routed-new-on-loser", "whole-1", "whole-2"]
                .iter()
                .all(|key| differences[*key]["restore"] == true),
            "{differences:#?}"
        );
    }

    /// Asserts that every node has exactly the winner's records and the restored ones. Other loser writes need review.
    pub fn check_recovery(&self, cluster: &LabCluster) {
        let differences = read_differences(&cluster.get_incident_directory());
        self.check_differences(cluster.system, &differences);
        let restored_records = self.side_records[0]
            .clone()
            .into_iter()
            .filter(|(key, _)| differences.get(key).is_some_and(|difference| difference["restore"] == true));
        let expected_records: RecordMap = restored_records.chain(self.side_records[1].clone()).collect();
        for node_number in 1..=cluster.node_count {
            assert_eq!(read_records(cluster, node_number), expected_records, "node {node_number}");
        }
    }
}
