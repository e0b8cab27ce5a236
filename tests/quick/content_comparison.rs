//! Tests that a content comparison that fails or times out at any step reports unchecked, never equal.

use crate::{
    mock::{MockNode, create_hosts, start_three_nodes},
    support::{create_temp_directory, run_quorate},
};
use anyhow::{Result, ensure};
use async_trait::async_trait;
use futures_util::future::BoxFuture;
use quorate::{
    app::poller::Poller,
    model::{
        address::Address,
        records::{ClusterIdentity, ContentComparison, DatasetFilter, RecordSource, ReplicaSelection},
        request::{RequestOutcome, TransportRequest, UtcTime},
    },
    salvage::{
        BatchAtomicity, DatasetCatalog, DatasetShard, ListingBuilder, ListingEntry, RawRecord, RecordFormat, RecordKey,
        RecordStore, RecordWriter, ShardPosition, StoreDataset, StoreProvider, WriteOutcome, compare_content,
    },
    transport::{LiveTransport, Transport},
};
use serde_json::{json, value::RawValue};
use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum StoreFault {
    /// The store call with this index, counted over all nodes, returns an error.
    TimeoutAtCall(usize),
    ShortFetch,
    /// The second node never applies the first node's writes.
    Lag,
    NoReplicaOnSecondNode,
    NoReplicaOnAnyNode,
}

/// A node with one record. The second node's value differs if `is_diverged` is set.
#[derive(Clone)]
struct FaultyStore {
    is_diverged: bool,
    is_second_node: bool,
    fault: Option<StoreFault>,
    call_count: Arc<AtomicUsize>,
}

impl FaultyStore {
    fn begin_call(&self) -> Result<()> {
        let call_index = self.call_count.fetch_add(1, Ordering::SeqCst);
        ensure!(self.fault != Some(StoreFault::TimeoutAtCall(call_index)), "the request timed out");
        Ok(())
    }

    fn get_value(&self) -> u64 {
        u64::from(self.is_diverged && self.is_second_node)
    }
}

#[async_trait]
impl StoreProvider for FaultyStore {
    async fn open_store(&self, source: &RecordSource) -> Result<Arc<dyn RecordStore>> {
        self.begin_call()?;
        Ok(Arc::new(Self { is_second_node: source.name == "b", ..self.clone() }))
    }
}

#[async_trait]
impl RecordWriter for FaultyStore {
    async fn read_identity(&self) -> Result<ClusterIdentity> {
        Ok(ClusterIdentity::default())
    }

    async fn create_records(&self, _: &[(&StoreDataset, &RawValue)], _: BatchAtomicity) -> Result<Vec<WriteOutcome>> {
        unreachable!("a comparison must not write")
    }
}

#[async_trait]
impl RecordStore for FaultyStore {
    async fn read_catalog(&self, _: &DatasetFilter) -> Result<DatasetCatalog> {
        self.begin_call()?;
        let has_no_replica = self.fault == Some(StoreFault::NoReplicaOnAnyNode)
            || self.fault == Some(StoreFault::NoReplicaOnSecondNode) && self.is_second_node;
        let shard = DatasetShard { change_token: (!has_no_replica).then(String::new), ..DatasetShard::default() };
        let dataset = StoreDataset { name: "orders".into(), shards: vec![shard], ..StoreDataset::default() };
        let is_fully_replicated = self.fault != Some(StoreFault::NoReplicaOnAnyNode);
        Ok(DatasetCatalog { datasets: vec![dataset], is_fully_replicated, ..DatasetCatalog::default() })
    }

    async fn read_catalog_objects(&self, _: &DatasetFilter) -> Result<Vec<quorate::salvage::CatalogObject>> {
        unreachable!("a comparison must not read catalog objects")
    }

    async fn list_records(&self, _: &StoreDataset, _: &DatasetShard, listing: &mut ListingBuilder) -> Result<()> {
        self.begin_call()?;
        listing.add_entry(b"key", ListingEntry { digest: self.get_value(), ..ListingEntry::default() })
    }

    async fn fetch_records(&self, _: &StoreDataset, keys: &[RecordKey]) -> Result<Vec<Option<RawRecord>>> {
        self.begin_call()?;
        let result_count = if self.fault == Some(StoreFault::ShortFetch) { 0 } else { keys.len() };
        Ok(vec![Some(RawValue::from_string(self.get_value().to_string())?); result_count])
    }

    async fn read_position(&self, _: &StoreDataset, _: &DatasetShard) -> Result<ShardPosition> {
        self.begin_call()?;
        Ok(ShardPosition {
            newest_position: u64::from(self.fault == Some(StoreFault::Lag)),
            ..ShardPosition::default()
        })
    }

    fn get_format(&self) -> &'static dyn RecordFormat {
        &TextFormat
    }
}

struct NoDelayTransport;

impl Transport for NoDelayTransport {
    fn send_request(&self, _: TransportRequest, _: Duration) -> BoxFuture<'static, RequestOutcome> {
        unreachable!("a comparison must use its stores, not the transport")
    }

    fn get_current_time(&self) -> UtcTime {
        UtcTime::default()
    }

    fn sleep_for(&self, _: Duration) -> BoxFuture<'static, ()> {
        Box::pin(async {})
    }
}

struct TextFormat;

impl RecordFormat for TextFormat {
    fn get_import_spec(&self) -> (&'static str, &'static str) {
        ("json", "")
    }

    fn extract_key(&self, _: &RawValue) -> Result<RecordKey> {
        Ok(b"key".into())
    }

    fn format_key(&self, key: &[u8]) -> String {
        String::from_utf8_lossy(key).into()
    }

    fn is_content_equal(&self, a: &RawValue, b: &RawValue) -> bool {
        a.get() == b.get()
    }

    fn format_import_record(&self, _: &StoreDataset, _: &RawValue, _: bool) -> Option<String> {
        None
    }
}

/// Compares three nodes. Returns the result and the number of store calls.
async fn compare_replicas(is_diverged: bool, fault: Option<StoreFault>) -> (ContentComparison, usize) {
    let sources = ["a", "b", "c"].map(|name| {
        let endpoint = json!({ "scheme": "http", "address": format!("{name}:1") });
        json!({ "entry": endpoint, "name": name, "nodes": [], "ids": [], "is_cluster": false })
    });
    let replicas: ReplicaSelection = serde_json::from_value(json!({ "inside": sources, "outside": [] })).unwrap();
    let stores = FaultyStore { is_diverged, is_second_node: false, fault, call_count: Arc::default() };
    let work_directory = create_temp_directory();
    let comparison =
        compare_content(&stores, &NoDelayTransport, &replicas, work_directory.path(), &Arc::default()).await;
    (comparison, stores.call_count.load(Ordering::SeqCst))
}

#[tokio::test]
async fn reports_unchecked_on_timeout_at_any_store_call() {
    for is_diverged in [false, true] {
        let (comparison, call_count) = compare_replicas(is_diverged, None).await;
        assert_eq!(
            (comparison.is_equality_proven(), comparison.mismatches.len()),
            (!is_diverged, usize::from(is_diverged))
        );
        for call_index in 0..call_count {
            let (comparison, _) = compare_replicas(is_diverged, Some(StoreFault::TimeoutAtCall(call_index))).await;
            assert!(!comparison.is_equality_proven(), "call {call_index}: {comparison:?}");
            assert!(comparison.unchecked_reasons.concat().contains("timed out"), "call {call_index}: {comparison:?}");
        }
    }
}

#[tokio::test]
async fn reports_unchecked_on_partial_response_or_lagging_replica() {
    for (fault, expected_reason) in [
        (StoreFault::ShortFetch, "returned 0 results for 1 keys"),
        (StoreFault::Lag, "waiting for b to catch up with a"),
        (StoreFault::NoReplicaOnSecondNode, "b reports no replica"),
        (StoreFault::NoReplicaOnAnyNode, "no node reports a replica"),
    ] {
        let (comparison, _) = compare_replicas(true, Some(fault)).await;
        assert!(!comparison.is_equality_proven() && comparison.equal_count == 0, "{fault:?}: {comparison:?}");
        assert!(comparison.format_summary().contains(expected_reason), "{fault:?}: {comparison:?}");
    }
}

#[test]
fn ignores_equal_counts_when_deep_comparison_fails() {
    let ports = start_three_nodes("8.19.3", |_, _| ());
    assert_eq!(run_quorate(&["diagnose", "--json", &ports[0].get_url()]).parse_json()["data"]["equal"], 1);
    // The mock nodes implement no search.
    let diagnosis = run_quorate(&["diagnose", "--deep", "--json", &ports[0].get_url()]).parse_json();
    let data_summary = &diagnosis["data"];
    assert_eq!(
        [&data_summary["equal"], &data_summary["unchecked"], &data_summary["by_content"]],
        [&json!(0), &json!(1), &json!(false)]
    );
    assert!(diagnosis["unchecked"].to_string().contains("could not be compared"), "{diagnosis}");
}

#[tokio::test]
async fn reports_unresponsive_member_as_unchecked_with_earlier_mismatch() {
    let (ports, [a, b, c]) = create_hosts(["a", "b", "c"]);
    MockNode::new("8.19.3", &a, &[&a, &b, &c]).serve_on_port(&ports[0]);
    MockNode::new("8.19.3", &b, &[&a, &b, &c]).serve_on_port(&ports[1]);
    ports[2].serve_bytes(|_| Vec::new());
    let targets = quorate::app::target::parse_targets(&ports.each_ref().map(|port| port.get_url())).unwrap().endpoints;
    let addresses: Vec<Address> = targets.iter().map(|target| target.address.clone()).collect();
    let (transport, timeout) = (Arc::new(LiveTransport::new(Default::default())), Duration::from_secs(20));
    let mut poller =
        Poller::new(transport, quorate::systems::list_adapters()[0], &targets, &Default::default(), timeout);

    let replicas = ReplicaSelection::from_diagnosis(&poller.poll_cluster().await.diagnosis).unwrap();
    let stores = FaultyStore { is_diverged: false, is_second_node: false, fault: None, call_count: Arc::default() };
    let work_directory = create_temp_directory();
    let comparison =
        compare_content(&stores, &NoDelayTransport, &replicas, work_directory.path(), &Arc::default()).await;
    assert!(
        !comparison.is_equality_proven() && comparison.format_summary().contains("its state could not be read"),
        "{comparison:?}"
    );

    let mismatches = vec![("orders".into(), vec![addresses[..2].to_vec(), addresses[2..].to_vec()])];
    poller.set_content_comparison(Some(ContentComparison {
        nodes: addresses,
        mismatches,
        ..ContentComparison::default()
    }));
    let diagnosis = poller.poll_cluster().await.diagnosis;
    assert!(!diagnosis.data_check.is_every_replica_equal());
    assert!(
        diagnosis.unchecked_reasons.concat().contains("the replicas of orders differed"),
        "{:?}",
        diagnosis.unchecked_reasons
    );
}
