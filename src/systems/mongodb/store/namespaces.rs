//! Classifies namespaces as records, catalog objects or internal server state.

use crate::model::records::DatasetFilter;

pub const USERS_NAMESPACE: &str = "admin.system.users";
pub const ROLES_NAMESPACE: &str = "admin.system.roles";
pub const SETTINGS_NAMESPACES: [&str; 2] = ["config.settings", "config.clusterParameters"];

/// Sessions, signing keys, caches and the progress of running operations, which a server rebuilds by itself.
/// Any other collection in `config` is compared, so one that a later version adds is not skipped.
pub const INTERNAL_NAMESPACES: [&str; 26] = [
    "admin.system.keys",
    "admin.system.version",
    "config.analyzeShardKeySplitPoints",
    "config.external_validation_keys",
    "config.image_collection",
    "config.lockpings",
    "config.locks",
    "config.migrationCoordinators",
    "config.mongos",
    "config.rangeDeletions",
    "config.sampledQueries",
    "config.sampledQueriesDiff",
    "config.shardMergeRecipients",
    "config.shardSplitDonors",
    "config.system.indexBuilds",
    "config.system.preimages",
    "config.system.sessions",
    "config.system.sharding_ddl_coordinators",
    "config.tenantMigrationDonors",
    "config.tenantMigrationRecipients",
    "config.transaction_coordinators",
    "config.transactions",
    "config.user_writes_critical_sections",
    "config.vectorClock",
    "local.oplog.rs",
    "local.startup_log",
];
pub const ROUTING_CACHE_PREFIX: &str = "config.cache.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MongoNamespaceKind {
    Records,
    /// Its documents are reported as catalog objects.
    Catalog,
    Internal,
    /// Not compared; the field is the reason.
    NotCovered(&'static str),
}

/// Returns the database and the collection.
pub fn split_namespace(namespace: &str) -> (&str, &str) {
    namespace.split_once('.').unwrap_or((namespace, ""))
}

pub fn classify_namespace(namespace: &str) -> MongoNamespaceKind {
    match split_namespace(namespace) {
        (_, "system.profile") => MongoNamespaceKind::Internal,
        ("local", name) if name.starts_with("replset.") || name.starts_with("system.") => MongoNamespaceKind::Internal,
        (_, "system.views") => MongoNamespaceKind::Catalog,
        (database, _) if !["admin", "config", "local"].contains(&database) => MongoNamespaceKind::Records,
        _ if INTERNAL_NAMESPACES.contains(&namespace) || namespace.starts_with(ROUTING_CACHE_PREFIX) => {
            MongoNamespaceKind::Internal
        }
        _ if [USERS_NAMESPACE, ROLES_NAMESPACE].contains(&namespace) || SETTINGS_NAMESPACES.contains(&namespace) => {
            MongoNamespaceKind::Catalog
        }
        ("local", _) => {
            MongoNamespaceKind::NotCovered("a collection in `local` is not replicated, so each member has its own")
        }
        _ if can_contain_secrets(namespace) => {
            MongoNamespaceKind::NotCovered("it may contain credentials, so it is not exported")
        }
        _ => MongoNamespaceKind::Records,
    }
}

/// `mongorestore` stages users in `admin.tempusers`.
pub fn can_contain_secrets(namespace: &str) -> bool {
    match split_namespace(namespace) {
        ("admin", name) => {
            name == "tempusers"
                || name.starts_with("system.") && name != "system.js" && !name.starts_with("system.buckets.")
        }
        ("config", _) => INTERNAL_NAMESPACES.contains(&namespace),
        _ => false,
    }
}

/// A `system.buckets.NAME` collection, which stores a time series, also matches a filter for `NAME`.
pub fn matches_namespace(filter: &DatasetFilter, namespace: &str) -> bool {
    let (database, collection) = split_namespace(namespace);
    filter.matches_name(namespace)
        || filter.matches_name(database)
        || collection
            .strip_prefix("system.buckets.")
            .is_some_and(|name| filter.matches_name(&format!("{database}.{name}")))
}

/// False only if `filter` can match no namespace in `database`.
pub fn can_match_database(filter: &DatasetFilter, database: &str) -> bool {
    let mut prefixes = filter.0.iter().map(|pattern| split_namespace(pattern).0);
    filter.0.is_empty() || prefixes.any(|prefix| prefix == database || prefix.contains(['*', '?']))
}
