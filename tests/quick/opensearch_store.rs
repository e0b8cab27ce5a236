//! The Elasticsearch and OpenSearch store against a mock server on loopback: listing, the catalog, proofs and restore.

use crate::{
    mock::{MockPort, MockRequest, format_response},
    support::create_temp_directory,
};
use quorate::{
    model::{
        address::{Endpoint, Scheme},
        records::{DatasetFilter, RecordSource, ReplicaSelection, SalvageSummary},
        request::UtcTime,
        view::NodeId,
    },
    salvage::{
        BatchAtomicity, CatalogContent, DatasetState, LiveStoreProvider, RecordStore, SalvageJob, StoreDataset,
        StoreProvider, WriteOutcome, compare_content, run_salvage,
    },
    transport::LiveTransport,
};
use serde_json::{Value, json, value::to_raw_value};
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

/// The state of two mock nodes with the index `orders`. Its primary shard is on the second node.
#[derive(Default)]
struct MockEsState {
    /// If set, the nodes run this Elasticsearch version, and otherwise OpenSearch.
    elasticsearch_version: Option<&'static str>,
    /// Added to each document that a search or get returns. A null value removes the field.
    document_overrides: Value,
    delete_count: u64,
    /// The recovery that opened the primary shard, and the node's current time in milliseconds.
    recovery: Value,
    clock_ms: i64,
    /// The id of the second node, if it is not `second`.
    primary_node_id: Option<&'static str>,
    metadata: Value,
    document_count: u64,
    searchable_count: u64,
    refresh_count: u64,
    should_ignore_refresh: bool,
    /// (path substring, status, body): each entry is consumed by the first matching request.
    queued_responses: Vec<(&'static str, u16, Value)>,
    requests: Vec<MockRequest>,
}

fn build_document(document_number: u64) -> Value {
    json!({ "_id": document_number.to_string(), "_version": 1, "_seq_no": document_number, "_primary_term": 1, "_source": { "n": document_number } })
}

impl MockEsState {
    fn get_node_ids(&self) -> [&'static str; 2] {
        ["first", self.primary_node_id.unwrap_or("second")]
    }

    fn build_stored_document(&self, document_number: u64) -> Value {
        let mut fields = build_document(document_number).as_object().unwrap().clone();
        fields.extend(self.document_overrides.as_object().cloned().unwrap_or_default());
        fields.into_iter().filter(|(_, value)| !value.is_null()).collect()
    }

    fn build_node_stats(&self, is_primary: bool) -> Value {
        let seq_no = self.document_count.cast_signed() - 1;
        json!({ "timestamp": self.clock_ms, "indices": { "shards": { "orders": [{ "0": {
            "routing": { "state": "STARTED", "primary": is_primary },
            "docs": { "count": self.document_count },
            "indexing": { "index_total": 0, "delete_total": self.delete_count },
            "refresh": { "total": self.requests.len(), "external_total": self.refresh_count },
            "seq_no": { "max_seq_no": seq_no, "local_checkpoint": seq_no, "global_checkpoint": seq_no },
        } }] } } })
    }

    fn handle_request(&mut self, request: &MockRequest) -> (u16, Value) {
        self.requests.push(request.clone());
        let (path, body) = (&request.path, serde_json::from_str::<Value>(&request.body).unwrap_or_default());
        if let Some(index) = self.queued_responses.iter().position(|(path_substring, ..)| path.contains(path_substring))
        {
            let (_, status, body) = self.queued_responses.remove(index);
            return (status, body);
        }
        let response = if path == "/" {
            match self.elasticsearch_version {
                Some(version) => json!({ "version": { "number": version } }),
                None => json!({ "version": { "number": "2.19.1", "distribution": "opensearch" } }),
            }
        } else if path.ends_with("/_recovery") {
            json!({ "orders": { "shards": [self.recovery] } })
        } else if path.starts_with("/_cluster/state") {
            json!({ "cluster_name": "shop", "metadata": self.metadata })
        } else if path.starts_with("/_cluster/settings") {
            json!({ "persistent": { "cluster.blocks.read_only": "true", "search.max_buckets": "9" }, "transient": {} })
        } else if path.starts_with("/_nodes") {
            let [replica_id, primary_id] = self.get_node_ids();
            json!({ "nodes": { replica_id: self.build_node_stats(false), primary_id: self.build_node_stats(true) } })
        } else if path.contains("refresh") {
            if !self.should_ignore_refresh {
                (self.searchable_count, self.refresh_count) = (self.document_count, self.refresh_count + 1);
            }
            json!({ "_shards": { "total": 2, "successful": 1, "failed": 0 } })
        } else if path.contains("/_search?") {
            let hits: Vec<Value> = match path.contains("scroll") {
                true => (0..self.searchable_count).map(|number| self.build_stored_document(number)).collect(),
                false => self
                    .searchable_count
                    .checked_sub(1)
                    .map(|last_seq_no| json!({ "sort": [last_seq_no] }))
                    .into_iter()
                    .collect(),
            };
            json!({
                "timed_out": false, "_shards": { "total": 1, "successful": 1 },
                "hits": { "total": { "value": self.searchable_count }, "hits": hits },
            })
        } else if path.contains("/_mget") {
            let get_document = |document_reference: &Value| {
                self.build_stored_document(document_reference["_id"].as_str().unwrap().parse().unwrap())
            };
            json!({ "docs": body["docs"].as_array().unwrap().iter().map(get_document).collect::<Value>() })
        } else if path.contains("/_bulk") {
            // The mock returns each document's id as the HTTP status of its bulk item.
            let actions = request.body.lines().step_by(2).map(|line| serde_json::from_str::<Value>(line).unwrap());
            let statuses: Vec<u16> =
                actions.map(|action| action["create"]["_id"].as_str().unwrap().parse().unwrap()).collect();
            if statuses.contains(&413) {
                return (413, Value::Null);
            }
            let build_item = |status| json!({ "create": { "status": status, "error": { "reason": "detail" } } });
            json!({ "items": statuses.into_iter().map(build_item).collect::<Value>() })
        } else if path.contains("/_alias") {
            json!({ "orders": { "aliases": { "recent": { "index_routing": "r" } } } })
        } else if request.method == "GET" {
            json!({ "orders": { "settings": { "index": { "uuid": "orders-id" } }, "aliases": { "recent": {} } } })
        } else {
            json!({ "acknowledged": true })
        };
        (200, response)
    }
}

struct MockEsServer {
    state: Arc<Mutex<MockEsState>>,
    source: RecordSource,
}

fn run_future<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

fn build_store_provider() -> LiveStoreProvider {
    LiveStoreProvider {
        factory: quorate::systems::find_system("elasticsearch").unwrap().store_factory,
        login: Default::default(),
    }
}

fn build_index_metadata() -> Value {
    json!({ "state": "open", "settings": { "index.uuid": "orders-id", "index.number_of_shards": "1" } })
}

fn build_dataset() -> StoreDataset {
    StoreDataset { name: "orders".into(), id: "orders-id".into(), ..StoreDataset::default() }
}

impl MockEsServer {
    fn start_server(configure_state: impl FnOnce(&mut MockEsState)) -> Self {
        let metadata = json!({ "cluster_uuid": "uuid-a", "indices": { "orders": build_index_metadata() } });
        let mut state = MockEsState { metadata, ..MockEsState::default() };
        configure_state(&mut state);
        let node_ids = state.get_node_ids().map(|id| NodeId(id.into())).into();
        let (port, state) = (MockPort::new(), Arc::new(Mutex::new(state)));
        let shared_state = state.clone();
        port.serve_requests(move |request| {
            let (status, body) = shared_state.lock().unwrap().handle_request(request);
            format_response((status, body.to_string()))
        });
        let address = format!("127.0.0.1:{}", port.get_port_number()).parse().unwrap();
        let endpoint = Endpoint { scheme: Scheme::HTTP, address };
        let source = RecordSource {
            name: format!("node-{}", port.get_port_number()),
            nodes: vec![endpoint.address.clone()],
            endpoint,
            node_ids,
            is_cluster: true,
            identity: None,
        };
        Self { state, source }
    }

    fn call_store<T>(&self, store_operation: impl AsyncFnOnce(&dyn RecordStore) -> anyhow::Result<T>) -> T {
        run_future(async { store_operation(&*build_store_provider().open_store(&self.source).await?).await }).unwrap()
    }

    fn find_requests(&self, path_substring: &str) -> Vec<MockRequest> {
        let state = self.state.lock().unwrap();
        state.requests.iter().filter(|request| request.path.contains(path_substring)).cloned().collect()
    }

    /// Runs a salvage with `self` as the loser, and a winner whose `orders` index is empty.
    fn run_salvage(&self) -> SalvageSummary {
        self.run_salvage_against(&Self::start_server(|_| ()))
    }

    fn run_salvage_against(&self, winner: &Self) -> SalvageSummary {
        let temp_directory = create_temp_directory();
        run_future(run_salvage(&SalvageJob {
            store_provider: &build_store_provider(),
            sources: [&self.source, &winner.source],
            filter: &DatasetFilter::default(),
            base_directory: temp_directory.path(),
            now: UtcTime::default(),
            progress: &Default::default(),
        }))
        .unwrap()
    }

    fn fetch_first_record(&self) -> Value {
        let records = self.call_store(async |store| {
            store.read_catalog(&DatasetFilter::default()).await?;
            let record = to_raw_value(&self.state.lock().unwrap().build_stored_document(0))?;
            store.fetch_records(&build_dataset(), &[store.get_format().extract_key(&record)?]).await
        });
        serde_json::from_str(records[0].as_ref().unwrap().get()).unwrap()
    }

    /// Returns the catalog objects, keyed by `"{kind} {name}"`.
    fn read_catalog(&self) -> BTreeMap<String, CatalogContent> {
        let objects = self.call_store(async |store| store.read_catalog_objects(&DatasetFilter::default()).await);
        objects.into_iter().map(|object| (format!("{} {}", object.kind, object.name), object.content)).collect()
    }

    fn create_records(&self, records: &[Value]) -> Vec<WriteOutcome> {
        let dataset = build_dataset();
        let records: Vec<_> = records.iter().map(|record| to_raw_value(record).unwrap()).collect();
        let batch: Vec<_> = records.iter().map(|record| (&dataset, &**record)).collect();
        self.call_store(async |store| store.create_records(&batch, BatchAtomicity::Independent).await)
    }
}

#[test]
fn lists_unrefreshed_documents_from_selected_replica() {
    let server = MockEsServer::start_server(|state| state.document_count = 40);
    let summary = server.run_salvage();
    assert_eq!((summary.counts.restorable_count, summary.incomplete_reasons), (40, vec![]));
    for path_substring in ["refresh=true", "scroll=", "_mget?preference"] {
        let requests = server.find_requests(path_substring);
        assert!(requests.len() == 1 && requests[0].path.ends_with("_only_nodes:second"), "{requests:?}");
    }
}

#[test]
fn reports_unrefreshed_replica_unless_last_write_is_searchable() {
    for (searchable_count, is_complete) in [(30, false), (40, true)] {
        let summary = MockEsServer::start_server(|state| {
            (state.document_count, state.searchable_count, state.should_ignore_refresh) = (40, searchable_count, true);
        })
        .run_salvage();
        assert_eq!((summary.counts.loser_only_count, summary.is_loser_fully_salvaged), (searchable_count, is_complete));
        assert_eq!(summary.incomplete_reasons.join("").contains("orders[0] could not be refreshed"), !is_complete);
    }
}

#[test]
fn retries_identical_search_only_after_transient_error() {
    for (status, expected_request_count, expected_restorable_count) in [(429, 2, 3), (400, 1, 0)] {
        let server = MockEsServer::start_server(|state| {
            (state.document_count, state.queued_responses) = (3, vec![("scroll=", status, Value::Null)]);
        });
        let (summary, searches) = (server.run_salvage(), server.find_requests("scroll="));
        assert_eq!(
            (summary.counts.restorable_count, summary.incomplete_reasons.is_empty()),
            (expected_restorable_count, status == 429)
        );
        assert_eq!(searches.len(), expected_request_count);
        assert!(searches.iter().all(|search| search.body.contains("seq_no_primary_term")));
    }
}

#[test]
fn withholds_records_of_filtered_and_hidden_indices() {
    let filtered_case = ("mappings", json!({ "_doc": { "_source": { "excludes": ["secret"] } } }), false);
    for (metadata_key, metadata_value, is_complete) in [filtered_case, ("system", json!(true), true)] {
        let summary = MockEsServer::start_server(|state| {
            state.document_count = 3;
            state.metadata["indices"]["orders"][metadata_key] = metadata_value;
        })
        .run_salvage();
        let counts = &summary.counts;
        assert_eq!(
            (counts.loser_only_count, counts.restorable_count, summary.is_loser_fully_salvaged),
            (3, 0, is_complete)
        );
    }
}

#[test]
fn lists_every_catalog_object_and_fails_closed_on_unknown_metadata() {
    let catalog = MockEsServer::start_server(|state| {
        let index = &mut state.metadata["indices"]["orders"];
        index["settings"]["index.blocks.write"] = "true".into();
        index["aliases"] = json!(["recent"]);
        index["mappings"]["_doc"] =
            json!({ "dynamic": "strict", "properties": { "a": { "properties": { "b": { "type": "long" } } } } });
        state.metadata["indices"][".tasks"] = build_index_metadata();
        state.metadata["ingest"] =
            json!({ "pipeline": [{ "id": "p", "config": { "processors": [1], "modified_date_millis": 5 } }] });
        state.metadata["repositories"] = json!({
            "backups": { "type": "s3", "generation": 4, "settings": { "secret_key": "MARKER" } },
            "quorate-1": { "type": "fs" },
        });
        state.metadata["ml"] = json!({ "jobs": [], "upgrade_mode": false });
        state.metadata["empty_plugin"] = json!({ "items": [] });
        state.metadata["other_plugin"] = json!({ "items": ["x"] });
    })
    .read_catalog();
    let list_names = |predicate: fn(&CatalogContent) -> bool| {
        catalog.iter().filter(|(_, content)| predicate(content)).map(|(name, _)| name.as_str()).collect::<Vec<_>>()
    };
    assert_eq!(
        list_names(|content| matches!(content, CatalogContent::Definition(_))),
        [
            "alias orders/recent",
            "cluster-setting persistent/search.max_buckets",
            "custom-metadata ml",
            "index orders",
            "index-setting orders/number_of_shards",
            "ingest-pipeline p",
            "mapping-field orders/a",
            "mapping-field orders/a.b",
            "mapping-option orders/dynamic",
            "repository backups",
        ]
    );
    assert_eq!(
        list_names(|content| matches!(content, CatalogContent::Excluded(_))),
        ["cluster-setting persistent/cluster.blocks.read_only", "index .tasks", "repository quorate-1"]
    );
    assert_eq!(
        list_names(|content| matches!(content, CatalogContent::NotCovered(_))),
        ["custom-metadata other_plugin"]
    );
    assert_eq!(catalog["ingest-pipeline p"], CatalogContent::Definition(json!({ "processors": [1] })));
    assert_eq!(catalog["alias orders/recent"], CatalogContent::Definition(json!({ "index_routing": "r" })));
    assert!(!format!("{catalog:?}").contains("MARKER"));
}

#[test]
fn proves_index_never_dropped_only_within_tombstone_range() {
    const DAY_MS: i64 = 86_400_000;
    let cases = [("other", 499, 1, true), ("orders", 1, 20, false), ("other", 500, 1, false), ("other", 500, 20, true)];
    for (deleted_name, tombstone_count, creation_day, is_proof_expected) in cases {
        let index = json!({ "index_name": deleted_name, "index_uuid": "other-id" });
        let tombstones = vec![json!({ "index": index, "delete_date_in_millis": 10 * DAY_MS }); tombstone_count];
        let server =
            MockEsServer::start_server(|state| state.metadata["index-graveyard"] = json!({ "tombstones": tombstones }));
        let dataset =
            StoreDataset { created_at: UtcTime::from_timestamp_millis(creation_day * DAY_MS), ..build_dataset() };
        let is_proven = server.call_store(async |store| store.check_dataset_never_dropped(&dataset).await);
        assert_eq!(is_proven, is_proof_expected, "{deleted_name}, {tombstone_count}, {creation_day}");
    }
    assert!(
        !MockEsServer::start_server(|_| ())
            .call_store(async |store| store.check_dataset_never_dropped(&build_dataset()).await)
    );
}

#[test]
fn allows_writes_only_to_concrete_index_without_final_pipeline() {
    let check_dataset = |indices: Value| {
        let server = MockEsServer::start_server(|state| state.metadata["indices"] = indices);
        server.call_store(async |store| store.check_dataset(&build_dataset()).await)
    };
    assert_eq!(check_dataset(json!({ "orders": build_index_metadata() })), DatasetState::Writable);
    assert_eq!(check_dataset(json!({})), DatasetState::Missing);
    for (indices, expected_text) in [
        (json!({ "orders-2": build_index_metadata() }), "alias or a data stream on the target, for orders-2"),
        (json!({ "orders": { "settings": { "index.final_pipeline": "stamp" } } }), "final pipeline stamp"),
        (json!({ "orders": { "mappings": { "_doc": { "_source": { "enabled": false } } } } }), "_source"),
    ] {
        let state = check_dataset(indices);
        assert!(matches!(&state, DatasetState::NeedsReview(reason) if reason.contains(expected_text)), "{state:?}");
    }
    let server =
        MockEsServer::start_server(|state| state.queued_responses = vec![("/_cluster/state", 403, Value::Null)]);
    assert!(server.call_store(async |store| Ok(store.check_dataset(&build_dataset()).await.is_err())));
}

#[test]
fn creates_index_without_alias_and_sets_final_pipeline_after_load() {
    let server = MockEsServer::start_server(|state| {
        state.metadata["indices"]["orders"]["settings"]["index.final_pipeline"] = "_none".into()
    });
    let definition = json!({ "settings": { "index": { "final_pipeline": "stamp" } }, "aliases": { "recent": {} } });
    let dataset = StoreDataset { definition, ..build_dataset() };
    server.call_store(async |store| {
        assert_eq!(store.read_definition(&dataset).await?["aliases"], json!({ "recent": {} }));
        assert_eq!(store.create_dataset(&dataset).await?, WriteOutcome::Created);
        store.finish_dataset(&dataset, false).await?;
        store.finish_dataset(&dataset, true).await
    });
    let updates = server.find_requests("/orders").into_iter().filter(|request| request.method == "PUT");
    assert_eq!(
        updates.map(|request| request.body).collect::<Vec<_>>(),
        [r#"{"settings":{"index":{"final_pipeline":"_none"}}}"#, r#"{"index.final_pipeline":"stamp"}"#]
    );
}

#[test]
fn returns_outcome_for_each_bulk_item() {
    let mut records = [201, 409, 201, 429, 413, 403, 201].map(build_document);
    records[2]["_version"] = 1_700_000_000.into();
    let outcomes = MockEsServer::start_server(|_| ()).create_records(&records);
    assert!(matches!(&outcomes[2], WriteOutcome::NeedsReview(reason) if reason.contains("external version")));
    assert_eq!(
        [&outcomes[..2], &outcomes[3..]].concat(),
        [
            WriteOutcome::Created,
            WriteOutcome::Exists,
            WriteOutcome::Overloaded("HTTP 429 detail".into()),
            WriteOutcome::Rejected("HTTP 413".into()),
            WriteOutcome::Rejected("HTTP 403 detail".into()),
            WriteOutcome::Created,
        ]
    );
    let overloaded_server =
        MockEsServer::start_server(|state| state.queued_responses = vec![("/_bulk", 429, Value::Null)]);
    assert_eq!(overloaded_server.create_records(&records[..1]), [WriteOutcome::Overloaded("HTTP 429".into())]);
}

#[test]
fn preserves_external_version_in_import_file() {
    let record_format = MockEsServer::start_server(|_| ()).call_store(async |store| Ok(store.get_format()));
    let build_record =
        |version: u64| to_raw_value(&json!({ "_id": "a", "_version": version, "_seq_no": 4, "_source": {} })).unwrap();
    assert_eq!(
        record_format.format_import_record(&build_dataset(), &build_record(70), false).unwrap(),
        "{\"index\":{\"_id\":\"a\",\"_index\":\"orders\",\"version\":70,\"version_type\":\"external\"}}\n{}"
    );
    assert_eq!(
        [1, 2].map(|version| record_format.get_restore_warning(&build_record(version)).is_some()),
        [false, true]
    );
}

/// A side on Elasticsearch 5.6, whose primary shard is on `node_id`. Its recovery from `source_id` began `age_seconds`
/// ago, and took one second.
fn configure_zen_side(state: &mut MockEsState, node_id: &'static str, source_id: Option<&str>, age_seconds: i64) {
    (state.elasticsearch_version, state.primary_node_id) = (Some("5.6.16"), Some(node_id));
    state.document_overrides = json!({ "_seq_no": null, "_primary_term": null, "_type": "order" });
    let start_ms = state.clock_ms - age_seconds * 1000;
    state.recovery = json!({
        "id": 0, "type": if source_id.is_some() { "PEER" } else { "EXISTING_STORE" }, "stage": "DONE", "start_time_in_millis": start_ms, "stop_time_in_millis": start_ms + 1000,
        "source": { "id": source_id }, "target": { "id": node_id },
    });
}

#[test]
fn proves_absence_without_sequence_numbers_only_if_delete_counter_covers_fork() {
    // The recovery source and age of the loser and of the winner, the winner's delete count, and the expected proof.
    let cases = [
        ((Some("winner"), 500), (None, 600), 0, true),
        ((None, 600), (Some("loser"), 500), 0, true),
        ((Some("winner"), 500), (None, 600), 1, false),
        // The winner reopened its replica, which reset the counter.
        ((Some("winner"), 500), (None, 400), 0, false),
        ((None, 400), (Some("loser"), 500), 0, false),
        ((None, 600), (Some("first"), 500), 0, false),
        ((None, 600), (None, 600), 0, false),
    ];
    for (case, winner_clock_ms) in itertools::iproduct!(cases, [-3_600_000, 3_600_000]) {
        let (loser_recovery, winner_recovery, delete_count, is_proof_expected) = case;
        let loser = MockEsServer::start_server(|state| {
            state.document_count = 3;
            configure_zen_side(state, "loser", loser_recovery.0, loser_recovery.1);
        });
        let winner = MockEsServer::start_server(|state| {
            (state.delete_count, state.clock_ms) = (delete_count, winner_clock_ms);
            configure_zen_side(state, "winner", winner_recovery.0, winner_recovery.1);
        });
        let summary = loser.run_salvage_against(&winner);
        let counts = &summary.counts;
        assert_eq!((counts.loser_only_count, &summary.incomplete_reasons), (3, &vec![]), "{case:?}");
        assert_eq!(counts.restorable_count, if is_proof_expected { 3 } else { 0 }, "{case:?}");
        assert_eq!(summary.notes.join("").contains("no sequence numbers"), !is_proof_expected, "{case:?}");
    }
}

#[test]
fn proves_absence_in_index_with_another_uuid_only_on_its_first_primary() {
    for (recovery_type, primary_term, is_proof_expected) in
        [("EMPTY_STORE", 1, true), ("EMPTY_STORE", 2, false), ("EXISTING_STORE", 1, false)]
    {
        let loser = MockEsServer::start_server(|state| {
            state.document_count = 3;
            configure_zen_side(state, "loser", Some("winner"), 500);
        });
        let winner = MockEsServer::start_server(|state| {
            configure_zen_side(state, "winner", None, 600);
            state.recovery["type"] = recovery_type.into();
            state.metadata["index-graveyard"] = json!({ "tombstones": [] });
            state.metadata["indices"]["orders"]["settings"]["index.uuid"] = "other-id".into();
            state.metadata["indices"]["orders"]["primary_terms"] = json!({ "0": primary_term });
        });
        let restorable_count = loser.run_salvage_against(&winner).counts.restorable_count;
        assert_eq!(restorable_count, if is_proof_expected { 3 } else { 0 }, "{recovery_type}, term {primary_term}");
    }
}

#[test]
fn adapts_requests_to_server_version() {
    // Whether the requests have the separator `|`, `pipeline=_none` and a mapping type.
    for (version, expected_features) in [
        ("2.4.6", [false, false, true]),
        ("6.4.3", [true, false, true]),
        ("6.8.23", [true, true, true]),
        ("7.17.29", [true, true, false]),
        ("9.2.0", [true, true, false]),
    ] {
        let server = MockEsServer::start_server(|state| {
            (state.elasticsearch_version, state.document_count) = (Some(version), 1);
            state.document_overrides = json!({ "_type": "_doc" });
        });
        let summary = server.run_salvage();
        assert_eq!(server.create_records(&[build_document(201)]), [WriteOutcome::Created]);
        let [search, bulk] = ["scroll=", "_bulk"].map(|path| server.find_requests(path).remove(0));
        let features = [
            [search.path.contains("_shards:0%7C_only"), !search.path.contains("_shards:0%3B_only")],
            [bulk.path.contains("pipeline=_none"), summary.notes.join("").contains("pipeline=_none")],
            [bulk.body.contains(r#""_type":"_doc""#), server.fetch_first_record()["_type"] == "_doc"],
        ];
        assert_eq!(features, expected_features.map(|is_expected| [is_expected; 2]), "{version}");
    }
}

#[test]
fn withholds_vector_index_if_server_omits_vectors() {
    for (version, is_complete) in [("8.19.21", true), ("9.2.0", false)] {
        let summary = MockEsServer::start_server(|state| {
            (state.elasticsearch_version, state.document_count) = (Some(version), 3);
            state.metadata["indices"]["orders"]["mappings"] =
                json!({ "_doc": { "properties": { "vector": { "type": "dense_vector" } } } });
        })
        .run_salvage();
        assert_eq!((summary.counts.restorable_count > 0, summary.is_loser_fully_salvaged), (is_complete, is_complete));
    }
}

#[test]
fn reads_version_from_node_info_without_root_endpoint() {
    for (version, is_version_valid) in [(json!("8.19.21"), true), (Value::Null, false)] {
        let nodes = json!({ "nodes": { "first": { "name": "node-1", "version": version } } });
        let server = MockEsServer::start_server(|state| {
            state.queued_responses = vec![("/_nodes/_local", 200, nodes), ("/", 405, Value::Null)];
        });
        let result = server.call_store(async |store| Ok(store.read_catalog_objects(&DatasetFilter::default()).await));
        assert_eq!(result.is_ok(), is_version_valid);
    }
}

#[test]
fn searches_frozen_index_and_omits_its_private_settings() {
    let settings = json!({ "frozen": "true", "search": { "throttled": "true", "idle": { "after": "9s" } } });
    let server = MockEsServer::start_server(|state| {
        (state.document_count, state.searchable_count) = (3, 3);
        state.metadata["indices"]["orders"]["settings"]["index.frozen"] = "true".into();
        state.queued_responses =
            vec![("/orders?local", 200, json!({ "orders": { "settings": { "index": settings } } }))];
    });
    let definition = server.call_store(async |store| store.read_definition(&build_dataset()).await);
    assert_eq!(definition["settings"]["index"], json!({ "search": { "idle": { "after": "9s" } } }));
    assert_eq!(server.run_salvage().counts.loser_only_count, 3);
    assert!(server.find_requests("scroll=")[0].path.contains("ignore_throttled=false"));
}

#[test]
fn preserves_parent_and_timestamp_and_withholds_expiring_document() {
    let server = MockEsServer::start_server(|state| {
        state.elasticsearch_version = Some("2.4.6");
        state.document_overrides = json!({ "_type": "pet", "_routing": "r", "_parent": "p", "_timestamp": 5 });
    });
    let (mut record, record_format) =
        (server.fetch_first_record(), server.call_store(async |store| Ok(store.get_format())));
    let raw_record = to_raw_value(&record).unwrap();
    assert_eq!(record_format.format_key(&record_format.extract_key(&raw_record).unwrap()), "pet/0?routing=r");
    assert_eq!(
        record_format.format_import_record(&build_dataset(), &raw_record, false).unwrap().lines().next().unwrap(),
        r#"{"create":{"_id":"0","routing":"r","_type":"pet","_index":"orders","parent":"p","timestamp":"5"}}"#
    );
    record["_parent"] = "other".into();
    assert!(!record_format.is_content_equal(&raw_record, &to_raw_value(&record).unwrap()));
    record["_ttl"] = 9000.into();
    assert!(
        matches!(&server.create_records(&[record])[0], WriteOutcome::NeedsReview(reason) if reason.contains("_ttl"))
    );
}

#[test]
fn imports_new_document_into_data_stream_and_conflict_into_backing_index() {
    let server = MockEsServer::start_server(|state| {
        let data_stream = json!({ "indices": [{ "index_name": "orders", "index_uuid": "orders-id" }] });
        state.metadata["data_stream"] = json!({ "data_stream": { "sales": data_stream } });
    });
    let (record, record_format) =
        (server.fetch_first_record(), server.call_store(async |store| Ok(store.get_format())));
    let mut winner_record = record.clone();
    (winner_record["_seq_no"], winner_record["_primary_term"]) = (7.into(), 2.into());
    let [record, winner_record] = [record, winner_record].map(|record| to_raw_value(&record).unwrap());
    assert_eq!(
        record_format.format_import_record(&build_dataset(), &record, false).unwrap(),
        "{\"create\":{\"_id\":\"0\",\"_index\":\"sales\"}}\n{\"n\":0}"
    );
    assert_eq!(
        record_format.format_replacement_record(&build_dataset(), &record, &winner_record).unwrap(),
        "{\"index\":{\"_id\":\"0\",\"_index\":\"orders\",\"if_seq_no\":7,\"if_primary_term\":2}}\n{\"n\":0}"
    );
}

#[test]
fn compares_closed_index_by_count_and_position() {
    for (peer_document_count, is_equality_expected) in [(3, true), (4, false)] {
        let servers = [3, peer_document_count].map(|document_count| {
            MockEsServer::start_server(|state| {
                state.document_count = document_count;
                state.metadata["indices"]["orders"]["state"] = "close".into();
            })
        });
        let replicas = ReplicaSelection {
            quorum_nodes: servers.iter().map(|server| server.source.clone()).collect(),
            non_quorum_nodes: Vec::new(),
            unobserved_names: Vec::new(),
        };
        let (temp_directory, clock) = (create_temp_directory(), LiveTransport::new(Default::default()));
        let comparison = run_future(compare_content(
            &build_store_provider(),
            &clock,
            &replicas,
            temp_directory.path(),
            &Default::default(),
        ));
        assert_eq!((comparison.is_equality_proven(), comparison.equal_count), (is_equality_expected, 0));
        let expected_text = if is_equality_expected { "closed, and not read: orders" } else { "open it to compare" };
        assert!(comparison.format_summary().contains(expected_text), "{comparison:?}");
    }
}
