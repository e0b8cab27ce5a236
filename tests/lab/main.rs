//! Tests against real servers in network namespaces. `tests/lab/run` installs and runs them.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod cluster;
mod crash_safety;
mod deep_diagnosis;
mod drill_parity;
mod elasticsearch_records;
mod etcd;
mod etcd_records;
mod mid_incident_heal;
mod mongodb;
mod mongodb_records;
mod opensearch;
mod opensearch_records;
mod oracle;
mod pki;
mod reports;
mod states;
mod write_log;
mod zen;
mod zookeeper;
mod zookeeper_records;
