//! Salvage and restore on a real OpenSearch cluster, with one index for each case.

use crate::{
    cluster::{LabCluster, LabSystem},
    support::join_path,
};
use itertools::Itertools;
use serde_json::{Value, json};
use std::fs;

const LOSER_NODE: usize = 1;
const WINNER_NODE: usize = 2;

/// `request` is a method and a path. Panics unless the status is 2xx.
pub fn send_request(cluster: &LabCluster, node_number: usize, request: &str, body: impl ToString) -> Value {
    let (method, url_path) = request.split_once(' ').unwrap();
    let (url, body) = (format!("{}/{url_path}", cluster.system.get_url(node_number)), body.to_string());
    let mut arguments = vec!["run", "ops", "curl", "-sS", "--fail-with-body", "-m", "90", "--noproxy", "*"];
    arguments.extend(["-H", "Content-Type: application/json", "-X", method, &url]);
    arguments.extend(["--data-binary", &body].into_iter().filter(|_| !body.is_empty()));
    let output = cluster.run_net_script(&arguments);
    assert_eq!(output.exit_code, 0, "{request}: {}{}", output.stdout, output.stderr);
    output.parse_json()
}

/// Loads the salvage file at `path` with the command in the notes of `summary`. Panics if the server rejects a line.
pub fn import_file(cluster: &LabCluster, node_number: usize, summary: &Value, path: &str) {
    let notes = summary["notes"].as_array().unwrap().iter().filter_map(Value::as_str);
    let command = notes.filter_map(|note| note.strip_prefix("To import a file manually: ")).exactly_one().ok().unwrap();
    let command = command.replace("URL", &cluster.system.get_url(node_number)).replace("FILE", path);
    let response = cluster.run_net_script(&["run", "ops", "bash", "-c", &format!("{command} --noproxy '*'")]).stdout;
    assert!(response.contains(r#""errors":false"#), "{command}: {response}");
}

/// Every node gets a replica, and only an explicit refresh makes a write searchable.
fn create_index(cluster: &LabCluster, node_number: usize, index_name: &str, mut definition: Value) {
    definition["settings"]["auto_expand_replicas"] = "0-all".into();
    definition["settings"]["refresh_interval"] = (-1).into();
    send_request(cluster, node_number, &format!("PUT {index_name}"), definition);
}

fn write_documents(
    cluster: &LabCluster,
    node_number: usize,
    index_name: &str,
    document_ids: impl IntoIterator<Item: ToString>,
) {
    let document_source = json!({ "node": node_number, "items": [{ "n": 1 }, { "n": 2 }] });
    let lines = document_ids
        .into_iter()
        .map(|id| format!("{}\n{document_source}\n", json!({ "index": { "_id": id.to_string() } })));
    assert_eq!(
        send_request(cluster, node_number, &format!("POST {index_name}/_bulk"), lines.collect::<String>())["errors"],
        false
    );
}

fn start_cluster() -> LabCluster {
    let cluster = LabCluster::start_healthy(LabSystem::OpenSearch, 3);
    // Delete `events`, because the loser would have only some of its shards.
    send_request(&cluster, LOSER_NODE, "DELETE events", "");
    cluster
}

fn wait_for_green_status(cluster: &LabCluster) {
    send_request(cluster, LOSER_NODE, "GET _cluster/health?wait_for_status=green&timeout=80s", "");
}

#[test]
#[ignore = "needs the lab"]
fn restores_only_proven_and_unaltered_documents() {
    let cluster = start_cluster();
    let send_json_request =
        |node_number, request: &str, body: Value| send_request(&cluster, node_number, request, body);
    let send_bodyless_request = |node_number, request: &str| send_request(&cluster, node_number, request, "");
    let append_pipeline = json!({ "processors": [{ "append": { "field": "passes", "value": "x" } }] });
    send_json_request(LOSER_NODE, "PUT _ingest/pipeline/append", append_pipeline.clone());
    let match_none_pipeline = json!({ "request_processors": [{ "filter_query": { "query": { "match_none": {} } } }] });
    send_json_request(LOSER_NODE, "PUT _search/pipeline/match-none", match_none_pipeline);
    let final_pipeline_definition = json!({ "settings": { "final_pipeline": "append" } });
    let unsearchable_definition = json!({
        "settings": { "search.default_pipeline": "match-none" },
        "mappings": { "properties": { "items": { "type": "nested" } } },
    });
    let shared_indices = [
        ("unsearchable", unsearchable_definition),
        ("piped", final_pipeline_definition.clone()),
        ("hidden", json!({ "settings": { "hidden": true } })),
        ("updated", json!({})),
        ("deleted", json!({})),
        ("blocked", json!({})),
        ("dropped", json!({})),
    ];
    for (index_name, definition) in &shared_indices {
        create_index(&cluster, LOSER_NODE, index_name, definition.clone());
    }
    let stream_template = json!({
        "index_patterns": ["stream"], "data_stream": {}, "template": { "settings": { "number_of_replicas": 2 } },
    });
    send_json_request(LOSER_NODE, "PUT _index_template/stream", stream_template);
    send_bodyless_request(LOSER_NODE, "PUT _data_stream/stream");
    wait_for_green_status(&cluster);
    // Neither side changes `old-3`. Without a shared document, the winner's delete could be of a key that the loser
    // also created.
    shared_indices
        .iter()
        .for_each(|(index_name, _)| write_documents(&cluster, LOSER_NODE, index_name, ["old-1", "old-2", "old-3"]));
    cluster.run_script(&["scenario", "unsafe-bootstrap"]);

    send_bodyless_request(LOSER_NODE, "GET _cluster/health?wait_for_status=yellow&timeout=80s");
    create_index(&cluster, LOSER_NODE, "piped-new", final_pipeline_definition);
    for index_name in shared_indices.iter().map(|(index_name, _)| *index_name).chain(["piped-new", "logs"]) {
        write_documents(&cluster, LOSER_NODE, index_name, ["new"]);
    }
    write_documents(&cluster, LOSER_NODE, "unsearchable", 1..40);
    send_json_request(LOSER_NODE, "PUT updated/_doc/external?version=1700000000&version_type=external", json!({}));
    for (node_number, id) in [(LOSER_NODE, "new"), (LOSER_NODE, "conflict"), (WINNER_NODE, "conflict")] {
        send_json_request(node_number, &format!("PUT stream/_create/{id}"), json!({ "@timestamp": node_number }));
    }
    send_bodyless_request(LOSER_NODE, "POST _flush");
    send_json_request(LOSER_NODE, "PUT _ingest/pipeline/only-on-loser", append_pipeline);
    send_json_request(LOSER_NODE, "PUT _index_template/only-on-loser", json!({ "index_patterns": ["none-*"] }));
    send_json_request(LOSER_NODE, "PUT piped-new/_alias/only-on-loser", json!({ "routing": "r" }));
    send_json_request(
        LOSER_NODE,
        "PUT _cluster/settings",
        json!({ "persistent": { "cluster.blocks.read_only": true } }),
    );

    write_documents(&cluster, WINNER_NODE, "updated", ["old-1", "old-1", "old-1"]);
    send_bodyless_request(WINNER_NODE, "DELETE updated/_doc/old-2");
    write_documents(&cluster, WINNER_NODE, "deleted", ["new"]);
    send_bodyless_request(WINNER_NODE, "DELETE deleted/_doc/new");
    send_bodyless_request(WINNER_NODE, "DELETE dropped");
    send_bodyless_request(WINNER_NODE, "PUT blocked/_block/write");
    create_index(&cluster, WINNER_NODE, "logs-1", json!({ "aliases": { "logs": {} } }));

    let output_directory = join_path(&cluster.home_directory, "output");
    let salvage_output =
        cluster.run_against_nodes(&["salvage", "--timeout", "20s", "--json", "--dir", &output_directory]);
    let summary = &salvage_output.parse_json()["salvages"][0];
    assert_eq!((salvage_output.exit_code, &summary["gaps"]), (1, &json!([])), "{}", salvage_output.stdout);
    let salvage_directory = format!("{output_directory}/salvage/{}", summary["folder"].as_str().unwrap());
    let differences = fs::read_to_string(format!("{salvage_directory}/differences.jsonl")).unwrap();
    let differences = differences.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect_vec();
    let list_keys = |dataset: &str| {
        let lines = differences.iter().filter(|line| line["dataset"] == dataset);
        lines.map(|line| line["key"].as_str().unwrap()).join(" ")
    };
    for (kind, expected_keys) in [
        ("ingest-pipeline", "only-on-loser"),
        ("index-template", "only-on-loser"),
        ("alias", "logs-1/logs piped-new/only-on-loser"),
        ("index", "dropped logs logs-1 piped-new refunds"),
        ("cluster-setting", ""),
        ("repository", ""),
        ("search-pipeline", ""),
    ] {
        assert_eq!(list_keys(&format!("catalog:{kind}")), expected_keys, "{kind}");
    }

    send_json_request(
        LOSER_NODE,
        "PUT _cluster/settings",
        json!({ "persistent": { "cluster.blocks.read_only": null } }),
    );
    create_index(&cluster, LOSER_NODE, "filtered", json!({ "mappings": { "_source": { "excludes": ["items"] } } }));
    send_bodyless_request(LOSER_NODE, "POST refunds/_close");
    cluster
        .run_against_nodes(&["salvage", "--timeout", "20s", "--dir", &join_path(&cluster.home_directory, "incomplete")])
        .expect_output(3, "removes fields from _source")
        .expect_output(3, "the index is closed");

    cluster.run_script(&["stop", "1"]);
    let restore_output = cluster.run_on_operator_host(&[
        "restore",
        &salvage_directory,
        "--json",
        "--timeout",
        "20s",
        "--to",
        &cluster.system.get_url(WINNER_NODE),
    ]);
    let outcomes = &restore_output.parse_json()["restores"][0]["datasets"];
    for (index_name, expected_restored_count, expected_reason) in [
        ("unsearchable", 40, ""),
        ("piped-new", 1, ""),
        ("refunds", 5, ""),
        ("updated", 1, "external version"),
        ("piped", 0, "final pipeline append"),
        ("logs", 0, "alias or a data stream"),
        ("hidden", 0, "hidden index"),
        ("blocked", 0, "HTTP 403"),
        ("deleted", 0, ""),
        ("dropped", 0, ""),
    ] {
        let outcome = &outcomes[index_name];
        assert!(
            outcome["restored"] == expected_restored_count && outcome["reasons"].to_string().contains(expected_reason),
            "{index_name}: {outcomes:#}{}",
            restore_output.stderr
        );
    }
    let count_documents = |index_name: &str| {
        send_bodyless_request(WINNER_NODE, &format!("POST {index_name}/_refresh"));
        send_bodyless_request(WINNER_NODE, &format!("GET {index_name}/_search?size=0&search_pipeline=_none"))["hits"]["total"]["value"]
            .clone()
    };
    assert_eq!(["unsearchable", "piped", "deleted", "logs"].map(count_documents), [43, 3, 3, 0]);
    for directory in ["review", "conflicts"] {
        let mut paths =
            fs::read_dir(format!("{salvage_directory}/{directory}")).unwrap().map(|entry| entry.unwrap().path());
        let path = paths.find(|path| path.to_str().unwrap().contains("ds-stream")).unwrap();
        import_file(&cluster, WINNER_NODE, summary, path.to_str().unwrap());
    }
    assert_eq!(count_documents("stream"), 2);
    assert_eq!(send_bodyless_request(WINNER_NODE, "GET piped-new/_doc/new")["_source"]["passes"], json!(["x"]));
    assert_eq!(
        send_bodyless_request(WINNER_NODE, "GET piped-new")["piped-new"]["settings"]["index"]["final_pipeline"],
        "append"
    );
}

#[test]
#[ignore = "needs the lab"]
fn refreshes_and_inventories_node_without_master() {
    let cluster = start_cluster();
    // Several shards, so that the isolated node has primaries and replicas.
    let definition = json!({ "settings": { "number_of_shards": 5 }, "aliases": { "current": {} } });
    create_index(&cluster, LOSER_NODE, "unrefreshed", definition);
    wait_for_green_status(&cluster);
    write_documents(&cluster, LOSER_NODE, "unrefreshed", 0..40);
    send_request(&cluster, LOSER_NODE, "POST _flush", "");
    cluster.run_script(&["scenario", "minority-isolated"]);
    let salvage_output = cluster.run_against_nodes(&[
        "salvage",
        "--timeout",
        "20s",
        "--json",
        "--dir",
        &join_path(&cluster.home_directory, "output"),
    ]);
    let summary = &salvage_output.parse_json()["salvages"][0];
    assert_eq!((&summary["gaps"], &summary["read"]), (&json!([]), &json!([140, 150])), "{}", salvage_output.stdout);
    assert_eq!((&summary["counts"]["to_review"], &summary["counts"]["catalog_differences"]), (&json!(0), &json!(0)));
}
