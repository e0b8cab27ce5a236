//! The operations of a workload, in the JSON form that `tests/lab/workload` reads, and their effect on a state.

use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fmt};

/// The placeholder value of an object that cannot store a token.
pub const PLACEHOLDER_VALUE: &str = "present";

/// The objects of one seed, each with the token of the write that produced it.
pub type ObjectState = BTreeMap<ObjectId, String>;

/// An index, collection, parent znode or key prefix of one seed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WorkloadDataset {
    Main,
    /// Receives only inserts.
    Appended,
    /// May be created after the split, dropped and re-created.
    Volatile,
    /// ZooKeeper only: an update changes the znode's ACL and not its data.
    Acl,
    /// etcd only: each key has a lease.
    Leased,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CatalogKind {
    Alias,
    Template,
    Pipeline,
    Index,
    View,
    Role,
    User,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum ObjectId {
    Record {
        dataset: WorkloadDataset,
        key: String,
    },
    /// The index, collection or parent znode itself.
    Container {
        dataset: WorkloadDataset,
    },
    Catalog {
        kind: CatalogKind,
        name: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ChangeAction {
    Create,
    Update,
    Delete,
}

#[derive(Clone, Debug, Serialize)]
pub struct ObjectChange {
    #[serde(flatten)]
    pub object: ObjectId,
    pub action: ChangeAction,
    /// `None` for a delete.
    pub value: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum OperationKind {
    Write,
    Transaction,
    Catalog,
    CreateDataset,
    /// Its changes are the container's delete, and then one delete for each record.
    DropDataset,
    Refresh,
    Flush,
    Compact,
}

#[derive(Clone, Debug, Serialize)]
pub struct WorkloadOperation {
    pub namespace: String,
    pub kind: OperationKind,
    pub changes: Vec<ObjectChange>,
}

/// The prefix of every name that `seed` uses. Its width is fixed, so no namespace contains another.
pub fn format_namespace(seed: u32) -> String {
    format!("s{seed:06}")
}

impl ObjectChange {
    /// Builds the change that gives `object` the value `value`, and applies it to `state`.
    pub fn apply_write(state: &mut ObjectState, object: ObjectId, value: Option<String>) -> Self {
        let action = match &value {
            Some(value) => {
                state.insert(object.clone(), value.clone()).map_or(ChangeAction::Create, |_| ChangeAction::Update)
            }
            None => state.remove(&object).map(|_| ChangeAction::Delete).expect("the object to delete must exist"),
        };
        Self { object, action, value }
    }
}

/// The acknowledged operations of one seed in one phase, with the state before and after them.
#[derive(Clone, Default)]
pub struct OperationLog {
    pub initial_state: ObjectState,
    pub operations: Vec<WorkloadOperation>,
    pub final_state: ObjectState,
}

impl OperationLog {
    pub fn from_state(state: ObjectState) -> Self {
        Self { initial_state: state.clone(), operations: Vec::new(), final_state: state }
    }

    /// Lists the changes to `object` in order, each with the index of its operation.
    pub fn list_changes(&self, object: &ObjectId) -> impl Iterator<Item = (usize, &ObjectChange)> {
        self.operations.iter().enumerate().flat_map(move |(index, operation)| {
            operation.changes.iter().filter(move |change| change.object == *object).map(move |change| (index, change))
        })
    }

    pub fn has_action(&self, object: &ObjectId, action: ChangeAction) -> bool {
        self.list_changes(object).any(|(_, change)| change.action == action)
    }

    pub fn has_net_effect(&self, object: &ObjectId) -> bool {
        self.initial_state.get(object) != self.final_state.get(object)
    }

    pub fn has_deletes(&self) -> bool {
        self.operations
            .iter()
            .flat_map(|operation| &operation.changes)
            .any(|change| change.action == ChangeAction::Delete)
    }
}

impl fmt::Display for WorkloadDataset {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl fmt::Display for CatalogKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Record { dataset, key } => write!(formatter, "{dataset}/{key}"),
            Self::Container { dataset } => write!(formatter, "dataset {dataset}"),
            Self::Catalog { kind, name } => write!(formatter, "{kind} {name}"),
        }
    }
}

impl fmt::Display for ObjectChange {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?} {}", self.action, self.object)?;
        self.value.iter().try_for_each(|value| write!(formatter, " = {value}"))
    }
}
