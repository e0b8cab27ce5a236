//! Restores documents with create-only bulk requests into a concrete index, bypassing ingest pipelines.

use super::{
    capabilities::EsCapability,
    client::{encode_component, format_error, is_transient_status},
    documents::{find_review_reason, parse_document},
    metadata::NO_PIPELINE,
    replies::{EsClusterMetadata, get_known_uuid},
    store::EsStore,
};
use crate::{
    model::{records::ClusterIdentity, request::HttpMethod},
    salvage::{BatchAtomicity, DatasetState, RecordWriter, StoreDataset, WriteLimits, WriteOutcome},
    util::text::{format_list, truncate_line},
};
use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

/// JSON pointer into `StoreDataset::definition`.
const FINAL_PIPELINE_POINTER: &str = "/settings/index/final_pipeline";

#[derive(Deserialize)]
struct EsBulkResponse {
    items: Vec<EsBulkItem>,
}

#[derive(Deserialize)]
struct EsBulkItem {
    create: EsCreateResult,
}

#[derive(Deserialize)]
struct EsCreateResult {
    status: u16,
    #[serde(default)]
    error: Value,
}

impl EsCreateResult {
    fn into_outcome(self) -> WriteOutcome {
        match self.status {
            201 => WriteOutcome::Created,
            409 => WriteOutcome::Exists,
            status if is_transient_status(status) => WriteOutcome::Overloaded(format_error(status, &self.error)),
            status => WriteOutcome::Rejected(format_error(status, &self.error)),
        }
    }
}

impl EsStore {
    /// `offsets` has the start of each record in `body`, and then the end of the last.
    async fn send_bulk_request(&self, index_name: &str, body: &str, offsets: &[usize]) -> Result<Vec<WriteOutcome>> {
        let &[start_offset, .., end_offset] = offsets else { return Ok(Vec::new()) };
        let record_count = offsets.len() - 1;
        let mut path = format!(
            "/{}/_bulk?timeout=30s&filter_path=items.*.status,items.*.error.reason",
            encode_component(index_name)
        );
        // Bypass the default pipeline, which has already processed these documents.
        if self.client.has_capability(EsCapability::DefaultPipeline).await? {
            path += &format!("&pipeline={NO_PIPELINE}");
        }
        let response =
            self.client.send_request_once(HttpMethod::Post, &path, Some(body[start_offset..end_offset].into())).await?;
        match response.status {
            status if is_transient_status(status) => {
                Ok(vec![WriteOutcome::Overloaded(response.format_error()); record_count])
            }
            400 | 413 if record_count == 1 => Ok(vec![WriteOutcome::Rejected(response.format_error())]),
            // One invalid or oversized record fails the whole request, before any write.
            400 | 413 => {
                let middle_index = record_count / 2;
                let mut outcomes =
                    Box::pin(self.send_bulk_request(index_name, body, &offsets[..=middle_index])).await?;
                outcomes.extend(Box::pin(self.send_bulk_request(index_name, body, &offsets[middle_index..])).await?);
                Ok(outcomes)
            }
            _ => {
                let EsBulkResponse { items } = response.parse_body()?;
                ensure!(
                    items.len() == record_count,
                    "the bulk response has {} items for {record_count} records",
                    items.len()
                );
                Ok(items.into_iter().map(|item| item.create.into_outcome()).collect())
            }
        }
    }
}

#[async_trait]
impl RecordWriter for EsStore {
    async fn read_identity(&self) -> Result<ClusterIdentity> {
        let metadata: EsClusterMetadata = self.client.read_metadata("", "metadata.cluster_uuid").await?;
        let cluster_uuid = get_known_uuid(&metadata.cluster_uuid).context("the node reports no cluster UUID")?;
        Ok(ClusterIdentity { ids: vec![cluster_uuid.clone()], position: 0 })
    }

    async fn check_dataset(&self, dataset: &StoreDataset) -> Result<DatasetState> {
        let indices = self.client.resolve_indices(&dataset.name).await?;
        let display_name = truncate_line(&dataset.name, 100);
        let Some(index) = indices.get(&dataset.name).filter(|_| indices.len() == 1) else {
            if indices.is_empty() {
                return Ok(DatasetState::Missing);
            }
            let index_names = format_list(indices.keys().map(|index_name| truncate_line(index_name, 100)));
            return Ok(DatasetState::NeedsReview(format!(
                "{display_name} is an alias or a data stream on the target, for {index_names}"
            )));
        };
        Ok(if let Some(pipeline) = index.get_final_pipeline() {
            let pipeline = truncate_line(pipeline, 100);
            DatasetState::NeedsReview(format!(
                "{display_name} has the final pipeline {pipeline}, which would process it again"
            ))
        } else if let Some(reason) = index.find_incomplete_source_reason(self.client.get_version().await?) {
            DatasetState::NeedsReview(format!("on the target, {reason}"))
        } else {
            DatasetState::Writable
        })
    }

    async fn create_dataset(&self, dataset: &StoreDataset) -> Result<WriteOutcome> {
        let Some(settings) = dataset.definition.get("settings") else {
            return Ok(WriteOutcome::NeedsReview("the salvage has no definition of its index".into()));
        };
        // Aliases are not created: they change what the application reads, so the operator must decide.
        let mut request = json!({ "settings": settings });
        if let Some(mappings) = dataset.definition.get("mappings").filter(|mappings| mappings.is_object()) {
            request["mappings"] = mappings.clone();
        }
        // A bulk request cannot bypass a final pipeline, so disable it until `finish_dataset` restores it.
        if let Some(pipeline) = request.pointer_mut(FINAL_PIPELINE_POINTER) {
            *pipeline = NO_PIPELINE.into();
        }
        let path = format!("/{}", encode_component(&dataset.name));
        let response = self.client.send_request(HttpMethod::Put, &path, Some(&request)).await?;
        // Check again: an index template can add a pipeline or `_source` filter, or another client can use the name.
        Ok(match (self.check_dataset(dataset).await?, response.status) {
            (DatasetState::NeedsReview(reason), _) => WriteOutcome::NeedsReview(reason),
            (DatasetState::Writable, 200) => WriteOutcome::Created,
            (DatasetState::Writable, _) => WriteOutcome::Exists,
            (DatasetState::Missing, 400 | 403) => WriteOutcome::Rejected(response.format_error()),
            (DatasetState::Missing, _) => {
                bail!("index {} does not exist after its creation: {}", dataset.name, response.format_error())
            }
        })
    }

    async fn finish_dataset(&self, dataset: &StoreDataset, is_created_by_restore: bool) -> Result<()> {
        let index = self.client.resolve_indices(&dataset.name).await?.remove(&dataset.name);
        let Some(index) = index.filter(|index| !index.is_closed()) else { return Ok(()) };
        let path = format!("/{}", encode_component(&dataset.name));
        // A value other than `NO_PIPELINE` was set by an earlier run or by the user, and is kept.
        if is_created_by_restore
            && index.get_setting("final_pipeline") == Some(NO_PIPELINE)
            && let Some(pipeline) = dataset.definition.pointer(FINAL_PIPELINE_POINTER)
        {
            let request = json!({ "index.final_pipeline": pipeline });
            let response =
                self.client.send_request(HttpMethod::Put, &format!("{path}/_settings"), Some(&request)).await?;
            response.into_body().with_context(|| format!("cannot set {request} on {}", dataset.name))?;
        }
        // An asynchronous translog acknowledges a write before it is on disk.
        if index.get_setting("translog.durability").is_some_and(|durability| durability.eq_ignore_ascii_case("async")) {
            let response = self.client.send_request(HttpMethod::Post, &format!("{path}/_flush"), None).await?;
            response.into_body().with_context(|| format!("cannot flush {}", dataset.name))?;
        }
        // The refresh only makes the documents searchable, so an error status does not fail the restore.
        self.client.send_request_once(HttpMethod::Post, &format!("{path}/_refresh"), None).await?;
        Ok(())
    }

    async fn create_records(
        &self,
        records: &[(&StoreDataset, &RawValue)],
        atomicity: BatchAtomicity,
    ) -> Result<Vec<WriteOutcome>> {
        let Some(&(dataset, _)) = records.first() else { return Ok(Vec::new()) };
        if atomicity == BatchAtomicity::Atomic && records.len() > 1 {
            return Ok(vec![WriteOutcome::NeedsReview("the server has no transactions".into()); records.len()]);
        }
        let mut body = Vec::with_capacity(records.iter().map(|(_, record)| record.get().len()).sum());
        let (mut offsets, mut review_reasons) = (vec![0], Vec::with_capacity(records.len()));
        let is_typeless = self.client.has_capability(EsCapability::TypelessApi).await?;
        for (_, record) in records {
            let mut document = parse_document(record)?;
            document.normalize_mapping_type(is_typeless);
            let review_reason = find_review_reason(dataset, &document);
            if review_reason.is_none() {
                document.append_create_lines(&mut body)?;
                body.push(b'\n');
                offsets.push(body.len());
            }
            review_reasons.push(review_reason);
        }
        let mut outcomes =
            self.send_bulk_request(&dataset.name, &String::from_utf8(body)?, &offsets).await?.into_iter();
        let get_outcome = |review_reason: Option<&str>| match review_reason {
            Some(reason) => Some(WriteOutcome::NeedsReview(reason.into())),
            None => outcomes.next(),
        };
        Ok(review_reasons.into_iter().filter_map(get_outcome).collect())
    }

    fn get_write_limits(&self) -> WriteLimits {
        WriteLimits { max_batch_records: 5000, max_batch_bytes: 4 << 20, concurrency: 3 }
    }
}
