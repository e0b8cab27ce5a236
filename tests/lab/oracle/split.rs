//! The lab scenarios in which sides can differ in data.

use crate::cluster::LabSystem;

/// How a losing side's data relates to the winner's.
#[derive(Clone, Copy, PartialEq)]
pub enum SideAncestry {
    /// The side starts with every write from before the split.
    Shared,
    /// The side starts empty.
    Unrelated,
}

#[derive(Clone, Copy)]
pub struct SplitScenario {
    /// The scenario's name in the lab script.
    pub name: &'static str,
    pub node_count: usize,
    /// The winner's node that receives the writes.
    pub winner_node: usize,
    /// The nodes of each losing side that accepts writes. The first node of each side receives them.
    pub loser_sides: &'static [&'static [usize]],
    pub ancestry: SideAncestry,
    /// MongoDB's `w` on a losing side, if not `majority`.
    pub loser_write_concern: Option<&'static str>,
    /// If set, the writes run in this scenario, and the script's `rejoin` command then produces the state `name`.
    pub scenario_before_rejoin: Option<&'static str>,
    /// Whether that rejoin lets the server overwrite part of the loser's data before the incident starts.
    pub has_lossy_rejoin: bool,
    /// Whether the sides have equal votes, so that the test must select the winner.
    pub has_tied_votes: bool,
}

impl SplitScenario {
    fn new(name: &'static str, winner_node: usize, loser_sides: &'static [&'static [usize]]) -> Self {
        Self {
            name,
            node_count: 3,
            winner_node,
            loser_sides,
            ancestry: SideAncestry::Shared,
            loser_write_concern: None,
            scenario_before_rejoin: None,
            has_lossy_rejoin: false,
            has_tied_votes: false,
        }
    }

    fn with_rejoin(self, name: &'static str) -> Self {
        Self { name, scenario_before_rejoin: Some(self.name), ..self }
    }
}

/// The first split that the server version can reach is the default.
pub fn list_splits(system: LabSystem) -> Vec<SplitScenario> {
    match system {
        LabSystem::OpenSearch | LabSystem::Elasticsearch => {
            let forced_quorum_split = SplitScenario::new("unsafe-bootstrap", 2, &[&[1]]);
            vec![
                forced_quorum_split,
                SplitScenario::new("zen-two-masters", 2, &[&[1]]),
                SplitScenario { ancestry: SideAncestry::Unrelated, ..SplitScenario::new("two-clusters", 1, &[&[3]]) },
                // A node without a master acknowledges no write.
                SplitScenario::new("minority-isolated", 2, &[]),
                SplitScenario { has_lossy_rejoin: true, ..forced_quorum_split.with_rejoin("diverged-replica") },
                SplitScenario::new("zen-two-masters-healed", 2, &[&[1]]),
            ]
        }
        LabSystem::MongoDb => {
            let forced_quorum_split = SplitScenario::new("forced-reconfig", 2, &[&[1]]);
            vec![
                forced_quorum_split,
                SplitScenario { ancestry: SideAncestry::Unrelated, ..SplitScenario::new("second-set", 2, &[&[1]]) },
                SplitScenario { loser_write_concern: Some("1"), ..SplitScenario::new("stale-primary", 2, &[&[1]]) },
                // The member applies only the winner's oplog entries from after the workload, so it loses no write.
                forced_quorum_split.with_rejoin("silent-divergence"),
            ]
        }
        LabSystem::ZooKeeper => {
            let two_ensembles_split =
                SplitScenario { node_count: 5, ..SplitScenario::new("two-ensembles", 1, &[&[4, 5]]) };
            vec![
                two_ensembles_split,
                SplitScenario { has_tied_votes: true, ..SplitScenario::new("standalone", 1, &[&[2], &[3]]) },
                SplitScenario { has_lossy_rejoin: true, ..two_ensembles_split.with_rejoin("rejoined-diverged") },
            ]
        }
        LabSystem::Etcd => {
            let forced_quorum_split = SplitScenario::new("force-new-cluster", 1, &[&[3]]);
            vec![
                forced_quorum_split,
                SplitScenario::new("restored-snapshot", 1, &[&[3]]),
                forced_quorum_split.with_rejoin("force-new-cluster-healed"),
            ]
        }
    }
}
