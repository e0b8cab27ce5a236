//! The objects of a server's catalog that are not records, such as aliases, roles and index definitions.

use serde_json::Value;

/// In `differences.jsonl`, the `dataset` of a catalog object is this prefix followed by the object's `kind`.
pub const CATALOG_PREFIX: &str = "catalog:";

#[derive(Clone, Debug, PartialEq)]
pub struct CatalogObject {
    /// Lower case with hyphens, such as `index-template`.
    pub kind: String,
    /// Unique within `kind`.
    pub name: String,
    /// The dataset that the object belongs to and is dropped with.
    pub dataset: Option<String>,
    /// Whether the server can delete the object without dropping `dataset`. If false, an object that exists only on the
    /// winner cannot result from a delete on the loser.
    pub is_deletable: bool,
    pub content: CatalogContent,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CatalogContent {
    /// Equal on two clusters exactly when the objects are equivalent, so it has no id, timestamp or counter
    /// that the server assigns. It is written to the salvage files, so a credential appears only as a digest.
    Definition(Value),
    /// The reason why the object cannot be read or compared. This makes the salvage incomplete.
    NotCovered(String),
    /// The reason why the object is server-internal and contains no client write. It appears only in the inventory.
    Excluded(String),
}

impl CatalogObject {
    pub fn new(kind: &str, name: impl Into<String>, definition: Value) -> Self {
        Self {
            kind: kind.into(),
            name: name.into(),
            dataset: None,
            is_deletable: true,
            content: CatalogContent::Definition(definition),
        }
    }

    /// Use `*` as `name` when a whole kind cannot be listed.
    pub fn create_uncovered_object(kind: &str, name: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { content: CatalogContent::NotCovered(reason.into()), ..Self::new(kind, name, Value::Null) }
    }

    pub fn create_excluded_object(kind: &str, name: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { content: CatalogContent::Excluded(reason.into()), ..Self::new(kind, name, Value::Null) }
    }

    pub fn get_definition(&self) -> Option<&Value> {
        match &self.content {
            CatalogContent::Definition(definition) => Some(definition),
            CatalogContent::NotCovered(_) | CatalogContent::Excluded(_) => None,
        }
    }

    /// Whether `self` is not covered and matches `kind` and `name`, so that such an object may exist unread.
    pub fn can_hide_object(&self, kind: &str, name: &str) -> bool {
        let matches_pattern = |pattern: &str, value: &str| pattern == "*" || pattern == value;
        matches!(self.content, CatalogContent::NotCovered(_))
            && matches_pattern(&self.kind, kind)
            && matches_pattern(&self.name, name)
    }

    pub fn get_dataset_label(&self) -> String {
        format!("{CATALOG_PREFIX}{}", self.kind)
    }

    pub fn with_dataset(self, dataset: &str) -> Self {
        Self { dataset: Some(dataset.into()), ..self }
    }
}
