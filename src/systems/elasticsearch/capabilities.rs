//! The behaviors that differ between versions of Elasticsearch and OpenSearch.

use crate::{
    model::{diagnosis::Finding, view::ClusterNode},
    systems::version::{self, Capability, ServerVersion},
};

const NEWEST_TESTED_ELASTICSEARCH: ServerVersion = ServerVersion(8, 19, 21);
const NEWEST_TESTED_OPENSEARCH: ServerVersion = ServerVersion(3, 5, 0);
/// The release from which OpenSearch was forked. `compatibility.override_main_response_version` makes it report this.
const OPENSEARCH_FORK_VERSION: ServerVersion = ServerVersion(7, 10, 2);

#[derive(Clone, Copy, Debug)]
pub enum EsCapability {
    /// The node id is stored in the data directory. Earlier versions generate one at each start.
    PersistentNodeId,
    /// A `_nodes` response lists the nodes that failed to respond.
    NodeFailureList,
    /// The nodes info request accepts a timeout.
    NodesInfoTimeout,
    /// A `null` value resets a cluster setting.
    NullResetsSetting,
    /// The launcher takes a setting as `-Ename=value`. Earlier versions take `--name=value`.
    SettingOptionE,
    /// `ES_PATH_CONF` selects the configuration directory. Earlier versions use the setting `path.conf`.
    ConfigDirectoryVariable,
    /// The launcher reads `ES_JAVA_HOME` or `OPENSEARCH_JAVA_HOME`. Earlier versions read only `JAVA_HOME`.
    OwnJavaHomeVariable,
    /// The cluster state records deleted indices.
    IndexGraveyard,
    /// `|` separates `_shards:N` from the rest of a search preference. Earlier versions use `;`.
    PipeInPreference,
    /// An index can have a default pipeline, which `pipeline=_none` bypasses. Earlier versions look up that name.
    DefaultPipeline,
    /// A request can address a document without its mapping type.
    TypelessApi,
    /// `_source` omits vector fields by default.
    SourceExcludesVectors,
    /// A search returns `_seq_no` and `_primary_term` on request.
    SeqNoInHits,
    /// Elections use terms and voting configurations, which replace Zen discovery.
    ClusterCoordination,
    VotingOnlyRole,
    /// `GET /_dangling` exists.
    DanglingIndicesApi,
    /// The launcher passes the configuration directory on stdin, so the JVM arguments lack it.
    ConfigDirectoryOnStdin,
    /// A node that has not joined a cluster since it started reports its stored cluster UUID instead of `_na_`.
    StoredUuidBeforeJoin,
    /// The role `cluster_manager` replaces `master`.
    ClusterManagerRole,
}

/// The first releases with a capability. An empty list means that no release has it.
struct FirstReleases(&'static [ServerVersion]);

impl Capability for FirstReleases {
    fn list_first_releases(&self) -> &'static [ServerVersion] {
        self.0
    }
}

impl EsCapability {
    fn get_elasticsearch_releases(self) -> FirstReleases {
        use EsCapability::*;
        FirstReleases(match self {
            PersistentNodeId | NodeFailureList | NodesInfoTimeout | NullResetsSetting => &[ServerVersion(5, 0, 0)],
            IndexGraveyard | PipeInPreference => &[ServerVersion(5, 0, 0)],
            DefaultPipeline => &[ServerVersion(6, 5, 0)],
            SeqNoInHits => &[ServerVersion(6, 7, 0)],
            SettingOptionE => &[ServerVersion(5, 0, 0)],
            ConfigDirectoryVariable => &[ServerVersion(6, 0, 0)],
            OwnJavaHomeVariable => &[ServerVersion(7, 12, 0)],
            ClusterCoordination => &[ServerVersion(7, 0, 0)],
            TypelessApi => &[ServerVersion(7, 0, 0)],
            VotingOnlyRole => &[ServerVersion(7, 3, 0)],
            DanglingIndicesApi => &[ServerVersion(7, 9, 0)],
            ConfigDirectoryOnStdin => &[ServerVersion(8, 3, 0)],
            StoredUuidBeforeJoin => &[ServerVersion(8, 7, 0)],
            SourceExcludesVectors => &[ServerVersion(9, 2, 0)],
            ClusterManagerRole => &[],
        })
    }

    /// Returns `None` if every OpenSearch release behaves as `OPENSEARCH_FORK_VERSION` does.
    fn get_opensearch_releases(self) -> Option<FirstReleases> {
        Some(FirstReleases(match self {
            // An X-Pack feature, which the fork does not include.
            Self::VotingOnlyRole => &[],
            Self::ClusterManagerRole | Self::OwnJavaHomeVariable => &[ServerVersion(2, 0, 0)],
            _ => return None,
        }))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct EsVersion {
    pub is_opensearch: bool,
    number: ServerVersion,
}

impl EsVersion {
    pub fn parse(text: &str, is_opensearch: bool) -> Option<Self> {
        let number = ServerVersion::parse(text)?;
        // The compatibility setting hides the real version, so assume only the capabilities of the first release.
        let is_overridden = is_opensearch && number == OPENSEARCH_FORK_VERSION;
        Some(Self { is_opensearch, number: if is_overridden { ServerVersion(1, 0, 0) } else { number } })
    }

    pub fn has_capability(self, capability: EsCapability) -> bool {
        match (self.is_opensearch, capability.get_opensearch_releases()) {
            (false, _) => self.number.has_capability(capability.get_elasticsearch_releases()),
            (true, None) => OPENSEARCH_FORK_VERSION.has_capability(capability.get_elasticsearch_releases()),
            (true, Some(releases)) => self.number.has_capability(releases),
        }
    }
}

/// Returns one notice for each product that has a node newer than the newest tested release.
pub fn report_untested_versions(node_versions: &[(&ClusterNode, EsVersion)]) -> Vec<Finding> {
    let report_product = |(product_name, is_opensearch, newest_tested)| {
        let product_nodes = node_versions.iter().filter(|(_, version)| version.is_opensearch == is_opensearch);
        let numbers = product_nodes.map(|&(node, version)| (node, version.number));
        version::report_untested_versions(product_name, newest_tested, numbers)
    };
    [("Elasticsearch", false, NEWEST_TESTED_ELASTICSEARCH), ("OpenSearch", true, NEWEST_TESTED_OPENSEARCH)]
        .into_iter()
        .filter_map(report_product)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::{EsCapability::*, *};

    #[test]
    fn gives_opensearch_the_capabilities_of_its_fork_version() {
        let list_capabilities = |text, is_opensearch| {
            let version = EsVersion::parse(text, is_opensearch).unwrap();
            [DanglingIndicesApi, VotingOnlyRole, StoredUuidBeforeJoin, ClusterManagerRole]
                .map(|capability| version.has_capability(capability))
        };
        assert_eq!(list_capabilities("2.4.6", false), [false; 4]);
        assert_eq!(list_capabilities("9.3.3", false), [true, true, true, false]);
        assert_eq!(list_capabilities("2.4.1", true), [true, false, false, true]);
        assert_eq!(list_capabilities("7.10.2", true), [true, false, false, false]);
    }
}
