//! Tests the MongoDB store against a mock, for responses that a real server sends only in other versions or on faults.

use crate::mongodb_mock::{build_cursor, build_default_response, serve_commands};
use bson::{Bson, Document, doc};
use quorate::{
    model::{
        address::{Address, Endpoint, Scheme},
        records::{DatasetFilter, RecordSource},
    },
    salvage::{BatchAtomicity, CatalogContent, DatasetState, RecordStore, StoreDataset, WriteOutcome},
    systems,
    transport::LoginConfig,
};
use serde_json::value::RawValue;
use std::sync::{Arc, Mutex};
use tokio::net::TcpListener;

async fn open_store(
    handler: impl Fn(&str, &Document) -> Option<Document> + Send + Sync + 'static,
) -> Arc<dyn RecordStore> {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = Address::new("127.0.0.1", listener.local_addr().unwrap().port()).unwrap();
    tokio::spawn(serve_commands(listener, Arc::new(handler)));
    let endpoint = Endpoint { scheme: Scheme("mongodb"), address };
    let source = RecordSource {
        endpoint,
        name: "mock".into(),
        nodes: Vec::new(),
        node_ids: Vec::new(),
        is_cluster: true,
        identity: None,
    };
    systems::find_system("mongodb").unwrap().store_factory.open_store(&source, &LoginConfig::default()).await.unwrap()
}

fn create_dataset() -> StoreDataset {
    StoreDataset { name: "shop.orders".into(), ..StoreDataset::default() }
}

async fn insert_documents(
    store: &dyn RecordStore,
    documents: &[Document],
    atomicity: BatchAtomicity,
) -> anyhow::Result<Vec<String>> {
    let encode_record = |document: &Document| {
        RawValue::from_string(format!(r#"{{"document":{}}}"#, Bson::from(document).into_canonical_extjson())).unwrap()
    };
    let (dataset, records): (_, Vec<_>) = (create_dataset(), documents.iter().map(encode_record).collect());
    let records: Vec<_> = records.iter().map(|record| (&dataset, &**record)).collect();
    let get_outcome_name = |outcome: WriteOutcome| format!("{outcome:?}").split('(').next().unwrap().to_owned();
    Ok(store.create_records(&records, atomicity).await?.into_iter().map(get_outcome_name).collect())
}

fn create_documents(document_count: i32) -> Vec<Document> {
    (0..document_count).map(|id| doc! { "_id": id }).collect()
}

#[tokio::test]
async fn maps_each_write_error_to_its_record_outcome() {
    let store = open_store(|command_name, _| match command_name {
        "insert" => Some(doc! { "n": 1, "writeErrors": [
            { "index": 1, "code": 11000, "keyPattern": { "_id": 1 } },
            { "index": 2, "code": 11000, "keyPattern": { "email": 1 } },
            { "index": 3, "code": 365 },
            { "index": 4, "code": 121 },
        ] }),
        "find" => Some(build_cursor(vec![doc! { "_id": 4 }])),
        "listCollections" => Some(build_cursor(vec![doc! { "name": "orders", "type": "collection" }])),
        _ => None,
    })
    .await;
    let outcomes = insert_documents(&*store, &create_documents(5), BatchAtomicity::Independent).await.unwrap();
    assert_eq!(outcomes, ["Created", "Exists", "Rejected", "Overloaded", "Exists"]);
}

#[tokio::test]
async fn isolates_document_that_fails_entire_command() {
    let store = open_store(|command_name, command| {
        let documents = command.get_array("documents").ok().filter(|_| command_name == "insert")?;
        let is_rejected = documents.contains(&doc! { "_id": 2 }.into());
        Some(if is_rejected {
            doc! { "ok": 0, "code": 15, "errmsg": "too deep" }
        } else {
            doc! { "n": documents.len() as i32 }
        })
    })
    .await;
    let outcomes = insert_documents(&*store, &create_documents(4), BatchAtomicity::Independent).await.unwrap();
    assert_eq!(outcomes, ["Created", "Created", "Rejected", "Created"]);
}

#[tokio::test]
async fn reports_unacknowledged_insert_as_error() {
    for response in [
        doc! { "n": 2, "writeConcernError": { "code": 64, "errmsg": "waiting for replication timed out" } },
        doc! { "n": 1 },
        doc! { "n": 1, "writeErrors": [{ "index": 1, "code": 189 }] },
        doc! { "ok": 0, "code": 10107, "errmsg": "not primary" },
    ] {
        let description = response.to_string();
        let store = open_store(move |command_name, _| (command_name == "insert").then(|| response.clone())).await;
        assert!(
            insert_documents(&*store, &create_documents(2), BatchAtomicity::Independent).await.is_err(),
            "{description}"
        );
    }
}

#[tokio::test]
async fn sends_empty_timestamp_only_to_versions_that_preserve_it() {
    let documents = [doc! { "_id": 1, "ts": bson::Timestamp { time: 0, increment: 0 } }, doc! { "_id": 2 }];
    for (version, atomicity, expected) in [
        ("7.0.13", BatchAtomicity::Independent, ["Created", "Created"]),
        ("7.0.12", BatchAtomicity::Independent, ["NeedsReview", "Created"]),
        ("unknown", BatchAtomicity::Independent, ["NeedsReview", "Created"]),
        ("4.4.29", BatchAtomicity::Atomic, ["NeedsReview", "NeedsReview"]),
    ] {
        let bypass_flags = Arc::new(Mutex::new(Vec::new()));
        let recorded_flags = bypass_flags.clone();
        let store = open_store(move |command_name, command| match command_name {
            "buildInfo" => Some(doc! { "version": version }),
            "insert" => {
                recorded_flags.lock().unwrap().push(command.contains_key("bypassEmptyTsReplacement"));
                Some(doc! { "n": command.get_array("documents").unwrap().len() as i32 })
            }
            _ => None,
        })
        .await;
        assert_eq!(insert_documents(&*store, &documents, atomicity).await.unwrap(), expected);
        let expected_flags = Vec::from_iter((expected[1] == "Created").then_some(expected[0] == "Created"));
        assert_eq!(*bypass_flags.lock().unwrap(), expected_flags);
    }
}

#[tokio::test]
async fn blocks_restore_into_possible_shard() {
    for response in [
        doc! { "parsed": { "sharding": { "clusterRole": "shardsvr" } } },
        doc! { "ok": 0, "code": 13, "errmsg": "not authorized" },
    ] {
        let store =
            open_store(move |command_name, _| (command_name == "getCmdLineOpts").then(|| response.clone())).await;
        let state = store.check_dataset(&create_dataset()).await.unwrap();
        assert!(matches!(&state, DatasetState::NeedsReview(reason) if reason.contains("shard")), "{state:?}");
    }
    assert_eq!(open_store(|_, _| None).await.check_dataset(&create_dataset()).await.unwrap(), DatasetState::Missing);
}

#[tokio::test]
async fn marks_unknown_and_unreadable_objects_as_not_covered() {
    let store = open_store(|command_name, command| match (command_name, command.get_str("$db").unwrap()) {
        ("listCollections", "admin") => Some(build_cursor(vec![doc! { "name": "system.users", "type": "collection" }])),
        ("listCollections", _) => Some(build_cursor(vec![
            doc! { "name": "metrics", "type": "timeseries" },
            doc! { "name": "novel", "type": "graph" },
            doc! { "name": "orders", "type": "collection" },
        ])),
        ("find", "admin") => Some(doc! { "ok": 0, "code": 13, "errmsg": "not authorized" }),
        _ => None,
    })
    .await;
    let mut objects = store.read_catalog_objects(&DatasetFilter::default()).await.unwrap();
    objects.retain(|object| matches!(object.content, CatalogContent::NotCovered(_)));
    let names: Vec<_> = objects.iter().map(|object| format!("{} {}", object.kind, object.name)).collect();
    assert_eq!(names, ["user *", "time-series shop.metrics", "collection shop.novel"]);
}

#[tokio::test]
async fn reports_removed_member_as_incomplete() {
    let store = open_store(|command_name, _| {
        let mut hello_response =
            ["isMaster", "hello"].contains(&command_name).then(|| build_default_response(command_name))?;
        hello_response.extend(doc! { "ismaster": false, "secondary": false });
        Some(hello_response)
    })
    .await;
    assert!(
        store.read_catalog(&DatasetFilter::default()).await.unwrap().incomplete_reasons[0]
            .contains("only its oplog is exported")
    );
    let objects = store.read_catalog_objects(&DatasetFilter::default()).await.unwrap();
    assert!(matches!(objects[0].content, CatalogContent::NotCovered(_)));
    assert!(!store.is_log_complete().await.unwrap());
}

#[tokio::test]
async fn rejects_readable_member_without_position() {
    let store = open_store(|command_name, _| {
        let mut response = build_default_response(command_name);
        response.remove("lastWrite");
        Some(response)
    })
    .await;
    assert!(
        store.read_catalog(&DatasetFilter::default()).await.is_err_and(|error| error.to_string().contains("lastWrite"))
    );
}

#[tokio::test]
async fn requires_every_collection_creation_for_complete_oplog() {
    for (first_message, created_id, expected) in
        [("initiating set", 1, true), ("initiating set", 2, false), ("periodic noop", 1, false)]
    {
        let store = open_store(move |command_name, _| match command_name {
            "find" => Some(build_cursor(vec![doc! { "op": "n", "o": { "msg": first_message } }])),
            "aggregate" => Some(build_cursor(vec![doc! { "ui": created_id }])),
            "listCollections" => {
                Some(build_cursor(vec![doc! { "name": "orders", "type": "collection", "info": { "uuid": 1 } }]))
            }
            _ => None,
        })
        .await;
        assert_eq!(store.is_log_complete().await.unwrap(), expected);
    }
}
