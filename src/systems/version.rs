//! Server versions, and the lookup in a system's capability table.

use crate::{
    model::{
        diagnosis::{Finding, Severity},
        view::ClusterNode,
    },
    util::text::format_list,
};
use itertools::Itertools;

/// The major, minor and patch numbers of a release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServerVersion(pub u32, pub u32, pub u32);

/// A behavior that older releases lack. Each system lists its own in `capabilities.rs`, and compares versions nowhere else.
pub trait Capability {
    /// The releases that introduced the behavior, in ascending order. Every later release has it after the last
    /// entry; an earlier entry is a backport, which covers only the rest of its own minor release line.
    fn list_first_releases(&self) -> &'static [ServerVersion];
}

impl ServerVersion {
    /// Parses the leading numbers of a version such as `3.9.2-e454e8c` or `8.0`. The patch number defaults to 0.
    pub fn parse(text: &str) -> Option<Self> {
        let numeric_prefix = text.split(|character: char| !character.is_ascii_digit() && character != '.').next()?;
        let mut numbers = numeric_prefix.split('.').map(|number| number.parse().ok());
        Some(Self(numbers.next()??, numbers.next()??, numbers.next().flatten().unwrap_or(0)))
    }

    pub fn has_capability(self, capability: impl Capability) -> bool {
        let releases = capability.list_first_releases();
        releases.last().is_some_and(|&release| self >= release)
            || releases.iter().any(|&release| self.get_release_line() == release.get_release_line() && self >= release)
    }

    fn get_release_line(self) -> (u32, u32) {
        (self.0, self.1)
    }
}

impl std::fmt::Display for ServerVersion {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// Returns a notice for the nodes whose minor release line is newer than that of `newest_tested`.
pub fn report_untested_versions<'a>(
    product_name: &str,
    newest_tested: ServerVersion,
    node_versions: impl IntoIterator<Item = (&'a ClusterNode, ServerVersion)>,
) -> Option<Finding> {
    let is_untested = |version: &ServerVersion| version.get_release_line() > newest_tested.get_release_line();
    let (nodes, versions): (Vec<_>, Vec<_>) =
        node_versions.into_iter().filter(|(_, version)| is_untested(version)).unzip();
    let versions = format_list(versions.iter().sorted().dedup().map(ToString::to_string));
    let message = format!(
        "{product_name} {versions} is newer than {newest_tested}, the newest version that quorate was tested against. \
         The newest known behavior is assumed."
    );
    (!nodes.is_empty()).then(|| Finding::new(Severity::Info, "untested-version", message).with_nodes(nodes))
}

#[cfg(test)]
mod tests {
    use super::*;

    struct BackportedCapability;

    impl Capability for BackportedCapability {
        fn list_first_releases(&self) -> &'static [ServerVersion] {
            &[ServerVersion(5, 0, 29), ServerVersion(7, 0, 13), ServerVersion(8, 0, 0)]
        }
    }

    #[test]
    fn parses_leading_version_numbers() {
        assert_eq!(ServerVersion::parse("3.9.2-e454e8c, built on 2024"), Some(ServerVersion(3, 9, 2)));
        assert_eq!(ServerVersion::parse("8.0"), Some(ServerVersion(8, 0, 0)));
        assert_eq!(["", "8", "v8.0", "8.x", "99999999999.0"].map(ServerVersion::parse), [None; 5]);
    }

    #[test]
    fn limits_a_backport_to_its_release_line() {
        let has_capability = |text| ServerVersion::parse(text).unwrap().has_capability(BackportedCapability);
        assert_eq!(["5.0.29", "7.0.34", "8.0.0", "12.1.0"].map(has_capability), [true; 4]);
        assert_eq!(["4.4.30", "5.0.28", "5.3.2", "6.0.16", "7.1.0"].map(has_capability), [false; 5]);
    }
}
