//! Searches on one replica of one shard.

use super::{
    capabilities::EsCapability,
    client::{EsRestClient, encode_component, format_reason},
    documents::EsDocument,
    metadata::{EsIndexMetadata, NO_PIPELINE},
    shard_stats::EsReplica,
};
use crate::{model::request::HttpMethod, salvage::ListingBuilder};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;

/// Target page size in compressed on-disk bytes. The response is several times larger.
const PAGE_BYTES: u64 = 2 << 20;
const MAX_PAGE_SIZE: u64 = 10_000;

#[derive(Clone, Copy)]
pub struct ShardSearch<'a> {
    pub client: &'a EsRestClient,
    pub index_name: &'a str,
    pub index_metadata: &'a EsIndexMetadata,
    pub shard_number: u32,
    pub replica: &'a EsReplica,
}

#[derive(Deserialize)]
struct EsSearchResponse<H> {
    #[serde(rename = "_scroll_id")]
    scroll_id: Option<String>,
    timed_out: bool,
    #[serde(rename = "_shards")]
    shards: EsShardResults,
    hits: EsHits<H>,
    #[serde(default)]
    aggregations: BTreeMap<String, EsNestedCount>,
}

#[derive(Deserialize)]
struct EsShardResults {
    total: u32,
    successful: u32,
    #[serde(default)]
    failures: Value,
}

#[derive(Deserialize)]
struct EsHits<H> {
    total: Value,
    hits: Vec<H>,
}

#[derive(Deserialize)]
struct EsNestedCount {
    doc_count: u64,
}

#[derive(Deserialize)]
struct EsSortedHit {
    sort: [i64; 1],
}

/// The document counts and highest sequence number that are visible to a search on one replica.
pub struct EsSearchableState {
    pub document_count: u64,
    pub nested_count: u64,
    pub max_seq_no: Option<i64>,
}

impl<H> EsSearchResponse<H> {
    /// Returns the total hit count, or an error unless the search completed on exactly one shard.
    fn get_hit_count(&self) -> Result<u64> {
        let EsShardResults { total, successful, failures } = &self.shards;
        ensure!(!self.timed_out, "the search timed out");
        ensure!(
            (*total, *successful) == (1, 1),
            "the search succeeded on {successful} of {total} shards, expected 1: {}",
            format_reason(&failures[0]["reason"])
        );
        let total = &self.hits.total;
        total["value"].as_u64().or(total.as_u64()).context("the search response has no total")
    }
}

impl ShardSearch<'_> {
    async fn send_search(&self, parameters: &str, query: &Value) -> Result<Vec<u8>> {
        ensure!(!self.index_metadata.is_closed(), "the index is closed");
        let separator = if self.client.has_capability(EsCapability::PipeInPreference).await? { "%7C" } else { "%3B" };
        let mut path = format!(
            "/{}/_search?{parameters}&preference=_shards:{}{separator}_only_nodes:{}",
            encode_component(self.index_name),
            self.shard_number,
            encode_component(&self.replica.node_id.0)
        );
        // By default, a search skips a frozen index.
        if self.index_metadata.is_frozen() || self.index_metadata.get_setting("search.throttled") == Some("true") {
            path += "&ignore_throttled=false";
        }
        // A default search pipeline can filter the hits or rewrite their `_source`.
        if self.index_metadata.get_setting("search.default_pipeline").is_some() {
            path += &format!("&search_pipeline={NO_PIPELINE}");
        }
        self.client.send_request(HttpMethod::Post, &path, Some(query)).await?.into_body()
    }

    pub async fn read_searchable_state(&self) -> Result<EsSearchableState> {
        let index_metadata = self.client.read_index(self.index_name).await?;
        let nested_fields = index_metadata.list_fields().filter(|field| field.get_type() == "nested");
        let aggregations: Map<String, Value> = nested_fields
            .enumerate()
            .map(|(field_index, field)| (field_index.to_string(), json!({ "nested": { "path": field.path } })))
            .collect();
        let mut query = json!({ "size": 0, "aggs": aggregations });
        if self.replica.stats.seq_no.is_some() {
            query = json!({
                "size": 1, "aggs": aggregations, "_source": false, "track_total_hits": true,
                "sort": [{ "_seq_no": "desc" }],
            });
        }
        let body = self.send_search("request_cache=false", &query).await?;
        let response: EsSearchResponse<EsSortedHit> = serde_json::from_slice(&body)?;
        Ok(EsSearchableState {
            document_count: response.get_hit_count()?,
            nested_count: response
                .aggregations
                .values()
                .map(|nested_aggregation| nested_aggregation.doc_count)
                .fold(0, u64::saturating_add),
            max_seq_no: response.hits.hits.first().map(|hit| hit.sort[0]),
        })
    }

    /// Calls `visit_document` for every searchable document of the replica.
    pub async fn scroll_documents(
        &self,
        listing: &mut ListingBuilder,
        visit_document: impl FnMut(&EsDocument, &mut ListingBuilder) -> Result<()> + Send,
    ) -> Result<()> {
        let shard = self.replica.stats.build_shard(self.shard_number);
        let max_result_window =
            self.index_metadata.get_setting("max_result_window").and_then(|limit| limit.parse().ok());
        let page_size = (PAGE_BYTES.saturating_mul(shard.record_count.max(1)) / shard.byte_count.max(1))
            .clamp(10, MAX_PAGE_SIZE)
            .min(max_result_window.unwrap_or(MAX_PAGE_SIZE));
        let mut query = json!({ "size": listing.get_page_size(page_size as usize), "sort": ["_doc"], "version": true });
        if self.client.has_capability(EsCapability::SeqNoInHits).await? {
            query["seq_no_primary_term"] = true.into();
        }
        let (first_page, mut scroll_id) = (self.send_search("scroll=5m", &query).await?, None);
        let scroll_result = self.read_pages(first_page, &mut scroll_id, listing, visit_document).await;
        if let Some(scroll_id) = scroll_id {
            // A failure is ignored, because the scroll context expires after 5 minutes.
            let body = json!({ "scroll_id": [scroll_id] }).to_string();
            let _ = self.client.send_request_once(HttpMethod::Delete, "/_search/scroll", Some(body)).await;
        }
        // For a protected index, the security plugin returns no hits and no error.
        if scroll_result? == 0 && shard.record_count > 0 {
            let replicas = self.client.read_replicas().await?;
            let replica = replicas.get(&(self.index_name.into(), self.shard_number));
            ensure!(
                replica.is_some_and(|replica| replica.stats.get_document_count() == Some(0)),
                "a search returns none of its {} documents; check the user's access to the index",
                shard.record_count
            );
        }
        Ok(())
    }

    /// Returns the number of documents.
    async fn read_pages(
        &self,
        mut body: Vec<u8>,
        scroll_id: &mut Option<String>,
        listing: &mut ListingBuilder,
        mut visit_document: impl FnMut(&EsDocument, &mut ListingBuilder) -> Result<()> + Send,
    ) -> Result<u64> {
        let mut read_document_count = 0;
        loop {
            let page: EsSearchResponse<EsDocument> = serde_json::from_slice(&body)?;
            scroll_id.clone_from(&page.scroll_id);
            let hit_count = page.get_hit_count()?;
            read_document_count += page.hits.hits.len() as u64;
            ensure!(
                read_document_count == hit_count || read_document_count < hit_count && !page.hits.hits.is_empty(),
                "the scroll ended after {read_document_count} of {hit_count} documents"
            );
            let next_page_future = async {
                if read_document_count == hit_count {
                    return Ok(None);
                }
                let request = json!({ "scroll": "5m", "scroll_id": page.scroll_id });
                let response = self.client.send_request(HttpMethod::Post, "/_search/scroll", Some(&request));
                response.await?.into_body().map(Some)
            };
            let visit_future = async {
                // Yield so that the next request is sent first, and the server prepares its page concurrently.
                tokio::task::yield_now().await;
                page.hits.hits.iter().try_for_each(|document| visit_document(document, listing))
            };
            let (next_page, ()) = tokio::try_join!(next_page_future, visit_future)?;
            listing.throttle_reads().await;
            let Some(next_page) = next_page else { return Ok(read_document_count) };
            body = next_page;
        }
    }
}
