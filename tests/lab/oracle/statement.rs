//! The data statement of a closed incident, read from the binary's public output.

use super::operation::{ObjectId, format_namespace};
use crate::cluster::{LabCluster, LabSystem};
use regex::Regex;
use serde::Deserialize;
use std::{
    fs,
    path::{Path, PathBuf},
};

/// A line of a salvage's `records_file`.
#[derive(Deserialize)]
pub struct ListedRecord {
    pub dataset: String,
    pub key: String,
    pub cause: Option<String>,
}

pub struct StatementSalvage {
    pub loser_nodes: Vec<usize>,
    pub records: Vec<ListedRecord>,
}

#[derive(Debug, Deserialize)]
pub struct StatementCounts {
    #[serde(rename = "restored")]
    pub restored_count: usize,
    #[serde(rename = "already_present")]
    pub already_present_count: usize,
    #[serde(rename = "waiting")]
    pub waiting_count: usize,
    #[serde(rename = "rejected")]
    pub rejected_count: usize,
}

#[derive(Default)]
pub struct DataStatement {
    /// `outcome` and `counts` are `None` for a release whose `report` has no `--json`.
    pub outcome: Option<String>,
    pub counts: Option<StatementCounts>,
    pub salvages: Vec<StatementSalvage>,
    pub unsalvaged_nodes: Vec<usize>,
}

#[derive(Deserialize)]
struct ReportJson {
    outcome: String,
    data_statement: StatementJson,
}

#[derive(Deserialize)]
struct StatementJson {
    #[serde(flatten)]
    counts: StatementCounts,
    salvages: Vec<SalvageJson>,
    #[serde(rename = "unsalvaged")]
    unsalvaged_nodes: Vec<UnsalvagedJson>,
}

#[derive(Deserialize)]
struct SalvageJson {
    loser: String,
    records_file: PathBuf,
}

#[derive(Deserialize)]
struct UnsalvagedJson {
    node: String,
}

/// Extracts the lab's node numbers from names such as `node-1`, `n1` and `127.77.0.1`.
fn parse_node_numbers(node_names: &str) -> Vec<usize> {
    let pattern = Regex::new(r"\b(?:node-|n|127\.77\.0\.)(\d)\b").unwrap();
    let node_numbers: Vec<usize> =
        pattern.captures_iter(node_names).map(|captures| captures[1].parse().unwrap()).collect();
    assert!(!node_numbers.is_empty(), "{node_names:?} contains no lab node name");
    node_numbers
}

impl StatementSalvage {
    fn read_file(loser: &str, records_file: &Path) -> Self {
        let text = fs::read_to_string(records_file).unwrap_or_else(|error| panic!("{records_file:?}: {error}"));
        let records = text.lines().map(|line| serde_json::from_str::<ListedRecord>(line).unwrap());
        let is_loser_record =
            |record: &ListedRecord| !record.cause.as_ref().is_some_and(|cause| cause.ends_with("-on-winner"));
        Self { loser_nodes: parse_node_numbers(loser), records: records.filter(is_loser_record).collect() }
    }
}

impl ListedRecord {
    pub fn matches_object(&self, system: LabSystem, seed: u32, object: &ObjectId) -> bool {
        let namespace = format_namespace(seed);
        let format_dataset = |dataset| match system {
            LabSystem::OpenSearch | LabSystem::Elasticsearch => format!("{namespace}-{dataset}"),
            LabSystem::MongoDb => format!("{namespace}.{dataset}"),
            LabSystem::ZooKeeper | LabSystem::Etcd => format!("/{namespace}/{dataset}"),
        };
        let is_catalog_line = self.dataset.starts_with("catalog:");
        match (object, system) {
            (ObjectId::Catalog { name, .. }, _) => is_catalog_line && self.key.contains(name),
            (ObjectId::Container { dataset }, LabSystem::ZooKeeper) => self.key == format_dataset(dataset),
            (ObjectId::Container { dataset }, _) => is_catalog_line && self.key.contains(&format_dataset(dataset)),
            (ObjectId::Record { dataset, key }, LabSystem::ZooKeeper | LabSystem::Etcd) => {
                self.key == format!("{}/{key}", format_dataset(dataset))
            }
            (ObjectId::Record { dataset, key }, _) => {
                // Before Elasticsearch 6.0, a key starts with the mapping type.
                let listed_key = self.key.trim_start_matches("doc/").trim_end_matches("?routing=r");
                self.dataset == format_dataset(dataset) && listed_key == key
            }
        }
    }
}

impl DataStatement {
    pub fn read_from_incident(cluster: &LabCluster) -> Self {
        let incident_directory = PathBuf::from(cluster.get_incident_directory());
        let is_external_binary = std::env::var_os("QUORATE").is_some();
        if is_external_binary && !cluster.run_on_operator_host(&["report", "--help"]).stdout.contains("--json") {
            return Self::read_salvage_directories(&incident_directory.join("salvage"));
        }
        let output = cluster.run_on_operator_host(&["report", &cluster.get_incident_directory(), "--json"]);
        let ReportJson { outcome, data_statement } = serde_json::from_str(&output.stdout)
            .unwrap_or_else(|error| panic!("report --json: {error}: {}{}", output.stdout, output.stderr));
        let read_salvage = |salvage: &SalvageJson| {
            StatementSalvage::read_file(&salvage.loser, &incident_directory.join(&salvage.records_file))
        };
        Self {
            outcome: Some(outcome),
            counts: Some(data_statement.counts),
            salvages: data_statement.salvages.iter().map(read_salvage).collect(),
            unsalvaged_nodes: data_statement
                .unsalvaged_nodes
                .iter()
                .flat_map(|entry| parse_node_numbers(&entry.node))
                .collect(),
        }
    }

    /// For release 0.1.0, which has no data statement: every line of every `differences.jsonl` counts as named.
    fn read_salvage_directories(parent_directory: &Path) -> Self {
        let salvages = fs::read_dir(parent_directory).into_iter().flatten().filter_map(|entry| {
            let entry = entry.unwrap();
            let records_file = Some(entry.path().join("differences.jsonl")).filter(|file| file.exists())?;
            Some(StatementSalvage::read_file(entry.file_name().to_str()?.split_once("-vs-")?.0, &records_file))
        });
        Self { salvages: salvages.collect(), ..Self::default() }
    }

    fn list_salvages(&self, side_nodes: &[usize]) -> impl Iterator<Item = &StatementSalvage> {
        self.salvages.iter().filter(|salvage| salvage.loser_nodes.iter().any(|node| side_nodes.contains(node)))
    }

    /// Lists the records in the salvages of the side that consists of `side_nodes`.
    pub fn list_records(&self, side_nodes: &[usize]) -> impl Iterator<Item = &ListedRecord> {
        self.list_salvages(side_nodes).flat_map(|salvage| &salvage.records)
    }

    /// Returns whether the statement declares the data of `side_nodes` incompletely read. If the side was salvaged,
    /// only an entry for the node that the salvage read counts.
    pub fn is_side_unsalvaged(&self, side_nodes: &[usize]) -> bool {
        let read_nodes: Vec<usize> =
            self.list_salvages(side_nodes).flat_map(|salvage| salvage.loser_nodes.clone()).collect();
        let candidate_nodes = if read_nodes.is_empty() { side_nodes } else { &read_nodes };
        candidate_nodes.iter().any(|node| self.unsalvaged_nodes.contains(node))
    }
}
