//! A member's history of revisions, read through watches.

use super::{
    client::{EtcdClient, EtcdResponseStream},
    messages::{EtcdRangeRequest, EtcdRevisionEvents, EtcdWatchRequest},
};
use crate::{
    salvage::OperationLogEntry,
    transport::grpc::{GrpcStatus, MessagePart},
    util::text::truncate_line,
};
use anyhow::{Context, Result, ensure};
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use prost::Message;
use std::sync::Arc;

/// The revision of an empty store, with which every history starts.
const FIRST_REVISION: u64 = 1;
/// An unsynced watch receives this many revisions every 100 ms, and for each batch the server rereads all later
/// revisions. Concurrent watches that start this many revisions apart are served by the same scan.
const SEGMENT_REVISIONS: u64 = 1000;
const MAX_CONCURRENT_SEGMENTS: u64 = 32;
/// Limits the concurrent segments by their estimated size, since the server keeps each in memory.
const MAX_CONCURRENT_BYTES: u64 = 32 << 20;
const PAGE_BYTES: usize = 1 << 20;
/// Database size above which watch responses are fragmented, because a gRPC message must be below 2 GiB. Smaller
/// databases avoid fragmentation, which takes quadratic time on the server.
const MAX_UNFRAGMENTED_BYTES: u64 = 1 << 30;

pub async fn is_log_compacted(client: &EtcdClient) -> Result<bool> {
    let request = EtcdRangeRequest { revision: FIRST_REVISION, ..EtcdRangeRequest::from_key(vec![0]) };
    match client.read_header(request).await {
        Ok(_) => Ok(false),
        Err(error) if GrpcStatus::has_code(&error, GrpcStatus::OUT_OF_RANGE) => Ok(true),
        Err(error) => Err(error),
    }
}

/// Returns `FIRST_REVISION` if nothing was compacted.
async fn read_compact_revision(client: &EtcdClient) -> Result<u64> {
    if !is_log_compacted(client).await? {
        return Ok(FIRST_REVISION);
    }
    let mut watch = client.open_stream(&EtcdWatchRequest::new(FIRST_REVISION, true)).await?;
    loop {
        let response = watch.read_part().await?.context("the watch ended early")?.content;
        if response.compact_revision > 0 {
            return Ok(response.compact_revision);
        }
        ensure!(
            !response.canceled && response.events.is_empty(),
            "the watch returned no compact revision ({})",
            truncate_line(&response.cancel_reason, 160)
        );
    }
}

/// Streams the uncompacted revisions from `start_revision` to the current one. A gap in the revisions is an error.
pub async fn read_log(
    client: Arc<EtcdClient>,
    start_revision: u64,
) -> Result<BoxStream<'static, Result<Vec<OperationLogEntry>>>> {
    let status = client.read_status().await?;
    let (last_revision, compact_revision) = (status.header.revision, read_compact_revision(&client).await?);
    let has_first_revision = start_revision.max(compact_revision) == FIRST_REVISION;
    let initial_entries =
        Vec::from_iter(has_first_revision.then(|| OperationLogEntry { position: FIRST_REVISION, bytes: Vec::new() }));
    // The server accepts a watch at the compact revision, but may have dropped that revision's deletes.
    let start_revision = start_revision.max(compact_revision.saturating_add(1));
    let bytes_per_revision = status.db_size / last_revision.saturating_sub(compact_revision).max(1);
    let concurrency =
        (MAX_CONCURRENT_BYTES / SEGMENT_REVISIONS / bytes_per_revision.max(1)).clamp(1, MAX_CONCURRENT_SEGMENTS);
    let is_fragmented = status.db_size > MAX_UNFRAGMENTED_BYTES || !client.is_grpc_supported().await;
    let open_segment = move |next_revision: u64| {
        let client = client.clone();
        async move {
            let segment = EtcdLogSegment {
                watch: client.open_stream(&EtcdWatchRequest::new(next_revision, is_fragmented)).await?,
                next_revision,
                last_revision: last_revision.min(next_revision.saturating_add(SEGMENT_REVISIONS - 1)),
                pending_events: EtcdRevisionEvents::default(),
                is_response_fragmented: false,
            };
            let (first_page, segment) = segment.read_page().await?;
            let remaining_pages = stream::try_unfold(segment, async |segment: Option<EtcdLogSegment>| match segment {
                Some(segment) => segment.read_page().await.map(Some),
                None => Ok(None),
            });
            anyhow::Ok(stream::iter([Ok(first_page)]).chain(remaining_pages))
        }
    };
    let pages = stream::iter((start_revision..=last_revision).step_by(SEGMENT_REVISIONS as usize))
        .map(open_segment)
        .buffered(concurrency as usize)
        .try_flatten();
    Ok(stream::iter([Ok(initial_entries)]).chain(pages).boxed())
}

struct EtcdLogSegment {
    watch: EtcdResponseStream<EtcdWatchRequest>,
    next_revision: u64,
    last_revision: u64,
    /// The events of `next_revision` so far. A fragment or a message part can end inside a revision.
    pending_events: EtcdRevisionEvents,
    is_response_fragmented: bool,
}

impl EtcdLogSegment {
    fn finish_revision(&mut self) -> OperationLogEntry {
        let entry = OperationLogEntry { position: self.next_revision, bytes: self.pending_events.encode_to_vec() };
        self.pending_events.events.clear();
        self.next_revision = self.next_revision.saturating_add(1);
        entry
    }

    /// Returns one page, and the segment unless that page is the last. Dropping the segment cancels the watch.
    async fn read_page(mut self) -> Result<(Vec<OperationLogEntry>, Option<Self>)> {
        let (mut entries, mut page_bytes) = (Vec::new(), 0);
        while page_bytes < PAGE_BYTES {
            let MessagePart { content: response, is_last: is_last_part } =
                self.watch.read_part().await?.context("the watch ended early")?;
            ensure!(response.compact_revision == 0, "revision {} was compacted during the read", self.next_revision);
            ensure!(
                !response.canceled,
                "the server canceled the watch ({})",
                truncate_line(&response.cancel_reason, 160)
            );
            self.is_response_fragmented |= response.fragment;
            for event in response.events {
                if event.kv.mod_revision != self.next_revision && !self.pending_events.events.is_empty() {
                    entries.push(self.finish_revision());
                }
                if self.next_revision > self.last_revision {
                    return Ok((entries, None));
                }
                ensure!(
                    event.kv.mod_revision == self.next_revision,
                    "the watch returned revision {}, expected {}",
                    event.kv.mod_revision,
                    self.next_revision
                );
                page_bytes += event.encoded_len();
                self.pending_events.events.push(event);
            }
            if is_last_part
                && !std::mem::take(&mut self.is_response_fragmented)
                && !self.pending_events.events.is_empty()
            {
                entries.push(self.finish_revision());
            }
            if self.next_revision > self.last_revision {
                return Ok((entries, None));
            }
        }
        Ok((entries, Some(self)))
    }
}
