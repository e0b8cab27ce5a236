//! Creates znodes on the winner, and identifies its ensemble.

use super::{
    catalog::list_system_znodes,
    client::{ROOT_PATH, is_access_denied, is_in_subtree, split_path},
    session::ZkSession,
    store::ZkStore,
    wire::{ZkCreateOperation, ZkErrorCode, ZkReply, ZkRequest},
    znodes::parse_znode,
};
use crate::{
    model::records::ClusterIdentity,
    salvage::{BatchAtomicity, RecordWriter, StoreDataset, WriteLimits, WriteOutcome},
};
use anyhow::{Context, Result};
use async_trait::async_trait;
use itertools::Itertools;
use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_64;

/// The default `jute.maxbuffer`. A server closes the connection if a request exceeds its configured value.
const DEFAULT_MAX_REQUEST_BYTES: usize = 0xf_ffff;
const MAX_MULTI_BYTES: usize = 128 << 10;
const MAX_MULTI_OPERATIONS: usize = 500;
const IDENTITY_ZNODE_COUNT: usize = 16;

#[async_trait]
impl RecordWriter for ZkStore {
    /// ZooKeeper has no cluster id, so the ids are digests of the oldest top-level znodes' paths, `czxid` and `ctime`.
    async fn read_identity(&self) -> Result<ClusterIdentity> {
        let session = &self.client.session;
        // A follower catches up on a `sync`. A read-only server refuses it, and has no leader to lag behind.
        session.send_request(ZkRequest::build_sync_request()).await?;
        let position = session.send_request(ZkRequest::build_exists_request(ROOT_PATH)).await?.zxid;
        let paths = match self.client.list_children(&[ROOT_PATH]).await {
            Err(error) if is_access_denied(&error) => Vec::new(),
            paths => paths?,
        };
        let replies =
            session.send_requests(paths.iter().map(|path| ZkRequest::build_exists_request(path)).collect()).await?;
        let mut identity_znodes = Vec::new();
        for (path, reply) in paths.iter().zip(replies) {
            match reply.get_body() {
                Ok(mut body) => identity_znodes.push((body.read_stat()?, path)),
                Err(ZkErrorCode::NO_NODE | ZkErrorCode::NO_AUTH) => {}
                Err(code) => return Err(code).context(path.clone()),
            }
        }
        let ids = identity_znodes
            .into_iter()
            .filter(|(stat, _)| stat.ephemeral_owner == 0)
            .k_smallest_by_key(IDENTITY_ZNODE_COUNT, |(stat, path)| (stat.czxid, *path))
            .map(|(stat, path)| xxh3_64(format!("{path} {} {}", stat.czxid, stat.ctime).as_bytes()))
            .map(|digest| format!("{digest:016x}"));
        Ok(ClusterIdentity { ids: ids.collect(), position })
    }

    /// `records` are in order of creation, so a parent precedes its children.
    async fn create_records(
        &self,
        records: &[(&StoreDataset, &RawValue)],
        atomicity: BatchAtomicity,
    ) -> Result<Vec<WriteOutcome>> {
        let operations: Vec<ZkCreateOperation> =
            records.iter().map(|(_, record)| parse_znode(record)?.into_create_operation()).try_collect()?;
        match atomicity {
            _ if operations.is_empty() => Ok(Vec::new()),
            BatchAtomicity::Atomic => Ok(vec![self.create_znodes_atomically(&operations).await?; operations.len()]),
            BatchAtomicity::Independent => self.create_znodes_independently(&operations).await,
        }
    }

    fn get_write_limits(&self) -> WriteLimits {
        WriteLimits { max_batch_records: 5000, max_batch_bytes: 4 << 20, concurrency: 1 }
    }
}

impl ZkStore {
    async fn create_znodes_atomically(&self, operations: &[ZkCreateOperation]) -> Result<WriteOutcome> {
        // Sorting by path puts a parent before its children.
        let sorted_operations = operations.iter().sorted_by_key(|operation| &operation.path).collect_vec();
        let request = ZkRequest::build_multi_create_request(sorted_operations.iter().copied());
        let reply = match self.send_write(request, &sorted_operations[0].path).await? {
            Ok(reply) => reply,
            Err(outcome) => return Ok(outcome),
        };
        match reply.find_multi_failure()? {
            None => Ok(WriteOutcome::Created),
            Some((index, code)) => classify_error(
                code,
                &sorted_operations.get(index).context("a `multi` reply has too many results")?.path,
            ),
        }
    }

    async fn create_znodes_independently(&self, operations: &[ZkCreateOperation]) -> Result<Vec<WriteOutcome>> {
        let hard_quota_paths = self.hard_quota_paths.get_or_try_init(|| self.list_hard_quota_paths()).await?;
        // The server checks a quota against committed writes only, so a batch could exceed it.
        let should_send_individually = |operation: &ZkCreateOperation| {
            operation.get_encoded_size() > DEFAULT_MAX_REQUEST_BYTES
                || hard_quota_paths.iter().any(|root| is_in_subtree(&operation.path, root))
        };
        let mut outcomes = Vec::with_capacity(operations.len());
        for operation_group in operations.chunk_by(|previous_operation, next_operation| {
            !should_send_individually(previous_operation) && !should_send_individually(next_operation)
        }) {
            match operation_group {
                [operation] => {
                    let reply = self.send_write(ZkRequest::build_create_request(operation), &operation.path).await?;
                    outcomes.push(reply.map_or_else(Ok, |reply| classify_reply(&reply, &operation.path))?);
                }
                _ => outcomes.extend(self.create_znodes_in_batches(operation_group).await?),
            }
        }
        // A missing parent may be a throttled create that will be retried, so retry the later children too.
        if let Some(index) = outcomes.iter().position(|outcome| matches!(outcome, WriteOutcome::Overloaded(_))) {
            let overloaded_outcome = outcomes[index].clone();
            let review_outcomes =
                outcomes[index..].iter_mut().filter(|outcome| matches!(outcome, WriteOutcome::NeedsReview(_)));
            review_outcomes.for_each(|outcome| *outcome = overloaded_outcome.clone());
        }
        Ok(outcomes)
    }

    async fn list_hard_quota_paths(&self) -> Result<Vec<String>> {
        match list_system_znodes(&self.client).await {
            Ok(znodes) => Ok(znodes.iter().filter_map(|znode| Some(znode.get_hard_quota_path()?.into())).collect()),
            Err(error) if is_access_denied(&error) => Ok(vec![ROOT_PATH.into()]),
            Err(error) => Err(error),
        }
    }

    /// A `multi` that fails writes nothing, so its operations are then sent one by one, in their order.
    async fn create_znodes_in_batches(&self, operations: &[ZkCreateOperation]) -> Result<Vec<WriteOutcome>> {
        let (session, batches) = (&self.client.session, split_into_batches(operations));
        let requests = batches.iter().map(|batch| match batch {
            [operation] => ZkRequest::build_create_request(operation),
            _ => ZkRequest::build_multi_create_request(*batch),
        });
        let replies = session.send_requests(requests.collect()).await?;
        let mut outcomes = Vec::with_capacity(operations.len());
        for (batch, reply) in batches.into_iter().zip(replies) {
            let is_created =
                if batch.len() == 1 { reply.get_body().is_ok() } else { reply.find_multi_failure()?.is_none() };
            if is_created {
                outcomes.extend(batch.iter().map(|_| WriteOutcome::Created));
                continue;
            }
            let replies = session.send_requests(batch.iter().map(ZkRequest::build_create_request).collect()).await?;
            for (operation, reply) in batch.iter().zip(replies) {
                outcomes.push(classify_reply(&reply, &operation.path)?);
            }
        }
        Ok(outcomes)
    }

    /// Sends a request that creates `path`. An oversized request uses a separate session, because the server may
    /// close the connection; in that case the result is a `WriteOutcome` instead of a reply.
    async fn send_write(&self, request: ZkRequest, path: &str) -> Result<Result<ZkReply, WriteOutcome>> {
        let request_bytes = request.0.len();
        if request_bytes <= DEFAULT_MAX_REQUEST_BYTES {
            return Ok(Ok(self.client.session.send_request(request).await?));
        }
        let session = ZkSession::open_session(&self.connector, &self.address).await?;
        if let Ok(reply) = session.send_request(request).await {
            session.close_session().await;
            return Ok(Ok(reply));
        }
        self.client.session.send_request(ZkRequest::build_sync_request()).await?.get_body()?;
        Ok(Err(match self.client.get_stat(path).await? {
            Some(_) => WriteOutcome::Exists,
            None => WriteOutcome::Rejected(format!(
                "the server closed the connection on a request of {request_bytes} bytes; check its jute.maxbuffer"
            )),
        }))
    }
}

fn split_into_batches(mut operations: &[ZkCreateOperation]) -> Vec<&[ZkCreateOperation]> {
    let mut batches = Vec::new();
    while !operations.is_empty() {
        let mut batch_bytes = 0;
        let batch_operations = operations.iter().take(MAX_MULTI_OPERATIONS).take_while(|operation| {
            batch_bytes += operation.get_encoded_size();
            batch_bytes <= MAX_MULTI_BYTES
        });
        let (batch, remaining_operations) = operations.split_at(batch_operations.count().max(1));
        batches.push(batch);
        operations = remaining_operations;
    }
    batches
}

fn classify_reply(reply: &ZkReply, path: &str) -> Result<WriteOutcome> {
    reply.get_body().map_or_else(|code| classify_error(code, path), |_| Ok(WriteOutcome::Created))
}

/// An error that concerns the session or the ensemble ends the restore.
fn classify_error(code: ZkErrorCode, path: &str) -> Result<WriteOutcome> {
    Ok(match code {
        ZkErrorCode::NODE_EXISTS => WriteOutcome::Exists,
        ZkErrorCode::NO_NODE => {
            let parent = split_path(path).map_or(ROOT_PATH, |(parent, _)| parent);
            WriteOutcome::NeedsReview(format!("the parent znode {parent} does not exist on the target"))
        }
        ZkErrorCode::THROTTLED => WriteOutcome::Overloaded(code.to_string()),
        ZkErrorCode::BAD_ARGUMENTS
        | ZkErrorCode::NO_AUTH
        | ZkErrorCode::NO_CHILDREN_FOR_EPHEMERALS
        | ZkErrorCode::INVALID_ACL
        | ZkErrorCode::QUOTA_EXCEEDED => WriteOutcome::Rejected(format!("{code} for {path}")),
        _ => return Err(code).with_context(|| format!("cannot create {path}")),
    })
}
