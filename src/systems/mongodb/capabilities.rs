//! The differences between MongoDB versions. No other file compares versions.

use crate::systems::version::{Capability, ServerVersion};

pub const NEWEST_TESTED_VERSION: ServerVersion = ServerVersion(8, 3, 7);

/// The first release with each `maxWireVersion`. `hello` reports only this number, and needs no login.
const WIRE_VERSIONS: [(i32, ServerVersion); 9] = [
    (8, ServerVersion(4, 2, 0)),
    (9, ServerVersion(4, 4, 0)),
    (13, ServerVersion(5, 0, 0)),
    (17, ServerVersion(6, 0, 0)),
    (21, ServerVersion(7, 0, 0)),
    (25, ServerVersion(8, 0, 0)),
    (26, ServerVersion(8, 1, 0)),
    (27, ServerVersion(8, 2, 0)),
    (28, ServerVersion(8, 3, 0)),
];

#[derive(Clone, Copy)]
pub enum MongoCapability {
    /// `hello` is accepted in place of `isMaster`.
    HelloCommand,
    /// A config has a `term` unless it was forced.
    ConfigTerms,
    /// A query on `ts` seeks in the oplog without the `oplogReplay` flag.
    AutomaticOplogSeek,
    /// The default write concern depends on the voters and arbiters, and a reconfig that would change it is refused.
    ImplicitWriteConcern,
    /// `insert` accepts `bypassEmptyTsReplacement`.
    EmptyTimestampBypass,
    /// `buildInfo` requires a login.
    AuthenticatedBuildInfo,
}

impl Capability for MongoCapability {
    fn list_first_releases(&self) -> &'static [ServerVersion] {
        match self {
            Self::HelloCommand => &[ServerVersion(4, 2, 10), ServerVersion(4, 4, 2)],
            Self::ConfigTerms | Self::AutomaticOplogSeek => &[ServerVersion(4, 4, 0)],
            Self::ImplicitWriteConcern => &[ServerVersion(5, 0, 0)],
            Self::EmptyTimestampBypass => {
                &[ServerVersion(5, 0, 29), ServerVersion(6, 0, 17), ServerVersion(7, 0, 13), ServerVersion(8, 0, 0)]
            }
            Self::AuthenticatedBuildInfo => &[ServerVersion(8, 1, 0)],
        }
    }
}

impl MongoCapability {
    /// Whether every release that reports `max_wire_version` has this capability.
    pub fn is_in_wire_version(self, max_wire_version: i32) -> bool {
        let first_release = WIRE_VERSIONS.iter().rfind(|(wire_version, _)| *wire_version <= max_wire_version);
        first_release.is_some_and(|(_, release)| release.has_capability(self))
    }
}

/// Returns the `maxWireVersion` of `version`, or `None` if it is older than every supported release.
pub fn find_wire_version(version: ServerVersion) -> Option<i32> {
    WIRE_VERSIONS.iter().rfind(|(_, release)| *release <= version).map(|(wire_version, _)| *wire_version)
}

#[cfg(test)]
mod tests {
    use super::{MongoCapability::*, *};

    #[test]
    fn derives_capabilities_from_wire_version() {
        // 4.4.0 and 4.4.1 have wire version 9 and no `hello`.
        assert_eq!([8, 9, 13].map(|wire_version| HelloCommand.is_in_wire_version(wire_version)), [false, false, true]);
        assert_eq!([0, 8, 9].map(|wire_version| ConfigTerms.is_in_wire_version(wire_version)), [false, false, true]);
        assert!(!AuthenticatedBuildInfo.is_in_wire_version(25) && AuthenticatedBuildInfo.is_in_wire_version(99));
        assert_eq!([ServerVersion(4, 0, 28), ServerVersion(7, 0, 34)].map(find_wire_version), [None, Some(21)]);
    }
}
