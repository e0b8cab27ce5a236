//! Removes user data from a MongoDB response before it is displayed or stored.

use bson::{Bson, Document, doc};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

pub fn strip_user_data(mut response: Document) -> Value {
    // `$clusterTime` is signed with the replica set's key, and changes with every response.
    response.remove("$clusterTime");
    if let Ok(cursor) = response.get_document_mut("cursor")
        && cursor.get_str("ns").ok() == Some("local.oplog.rs")
    {
        let batches = cursor.iter_mut().filter_map(|(_, value)| value.as_array_mut());
        batches.flatten().for_each(|entry| *entry = summarize_oplog_entry(entry));
    }
    if let Ok(log) = response.get_array_mut("log") {
        log.retain(|line| line.as_str().is_some_and(is_safe_log_line));
    }
    Bson::Document(response).into_relaxed_extjson()
}

fn summarize_oplog_entry(entry: &Bson) -> Bson {
    let Some(entry) = entry.as_document() else { return Bson::Null };
    let hash = format!("{:016x}", xxh3_64(&entry.to_vec().unwrap_or_default()));
    doc! { "ts": entry.get("ts"), "t": entry.get("t"), "op": entry.get("op"), "hash": hash }.into()
}

/// Whether `line` concerns replication or the process. Command and oplog lines are unsafe: they quote documents.
pub fn is_safe_log_line(line: &str) -> bool {
    const ALLOWED_COMPONENTS: [&str; 7] = ["REPL", "REPL_HB", "ELECTION", "ROLLBACK", "CONTROL", "ASSERT", "RECOVERY"];
    const USER_DATA_MARKERS: [&str; 10] = [
        r#""op":"#,
        r#"op: "#,
        r#"op\":"#,
        "pplied op",
        "oplogEntry",
        "dup key",
        "documentKey",
        r#""o":"#,
        r#""doc"#,
        "BACKTRACE",
    ];
    let component = match line.split_once(r#""c":""#).filter(|_| line.contains(r#"{"t":{"#)) {
        Some((_, remainder)) => remainder.split('"').next(),
        None => line.split_whitespace().nth(2),
    };
    let is_allowed = component.is_some_and(|component| ALLOWED_COMPONENTS.contains(&component))
        || component == Some("COMMAND") && line.contains("serverStatus was very slow") && !line.contains("Slow query");
    let is_mongodump_line = component == Some("NETWORK") && line.contains("mongodump");
    is_mongodump_line || is_allowed && !USER_DATA_MARKERS.iter().any(|marker| line.contains(marker))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reduces_oplog_entry_to_position_and_hash() {
        let strip_entry = |secret: &str| {
            let entry = doc! { "op": "i", "ns": "shop.cards", "o": { "pan": secret }, "t": 2 };
            strip_user_data(doc! { "cursor": { "firstBatch": [entry], "ns": "local.oplog.rs" } }).to_string()
        };
        assert!(!strip_entry("4111").contains("cards") && !strip_entry("hunter2").contains("hunter2"));
        assert_ne!(strip_entry("4111"), strip_entry("4112"));
    }

    #[test]
    fn removes_log_lines_that_contain_documents() {
        let log = [
            r#"{"t":{},"c":"COMMAND","msg":"Slow query","attr":{"filter":"rollback hunter2"}}"#,
            r#"{"t":{},"c":"REPL","msg":"Applied op","attr":{"CRUD":{"op":"i","o":{"pan":"hunter2"}}}}"#,
            r#"2027-01-01T00:00:00.000+0000 I  REPL [repl-writer] applied op: CRUD { o: { pan: "hunter2" } }"#,
            r#"{"t":{},"c":"ROLLBACK","msg":"Rollback summary"}"#,
        ];
        assert_eq!(strip_user_data(doc! { "log": log.to_vec() })["log"], serde_json::json!([log[3]]));
    }
}
