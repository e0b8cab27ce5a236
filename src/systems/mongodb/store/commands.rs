//! Driver calls with a timeout and a short error message.

use super::MongoStore;
use crate::transport::mongo;
use anyhow::{Context, Result, anyhow};
use bson::{Document, RawDocument};
use futures_util::TryStreamExt;
use mongodb::{
    error::{Error, ErrorKind},
    raw_batch_cursor::RawBatch,
};
use std::time::Duration;

pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);

/// Omits the topology description that the driver includes in its error messages.
pub fn shorten_error(error: Error) -> anyhow::Error {
    match *error.kind {
        ErrorKind::Command(error) => anyhow!("{} (code {})", error.message, error.code),
        error_kind => anyhow!(crate::util::text::truncate_line(&error_kind.to_string(), 200)),
    }
}

/// Returns `None` unless `error` is a command error from the server.
pub fn get_error_code(error: &Error) -> Option<i32> {
    match &*error.kind {
        ErrorKind::Command(error) => Some(error.code),
        _ => None,
    }
}

/// The driver has no socket timeout. The outer error is the timeout, and the inner one is the driver's.
pub async fn apply_timeout<T>(operation: impl IntoFuture<Output = Result<T, Error>>) -> Result<Result<T, Error>> {
    tokio::time::timeout(COMMAND_TIMEOUT, operation.into_future())
        .await
        .with_context(|| format!("no response in {} s", COMMAND_TIMEOUT.as_secs()))
}

pub async fn run_operation<T>(operation: impl IntoFuture<Output = Result<T, Error>>) -> Result<T> {
    apply_timeout(operation).await?.map_err(shorten_error)
}

pub fn iterate_documents(batch: &RawBatch) -> Result<impl Iterator<Item = Result<&RawDocument>>> {
    let items = batch.doc_slices()?.into_iter();
    Ok(items.map(|item| item?.as_document().context("a cursor batch contains a value that is not a document")))
}

impl MongoStore {
    pub(super) async fn run_admin_command(&self, command: Document) -> Result<Result<Document, Error>> {
        apply_timeout(
            self.client.database("admin").run_command(command).selection_criteria(mongo::build_selection_criteria()),
        )
        .await
    }

    /// Reads the cursor to its end. Use only for commands whose whole result fits in memory.
    pub(super) async fn collect_cursor(&self, database: &str, command: Document) -> Result<Vec<Document>> {
        let database = self.client.database(database);
        run_operation(async {
            let cursor =
                database.run_cursor_command(command).selection_criteria(mongo::build_selection_criteria()).await?;
            cursor.try_collect().await
        })
        .await
    }
}
