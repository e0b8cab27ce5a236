//! Helpers that the systems' readers, views and auditors share.

use crate::model::{
    capture::PollContext,
    diagnosis::{Diagnosis, NodeReport},
    view::SystemFacts,
};
use itertools::Itertools;

/// Returns the declared cluster name, or else the cached one.
pub fn get_known_cluster_name(context: &PollContext) -> Option<String> {
    context
        .declared_membership
        .as_ref()
        .and_then(|declared_membership| declared_membership.name.clone())
        .or(context.cluster_name.clone())
}

/// Returns `product` followed by the distinct `versions` in sorted order, such as `etcd 3.5.9/3.6.0`.
pub fn format_product_title(product: &str, versions: impl Iterator<Item = impl Ord + std::fmt::Display>) -> String {
    format!("{product} {}", versions.sorted().dedup().join("/")).trim_end().into()
}

/// The nodes that returned a view, each with its parsed facts.
pub struct AuditedNodes<'a, F>(pub Vec<(&'a NodeReport, F)>);

impl<'a, F: SystemFacts> AuditedNodes<'a, F> {
    pub fn new(diagnosis: &'a Diagnosis) -> Self {
        let responding_nodes = diagnosis.nodes.iter().filter(|node| node.view.is_some());
        Self(responding_nodes.map(|node| (node, F::from_map(&node.profile.facts))).collect())
    }

    pub fn filter_nodes(&self, predicate: impl Fn(&NodeReport, &F) -> bool) -> Vec<&'a NodeReport> {
        self.0.iter().filter(|(node, facts)| predicate(node, facts)).map(|(node, _)| *node).collect()
    }
}
