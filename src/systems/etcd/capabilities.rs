//! The behaviors that differ between etcd releases.

use crate::systems::version::{Capability, ServerVersion};

pub const NEWEST_TESTED_VERSION: ServerVersion = ServerVersion(3, 5, 30);

#[derive(Clone, Copy)]
pub enum EtcdCapability {
    /// The `/v3` gateway, learners, and the applied index in the status.
    V3Gateway,
    /// A crash cannot lose an entry that is recorded as applied.
    CrashConsistency,
    /// The client port serves `/v3/maintenance/hashkv`. Otherwise only the peer port returns a hash as JSON.
    GatewayHash,
    /// A member can be added while a voter is down, if the enlarged cluster would still have a quorum.
    AddWithVoterDown,
    /// `--force-new-cluster` removes every other voter and learner, and cannot make the log unreadable after a crash.
    ReliableForce,
    /// `--feature-gates` replaces the `--experimental-` flags.
    FeatureGates,
}

impl Capability for EtcdCapability {
    fn list_first_releases(&self) -> &'static [ServerVersion] {
        match self {
            Self::V3Gateway => &[ServerVersion(3, 4, 0)],
            Self::CrashConsistency => &[ServerVersion(3, 4, 0), ServerVersion(3, 5, 3)],
            Self::GatewayHash => &[ServerVersion(3, 5, 10)],
            Self::AddWithVoterDown => &[ServerVersion(3, 5, 30), ServerVersion(3, 6, 11)],
            Self::ReliableForce => &[ServerVersion(3, 5, 36), ServerVersion(3, 6, 17), ServerVersion(3, 7, 4)],
            Self::FeatureGates => &[ServerVersion(3, 6, 0)],
        }
    }
}

impl EtcdCapability {
    /// `None` if `version` is not a version number.
    pub fn check_version(self, version: &str) -> Option<bool> {
        Some(ServerVersion::parse(version)?.has_capability(self))
    }
}
