//! Tests `diagnose` against mock members, for responses that the recorded sets do not contain.

use crate::{
    mongodb_mock::{build_cursor, build_default_response, serve_commands},
    support::run_quorate,
};
use bson::{DateTime, Document, Timestamp, doc, oid::ObjectId};
use itertools::Itertools;
use serde_json::{Value, json};
use std::sync::Arc;
use tokio::{net::TcpListener, runtime::Runtime};

/// One member of a healthy set, whose first member is primary.
#[derive(Clone)]
struct MockMember {
    set_index: u8,
    member_index: usize,
    /// The address at which each member listens.
    client_hosts: Vec<String>,
    /// The `host` of each member in the config. If it is not the client host, that is the member's horizon.
    config_hosts: Vec<String>,
}

impl MockMember {
    fn build_response(&self, command_name: &str, command: &Document) -> Document {
        let (mut response, timestamp) = (build_default_response(command_name), Timestamp { time: 1, increment: 1 });
        let build_entry = |(index, (host, client_host)): (i32, (&String, &String))| {
            let mut entry = doc! { "_id": index, "host": host, "priority": 1, "votes": 1 };
            entry.extend((host != client_host).then(|| ("horizons".into(), doc! { "outside": client_host }.into())));
            entry
        };
        let build_status = |(index, host): (usize, &String)| doc! { "name": host, "health": 1, "stateStr": if index == 0 { "PRIMARY" } else { "SECONDARY" }, "self": index == self.member_index };
        response.extend(match command_name {
            "isMaster" | "hello" => doc! {
                "ismaster": self.member_index == 0, "secondary": self.member_index > 0, "localTime": DateTime::now(),
                "me": &self.client_hosts[self.member_index], "primary": &self.client_hosts[0], "hosts": &self.client_hosts,
                "lastWrite": { "opTime": { "ts": timestamp, "t": 1 }, "majorityOpTime": { "ts": timestamp, "t": 1 }, "lastWriteDate": DateTime::now() },
            },
            "buildInfo" => doc! { "version": "8.0.23" },
            "replSetGetConfig" => doc! { "config": {
                "_id": "rs0", "version": 1, "term": 1, "settings": { "replicaSetId": ObjectId::from_bytes([self.set_index; 12]) },
                "members": (0..).zip(self.config_hosts.iter().zip(&self.client_hosts)).map(build_entry).collect_vec(),
            } },
            "replSetGetStatus" => doc! {
                "date": DateTime::now(), "term": 1, "heartbeatIntervalMillis": 2000,
                "members": self.config_hosts.iter().enumerate().map(build_status).collect_vec(),
            },
            "serverStatus" => doc! { "repl": { "rbid": 1 }, "transactions": { "currentOpen": 0 } },
            "find" if command.get_str("find").is_ok_and(|name| name == "oplog.rs") => {
                doc! { "cursor": { "ns": "local.oplog.rs", "firstBatch": [{ "ts": timestamp, "t": 1, "op": "i" }] } }
            }
            "find" => build_cursor(Vec::new()),
            "dbStats" => doc! { "objects": 1, "dataSize": 100 },
            "dbHash" => doc! { "md5": "0", "collections": { "orders": "0" } },
            _ => doc! {},
        });
        response
    }
}

/// Diagnoses `set_count` sets of three, given one member of each. `edit_response` receives the command's name.
fn diagnose_sets(
    set_count: u8,
    has_horizons: bool,
    edit_response: impl Fn(&MockMember, &str, &mut Document) + Copy + Send + Sync + 'static,
) -> Value {
    let (runtime, mut arguments) = (Runtime::new().unwrap(), vec!["diagnose".to_owned(), "--json".into()]);
    let bind_listeners = || (0..3).map(|_| runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap()).collect_vec();
    let list_hosts = |listeners: &[TcpListener]| {
        listeners.iter().map(|listener| listener.local_addr().unwrap().to_string()).collect_vec()
    };
    // These ports accept connections and never respond, like internal addresses that are unreachable from outside.
    let internal_listeners = bind_listeners();
    for set_index in 0..set_count {
        let listeners = bind_listeners();
        let client_hosts = list_hosts(&listeners);
        let config_hosts = list_hosts(if has_horizons { &internal_listeners } else { &listeners });
        arguments.push(format!("mongodb://{}", client_hosts[1]));
        for (member_index, listener) in listeners.into_iter().enumerate() {
            let member = MockMember {
                set_index,
                member_index,
                client_hosts: client_hosts.clone(),
                config_hosts: config_hosts.clone(),
            };
            let handle_command = move |command_name: &str, command: &Document| {
                let mut response = member.build_response(command_name, command);
                edit_response(&member, command_name, &mut response);
                Some(response)
            };
            runtime.spawn(serve_commands(listener, Arc::new(handle_command)));
        }
    }
    run_quorate(&arguments.iter().map(String::as_str).collect_vec()).parse_json()
}

fn deny_command(response: &mut Document) {
    *response = doc! { "ok": 0, "code": 13, "errmsg": "not authorized" };
}

#[test]
fn identifies_members_behind_horizon_addresses() {
    let diagnosis = diagnose_sets(1, true, |_, _, _| {});
    assert_eq!(diagnosis["verdict"], "healthy", "{diagnosis:#}");
    let nodes = diagnosis["nodes"].as_array().unwrap();
    assert_eq!(nodes.len(), 3);
    for node in nodes {
        assert_eq!(
            [&node["facts"]["seat"]["horizons"]["outside"], &node["facts"]["client_host"]],
            [&node["address"]; 2]
        );
    }
}

#[test]
fn offers_no_default_entry_for_config_with_horizons() {
    let diagnosis = diagnose_sets(2, true, |member, command_name, response| {
        if member.set_index == 1 && ["hello", "isMaster"].contains(&command_name) {
            *response = build_default_response(command_name);
            response.remove("setName");
            response.extend(doc! { "ismaster": false, "isreplicaset": true });
        } else if member.set_index == 1 && command_name.starts_with("replSet") {
            *response = doc! { "ok": 0, "code": 94, "errmsg": "no replset config has been received" };
        }
    });
    let empty_node = diagnosis["nodes"].as_array().unwrap().iter().find(|node| node["facts"]["state"] == "STARTUP");
    let facts = &empty_node.unwrap()["facts"];
    assert_eq!((&facts["needs_horizons"], &facts["admit"]), (&json!(true), &Value::Null));
}

#[test]
fn verifies_content_only_if_every_side_has_equal_hashes() {
    for (unhashed_set_index, expected) in [(Some(0), false), (Some(1), false), (None, true)] {
        let diagnosis = diagnose_sets(2, false, move |member, command_name, response| {
            if command_name == "dbHash" && Some(member.set_index) == unhashed_set_index {
                deny_command(response);
            }
        });
        let data_check = &diagnosis["data"];
        assert_eq!((&data_check["equal"], &data_check["by_content"]), (&json!(2), &json!(expected)), "{data_check}");
    }
}

#[test]
fn treats_missing_fields_as_unknown() {
    let diagnose_without = |edited_command: &'static str, field: &'static str| {
        diagnose_sets(1, false, move |member, command_name, response| {
            if member.member_index == 2 && command_name == edited_command {
                response.remove(field);
            }
        })
    };
    for (command_name, field, expected_text) in [
        ("serverStatus", "repl", "rollbacks on"),
        ("replSetGetStatus", "members", "links on"),
        ("replSetGetConfig", "config", "votes and forced configs on"),
        ("hello", "maxWireVersion", "missing field `maxWireVersion`"),
    ] {
        let diagnosis = diagnose_without(command_name, field);
        assert!(diagnosis.to_string().contains(expected_text), "{field}: {diagnosis:#}");
    }
    // `dbHash` can block behind an open transaction, so it must not run while their count is unknown.
    assert_eq!(diagnose_without("serverStatus", "transactions")["data"]["by_content"], false);
}

#[test]
fn reports_only_versions_newer_than_tested() {
    for (version, expected) in [("8.3.99", false), ("9.0.1", true)] {
        let diagnosis = diagnose_sets(1, false, move |_, command_name, response| {
            response.extend((command_name == "buildInfo").then(|| ("version".into(), version.into())));
        });
        assert_eq!(diagnosis["verdict"], "healthy");
        assert_eq!(diagnosis["findings"].to_string().contains("untested-version"), expected);
    }
}
