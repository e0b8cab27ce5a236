//! Generates the operations of one seed. They depend only on the seed, the system and the initial state.

use super::operation::{
    CatalogKind, ObjectChange, ObjectId, ObjectState, OperationKind, OperationLog, PLACEHOLDER_VALUE, WorkloadDataset,
    WorkloadOperation, format_namespace,
};
use crate::cluster::LabSystem;
use fastrand::Rng;
use itertools::Itertools;

const BASE_INSERT_COUNT: usize = 16;
const BASE_STEP_COUNT: usize = 12;
const SIDE_STEP_COUNT: usize = 36;
const APPEND_COUNT: usize = 3;
const FORK_MARKER_COUNT: usize = 8;
const FORK_MARKER_PREFIX: &str = "fork-marker-";
/// The size of the per-dataset key pool that all phases share, so that the sides are likely to collide.
const SHARED_KEY_COUNT: usize = 8;

#[derive(Clone, Copy)]
enum WorkloadStep {
    Insert,
    InsertSharedKey,
    Update,
    Delete,
    Recreate,
    InsertTransaction,
    MixedTransaction,
    Move,
    CreateCatalogObject,
    ChangeCatalogObject,
    DropDataset,
    Refresh,
}

#[derive(Clone, Copy, Debug)]
enum OperationMix {
    Balanced,
    AppendOnly,
    DeleteHeavy,
}

impl OperationMix {
    fn select_random_step(self, rng: &mut Rng) -> WorkloadStep {
        // The weights for Balanced, AppendOnly and DeleteHeavy.
        const WEIGHTS: [(WorkloadStep, [usize; 3]); 12] = [
            (WorkloadStep::Insert, [6, 12, 4]),
            (WorkloadStep::InsertSharedKey, [4, 4, 4]),
            (WorkloadStep::Update, [5, 0, 2]),
            (WorkloadStep::Delete, [4, 0, 12]),
            (WorkloadStep::Recreate, [2, 0, 3]),
            (WorkloadStep::InsertTransaction, [2, 3, 1]),
            (WorkloadStep::MixedTransaction, [2, 0, 1]),
            (WorkloadStep::Move, [3, 0, 3]),
            (WorkloadStep::CreateCatalogObject, [3, 3, 2]),
            (WorkloadStep::ChangeCatalogObject, [2, 0, 2]),
            (WorkloadStep::DropDataset, [1, 0, 1]),
            (WorkloadStep::Refresh, [1, 1, 1]),
        ];
        let steps = WEIGHTS.iter().flat_map(|&(step, weights)| std::iter::repeat_n(step, weights[self as usize]));
        rng.choice(steps.collect_vec()).unwrap()
    }
}

#[derive(Clone, Copy)]
pub enum WorkloadPhase {
    BeforeSplit,
    Winner,
    /// The losing side with this index.
    Loser(usize),
}

pub struct WorkloadGenerator {
    system: LabSystem,
    namespace: String,
    /// Makes the keys and tokens of this phase unique.
    phase_label: String,
    rng: Rng,
    sequence_number: usize,
    log: OperationLog,
}

/// Generates one phase of `seed`. The log of a side ends with the operations that `is_final_operation` selects.
pub fn generate_log(system: LabSystem, seed: u32, phase: WorkloadPhase, initial_state: ObjectState) -> OperationLog {
    use OperationMix::*;
    let (phase_label, rng_stream, operation_mix) = match phase {
        WorkloadPhase::BeforeSplit => ("base".into(), 0, Balanced),
        WorkloadPhase::Winner => ("winner".into(), 1, [Balanced, AppendOnly, DeleteHeavy][seed as usize % 3]),
        WorkloadPhase::Loser(index) => (
            format!("loser{index}"),
            2 + index as u64,
            [Balanced, Balanced, DeleteHeavy, AppendOnly][(seed as usize + index) % 4],
        ),
    };
    let mut generator = WorkloadGenerator {
        system,
        namespace: format_namespace(seed),
        phase_label,
        rng: Rng::with_seed(u64::from(seed) << 8 | rng_stream).fork(),
        sequence_number: 0,
        log: OperationLog::from_state(initial_state),
    };
    generator.create_dataset(WorkloadDataset::Main);
    generator.create_dataset(WorkloadDataset::Appended);
    if let WorkloadPhase::BeforeSplit = phase {
        // An odd seed leaves `Volatile` for the sides to create.
        let has_volatile_dataset = seed.is_multiple_of(2);
        (0..BASE_INSERT_COUNT).for_each(|_| generator.add_step(WorkloadStep::Insert, has_volatile_dataset));
        (0..2).for_each(|_| generator.add_step(WorkloadStep::CreateCatalogObject, has_volatile_dataset));
        generator.add_random_steps(operation_mix, BASE_STEP_COUNT, has_volatile_dataset);
        generator.add_append_operations();
        if system.is_search_engine() {
            generator.add_fork_markers();
        }
    } else {
        let identical_record = ObjectId::Record { dataset: WorkloadDataset::Main, key: "identical".into() };
        generator.add_operation(OperationKind::Write, [(identical_record, Some("identical".into()))]);
        generator.add_random_steps(operation_mix, SIDE_STEP_COUNT, true);
        generator.add_append_operations();
        if system.is_search_engine() && seed % 8 < 6 {
            generator.add_operation(OperationKind::Flush, []);
        }
    }
    generator.log
}

/// Selects the appends and the flush. They run after every other operation of every seed on their side: ZooKeeper
/// can prove that a create was not in a `multi` with a delete or an update only if none follows it.
pub fn is_final_operation(operation: &WorkloadOperation) -> bool {
    operation.kind == OperationKind::Flush || operation.changes.iter().any(|change| is_appended_record(&change.object))
}

pub fn is_appended_record(object: &ObjectId) -> bool {
    matches!(object, ObjectId::Record { dataset: WorkloadDataset::Appended, .. })
}

/// The default of `tests/lab/elasticsearch`.
const DEFAULT_ELASTICSEARCH_VERSION: &str = "6";

/// Whether `system` is Elasticsearch, and `ELASTICSEARCH_VERSION` selects a major version below `major_version`.
pub fn is_elasticsearch_before(system: LabSystem, major_version: u32) -> bool {
    let selected_version = std::env::var("ELASTICSEARCH_VERSION").unwrap_or(DEFAULT_ELASTICSEARCH_VERSION.into());
    let selected_major_version = selected_version.split('.').next().and_then(|number| number.parse::<u32>().ok());
    system == LabSystem::Elasticsearch && selected_major_version.is_some_and(|selected| selected < major_version)
}

impl WorkloadGenerator {
    fn add_random_steps(&mut self, operation_mix: OperationMix, step_count: usize, has_volatile_dataset: bool) {
        for _ in 0..step_count {
            let step = operation_mix.select_random_step(&mut self.rng);
            self.add_step(step, has_volatile_dataset);
        }
    }

    /// Ends each shard of `Main` with a record that no side changes. Without it, an unused sequence number on the
    /// winner is ambiguous: it could be a delete from before or after the split.
    fn add_fork_markers(&mut self) {
        for index in 0..FORK_MARKER_COUNT {
            let key = format!("{FORK_MARKER_PREFIX}{index}");
            self.put_record(ObjectId::Record { dataset: WorkloadDataset::Main, key });
        }
    }

    fn add_append_operations(&mut self) {
        for _ in 0..APPEND_COUNT {
            let record = self.generate_record_id(WorkloadDataset::Appended);
            self.put_record(record);
        }
    }

    fn add_step(&mut self, step: WorkloadStep, has_volatile_dataset: bool) {
        let dataset = match (self.rng.u8(0..8), self.system) {
            (0 | 1, _) if has_volatile_dataset => WorkloadDataset::Volatile,
            (2, LabSystem::ZooKeeper) => WorkloadDataset::Acl,
            (2, LabSystem::Etcd) => WorkloadDataset::Leased,
            _ => WorkloadDataset::Main,
        };
        // A `multi` cannot set an ACL.
        let transaction_dataset = if dataset == WorkloadDataset::Acl { WorkloadDataset::Main } else { dataset };
        match (step, self.select_random_record(dataset), self.select_random_record(WorkloadDataset::Main)) {
            (WorkloadStep::InsertSharedKey, ..) => {
                let record = ObjectId::Record { dataset, key: self.select_shared_key() };
                if !self.log.final_state.contains_key(&record) {
                    self.put_record(record);
                }
            }
            (WorkloadStep::Update, Some(record), _) => self.put_record(record),
            (WorkloadStep::Delete, Some(record), _) => self.add_operation(OperationKind::Write, [(record, None)]),
            (WorkloadStep::Recreate, Some(record), _) => {
                self.add_operation(OperationKind::Write, [(record.clone(), None)]);
                self.put_record(record);
            }
            (WorkloadStep::InsertTransaction, ..) => {
                let shared_record = ObjectId::Record { dataset: WorkloadDataset::Main, key: self.select_shared_key() };
                let first_record = if self.rng.bool() && !self.log.final_state.contains_key(&shared_record) {
                    shared_record
                } else {
                    self.generate_record_id(WorkloadDataset::Main)
                };
                let token = self.generate_token(false);
                self.add_transaction((first_record, Some(token)), transaction_dataset);
            }
            (WorkloadStep::MixedTransaction, _, Some(record)) => {
                let token = self.generate_token(false);
                self.add_transaction((record, Some(token)), transaction_dataset);
            }
            (WorkloadStep::Move, _, Some(record)) => self.add_transaction((record, None), transaction_dataset),
            (WorkloadStep::CreateCatalogObject, ..) if self.system != LabSystem::ZooKeeper => {
                self.create_catalog_object()
            }
            (WorkloadStep::ChangeCatalogObject, ..) if self.system != LabSystem::ZooKeeper => {
                self.change_catalog_object()
            }
            (WorkloadStep::DropDataset, ..) => self.drop_volatile_dataset(),
            (WorkloadStep::Refresh, ..) if self.system.is_search_engine() => {
                self.add_operation(OperationKind::Refresh, [])
            }
            _ => {
                let record = self.generate_record_id(dataset);
                self.put_record(record);
            }
        }
    }

    fn add_operation(&mut self, kind: OperationKind, writes: impl IntoIterator<Item = (ObjectId, Option<String>)>) {
        let state = &mut self.log.final_state;
        let changes =
            writes.into_iter().map(|(object, value)| ObjectChange::apply_write(state, object, value)).collect();
        self.log.operations.push(WorkloadOperation { namespace: self.namespace.clone(), kind, changes });
    }

    /// Adds a transaction of `first_write` and an insert into `dataset`. OpenSearch gets two separate writes.
    fn add_transaction(&mut self, first_write: (ObjectId, Option<String>), dataset: WorkloadDataset) {
        self.create_dataset(dataset);
        let writes = [first_write, (self.generate_record_id(dataset), Some(self.generate_token(false)))];
        if self.system.is_search_engine() {
            writes.into_iter().for_each(|write| self.add_operation(OperationKind::Write, [write]));
        } else {
            self.add_operation(OperationKind::Transaction, writes);
        }
    }

    fn put_record(&mut self, record: ObjectId) {
        if let ObjectId::Record { dataset, .. } = record {
            self.create_dataset(dataset);
        }
        let token = self.generate_token(true);
        self.add_operation(OperationKind::Write, [(record, Some(token))]);
    }

    /// Does nothing if `dataset` exists, or in etcd, where a prefix is not an object.
    fn create_dataset(&mut self, dataset: WorkloadDataset) {
        let container = ObjectId::Container { dataset };
        if self.system != LabSystem::Etcd && !self.log.final_state.contains_key(&container) {
            self.add_operation(OperationKind::CreateDataset, [(container, Some(PLACEHOLDER_VALUE.into()))]);
        }
    }

    fn drop_volatile_dataset(&mut self) {
        let container = Some(ObjectId::Container { dataset: WorkloadDataset::Volatile });
        let container = container.filter(|container| self.log.final_state.contains_key(container));
        let objects = container.into_iter().chain(self.list_records(WorkloadDataset::Volatile)).collect_vec();
        if !objects.is_empty() {
            self.add_operation(OperationKind::DropDataset, objects.into_iter().map(|object| (object, None)));
        }
    }

    fn create_catalog_object(&mut self) {
        use CatalogKind::*;
        let kinds: &[CatalogKind] = match self.system {
            LabSystem::Elasticsearch if is_elasticsearch_before(self.system, 5) => &[Alias, Template],
            LabSystem::OpenSearch | LabSystem::Elasticsearch => &[Alias, Template, Pipeline],
            LabSystem::MongoDb => &[Index, View, Role, User],
            LabSystem::Etcd => &[Role, User],
            LabSystem::ZooKeeper => &[],
        };
        let Some(&kind) = self.rng.choice(kinds) else { return };
        // Use only 4 names per kind, so that the sides collide.
        let object = ObjectId::Catalog { kind, name: format!("{}-{kind}-{}", self.namespace, self.rng.u8(0..4)) };
        if !self.log.final_state.contains_key(&object) {
            let value = if self.can_store_token(kind) { self.generate_token(false) } else { PLACEHOLDER_VALUE.into() };
            self.add_operation(OperationKind::Catalog, [(object, Some(value))]);
        }
    }

    fn change_catalog_object(&mut self) {
        let objects = self.log.final_state.keys().filter(|object| matches!(object, ObjectId::Catalog { .. }));
        if let Some(object @ ObjectId::Catalog { kind, .. }) = self.rng.choice(objects.cloned().collect_vec()) {
            let value = (self.can_store_token(kind) && self.rng.bool()).then(|| self.generate_token(false));
            self.add_operation(OperationKind::Catalog, [(object, value)]);
        }
    }

    fn can_store_token(&self, kind: CatalogKind) -> bool {
        (self.system, kind) != (LabSystem::Etcd, CatalogKind::User)
    }

    fn list_records(&self, selected_dataset: WorkloadDataset) -> Vec<ObjectId> {
        let is_selected =
            |object: &&ObjectId| matches!(object, ObjectId::Record { dataset, .. } if *dataset == selected_dataset);
        self.log.final_state.keys().filter(is_selected).cloned().collect()
    }

    fn select_random_record(&mut self, dataset: WorkloadDataset) -> Option<ObjectId> {
        let mut records = self.list_records(dataset);
        records.retain(|record| !matches!(record, ObjectId::Record { key, .. } if key.starts_with(FORK_MARKER_PREFIX)));
        self.rng.choice(records)
    }

    fn select_shared_key(&mut self) -> String {
        format!("shared-{}-key", self.rng.usize(0..SHARED_KEY_COUNT))
    }

    /// The key ends in a non-digit, because salvage treats a znode with a numeric suffix as possibly sequential.
    fn generate_record_id(&mut self, dataset: WorkloadDataset) -> ObjectId {
        self.sequence_number += 1;
        let suffix = if self.rng.u8(0..6) == 0 { "routed" } else { "key" };
        ObjectId::Record { dataset, key: format!("{}-{}-{suffix}", self.phase_label, self.sequence_number) }
    }

    /// The suffix selects the payload that the client stores.
    fn generate_token(&mut self, can_be_large: bool) -> String {
        self.sequence_number += 1;
        let suffix = match self.rng.u8(0..24) {
            0 if can_be_large => "large",
            1..8 => "binary",
            _ => "text",
        };
        format!("{}-v{}-{suffix}", self.phase_label, self.sequence_number)
    }
}
