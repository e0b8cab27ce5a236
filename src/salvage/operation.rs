//! Runs the record operations that a runbook can request: salvage, comparison and restore.

use super::{ReadProgress, RestoreJob, SalvageJob, StoreProvider, compare_content, run_restore, run_salvage};
use crate::{
    model::records::{DatasetFilter, RecordOperation, RecordOperationResult, SALVAGE_DIRECTORY, SalvageDirectory},
    transport::Transport,
};
use anyhow::Result;
use std::{path::Path, sync::Arc};

impl RecordOperation {
    /// Runs the operation. Its files are in the salvage subdirectory of `incident_directory`.
    pub async fn run_operation(
        &self,
        store_provider: &dyn StoreProvider,
        clock: &dyn Transport,
        incident_directory: &Path,
        progress: &Arc<ReadProgress>,
    ) -> Result<Vec<RecordOperationResult>> {
        Ok(match self {
            Self::Salvage { loser, winner } => {
                let job = SalvageJob {
                    store_provider,
                    sources: [loser, winner],
                    filter: &DatasetFilter::default(),
                    base_directory: incident_directory,
                    now: clock.get_current_time(),
                    progress,
                };
                vec![RecordOperationResult::Salvaged(run_salvage(&job).await?.into())]
            }
            Self::Compare(replicas) => {
                crate::util::private::create_directory(&incident_directory.join(SALVAGE_DIRECTORY))?;
                let work_directory =
                    crate::util::private::TempDirectory::new_in(&incident_directory.join(SALVAGE_DIRECTORY))?;
                vec![RecordOperationResult::Compared(
                    compare_content(store_provider, clock, replicas, work_directory.as_path(), progress).await,
                )]
            }
            Self::Restore { directory_names, target, accepted_identity } => {
                let (store, mut results) = (store_provider.open_store(target).await?, Vec::new());
                let restore_future = async {
                    for directory_name in directory_names {
                        let job = RestoreJob {
                            store: &*store,
                            target,
                            directory: &SalvageDirectory::from_name(incident_directory, directory_name),
                            accepted_identity: accepted_identity.as_deref(),
                            is_dry_run: false,
                            progress,
                        };
                        results.push(RecordOperationResult::Restored {
                            directory_name: directory_name.clone(),
                            totals: run_restore(&job).await?.totals,
                        });
                    }
                    anyhow::Ok(())
                };
                let result = restore_future.await;
                store.close_store().await;
                result.map(|()| results)?
            }
        })
    }
}
