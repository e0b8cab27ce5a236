//! Converts between BSON documents and salvage records, which are canonical Extended JSON.

use super::{
    effects::{has_secret, list_effects},
    extended_json::{parse_document, write_document},
    keys::{decode_key, encode_key},
    namespaces::split_namespace,
};
use crate::salvage::{LogEntryEffect, OperationLogEntry, RawRecord, RecordFormat, RecordKey, StoreDataset};
use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bson::{Bson, RawDocument, RawDocumentBuf};
use serde::Deserialize;
use serde_json::{json, value::RawValue};

const RECORD_PREFIX: &str = r#"{"document":"#;

#[derive(Deserialize)]
struct MongoRecordFields<'a> {
    #[serde(borrow)]
    document: &'a RawValue,
    /// Present only if `document` does not convert back to the same bytes, as with a field named `$date`.
    bson: Option<String>,
}

/// Returns the Extended JSON, and the Base64 BSON if the record has it.
fn split_record(record: &RawValue) -> Result<(&str, Option<String>)> {
    // Fast path: a record without `bson` ends in `}}`, so the document is sliced out without parsing.
    let document = record.get().strip_prefix(RECORD_PREFIX).and_then(|suffix| suffix.strip_suffix('}'));
    if let Some(document) = document.filter(|document| document.ends_with('}')) {
        return Ok((document, None));
    }
    let fields: MongoRecordFields = serde_json::from_str(record.get())?;
    Ok((fields.document.get(), fields.bson))
}

pub fn encode_record(document: &RawDocument) -> Result<RawRecord> {
    let mut json = Vec::with_capacity(document.as_bytes().len() * 2);
    json.extend_from_slice(RECORD_PREFIX.as_bytes());
    if write_document(&mut json, document, &[]).is_err() {
        json.splice(RECORD_PREFIX.len().., *b"{}");
    }
    let mut json = String::from_utf8(json)?;
    if !parse_document(&json[RECORD_PREFIX.len()..])
        .is_ok_and(|parsed_document| parsed_document.as_bytes() == document.as_bytes())
    {
        json.push_str(r#","bson":""#);
        BASE64_STANDARD.encode_string(document.as_bytes(), &mut json);
        json.push('"');
    }
    json.push('}');
    Ok(RawValue::from_string(json)?)
}

pub fn decode_record(record: &RawValue) -> Result<RawDocumentBuf> {
    match split_record(record)? {
        (_, Some(bson)) => Ok(RawDocumentBuf::from_bytes(BASE64_STANDARD.decode(bson)?)?),
        (json, None) => parse_document(json),
    }
}

pub struct MongoDocumentFormat;

impl RecordFormat for MongoDocumentFormat {
    fn get_import_spec(&self) -> (&'static str, &'static str) {
        (
            "json",
            "mongoimport --uri URI --db DATABASE --collection COLLECTION --file FILE; a conflict needs --mode upsert",
        )
    }

    fn extract_key(&self, record: &RawValue) -> Result<RecordKey> {
        encode_key(&decode_record(record)?)
    }

    fn format_key(&self, key: &[u8]) -> String {
        match decode_key(key).and_then(|id| Ok(Bson::try_from(id)?)).unwrap_or_default() {
            Bson::String(id) => id,
            other => other.to_string(),
        }
    }

    /// Field order is significant. Older salvage files can encode the same BSON bytes as different JSON.
    fn is_content_equal(&self, first_record: &RawValue, second_record: &RawValue) -> bool {
        first_record.get() == second_record.get()
            || matches!((decode_record(first_record), decode_record(second_record)), (Ok(first_record), Ok(second_record)) if first_record.as_bytes() == second_record.as_bytes())
    }

    fn format_import_record(&self, _: &StoreDataset, record: &RawValue, _: bool) -> Option<String> {
        let (json, bson) = split_record(record).ok()?;
        bson.is_none().then(|| json.into())
    }

    fn get_review_reason(&self, dataset: &StoreDataset, _: &RawValue) -> Option<&'static str> {
        match split_namespace(&dataset.name) {
            ("config", _) => Some("it is in the `config` database, which the server manages"),
            (_, name) if name.starts_with("system.") || name.starts_with("enxcol_.") => {
                Some("it is in a system collection, which the server manages")
            }
            _ => None,
        }
    }

    fn parse_effects(&self, entry: &OperationLogEntry) -> Result<Vec<LogEntryEffect>> {
        list_effects(RawDocument::from_bytes(&entry.bytes)?)
    }

    fn format_log_entry(&self, entry: &OperationLogEntry) -> Result<String> {
        let (document, mut json) = (RawDocument::from_bytes(&entry.bytes)?, Vec::with_capacity(entry.bytes.len() * 2));
        let has_secret_data = has_secret(document)?;
        match write_document(&mut json, document, if has_secret_data { &["o", "o2"] } else { &[] }) {
            Ok(()) => Ok(String::from_utf8(json)?),
            Err(error) if has_secret_data => Err(error),
            // The server stores strings that are not UTF-8, which JSON cannot represent.
            Err(_) => Ok(json!({ "bson": BASE64_STANDARD.encode(&entry.bytes) }).to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bson::{doc, rawdoc};

    #[test]
    fn decodes_record_to_original_bytes() {
        let nested_document = (0..150).fold(doc! {}, |inner_document, _| doc! { "a": inner_document });
        let mut documents = [
            doc! { "_id": i64::MAX, "small": 1_i64, "subnormal": 5e-324, "last": {} },
            doc! { "_id": 1, "not a date": { "$date": "2020-01-01T00:00:00Z" } },
            doc! { "_id": 1, "not a number": { "$numberInt": "1" } },
            doc! { "_id": 1, "nan": f64::from_bits(0x7ff8_0000_0000_0001) },
            doc! { "_id": 1, "nested": nested_document },
            doc! { "_id": 1, "invalid UTF-8": "x" },
        ]
        .map(|document| document.to_vec().unwrap());
        *documents[5].iter_mut().nth_back(2).unwrap() = 0xff;
        for (index, bytes) in documents.iter().enumerate() {
            let record = encode_record(RawDocument::from_bytes(bytes).unwrap()).unwrap();
            assert_eq!(decode_record(&record).unwrap().as_bytes(), bytes);
            assert_eq!(
                MongoDocumentFormat.format_import_record(&StoreDataset::default(), &record, false).is_some(),
                index == 0
            );
        }
    }

    #[test]
    fn omits_credentials_and_signing_keys_from_log_lines() {
        let format_entry = |entry: RawDocumentBuf| {
            MongoDocumentFormat.format_log_entry(&OperationLogEntry { position: 1, bytes: entry.into_bytes() }).unwrap()
        };
        for (namespace, is_exported) in [
            ("admin.system.users", false),
            ("admin.system.keys", false),
            ("admin.tempusers", false),
            ("config.external_validation_keys", false),
            ("admin.notes", true),
            ("shop.orders", true),
        ] {
            let insert = rawdoc! { "op": "i", "ns": namespace, "o": { "_id": "a", "storedKey": "hunter2" } };
            let batch = rawdoc! { "op": "c", "ns": "admin.$cmd", "o": { "applyOps": [insert.clone()] } };
            let no_op = rawdoc! { "op": "n", "ns": "", "o": {}, "o2": batch.clone() };
            for line in [insert, batch, no_op].map(format_entry) {
                assert_eq!(line.contains("hunter2"), is_exported, "{line}");
            }
        }
    }
}
