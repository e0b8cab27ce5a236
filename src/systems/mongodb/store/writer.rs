//! Restores documents with `insert`, which never overwrites one.

use super::{
    MongoStore,
    commands::{COMMAND_TIMEOUT, apply_timeout, get_error_code, run_operation, shorten_error},
    documents::decode_record,
    keys::encode_key,
    namespaces::split_namespace,
};
use crate::{
    model::records::ClusterIdentity,
    salvage::{BatchAtomicity, DatasetState, RecordWriter, StoreDataset, WriteLimits, WriteOutcome},
    systems::{
        mongodb::{capabilities::MongoCapability, replies::UNAUTHORIZED},
        version::ServerVersion,
    },
};
use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use bson::{Bson, Document, RawArrayBuf, RawBsonRef, RawDocumentBuf, Timestamp, doc, raw::cstr, rawdoc};
use itertools::Itertools;
use mongodb::{
    ClientSession,
    error::{Error, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT},
    options::ReadPreference,
};
use serde::Deserialize;
use serde_json::value::RawValue;

const NAMESPACE_EXISTS: i32 = 48;
const DUPLICATE_KEY: i32 = 11000;
/// LockTimeout, MaxTimeMSExpired, WriteConflict, ExceededMemoryLimit, ExceededTimeLimit,
/// TemporarilyUnavailable, AdmissionQueueOverflow and IngressRequestRateLimitExceeded.
const TRANSIENT_CODES: [i32; 8] = [24, 50, 112, 146, 262, 365, 433, 462];
/// Errors after which the member accepts no writes: ShutdownInProgress, PrimarySteppedDown, UserWritesBlocked,
/// NotWritablePrimary, three interruption codes, two other "not primary" codes, and OutOfDiskSpace.
const UNAVAILABLE_CODES: [i32; 10] = [91, 189, 371, 10107, 11600, 11601, 11602, 13435, 13436, 14031];
/// Below the 16 MiB limit of a command. A document larger than this is sent in a separate command.
const MAX_INSERT_BYTES: usize = 8 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct MongoInsertResponse {
    n: usize,
    #[serde(default)]
    write_errors: Vec<MongoWriteError>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct MongoWriteError {
    index: usize,
    code: i32,
    #[serde(default)]
    errmsg: String,
    #[serde(default)]
    key_pattern: Document,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MongoCollectionDefinition {
    options: serde_json::Map<String, serde_json::Value>,
    indexes: Vec<serde_json::Value>,
}

/// A document to insert, with its index among the caller's records.
struct MongoPendingInsert<'a> {
    record_index: usize,
    namespace: &'a str,
    document: RawDocumentBuf,
    has_empty_timestamp: bool,
}

/// The reason why a record cannot be inserted unchanged.
#[derive(Debug, thiserror::Error)]
enum MongoDocumentError {
    #[error("the record is not a valid document: {0:#}")]
    InvalidRecord(anyhow::Error),
    #[error("its first field is not _id, so the server would alter it")]
    IdNotFirst,
    #[error("this server version would replace its Timestamp(0, 0) with the current time")]
    EmptyTimestamp,
}

fn classify_error_code(code: i32, message: &str) -> Result<WriteOutcome> {
    let message = format!("{} (code {code})", crate::util::text::truncate_line(message, 300));
    ensure!(!UNAVAILABLE_CODES.contains(&code), message);
    Ok(if TRANSIENT_CODES.contains(&code) {
        WriteOutcome::Overloaded(message)
    } else {
        WriteOutcome::Rejected(message)
    })
}

/// Returns an error unless the server refused the command and so applied none of it.
fn classify_command_error(error: Error) -> Result<WriteOutcome> {
    let mongodb::error::ErrorKind::Command(command_error) = &*error.kind else { return Err(shorten_error(error)) };
    match classify_error_code(command_error.code, &command_error.message)? {
        _ if error.contains_label(UNKNOWN_TRANSACTION_COMMIT_RESULT) => Err(shorten_error(error)),
        WriteOutcome::Rejected(message) if error.contains_label(TRANSIENT_TRANSACTION_ERROR) => {
            Ok(WriteOutcome::Overloaded(message))
        }
        outcome => Ok(outcome),
    }
}

fn build_write_concern() -> RawDocumentBuf {
    rawdoc! { "w": "majority", "wtimeout": (COMMAND_TIMEOUT / 2).as_millis() as i64 }
}

fn check_write_concern(response: &Document) -> Result<()> {
    if let Ok(error) = response.get_document("writeConcernError") {
        bail!("a majority did not acknowledge the write: {}", error.get_str("errmsg").unwrap_or_default());
    }
    Ok(())
}

fn contains_empty_timestamp(document: &RawDocumentBuf) -> bool {
    document.iter_elements().map_while(Result::ok).any(|element| {
        element.element_type() == bson::spec::ElementType::Timestamp
            && matches!(element.value(), Ok(RawBsonRef::Timestamp(Timestamp { time: 0, increment: 0 })))
    })
}

/// Splits `inserts` into runs that each fit in one command.
fn split_inserts<'a>(inserts: &'a [MongoPendingInsert<'a>]) -> Vec<&'a [MongoPendingInsert<'a>]> {
    let mut byte_count = 0;
    let is_same_command = |previous_insert: &MongoPendingInsert, next_insert: &MongoPendingInsert| {
        byte_count += previous_insert.document.as_bytes().len();
        let should_share_command = previous_insert.namespace == next_insert.namespace
            && byte_count + next_insert.document.as_bytes().len() <= MAX_INSERT_BYTES;
        byte_count = if should_share_command { byte_count } else { 0 };
        should_share_command
    };
    inserts.chunk_by(is_same_command).collect()
}

impl MongoStore {
    async fn can_bypass_timestamp_replacement(&self) -> Result<bool> {
        let read_version = || async {
            let response = self.run_admin_command(doc! { "buildInfo": 1 }).await?.map_err(shorten_error)?;
            let version = response.get_str("version").ok().and_then(ServerVersion::parse);
            anyhow::Ok(version.is_some_and(|version| version.has_capability(MongoCapability::EmptyTimestampBypass)))
        };
        self.has_timestamp_bypass.get_or_try_init(read_version).await.copied()
    }

    /// Returns the document and whether it has a top-level `Timestamp(0, 0)`, or the reason not to send it.
    async fn prepare_document(&self, record: &RawValue) -> Result<Result<(RawDocumentBuf, bool), MongoDocumentError>> {
        let document = match decode_record(record) {
            Ok(document) => document,
            Err(error) => return Ok(Err(MongoDocumentError::InvalidRecord(error))),
        };
        if document
            .iter_elements()
            .next()
            .and_then(Result::ok)
            .is_none_or(|first_element| first_element.key().as_str() != "_id")
        {
            return Ok(Err(MongoDocumentError::IdNotFirst));
        }
        let has_empty_timestamp = contains_empty_timestamp(&document);
        if has_empty_timestamp && !self.can_bypass_timestamp_replacement().await? {
            return Ok(Err(MongoDocumentError::EmptyTimestamp));
        }
        Ok(Ok((document, has_empty_timestamp)))
    }

    /// Sends one `insert`. Returns an outcome per document, or an inner `Err` if the whole command was rejected.
    async fn send_insert(
        &self,
        inserts: &[MongoPendingInsert<'_>],
        transaction: Option<&mut ClientSession>,
    ) -> Result<Result<Vec<WriteOutcome>, WriteOutcome>> {
        let (database, collection) = split_namespace(inserts.first().context("an insert has no documents")?.namespace);
        let (database, is_transaction) = (self.client.database(database), transaction.is_some());
        let documents: RawArrayBuf = inserts.iter().map(|insert| RawBsonRef::Document(&insert.document)).collect();
        let mut command = rawdoc! { "insert": collection, "ordered": is_transaction, "documents": documents };
        if inserts.iter().any(|insert| insert.has_empty_timestamp) {
            command.append(cstr!("bypassEmptyTsReplacement"), true);
        }
        let response = match transaction {
            Some(session) => apply_timeout(database.run_raw_command(command).session(session)).await?,
            None => {
                command.append(cstr!("writeConcern"), build_write_concern());
                apply_timeout(database.run_raw_command(command)).await?
            }
        };
        let response = match response {
            Ok(response) => response,
            // An authorization error does not depend on the documents, so a smaller batch would fail too.
            Err(error) if !is_transaction && get_error_code(&error) == Some(UNAUTHORIZED) => {
                return Ok(Ok(vec![classify_command_error(error)?; inserts.len()]));
            }
            Err(error) => return classify_command_error(error).map(Err),
        };
        check_write_concern(&response)?;
        let MongoInsertResponse { n: inserted_count, write_errors } = bson::deserialize_from_document(response)?;
        let (mut outcomes, error_count) = (vec![WriteOutcome::Created; inserts.len()], write_errors.len());
        for error in write_errors {
            let is_duplicate_id = error.code == DUPLICATE_KEY && error.key_pattern.keys().eq(["_id"]);
            let outcome =
                if is_duplicate_id { WriteOutcome::Exists } else { classify_error_code(error.code, &error.errmsg)? };
            if is_transaction {
                return Ok(Err(outcome));
            }
            *outcomes.get_mut(error.index).context("a write error has an index outside its batch")? = outcome;
        }
        ensure!(
            inserted_count + error_count == inserts.len(),
            "the server reported {inserted_count} inserts and {error_count} errors for {} documents",
            inserts.len()
        );
        Ok(Ok(outcomes))
    }

    /// A validator or another unique index can refuse a document before the server checks its `_id`.
    async fn check_documents_exist(&self, inserts: &[&MongoPendingInsert<'_>]) -> Vec<bool> {
        let mut existence_flags = Vec::new();
        for batch in inserts
            .chunk_by(|previous_insert, next_insert| previous_insert.namespace == next_insert.namespace)
            .collect_vec()
        {
            let keys: Result<Vec<_>> = batch.iter().map(|insert| encode_key(&insert.document)).collect();
            // If the lookup fails, for example without the `find` privilege, the outcome stays `Rejected`.
            let records = async { self.find_documents(batch[0].namespace, &keys?).await }.await.unwrap_or_default();
            existence_flags.extend((0..batch.len()).map(|index| records.get(index).is_some_and(Option::is_some)));
        }
        existence_flags
    }

    async fn insert_documents_independently(
        &self,
        inserts: &[MongoPendingInsert<'_>],
        outcomes: &mut [WriteOutcome],
    ) -> Result<()> {
        let mut pending_batches = split_inserts(inserts);
        while let Some(batch) = pending_batches.pop() {
            match self.send_insert(batch, None).await? {
                Ok(batch_outcomes) => batch
                    .iter()
                    .zip(batch_outcomes)
                    .for_each(|(insert, outcome)| outcomes[insert.record_index] = outcome),
                // One malformed document fails the whole command, so bisect to isolate it.
                Err(WriteOutcome::Rejected(_)) if batch.len() > 1 => {
                    pending_batches.extend(batch.chunks(batch.len().div_ceil(2)))
                }
                Err(outcome) => batch.iter().for_each(|insert| outcomes[insert.record_index] = outcome.clone()),
            }
        }
        let rejected_inserts = inserts
            .iter()
            .filter(|insert| matches!(outcomes[insert.record_index], WriteOutcome::Rejected(_)))
            .collect_vec();
        for (insert, _) in rejected_inserts
            .iter()
            .zip(self.check_documents_exist(&rejected_inserts).await)
            .filter(|(_, has_existing_document)| *has_existing_document)
        {
            outcomes[insert.record_index] = WriteOutcome::Exists;
        }
        Ok(())
    }

    /// Returns the outcome that all of `inserts` share.
    async fn insert_documents_atomically(&self, inserts: &[MongoPendingInsert<'_>]) -> Result<WriteOutcome> {
        let mut session = run_operation(self.client.start_session()).await?;
        run_operation(session.start_transaction().selection_criteria(ReadPreference::Primary.into())).await?;
        for batch in split_inserts(inserts) {
            if let Err(outcome) = self.send_insert(batch, Some(&mut session)).await? {
                run_operation(session.abort_transaction()).await?;
                let has_existing_document = matches!(outcome, WriteOutcome::Rejected(_))
                    && self.check_documents_exist(&inserts.iter().collect_vec()).await.contains(&true);
                return Ok(if has_existing_document { WriteOutcome::Exists } else { outcome });
            }
        }
        apply_timeout(session.commit_transaction())
            .await?
            .map_or_else(classify_command_error, |()| Ok(WriteOutcome::Created))
    }

    async fn run_catalog_write(&self, database: &str, mut command: Document) -> Result<WriteOutcome> {
        command.insert("writeConcern", Document::try_from(build_write_concern())?);
        match apply_timeout(self.client.database(database).run_command(command)).await? {
            Ok(response) => check_write_concern(&response).map(|()| WriteOutcome::Created),
            Err(error) if get_error_code(&error) == Some(NAMESPACE_EXISTS) => Ok(WriteOutcome::Exists),
            Err(error) => classify_command_error(error),
        }
    }
}

#[async_trait]
impl RecordWriter for MongoStore {
    async fn read_identity(&self) -> Result<ClusterIdentity> {
        let set_id = self
            .read_set_id()
            .await
            .context("cannot read the replicaSetId, which the `clusterMonitor` role permits")?;
        Ok(ClusterIdentity {
            ids: set_id.into_iter().collect(),
            position: self.read_member_state().await?.applied_position,
        })
    }

    async fn check_dataset(&self, dataset: &StoreDataset) -> Result<DatasetState> {
        match self.read_sharding_restriction().await {
            Ok(None) => {}
            Ok(Some(reason)) => return Ok(DatasetState::NeedsReview(reason.into())),
            Err(error) => {
                return Ok(DatasetState::NeedsReview(format!("cannot read the target's sharding role: {error:#}")));
            }
        }
        let Some(collection) = self.find_collection(&dataset.name).await? else {
            return Ok(DatasetState::Missing);
        };
        Ok(collection
            .get_review_reason()
            .map_or(DatasetState::Writable, |reason| DatasetState::NeedsReview(reason.into())))
    }

    async fn create_dataset(&self, dataset: &StoreDataset) -> Result<WriteOutcome> {
        let Ok(definition) = MongoCollectionDefinition::deserialize(&dataset.definition) else {
            return Ok(WriteOutcome::NeedsReview("the salvage has no definition of the collection".into()));
        };
        let ((database, name), options) = (split_namespace(&dataset.name), Document::try_from(definition.options)?);
        let mut indexes: Vec<Bson> = definition.indexes.into_iter().map(Bson::try_from).try_collect()?;
        indexes.retain(|index| index.as_document().is_none_or(|index| !index.contains_key("clustered")));
        match self.find_collection(&dataset.name).await? {
            // A client created the collection with other options, so the restore must not change its indexes.
            Some(existing_collection) if existing_collection.options != options => return Ok(WriteOutcome::Exists),
            // `createIndexes` creates a plain collection itself, so no client sees it without its indexes.
            None if !options.is_empty() || indexes.is_empty() => {
                let mut command = doc! { "create": name };
                command.extend(options);
                match self.run_catalog_write(database, command).await? {
                    WriteOutcome::Created => {}
                    outcome => return Ok(outcome),
                }
            }
            _ => {}
        }
        if indexes.is_empty() {
            return Ok(WriteOutcome::Created);
        }
        self.run_catalog_write(database, doc! { "createIndexes": name, "indexes": indexes }).await
    }

    async fn create_records(
        &self,
        records: &[(&StoreDataset, &RawValue)],
        atomicity: BatchAtomicity,
    ) -> Result<Vec<WriteOutcome>> {
        let is_transaction = atomicity == BatchAtomicity::Atomic && records.len() > 1;
        let (mut inserts, mut outcomes) =
            (Vec::with_capacity(records.len()), vec![WriteOutcome::Created; records.len()]);
        for (index, (dataset, record)) in records.iter().enumerate() {
            match self.prepare_document(record).await? {
                Ok((document, has_empty_timestamp)) => {
                    inserts.push(MongoPendingInsert {
                        record_index: index,
                        namespace: &dataset.name,
                        document,
                        has_empty_timestamp,
                    });
                }
                Err(reason) if is_transaction => {
                    return Ok(vec![
                        WriteOutcome::NeedsReview(format!(
                            "a document in its transaction needs review: {reason}"
                        ));
                        records.len()
                    ]);
                }
                Err(reason) => outcomes[index] = WriteOutcome::NeedsReview(reason.to_string()),
            }
        }
        if is_transaction {
            outcomes.fill(self.insert_documents_atomically(&inserts).await?);
        } else {
            self.insert_documents_independently(&inserts, &mut outcomes).await?;
        }
        Ok(outcomes)
    }

    /// Concurrent batches keep the primary busy while each batch waits for majority acknowledgment.
    fn get_write_limits(&self) -> WriteLimits {
        WriteLimits { max_batch_records: 5000, max_batch_bytes: 2 << 20, concurrency: 4 }
    }
}
