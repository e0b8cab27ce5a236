//! The etcd store against a mock gateway. The mock has no gRPC, so these tests cover the fallback to JSON too.

use crate::support::create_temp_directory;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::TryStreamExt;
use quorate::{
    model::{
        address::{Endpoint, Scheme},
        records::{DatasetFilter, RecordSource},
    },
    salvage::{
        BatchAtomicity, CatalogContent, LiveStoreProvider, LogEntryEffect, OperationLogEntry, RecordStore, SalvageJob,
        StoreDataset, WriteOutcome, run_salvage,
    },
    transport::{Credentials, LoginConfig, ParsedTargets},
};
use serde_json::{Value, json, value::to_raw_value};
use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
};

type MockResponse = (u16, String);

/// Starts a server that calls `handler` with each request's path and body. The `Authorization` header, if there is
/// one, is added to the body as `token`.
fn start_server(handler: impl Fn(&str, Value) -> MockResponse + Send + 'static) -> Endpoint {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string().parse().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut reader = BufReader::new(&stream);
            let lines: Vec<String> =
                (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let Some(body_length) = lines.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
            else {
                continue;
            };
            let mut body = vec![0; body_length];
            reader.read_exact(&mut body).unwrap();
            let mut request: Value = serde_json::from_slice(&body).unwrap();
            request["token"] = lines.iter().find_map(|line| line.strip_prefix("authorization: ")).into();
            let (status, body) = handler(lines[0].split(' ').nth(1).unwrap(), request);
            let _ = write!(
                stream,
                "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    Endpoint { scheme: Scheme::HTTP, address }
}

fn build_source(name: &str, endpoint: &Endpoint) -> RecordSource {
    RecordSource {
        endpoint: endpoint.clone(),
        name: name.into(),
        nodes: vec![endpoint.address.clone()],
        node_ids: Vec::new(),
        is_cluster: true,
        identity: None,
    }
}

async fn open_store_with_login(endpoint: &Endpoint, login: &LoginConfig) -> Arc<dyn RecordStore> {
    let source = build_source("mock", endpoint);
    quorate::systems::find_system("etcd").unwrap().store_factory.open_store(&source, login).await.unwrap()
}

async fn open_store(handler: impl Fn(&str, Value) -> MockResponse + Send + 'static) -> Arc<dyn RecordStore> {
    open_store_with_login(&start_server(handler), &LoginConfig::default()).await
}

fn build_response(revision: u64, mut body: Value) -> MockResponse {
    body["header"] = json!({ "cluster_id": "255", "member_id": "1", "revision": revision.to_string() });
    (200, body.to_string())
}

fn build_status(revision: u64, leader_id: &str) -> MockResponse {
    let status = json!({ "version": "3.4.0", "leader": leader_id, "dbSize": "1", "raftTerm": "2", "raftIndex": "9", "raftAppliedIndex": "9" });
    build_response(revision, status)
}

fn build_error(error_code: u32, message: &str) -> MockResponse {
    (400, json!({ "code": error_code, "message": message }).to_string())
}

fn decode_key(message: &Value) -> String {
    String::from_utf8(BASE64_STANDARD.decode(message["key"].as_str().unwrap()).unwrap()).unwrap()
}

/// Opens a store on a mock that allows at most 4 operations per transaction and rejects the keys in `rejections`.
async fn open_writable_store(existing_keys: &[&str]) -> (Arc<dyn RecordStore>, Arc<Mutex<BTreeSet<String>>>) {
    let stored_keys: Arc<Mutex<BTreeSet<String>>> =
        Arc::new(Mutex::new(existing_keys.iter().map(|&key| key.into()).collect()));
    let server_keys = stored_keys.clone();
    let store = open_store(move |_, request| {
        let mut stored_keys = server_keys.lock().unwrap();
        let keys: Vec<String> = request["compare"].as_array().unwrap().iter().map(decode_key).collect();
        let rejections = [
            ("large", 3, "etcdserver: request is too large"),
            ("denied", 7, "etcdserver: permission denied"),
            ("busy", 8, "etcdserver: too many requests"),
            ("full", 8, "etcdserver: mvcc: database space exceeded"),
            ("anonymous", 3, "etcdserver: user name is empty"),
        ];
        if keys.len() > 4 {
            return build_error(3, "etcdserver: too many operations in txn request");
        }
        if let Some((_, error_code, message)) = rejections.iter().find(|(name, ..)| keys.iter().any(|key| key == name))
        {
            return build_error(*error_code, message);
        }
        if keys.iter().any(|key| stored_keys.contains(key)) {
            let count_key = |operation: &Value| {
                let match_count = u8::from(stored_keys.contains(&decode_key(&operation["request_range"])));
                json!({ "response_range": { "count": match_count.to_string() } })
            };
            let responses: Value = request["failure"].as_array().into_iter().flatten().map(count_key).collect();
            return build_response(9, json!({ "responses": responses }));
        }
        stored_keys.extend(
            request["success"].as_array().unwrap().iter().map(|operation| decode_key(&operation["request_put"])),
        );
        build_response(9, json!({ "succeeded": true }))
    });
    (store.await, stored_keys)
}

async fn create_keys(
    store: &dyn RecordStore,
    keys: &[&str],
    atomicity: BatchAtomicity,
) -> anyhow::Result<Vec<WriteOutcome>> {
    let build_record = |&key: &&str| {
        let lease_id = if key == "leased" { "7" } else { "0" };
        to_raw_value(&json!({ "key": BASE64_STANDARD.encode(key), "value": "dg==", "version": 1, "lease": lease_id }))
            .unwrap()
    };
    let (dataset, records) = (StoreDataset::default(), keys.iter().map(build_record).collect::<Vec<_>>());
    store.create_records(&records.iter().map(|record| (&dataset, &**record)).collect::<Vec<_>>(), atomicity).await
}

fn list_keys(stored_keys: &Mutex<BTreeSet<String>>) -> Vec<String> {
    stored_keys.lock().unwrap().iter().cloned().collect()
}

#[tokio::test]
async fn returns_outcome_for_each_independent_record() {
    use WriteOutcome::*;
    let (store, stored_keys) = open_writable_store(&["b"]).await;
    let keys = ["a", "b", "c", "d", "large", "e", "leased", "denied", "f"];
    let outcomes = create_keys(&*store, &keys, BatchAtomicity::Independent).await.unwrap();
    assert!(
        matches!(
            &outcomes[..],
            [Created, Exists, Created, Created, Rejected(size_reason), Created, NeedsReview(_), Rejected(permission_reason), Created]
                if size_reason.contains("too large") && permission_reason.contains("permission denied")
        ),
        "{outcomes:?}"
    );
    assert_eq!(list_keys(&stored_keys), ["a", "b", "c", "d", "e", "f"]);
}

#[tokio::test]
async fn keeps_transaction_atomic() {
    let (store, stored_keys) = open_writable_store(&["z"]).await;
    let create_transaction = async |keys: &[&str]| create_keys(&*store, keys, BatchAtomicity::Atomic).await.unwrap();
    let rejection = WriteOutcome::Rejected("etcdserver: too many operations in txn request".into());
    assert_eq!(create_transaction(&["a", "b", "c", "d", "e"]).await, vec![rejection; 5]);
    assert_eq!(create_transaction(&["a", "z"]).await, vec![WriteOutcome::Exists; 2]);
    assert!(matches!(
        create_transaction(&["a", "leased"]).await[..],
        [WriteOutcome::NeedsReview(_), WriteOutcome::NeedsReview(_)]
    ));
    assert_eq!(list_keys(&stored_keys), ["z"]);
    assert_eq!(create_transaction(&["a", "b"]).await, vec![WriteOutcome::Created; 2]);
}

#[tokio::test]
async fn treats_overload_as_retryable_and_cluster_failure_as_error() {
    let (store, _) = open_writable_store(&[]).await;
    let outcomes = create_keys(&*store, &["a", "busy"], BatchAtomicity::Independent).await.unwrap();
    assert!(matches!(outcomes[..], [WriteOutcome::Overloaded(_), WriteOutcome::Overloaded(_)]), "{outcomes:?}");
    for (key, expected) in [("full", "space exceeded"), ("anonymous", "user name is empty")] {
        let error = create_keys(&*store, &["a", key], BatchAtomicity::Independent).await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

/// Opens a store on a mock with one event per item of `event_revisions`, each in a separate watch fragment.
async fn open_store_with_log(event_revisions: Vec<u64>, compact_revision: u64) -> Arc<dyn RecordStore> {
    let last_revision = *event_revisions.last().unwrap();
    open_store(move |path, request| match path {
        "/v3/maintenance/status" => build_status(last_revision, "0"),
        "/v3/kv/range" if compact_revision > 1 => build_error(11, "etcdserver: mvcc: required revision has been compacted"),
        "/v3/kv/range" => build_response(last_revision, json!({})),
        _ => {
            let start_revision = request["create_request"]["start_revision"].as_u64().unwrap();
            let mut responses = vec![json!({ "created": true })];
            if start_revision < compact_revision {
                responses.push(json!({ "canceled": true, "compact_revision": compact_revision.to_string() }));
            }
            for (index, revision) in event_revisions.iter().enumerate().filter(|(_, revision)| **revision >= start_revision) {
                let key_value = json!({ "key": BASE64_STANDARD.encode(index.to_string()), "mod_revision": revision.to_string(), "version": "1" });
                responses.push(json!({ "events": [{ "kv": key_value }], "fragment": index + 1 < event_revisions.len() }));
            }
            (200, responses.iter().map(|response| json!({ "result": response }).to_string() + "\n").collect())
        }
    })
    .await
}

async fn read_log(store: &dyn RecordStore, start_revision: u64) -> anyhow::Result<Vec<OperationLogEntry>> {
    store.stream_log(start_revision).await?.unwrap().try_concat().await
}

fn list_positions(entries: &[OperationLogEntry]) -> Vec<u64> {
    entries.iter().map(|entry| entry.position).collect()
}

#[tokio::test]
async fn reads_each_revision_once_across_fragments_and_watches() {
    let store = open_store_with_log((2..=1100).flat_map(|revision| [revision; 2]).collect(), 0).await;
    let entries = read_log(&*store, 0).await.unwrap();
    assert_eq!(list_positions(&entries), Vec::from_iter(1..=1100));
    for entry in &entries[1..] {
        let effects = store.get_format().parse_effects(entry).unwrap();
        let is_in_transaction = |effect: &LogEntryEffect| matches!(effect, LogEntryEffect::Write { transaction_id: transaction, is_insert: true, .. } if *transaction == Some(entry.position));
        assert!(effects.len() == 2 && effects.iter().all(is_in_transaction), "revision {}", entry.position);
    }
    assert!(store.is_log_complete().await.unwrap());
}

#[tokio::test]
async fn omits_compact_revision_from_log() {
    for (compact_revision, start_revision, expected) in [(2, 0, vec![3, 4]), (3, 3, vec![4]), (4, 0, vec![])] {
        let store = open_store_with_log(vec![2, 3, 4], compact_revision).await;
        assert_eq!(list_positions(&read_log(&*store, start_revision).await.unwrap()), expected);
        assert!(!store.is_log_complete().await.unwrap());
    }
}

#[tokio::test]
async fn fails_log_read_on_missing_revision() {
    let store = open_store_with_log(vec![2, 3, 5], 0).await;
    let error = read_log(&*store, 0).await.err().unwrap();
    assert_eq!(error.to_string(), "the watch returned revision 5, expected 4");
}

async fn describe_catalog(leader_id: &'static str) -> Vec<String> {
    let store = open_store(move |path, _| match path {
        "/v3/maintenance/status" => build_status(1, leader_id),
        "/v3/kv/range" => build_error(3, "etcdserver: user name is empty"),
        "/v3/lease/leases" => build_response(1, json!({ "leases": [{ "ID": "255" }] })),
        "/v3/lease/timetolive" => build_response(1, json!({ "ID": "255", "TTL": "12", "grantedTTL": "60" })),
        "/v3/auth/user/list" => build_response(1, json!({ "users": ["app"] })),
        "/v3/auth/user/get" => build_response(1, json!({ "roles": ["writer", "reader"] })),
        _ => build_error(7, "etcdserver: permission denied"),
    });
    let objects = store.await.read_catalog_objects(&DatasetFilter::default()).await.unwrap();
    let descriptions = objects.into_iter().map(|object| match object.content {
        CatalogContent::Definition(definition) => format!("{} {} {definition}", object.kind, object.name),
        CatalogContent::NotCovered(_) => format!("{} {} not covered", object.kind, object.name),
        CatalogContent::Excluded(_) => format!("{} {} excluded", object.kind, object.name),
    });
    descriptions.collect()
}

#[tokio::test]
async fn marks_unreadable_catalog_objects_as_not_covered() {
    let auth_description = r#"auth authentication {"enabled":true}"#;
    let (lease_description, user_description) =
        (r#"lease 00000000000000ff {"granted_ttl":60}"#, r#"user app {"roles":["reader","writer"]}"#);
    assert_eq!(
        describe_catalog("1").await,
        [auth_description, lease_description, user_description, "password * not covered", "role * not covered"]
    );
    assert_eq!(
        describe_catalog("0").await,
        [auth_description, "lease * not covered", "user * not covered", "role * not covered"]
    );
}

/// Starts a member on which revision N + 2 created `keys[N]`. It adds the start of each watch to `watched_revisions`.
fn start_member_with_history(keys: &'static [&str], hash: Value, watched_revisions: Arc<Mutex<Vec<u64>>>) -> Endpoint {
    let last_revision = keys.len() as u64 + 1;
    let build_record = |(key, revision): (&&str, u64)| json!({ "key": BASE64_STANDARD.encode(key), "create_revision": revision, "mod_revision": revision, "version": 1 });
    let records: Vec<Value> = keys.iter().zip(2..).map(build_record).collect();
    start_server(move |path, request| match path {
        "/v3/maintenance/status" => build_status(last_revision, "1"),
        "/v3/maintenance/hashkv" => build_response(last_revision, hash.clone()),
        "/v3/kv/range" => {
            let start_key = decode_key(&request);
            let end_key =
                request.get("range_end").map_or(format!("{start_key}\0"), |end| decode_key(&json!({ "key": end })));
            let is_in_range = |key: String| key >= start_key && (end_key == "\0" || key < end_key);
            let matching_records: Vec<_> = records.iter().filter(|record| is_in_range(decode_key(record))).collect();
            build_response(last_revision, json!({ "count": matching_records.len(), "kvs": matching_records }))
        }
        "/v3/watch" => {
            let start_revision = request["create_request"]["start_revision"].as_u64().unwrap();
            watched_revisions.lock().unwrap().push(start_revision);
            let events: Value =
                records[start_revision as usize - 2..].iter().map(|record| json!({ "kv": record })).collect();
            (200, json!({ "result": { "events": events } }).to_string() + "\n")
        }
        _ => build_response(last_revision, json!({})),
    })
}

#[tokio::test]
async fn skips_shared_history_only_if_hashes_are_equal() {
    let build_hash = |hash: u32, compact_revision: &str| json!({ "hash": hash, "compact_revision": compact_revision });
    for (hashes, expected_revision) in [
        ([build_hash(7, "-1"), build_hash(7, "0")], 4),
        ([build_hash(7, "-1"), build_hash(8, "-1")], 2),
        ([build_hash(7, "-1"), build_hash(7, "1")], 2),
        ([json!({}), json!({})], 2),
    ] {
        let (watched_revisions, temp_directory) = (Arc::default(), create_temp_directory());
        let start_member =
            |keys, hash: &Value| start_member_with_history(keys, hash.clone(), Arc::clone(&watched_revisions));
        let loser = build_source("loser", &start_member(&["a", "b", "c", "loser"], &hashes[0]));
        let winner = build_source("winner", &start_member(&["a", "b", "c", "winner"], &hashes[1]));
        let factory = quorate::systems::find_system("etcd").unwrap().store_factory;
        let salvage_job = SalvageJob {
            store_provider: &LiveStoreProvider { factory, login: LoginConfig::default() },
            sources: [&loser, &winner],
            filter: &DatasetFilter::default(),
            base_directory: temp_directory.path(),
            now: Default::default(),
            progress: &Default::default(),
        };
        let summary = run_salvage(&salvage_job).await.unwrap();
        let differences = crate::salvage::read_differences(temp_directory.path(), &summary);
        assert_eq!(json!(differences["loser"])["restore"], true, "{hashes:?}: {summary:?}");
        assert_eq!(watched_revisions.lock().unwrap().iter().min(), Some(&expected_revision), "{hashes:?}");
    }
}

type ValidTokens = Arc<Mutex<Vec<String>>>;

/// Starts a member that accepts only `valid_tokens`. A login fails with `login_result`, or issues a token with its suffix.
fn start_member_with_auth(valid_tokens: &ValidTokens, login_result: Result<&'static str, &'static str>) -> Endpoint {
    let valid_tokens = valid_tokens.clone();
    start_server(move |path, request| match (path, login_result) {
        ("/v3/auth/authenticate", Err(message)) => build_error(14, message),
        ("/v3/auth/authenticate", Ok(suffix)) => {
            let token = format!("{:x}{suffix}", fastrand::u64(..));
            valid_tokens.lock().unwrap().push(token.clone());
            build_response(1, json!({ "token": token }))
        }
        _ if valid_tokens.lock().unwrap().iter().any(|token| request["token"] == *token) => build_status(1, "1"),
        _ => (401, json!({ "code": 16, "message": "etcdserver: invalid auth token" }).to_string()),
    })
}

async fn authenticate_user(endpoints: &[Endpoint]) -> LoginConfig {
    let credentials = Some(Credentials { user: "root".into(), password: Some("secret".into()) });
    let login = LoginConfig { credentials, ..LoginConfig::default() };
    let targets = ParsedTargets { endpoints: endpoints.to_vec(), login, ..ParsedTargets::default() };
    quorate::systems::find_system("etcd").unwrap().target_resolver.resolve_targets(targets).await.unwrap().login
}

async fn can_read_status(endpoint: &Endpoint, login: &LoginConfig) -> bool {
    let store = open_store_with_login(endpoint, login).await;
    store.read_position(&StoreDataset::default(), &Default::default()).await.is_ok()
}

#[tokio::test]
async fn uses_token_of_each_side_and_replaces_invalid_token() {
    let tokens_by_side: [ValidTokens; 2] = Default::default();
    let endpoints = tokens_by_side.each_ref().map(|valid_tokens| start_member_with_auth(valid_tokens, Ok(".9")));
    let login = authenticate_user(&endpoints).await;
    for (endpoint, valid_tokens) in endpoints.iter().zip(&tokens_by_side).cycle().take(4) {
        assert!(can_read_status(endpoint, &login).await && can_read_status(endpoint, &login).await);
        assert_eq!(valid_tokens.lock().unwrap().drain(..).count(), 1);
    }
}

#[tokio::test]
async fn reads_learner_with_token_of_its_own_side() {
    let tokens_by_side: [ValidTokens; 2] = Default::default();
    let endpoints = tokens_by_side.each_ref().map(|valid_tokens| start_member_with_auth(valid_tokens, Ok(".9")));
    let login = authenticate_user(&endpoints).await;
    for valid_tokens in &tokens_by_side {
        let learner = start_member_with_auth(valid_tokens, Err("etcdserver: rpc not supported for learner"));
        assert!(can_read_status(&learner, &login).await);
    }
}

#[tokio::test]
async fn sends_only_signed_token_of_another_member_to_leaderless_member() {
    for (token_suffix, is_signed) in [(".payload.signature", true), (".9", false)] {
        let valid_tokens = ValidTokens::default();
        let login = authenticate_user(&[start_member_with_auth(&valid_tokens, Ok(token_suffix))]).await;
        let leaderless_member = start_member_with_auth(&valid_tokens, Err("etcdserver: no leader"));
        assert_eq!(can_read_status(&leaderless_member, &login).await, is_signed);
    }
}
