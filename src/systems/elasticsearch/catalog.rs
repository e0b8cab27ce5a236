//! Reads catalog objects (indices, mappings, settings, templates, pipelines) from one node's local cluster state.

use super::{
    capabilities::EsVersion,
    client::{EsRestClient, encode_component},
    metadata::{EsIndexMetadata, is_excluded_telemetry, list_mapping_fields},
};
use crate::{
    model::{records::DatasetFilter, request::HttpMethod},
    salvage::CatalogObject,
    util::redact,
};
use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use wildmatch::WildMatch;

/// Index settings that the server assigns.
const SERVER_INDEX_SETTINGS: [&str; 10] = [
    "uuid",
    "creation_date",
    "provided_name",
    "version",
    "history",
    "resize",
    "shrink",
    "remote_store",
    "verified_before_close",
    "verified_read_only",
];
/// Index settings for write blocks and shard allocation, which a recovery changes.
const OPERATIONAL_INDEX_SETTINGS: [&str; 2] = ["blocks", "routing"];
const OPERATIONAL_CLUSTER_SETTINGS: [&str; 6] = [
    "cluster.blocks.*",
    "cluster.metadata.unsafe-bootstrap",
    "cluster.routing.allocation.enable",
    "cluster.routing.allocation.exclude.*",
    "cluster.routing.rebalance.enable",
    "discovery.zen.minimum_master_nodes",
];
/// Metadata keys that describe the cluster itself and contain no user-defined object.
const STRUCTURAL_KEYS: [&str; 5] =
    ["cluster_uuid", "cluster_uuid_committed", "cluster_coordination", "index-graveyard", "version"];
const SERVER_TASKS: [&str; 3] = ["health-node", "geoip-downloader", "enterprise-geoip-downloader"];
const TIMESTAMP_KEYS: [&str; 5] =
    ["created_date", "created_date_millis", "modified_date", "modified_date_millis", "modified_date_string"];
/// Data stream keys that track the backing indices, which are compared separately as indices.
const DATA_STREAM_STATE_KEYS: [&str; 6] =
    ["indices", "generation", "failure_indices", "rollover_on_write", "failure_rollover_on_write", "auto_sharding"];
const TELEMETRY_REASON: &str = "the server records its own activity in it; name it in --only to compare it";

/// Whether `key` (without its `index.` prefix) is user-defined: neither server-assigned nor changed by a recovery.
pub fn is_user_index_setting(key: &str) -> bool {
    let setting_group = key.split('.').next().unwrap_or_default();
    !SERVER_INDEX_SETTINGS.contains(&setting_group) && !OPERATIONAL_INDEX_SETTINGS.contains(&setting_group)
}

pub async fn read_catalog_objects(client: &EsRestClient, filter: &DatasetFilter) -> Result<Vec<CatalogObject>> {
    let (version, mut objects) = (client.get_version().await?, Vec::new());
    for index_name in
        client.read_index_list().await?.indices.into_keys().filter(|index_name| filter.matches_name(index_name))
    {
        if is_excluded_telemetry(&index_name, filter) {
            objects.push(CatalogObject::create_excluded_object("index", index_name, TELEMETRY_REASON));
            continue;
        }
        let index_objects = match client.read_index(&index_name).await {
            Ok(index) => {
                let aliases = read_aliases(client, &index_name, &index).await;
                [list_index_objects(&index_name, &index, version), aliases].concat()
            }
            Err(error) => vec![CatalogObject::create_uncovered_object("index", &index_name, format!("{error:#}"))],
        };
        objects.extend(index_objects.into_iter().map(|object| object.with_dataset(&index_name)));
    }
    // `filter` selects indices, so a non-empty filter excludes all cluster-level objects.
    if filter.0.is_empty() {
        objects.extend(read_cluster_objects(client).await?);
        objects.extend(read_cluster_settings(client).await.unwrap_or_else(|error| {
            vec![CatalogObject::create_uncovered_object("cluster-setting", "*", format!("{error:#}"))]
        }));
    }
    Ok(objects)
}

/// A definition that contains a credential is stored masked, with a digest that still detects a change.
fn build_catalog_object(kind: &str, name: impl Into<String>, mut definition: Value) -> CatalogObject {
    definition.sort_all_objects();
    let text = definition.to_string();
    let masked_text = redact::mask_secrets(&text);
    if masked_text != text {
        definition = json!({ "masked": masked_text, "sha256": hex::encode(Sha256::digest(&text)) });
    }
    CatalogObject::new(kind, name, definition)
}

/// Includes `key` in the definition, because secret masking detects a credential by its key.
fn build_setting(kind: &str, name: String, key: &str, setting_value: &Value) -> CatalogObject {
    build_catalog_object(kind, name, json!({ key: setting_value }))
}

fn list_index_objects(index_name: &str, index: &EsIndexMetadata, version: EsVersion) -> Vec<CatalogObject> {
    let mark_object_undeletable = |object| CatalogObject { is_deletable: false, ..object };
    let mut objects =
        vec![mark_object_undeletable(build_catalog_object("index", index_name, json!({ "state": index.state })))];
    let uncovered_reason = match index.is_closed() {
        true => Some("the index is closed; open it to compare its documents"),
        false => index.find_incomplete_source_reason(version),
    };
    objects
        .extend(uncovered_reason.map(|reason| CatalogObject::create_uncovered_object("documents", index_name, reason)));
    for (key, value) in &index.settings {
        let unprefixed_key = key.strip_prefix("index.").unwrap_or(key);
        // A recovery changes the number of replicas, and so does `auto_expand_replicas`.
        if is_user_index_setting(unprefixed_key) && unprefixed_key != "number_of_replicas" {
            objects.push(build_setting("index-setting", format!("{index_name}/{unprefixed_key}"), key, value));
        }
    }
    for (mapping_type, mapping) in &index.mappings {
        let name_prefix =
            if mapping_type == "_doc" { format!("{index_name}/") } else { format!("{index_name}/{mapping_type}/") };
        for (key, value) in mapping.iter().filter(|(key, _)| *key != "properties") {
            objects.push(build_setting("mapping-option", format!("{name_prefix}{key}"), key, value));
        }
        let fields = list_mapping_fields(mapping, &name_prefix).into_iter();
        objects.extend(fields.map(|field| {
            mark_object_undeletable(build_catalog_object("mapping-field", field.path, field.options.into()))
        }));
    }
    objects
}

/// The cluster state has only the names of aliases, without their filters and routing.
async fn read_aliases(client: &EsRestClient, index_name: &str, index: &EsIndexMetadata) -> Vec<CatalogObject> {
    if index.aliases.is_empty() {
        return Vec::new();
    }
    let definitions_future = async {
        let path = format!("/{}/_alias", encode_component(index_name));
        let response = client.send_request(HttpMethod::Get, &format!("{path}?local=true"), None).await?;
        // A version that always reads the local state can reject `local=true` with HTTP 400.
        if response.status == 400 { client.get_json(&path).await } else { response.parse_body::<Value>() }
    };
    let response = definitions_future.await;
    let build_alias = |alias: &String| {
        let name = format!("{index_name}/{alias}");
        match response.as_ref().map(|response| response[index_name]["aliases"].get(alias)) {
            Ok(Some(definition)) => build_catalog_object("alias", name, definition.clone()),
            Ok(None) => {
                CatalogObject::create_uncovered_object("alias", name, "the server does not return its definition")
            }
            Err(error) => CatalogObject::create_uncovered_object("alias", name, format!("{error:#}")),
        }
    };
    index.aliases.iter().map(build_alias).collect()
}

async fn read_cluster_settings(client: &EsRestClient) -> Result<Vec<CatalogObject>> {
    #[derive(Deserialize)]
    struct EsSettingsResponse {
        persistent: Map<String, Value>,
        transient: Map<String, Value>,
    }
    let EsSettingsResponse { persistent, transient } =
        client.get_json("/_cluster/settings?local=true&flat_settings=true").await?;
    let mut objects = Vec::new();
    for (scope, settings) in [("persistent", persistent), ("transient", transient)] {
        for (key, value) in &settings {
            let name = format!("{scope}/{key}");
            let is_operational =
                OPERATIONAL_CLUSTER_SETTINGS.iter().any(|pattern| WildMatch::new(pattern).matches(key));
            objects.push(match is_operational {
                true => CatalogObject::create_excluded_object("cluster-setting", name, "a recovery changes it"),
                false => build_setting("cluster-setting", name, key, value),
            });
        }
    }
    Ok(objects)
}

async fn read_cluster_objects(client: &EsRestClient) -> Result<Vec<CatalogObject>> {
    // Excluding `indices` in `filter_path` keeps sections of unknown kinds, which an index filter would drop.
    let sections: BTreeMap<String, Value> = client.read_metadata("", "metadata,-metadata.indices").await?;
    let sections = sections.iter().filter(|(key, _)| *key != "indices" && !STRUCTURAL_KEYS.contains(&key.as_str()));
    let list_objects = |(key, section): (&String, &Value)| {
        list_section_objects(key, section).unwrap_or_else(|error| {
            vec![CatalogObject::create_uncovered_object("custom-metadata", key, format!("{error:#}"))]
        })
    };
    Ok(sections.filter(|(_, section)| has_values(section)).flat_map(list_objects).collect())
}

fn has_values(value: &Value) -> bool {
    match value {
        Value::Object(map) => map.values().any(has_values),
        Value::Array(items) => items.iter().any(has_values),
        scalar => !scalar.is_null(),
    }
}

/// The entries of a map, or of an array whose items have an `id`.
fn list_entries(collection: &Value) -> Result<Vec<(&str, &Value)>> {
    let entries = match collection {
        Value::Object(map) => Some(map.iter().map(|(name, entry)| (name.as_str(), entry)).collect()),
        Value::Array(items) => items.iter().map(|item| Some((item["id"].as_str()?, item))).collect(),
        _ => None,
    };
    entries.context("this cluster metadata has an unknown structure")
}

fn remove_keys(definition: &Value, keys: &[&str]) -> Value {
    let mut definition = definition.clone();
    if let Some(map) = definition.as_object_mut() {
        map.retain(|key, _| !keys.contains(&key.as_str()));
    }
    definition
}

/// Builds one object per entry of `collection`. `definition_key` selects the user-defined part of each entry.
fn list_definitions(kind: &str, collection: &Value, definition_key: Option<&str>) -> Result<Vec<CatalogObject>> {
    let build_definition = |(name, entry): (&str, &Value)| {
        let definition = definition_key.and_then(|key| entry.get(key)).unwrap_or(entry);
        build_catalog_object(kind, name, remove_keys(definition, &TIMESTAMP_KEYS))
    };
    Ok(list_entries(collection)?.into_iter().map(build_definition).collect())
}

fn list_section_objects(key: &str, section: &Value) -> Result<Vec<CatalogObject>> {
    let map_entries = |collection, build_entry: fn(&str, &Value) -> CatalogObject| {
        anyhow::Ok(list_entries(collection)?.into_iter().map(|(name, entry)| build_entry(name, entry)).collect())
    };
    match key {
        "templates" => list_definitions("legacy-template", section, None),
        "index_template" => list_definitions("index-template", &section[key], None),
        "component_template" => list_definitions("component-template", &section[key], None),
        "ingest" => list_definitions("ingest-pipeline", &section["pipeline"], Some("config")),
        "search_pipeline" => list_definitions("search-pipeline", &section["pipeline"], Some("config")),
        "stored_scripts" => list_definitions("stored-script", section, None),
        "index_lifecycle" => list_definitions("lifecycle-policy", &section["policies"], Some("policy")),
        "snapshot_lifecycle" => list_definitions("snapshot-policy", &section["policies"], Some("policy")),
        "model_registry" => list_definitions("inference-endpoint", &section["models"], None),
        // Each is compared as a whole. `ml` has the jobs and datafeeds that were created before 6.6.
        "ml" | "transform" | "ccr_auto_follow" => {
            Ok(vec![build_catalog_object("custom-metadata", key, section.clone())])
        }
        "repositories" => map_entries(section, build_repository),
        "persistent_tasks" => map_entries(&section["tasks"], build_task),
        "data_stream" => {
            let mut objects: Vec<CatalogObject> = map_entries(&section[key], build_data_stream)?;
            if let Some(aliases) = section.get("data_stream_aliases") {
                objects.extend(list_definitions("data-stream-alias", aliases, None)?);
            }
            Ok(objects)
        }
        "reserved_state" => Ok(vec![CatalogObject::create_excluded_object(
            "custom-metadata",
            key,
            "it only marks the objects that come from the nodes' configuration files",
        )]),
        _ => anyhow::bail!("this kind of cluster metadata is unknown"),
    }
}

fn build_repository(name: &str, entry: &Value) -> CatalogObject {
    if name.starts_with("quorate-") {
        return CatalogObject::create_excluded_object("repository", name, "a recovery registers it for its snapshots");
    }
    build_catalog_object("repository", name, remove_keys(entry, &["uuid", "generation", "pending_generation"]))
}

fn build_task(id: &str, entry: &Value) -> CatalogObject {
    if SERVER_TASKS.contains(&id) {
        return CatalogObject::create_excluded_object("persistent-task", id, "the server starts it by itself");
    }
    let tasks = entry["task"].as_object().into_iter().flatten();
    build_catalog_object("persistent-task", id, tasks.map(|(name, task)| (name, task["params"].clone())).collect())
}

fn build_data_stream(name: &str, entry: &Value) -> CatalogObject {
    if is_excluded_telemetry(name, &DatasetFilter::default()) {
        return CatalogObject::create_excluded_object("data-stream", name, "the server records its own activity in it");
    }
    build_catalog_object("data-stream", name, remove_keys(entry, &DATA_STREAM_STATE_KEYS))
}
