//! The inventory of one member: collections, indexes, views, time series, users, roles and cluster settings.

use super::{
    MongoStore,
    commands::shorten_error,
    keys::canonicalize_value,
    namespaces::{
        MongoNamespaceKind, ROLES_NAMESPACE, SETTINGS_NAMESPACES, USERS_NAMESPACE, can_match_database,
        classify_namespace, matches_namespace, split_namespace,
    },
};
use crate::{model::records::DatasetFilter, salvage::CatalogObject};
use anyhow::Result;
use bson::{Bson, Document, doc};
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub const CATALOG_CONCURRENCY: usize = 8;

/// One result of `listCollections`.
pub struct MongoCollectionInfo {
    pub namespace: String,
    pub collection_type: String,
    pub uuid: String,
    pub options: Document,
}

impl MongoCollectionInfo {
    pub fn has_records(&self) -> bool {
        self.collection_type == "collection" && classify_namespace(&self.namespace) == MongoNamespaceKind::Records
    }

    /// Returns the reason for a manual review, if an insert would not simply add one document.
    pub fn get_review_reason(&self) -> Option<&'static str> {
        if self.collection_type != "collection" {
            Some("the name belongs to a view or a time series")
        } else if self.options.get_bool("capped").unwrap_or(false) {
            Some("the collection is capped, so an insert could evict one of the winner's documents")
        } else if self.options.contains_key("encryptedFields") {
            Some("the collection has encrypted fields, whose metadata only an encrypting client can maintain")
        } else {
            None
        }
    }
}

#[derive(Default)]
pub struct MongoInventory {
    pub collections: Vec<MongoCollectionInfo>,
    /// The name and `listCollections` error of each database that could not be listed.
    pub unreadable_databases: Vec<(String, String)>,
}

/// Canonicalizes numbers: clients send `1` as an int, a long or a double, which the server treats as equal.
fn convert_definition(value: impl Into<Bson>) -> Value {
    canonicalize_value(value.into()).into_relaxed_extjson()
}

/// JSON objects compare equal in any field order, so a value whose order matters becomes a string.
fn preserve_field_order(definition: &mut Document, field: &str) {
    if let Some(value) = definition.get_mut(field) {
        *value = convert_definition(std::mem::take(value)).to_string().into();
    }
}

fn describe_index(namespace: &str, mut index: Document) -> CatalogObject {
    let name = format!("{namespace}/{}", index.get_str("name").unwrap_or_default());
    for field in ["name", "v", "ns", "background"] {
        index.remove(field);
    }
    preserve_field_order(&mut index, "key");
    CatalogObject::new("index", name, convert_definition(index)).with_dataset(namespace)
}

/// Converts a user, a role or a cluster setting.
fn describe_document(kind: &str, mut document: Document) -> Result<CatalogObject> {
    let id = document.remove("_id").unwrap_or_default();
    for field in ["userId", "updateOpTime", "updateWallClockTime", "clusterParameterTime"] {
        document.remove(field);
    }
    // The digest covers the random salts, so it cannot be used to test a guessed password.
    if let Some(credentials) = document.remove("credentials") {
        document.insert("credentialsSha256", hex::encode(Sha256::digest(doc! { "": credentials }.to_vec()?)));
    }
    for field in ["roles", "privileges"] {
        if let Ok(grants) = document.get_array_mut(field) {
            grants.sort_by_cached_key(Bson::to_string);
        }
    }
    let name = id.as_str().map_or_else(|| id.to_string(), Into::into);
    Ok(CatalogObject::new(kind, name, convert_definition(document)))
}

impl MongoStore {
    pub(super) async fn find_collections(&self, database: &str, filter: Document) -> Result<Vec<MongoCollectionInfo>> {
        let parse_collection = |entry: Document| {
            let uuid = entry.get_document("info").ok().and_then(|info| info.get("uuid"));
            Ok(MongoCollectionInfo {
                namespace: format!("{database}.{}", entry.get_str("name")?),
                collection_type: entry.get_str("type").unwrap_or_default().into(),
                uuid: uuid.map(Bson::to_string).unwrap_or_default(),
                options: entry.get_document("options").cloned().unwrap_or_default(),
            })
        };
        let entries = self.collect_cursor(database, doc! { "listCollections": 1, "filter": filter }).await?;
        entries.into_iter().map(parse_collection).collect()
    }

    pub(super) async fn find_collection(&self, namespace: &str) -> Result<Option<MongoCollectionInfo>> {
        let (database, name) = split_namespace(namespace);
        Ok(self.find_collections(database, doc! { "name": name }).await?.pop())
    }

    /// Lists the collections that match `filter`, sorted by namespace.
    pub(super) async fn list_collections(&self, filter: &DatasetFilter) -> Result<MongoInventory> {
        // By default the server omits the databases that this user may not read.
        let command = doc! { "listDatabases": 1, "nameOnly": true, "authorizedDatabases": false };
        let (response, mut inventory) =
            (self.run_admin_command(command).await?.map_err(shorten_error)?, MongoInventory::default());
        for entry in response.get_array("databases")? {
            let database = entry.as_document().and_then(|entry| entry.get_str("name").ok()).unwrap_or_default();
            if can_match_database(filter, database) {
                match self.find_collections(database, doc! {}).await {
                    Ok(collections) => inventory.collections.extend(collections),
                    Err(error) => inventory.unreadable_databases.push((database.into(), format!("{error:#}"))),
                }
            }
        }
        inventory.collections.retain(|collection| matches_namespace(filter, &collection.namespace));
        inventory.collections.sort_by(|a, b| a.namespace.cmp(&b.namespace));
        Ok(inventory)
    }

    /// Lists the secondary indexes. The collection's options determine its `_id` index.
    async fn list_indexes(&self, namespace: &str) -> Result<Vec<Document>> {
        let (database, name) = split_namespace(namespace);
        let mut indexes = self.collect_cursor(database, doc! { "listIndexes": name }).await?;
        indexes.retain(|index| index.get_str("name").ok() != Some("_id_") && !index.contains_key("clustered"));
        Ok(indexes)
    }

    /// Returns the options and indexes of `namespace`, in the format that `create_dataset` reads.
    pub(super) async fn read_collection_definition(&self, namespace: &str) -> Result<Value> {
        let options = self.find_collection(namespace).await?.map(|collection| collection.options);
        let (options, indexes) = (Bson::from(options), Bson::from(self.list_indexes(namespace).await?));
        Ok(json!({ "options": options.into_canonical_extjson(), "indexes": indexes.into_canonical_extjson() }))
    }

    pub(super) async fn list_catalog_objects(&self, filter: &DatasetFilter) -> Result<Vec<CatalogObject>> {
        let MongoInventory { collections, unreadable_databases } = self.list_collections(filter).await?;
        let mut objects = unreadable_databases
            .into_iter()
            .map(|(name, reason)| CatalogObject::create_uncovered_object("database", name, reason))
            .collect_vec();
        let requests =
            collections.iter().map(|collection| self.describe_collection(collection, &collections)).collect_vec();
        objects.extend(stream::iter(requests).buffered(CATALOG_CONCURRENCY).concat().await);
        Ok(objects)
    }

    async fn describe_collection(
        &self,
        collection: &MongoCollectionInfo,
        collections: &[MongoCollectionInfo],
    ) -> Vec<CatalogObject> {
        let (namespace, mut options) = (collection.namespace.as_str(), collection.options.clone());
        let (database, name) = split_namespace(namespace);
        let create_uncovered_objects =
            |kind, reason: &str| vec![CatalogObject::create_uncovered_object(kind, namespace, reason)];
        match (classify_namespace(namespace), collection.collection_type.as_str()) {
            (MongoNamespaceKind::Internal, _) => {
                vec![CatalogObject::create_excluded_object(
                    "collection",
                    namespace,
                    "it holds only the server's own state",
                )]
            }
            (MongoNamespaceKind::NotCovered(reason), _) => create_uncovered_objects("collection", reason),
            (MongoNamespaceKind::Catalog, _) => self.describe_documents(namespace).await,
            (_, "view") => {
                preserve_field_order(&mut options, "pipeline");
                vec![CatalogObject::new("view", namespace, convert_definition(options))]
            }
            (_, "timeseries") => {
                let buckets_namespace = format!("{database}.system.buckets.{name}");
                if collections.iter().any(|collection| collection.namespace == buckets_namespace) {
                    vec![CatalogObject::new("time-series", namespace, convert_definition(options))]
                } else {
                    create_uncovered_objects(
                        "time-series",
                        "it has no system.buckets collection from which to read its measurements",
                    )
                }
            }
            (_, "collection") => {
                let object =
                    CatalogObject::new("collection", namespace, convert_definition(options)).with_dataset(namespace);
                let mut objects = vec![CatalogObject { is_deletable: false, ..object }];
                objects.extend(match self.list_indexes(namespace).await {
                    Ok(indexes) => indexes.into_iter().map(|index| describe_index(namespace, index)).collect(),
                    Err(error) => create_uncovered_objects("index", &format!("{error:#}")),
                });
                objects
            }
            (_, unknown_type) => {
                create_uncovered_objects("collection", &format!("its type, `{unknown_type}`, is unknown"))
            }
        }
    }

    async fn describe_documents(&self, namespace: &str) -> Vec<CatalogObject> {
        let kind = match namespace {
            USERS_NAMESPACE => "user",
            ROLES_NAMESPACE => "role",
            _ if SETTINGS_NAMESPACES.contains(&namespace) => "cluster-setting",
            // `listCollections` reports each document of `system.views`.
            _ => return Vec::new(),
        };
        let (database, name) = split_namespace(namespace);
        let documents = self.collect_cursor(database, doc! { "find": name }).await;
        documents
            .and_then(|documents| documents.into_iter().map(|document| describe_document(kind, document)).collect())
            .unwrap_or_else(|error| {
                let reason = format!("{namespace} could not be read, which the `backup` role permits: {error:#}");
                vec![CatalogObject::create_uncovered_object(kind, "*", reason)]
            })
    }
}
