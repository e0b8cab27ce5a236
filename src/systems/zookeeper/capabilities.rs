//! The differences between ZooKeeper releases.

use crate::systems::version::{Capability, ServerVersion};

pub const NEWEST_TESTED_VERSION: ServerVersion = ServerVersion(3, 10, 0);
const OLDEST_SUPPORTED_VERSION: ServerVersion = ServerVersion(3, 4, 0);

/// Whether `version` is in a release line from the oldest supported to the newest tested.
pub fn is_supported_version(version: &str) -> bool {
    ServerVersion::parse(version).is_some_and(|ServerVersion(major, minor, _)| {
        (OLDEST_SUPPORTED_VERSION..=NEWEST_TESTED_VERSION).contains(&ServerVersion(major, minor, 0))
    })
}

#[derive(Clone, Copy, Debug)]
pub enum ZkCapability {
    /// `conf` includes the server list, and the tree has `/zookeeper/config`.
    DynamicConfig,
    AdminServer,
    /// The AdminServer's `leader` and `voting_view` commands.
    LeaderCommand,
    /// The `standaloneEnabled` setting.
    StandaloneSetting,
    /// `multiRead` and `getAllChildrenNumber`. An older server closes the connection on them.
    BatchReads,
    /// The `hash` command, and `digest_mismatches_count` in `mntr`.
    TreeDigests,
    /// `quorum_size` in `mntr`.
    QuorumSizeMetric,
    /// Several peer addresses in one `server.N` line.
    MultipleAddresses,
    /// `oraclePath`, which lets one of two voters commit alone.
    OracleQuorum,
}

impl Capability for ZkCapability {
    fn list_first_releases(&self) -> &'static [ServerVersion] {
        match self {
            Self::DynamicConfig | Self::AdminServer | Self::StandaloneSetting => &[ServerVersion(3, 5, 0)],
            Self::LeaderCommand
            | Self::BatchReads
            | Self::TreeDigests
            | Self::QuorumSizeMetric
            | Self::MultipleAddresses => &[ServerVersion(3, 6, 0)],
            Self::OracleQuorum => &[ServerVersion(3, 8, 0)],
        }
    }
}

/// A version that does not parse is neither known to have a capability nor known to lack it.
impl ZkCapability {
    pub fn is_present_in(self, version: &str) -> bool {
        ServerVersion::parse(version).is_some_and(|version| version.has_capability(self))
    }

    pub fn is_absent_from(self, version: &str) -> bool {
        ServerVersion::parse(version).is_some_and(|version| !version.has_capability(self))
    }
}
