//! All tests that need neither root nor a real server, in one binary to minimize link time.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod bad_input;
mod baseline;
mod content_comparison;
mod data_statement;
mod drills;
mod etcd;
mod etcd_store;
mod evidence;
mod exports;
mod faults;
mod finding_codes;
mod formats;
mod fuzz;
mod gates;
mod host_checks;
mod layers;
mod logs;
mod memory_store;
mod mock;
mod mongodb_mock;
mod mongodb_recovery;
mod mongodb_set_aside;
mod mongodb_store;
mod mongodb_verdicts;
mod opensearch_store;
mod preflight;
mod random_incidents;
mod random_scenarios;
mod recordings;
mod restore;
mod runbooks;
mod safety_rules;
mod salvage;
mod screen;
mod secrets;
mod verdicts;
mod zookeeper_mock;
mod zookeeper_store;
mod zookeeper_verdicts;
