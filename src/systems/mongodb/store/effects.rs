//! Derives the effects of an oplog entry on records and on the catalog.

use super::{
    keys::encode_key,
    namespaces::{MongoNamespaceKind, can_contain_secrets, classify_namespace, split_namespace},
};
use crate::{model::records::DatasetFilter, salvage::LogEntryEffect};
use anyhow::{Context, Result};
use bson::RawDocument;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// Commands that change a collection's definition, but none of its documents.
const DEFINITION_COMMANDS: [&str; 8] = [
    "create",
    "collMod",
    "createIndexes",
    "dropIndexes",
    "deleteIndexes",
    "startIndexBuild",
    "commitIndexBuild",
    "abortIndexBuild",
];

/// An oplog entry, or one element of its `applyOps`.
pub struct OplogOperation<'a> {
    pub kind: &'a str,
    pub namespace: &'a str,
    pub document: &'a RawDocument,
    /// A chunk migration moved the document between shards; no client wrote it.
    is_migration: bool,
}

/// Calls `visit_operation` for each operation of `entry`, in order, with `applyOps` expanded at any depth.
pub fn visit_operations<'a>(
    entry: &'a RawDocument,
    visit_operation: &mut dyn FnMut(OplogOperation<'a>) -> Result<()>,
) -> Result<()> {
    let (mut operation, mut body) =
        (OplogOperation { kind: "", namespace: "", document: entry, is_migration: false }, None);
    for element in entry.iter_elements() {
        let element = element?;
        match element.key().as_str() {
            "op" => operation.kind = element.value()?.as_str().unwrap_or_default(),
            "ns" => operation.namespace = element.value()?.as_str().unwrap_or_default(),
            "o" => body = element.value()?.as_document(),
            "fromMigrate" => operation.is_migration = element.value()?.as_bool() == Some(true),
            _ => {}
        }
    }
    let Some(batch) = body.filter(|_| operation.kind == "c").and_then(|body| body.get_array("applyOps").ok()) else {
        return visit_operation(operation);
    };
    for item in batch {
        let item = item?.as_document().context("an applyOps element is not a document")?;
        visit_operations(item, &mut |inner_operation| {
            visit_operation(OplogOperation {
                is_migration: inner_operation.is_migration || operation.is_migration,
                ..inner_operation
            })
        })?;
    }
    Ok(())
}

pub fn has_secret(entry: &RawDocument) -> Result<bool> {
    let mut has_secret_data = false;
    visit_operations(entry, &mut |operation| {
        has_secret_data |= can_contain_secrets(operation.namespace);
        // A migration wraps the donor's entry in a no-op.
        if operation.kind == "n"
            && let Ok(wrapped_entry) = operation.document.get_document("o2")
        {
            has_secret_data |= has_secret(wrapped_entry)?;
        }
        Ok(())
    })?;
    Ok(has_secret_data)
}

/// Returns the nonzero id that all entries of one atomic write share, or `None` if `entry` is not part of one.
pub fn get_transaction_id(entry: &RawDocument) -> Result<Option<u64>> {
    // A retryable write also has `lsid`, and from 8.0 a batch of them is an `applyOps` with `multiOpType`.
    if entry.get_str("op")? != "c" || entry.get("multiOpType")?.is_some() {
        return Ok(None);
    }
    if let (Ok(session), Ok(transaction_number)) = (entry.get_document("lsid"), entry.get_i64("txnNumber")) {
        return Ok(Some(xxh3_64_with_seed(session.as_bytes(), transaction_number.cast_unsigned()).max(1)));
    }
    // Older servers run a client's `applyOps` atomically. Newer ones log their own batches of independent
    // deletes or inserts in the same form, and give each of those inserts an `o2`.
    let (mut operation_count, mut delete_count, mut batched_insert_count) = (0_u32, 0_u32, 0_u32);
    visit_operations(entry, &mut |operation| {
        operation_count += 1;
        delete_count += u32::from(operation.kind == "d");
        batched_insert_count += u32::from(operation.kind == "i" && operation.document.get("o2")?.is_some());
        Ok(())
    })?;
    let is_atomic = operation_count > delete_count.max(batched_insert_count).max(1);
    Ok(is_atomic.then(|| xxh3_64(entry.as_bytes()).max(1)))
}

/// Includes the operations of an aborted prepared transaction, which at worst marks more records for review.
pub fn list_effects(entry: &RawDocument) -> Result<Vec<LogEntryEffect>> {
    let (transaction_id, mut effects) = (get_transaction_id(entry)?, Vec::new());
    visit_operations(entry, &mut |OplogOperation { kind, namespace, document, is_migration }| {
        match (kind, classify_namespace(namespace)) {
            ("n", _) => {}
            ("c", _) => add_command_effects(split_namespace(namespace).0, document.get_document("o")?, &mut effects)?,
            (_, MongoNamespaceKind::Internal) => {}
            (_, MongoNamespaceKind::Catalog | MongoNamespaceKind::NotCovered(_)) => {
                effects.push(LogEntryEffect::CatalogChange)
            }
            ("i" | "u" | "d", _) if is_migration => {}
            ("i" | "u" | "d", _) => effects.push(LogEntryEffect::Write {
                dataset: namespace.into(),
                key: encode_key(document.get_document(if kind == "u" { "o2" } else { "o" })?)?,
                is_insert: kind == "i",
                transaction_id,
            }),
            _ => effects.push(LogEntryEffect::DatasetsReplaced(DatasetFilter(vec![namespace.into()]))),
        }
        Ok(())
    })?;
    Ok(effects)
}

fn add_command_effects(database: &str, command: &RawDocument, effects: &mut Vec<LogEntryEffect>) -> Result<()> {
    let (name, argument) = command.iter().next().context("a command in the oplog is empty")??;
    let namespace = format!("{database}.{}", argument.as_str().unwrap_or_default());
    let replaced_datasets = match name.as_str() {
        "commitTransaction" | "abortTransaction" | "dbCheck" => return Ok(()),
        _ if classify_namespace(&namespace) == MongoNamespaceKind::Internal => return Ok(()),
        name if DEFINITION_COMMANDS.contains(&name) => Vec::new(),
        "drop" | "emptycapped" => vec![namespace],
        "renameCollection" => {
            vec![command.get_str("renameCollection")?.into(), command.get_str("to")?.into()]
        }
        "dropDatabase" => vec![format!("{database}.*")],
        // An unknown command may have removed any document in its scope.
        _ if database == "admin" => vec!["*".into()],
        _ => vec![format!("{database}.*")],
    };
    effects.push(LogEntryEffect::CatalogChange);
    effects.extend(
        (!replaced_datasets.is_empty()).then_some(LogEntryEffect::DatasetsReplaced(DatasetFilter(replaced_datasets))),
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use bson::{RawDocumentBuf, rawdoc};
    use itertools::Itertools;

    fn describe_effects(entry: &RawDocument) -> String {
        let describe_effect = |effect| match effect {
            LogEntryEffect::Write { dataset, is_insert, transaction_id: transaction, .. } => {
                let suffix = if transaction.is_some() { " atomically" } else { "" };
                format!("{} {dataset}{suffix}", if is_insert { "insert" } else { "change" })
            }
            LogEntryEffect::DatasetsReplaced(filter) => format!("replace {}", filter.0.join(" ")),
            LogEntryEffect::CatalogChange => "catalog".into(),
        };
        list_effects(entry).unwrap().into_iter().map(describe_effect).join(", ")
    }

    fn create_write(kind: &str, namespace: &str) -> RawDocumentBuf {
        rawdoc! { "op": kind, "ns": namespace, "o": { "_id": 1 }, "o2": { "_id": 1 } }
    }

    #[test]
    fn lists_expected_effects_for_each_entry_kind() {
        let create_command = |body: RawDocumentBuf| rawdoc! { "op": "c", "ns": "a.$cmd", "o": body };
        let (insert, delete) = (create_write("i", "a.b"), create_write("d", "a.b"));
        let client_insert = rawdoc! { "op": "i", "ns": "a.b", "o": { "_id": 1 } };
        let batch = rawdoc! { "applyOps": [insert.clone(), insert.clone()] };
        for (entry, expected) in [
            (rawdoc! { "op": "u", "ns": "a.b", "o": { "$v": 2, "diff": {} }, "o2": { "_id": 1 } }, "change a.b"),
            (rawdoc! { "op": "i", "ns": "a.b", "o": { "_id": 1 }, "fromMigrate": true }, ""),
            (rawdoc! { "op": "c", "ns": "admin.$cmd", "o": batch.clone(), "fromMigrate": true }, ""),
            (create_write("i", "admin.notes"), "insert admin.notes"),
            (create_write("d", "config.chunks"), "change config.chunks"),
            (create_write("i", "config.system.sessions"), ""),
            (create_write("u", "admin.system.users"), "catalog"),
            (create_write("d", "a.system.views"), "catalog"),
            (create_write("future", "a.b"), "replace a.b"),
            (create_command(batch.clone()), "insert a.b, insert a.b"),
            (
                rawdoc! { "op": "c", "o": batch, "lsid": {}, "txnNumber": 1_i64, "multiOpType": 1 },
                "insert a.b, insert a.b",
            ),
            (
                create_command(rawdoc! { "applyOps": [client_insert, delete] }),
                "insert a.b atomically, change a.b atomically",
            ),
            (create_command(rawdoc! { "applyOps": [create_command(rawdoc! { "drop": "b" })] }), "catalog, replace a.b"),
            (create_command(rawdoc! { "createIndexes": "b" }), "catalog"),
            (create_command(rawdoc! { "renameCollection": "a.b", "to": "a.c" }), "catalog, replace a.b a.c"),
            (create_command(rawdoc! { "futureCommand": 1 }), "catalog, replace a.*"),
            (create_command(rawdoc! { "commitTransaction": 1 }), ""),
            (rawdoc! { "op": "c", "ns": "config.$cmd", "o": { "create": "system.sessions" } }, ""),
        ] {
            assert_eq!(describe_effects(&entry), expected, "{entry:?}");
        }
    }

    #[test]
    fn assigns_one_id_to_all_entries_of_a_transaction() {
        let get_id = |transaction_number: i64, flag: &bson::raw::CStr| {
            let mut body = rawdoc! { "applyOps": [create_write("i", "a.b")] };
            body.append(flag, true);
            get_transaction_id(&rawdoc! { "lsid": { "id": 7 }, "txnNumber": transaction_number, "op": "c", "o": body })
                .unwrap()
                .unwrap()
        };
        let (partial_flag, prepare_flag) = (bson::raw::cstr!("partialTxn"), bson::raw::cstr!("prepare"));
        assert_eq!(get_id(1, partial_flag), get_id(1, prepare_flag));
        assert_ne!(get_id(1, prepare_flag), get_id(2, prepare_flag));
    }
}
