//! Tests `diagnose --deep` on real servers: it detects one changed value, with no false positive under writes.

use crate::{
    cluster::{LabCluster, LabSystem},
    support::join_path,
    write_log::{read_records, write_records},
};
use itertools::Itertools;
use serde_json::json;
use std::{fs, thread};

const RUN_COUNT: usize = 200;

fn assert_divergent_by_content(cluster: &LabCluster, divergent_node_number: usize) {
    let diagnosis =
        cluster.run_against_nodes(&["diagnose", "--deep", "--json"]).expect_output(2, "over the network").parse_json();
    let divergent_side =
        diagnosis["sides"].as_array().unwrap().iter().find(|side| side["origin"] == "odd-copy").unwrap();
    assert_eq!(divergent_side["nodes"], json!([cluster.system.get_url(divergent_node_number).split("//").last()]));
}

#[test]
#[ignore = "needs the lab"]
fn detects_single_changed_value_in_mongodb() {
    let cluster = LabCluster::start_in_state(LabSystem::MongoDb, 3, "edited-offline");
    // Insert enough data to exceed the size limit of the default hash check.
    let insert_script = "import pymongo; pymongo.MongoClient('127.77.0.1', w=3).shop.bulk.insert_many({'pad': 'x' * 1000} for _ in range(9000))";
    cluster.run_net_script(&["run", "ops", &cluster.get_python_path(), "-c", insert_script]).expect_output(0, "");
    cluster.run_against_nodes(&["diagnose"]).expect_output(0, "HEALTHY");
    assert_divergent_by_content(&cluster, 3);
}

#[test]
#[ignore = "needs the lab"]
fn detects_single_changed_value_in_zookeeper() {
    let cluster = LabCluster::start_healthy(LabSystem::ZooKeeper, 3);
    write_records(&cluster, 1, &json!([{ "key": "original" }]), "");
    // Edit the value and checksum in node 1's transaction log, and disable digests, as in ZooKeeper before 3.6.
    cluster.run_script(&["stop", "1"]);
    let node_directory = cluster.get_node_directory(1);
    let script = format!(
        "import glob, struct, zlib\nopen('{node_directory}/jvm.flags', 'a').write('-Dzookeeper.digest.enabled=false')\n\
        for name in glob.glob('{node_directory}/data/version-2/log.*'):\n\
        \x20data, at = bytearray(open(name, 'rb').read()), 16\n\
        \x20while length := struct.unpack_from('>i', data, at + 8)[0]:\n\
        \x20 entry = data[at + 12:at + 12 + length].replace(b'original', b'tampered')\n\
        \x20 data[at:at + 12 + length] = struct.pack('>qi', zlib.adler32(entry), length) + entry; at += 13 + length\n\
        \x20open(name, 'wb').write(data)"
    );
    cluster.run_net_script(&["run", "ops", "/usr/bin/python3", "-c", &script]).expect_output(0, "");
    cluster.run_script(&["start", "1"]);
    assert_eq!(
        (read_records(&cluster, 1)["key"].as_str(), read_records(&cluster, 2)["key"].as_str()),
        ("tampered", "original")
    );
    cluster.run_against_nodes(&["diagnose"]).expect_output(0, "HEALTHY");
    assert_divergent_by_content(&cluster, 1);
}

#[test]
#[ignore = "needs the lab"]
fn detects_single_changed_value_in_opensearch() {
    let cluster = LabCluster::start_in_state(LabSystem::OpenSearch, 3, "diverged-replica");
    // Equalize `max_seq_no` of the primary and the divergent replica with updates, then their counts with deletes.
    let read_replica_stats = |node_number| {
        cluster.send_request(node_number, "POST", "orders/_refresh", "");
        let stats = cluster.get_json(node_number, "_nodes/_local/stats/indices/docs?level=shards");
        let shard =
            &stats["nodes"].as_object().unwrap().values().next().unwrap()["indices"]["shards"]["orders"][0]["0"];
        (shard["docs"]["count"].as_i64().unwrap(), shard["seq_no"]["max_seq_no"].as_i64().unwrap())
    };
    while read_replica_stats(2).1 < read_replica_stats(1).1 {
        cluster.send_request(2, "PUT", "orders/_doc/order-50", r#"{"n":1}"#);
    }
    let (divergent_orders, primary_orders) = (cluster.list_local_orders(1), cluster.list_local_orders(2));
    let differing_orders = divergent_orders
        .iter()
        .chain(&primary_orders)
        .filter(|order| !divergent_orders.contains(order) || !primary_orders.contains(order));
    let differing_ids =
        differing_orders.map(|order| order["_id"].as_str().unwrap()).unique().filter(|id| *id != "order-1");
    differing_ids.for_each(|id| drop(cluster.send_request(2, "DELETE", &format!("orders/_doc/{id}"), "")));
    assert_eq!(read_replica_stats(1), read_replica_stats(2));
    assert_eq!(
        cluster
            .list_local_orders(1)
            .iter()
            .zip(cluster.list_local_orders(2))
            .filter(|(divergent_order, primary_order)| **divergent_order != *primary_order)
            .count(),
        1
    );
    assert_ne!(cluster.get_diagnosis()["verdict"], "diverged");
    assert_divergent_by_content(&cluster, 1);
}

fn diagnose_under_write_load(system: LabSystem) {
    let cluster = LabCluster::start_healthy(system, 3);
    // The workload creates records, updates one record repeatedly, and creates and deletes another.
    let steps = (0..3000).flat_map(|index| {
        [
            json!({ format!("k{}", index % 500): index.to_string() }),
            json!({ "hot": index.to_string() }),
            json!({ "brief": "1" }),
            json!({ "brief": null }),
        ]
    });
    let (steps_path, stop_path) =
        (join_path(&cluster.home_directory, "steps"), join_path(&cluster.home_directory, "stop"));
    fs::write(&steps_path, steps.collect::<serde_json::Value>().to_string()).unwrap();
    write_records(&cluster, 1, &json!([{ "hot": "first" }]), "");
    let load_command = format!(
        "until [ -e {stop_path} ]; do W=1 timeout 20 {} < {steps_path}; done",
        cluster.format_client_command(1, "write")
    );
    let (classifications, sampled_values): (Vec<_>, Vec<_>) = thread::scope(|scope| {
        scope.spawn(|| cluster.run_net_script(&["run", "ops", "bash", "-c", &load_command]));
        let run_diagnosis = |run_index: usize| {
            let diagnosis = cluster.run_against_nodes(&["diagnose", "--deep", "--json"]).parse_json();
            let classification = format!(
                "{} {}",
                diagnosis["verdict"],
                if diagnosis["data"]["by_content"] == true { "equal" } else { "unchecked" }
            );
            (classification, run_index.is_multiple_of(20).then(|| read_records(&cluster, 1)["hot"].clone()))
        };
        let results = (0..RUN_COUNT).map(run_diagnosis).unzip();
        fs::write(&stop_path, "").unwrap();
        results
    });
    println!("{}: {:?}", system.get_name(), classifications.iter().counts());
    assert!(sampled_values.into_iter().flatten().unique().count() > 5, "expected over 5 distinct values of `hot`");
    assert!(!classifications.iter().any(|classification| classification.contains("diverged")));
    assert!(classifications.iter().filter(|classification| classification.ends_with("equal")).count() > RUN_COUNT / 2);
}

#[test]
#[ignore = "needs the lab"]
fn reports_no_divergence_under_write_load_in_opensearch() {
    diagnose_under_write_load(LabSystem::OpenSearch);
}

#[test]
#[ignore = "needs the lab"]
fn reports_no_divergence_under_write_load_in_zookeeper() {
    diagnose_under_write_load(LabSystem::ZooKeeper);
}

#[test]
#[ignore = "needs the lab"]
fn reports_no_divergence_under_write_load_in_mongodb() {
    diagnose_under_write_load(LabSystem::MongoDb);
}
