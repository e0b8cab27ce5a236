//! Findings that are specific to etcd.

use super::{capabilities::NEWEST_TESTED_VERSION, cluster::EtcdCluster, histories, reader::EtcdMember};
use crate::{
    model::{
        diagnosis::{Finding, Severity, Verdict},
        view::{ClusterNode, ClusterView},
    },
    systems::{
        response::{get_error, get_value},
        version::{ServerVersion, report_untested_versions},
    },
    util::text::{format_list, select_plural},
};
use itertools::Itertools;

/// The number of committed but unapplied entries above which etcd rejects requests.
const MAX_APPLY_LAG: u64 = 5000;
const DATA_RETENTION_ADVICE: &str = "Do NOT delete their data, whatever their logs say: it is intact.";

struct EtcdFindingReporter<'a, 'b> {
    cluster: &'b EtcdCluster<'a>,
    view: &'b mut ClusterView,
}

pub fn add_findings(cluster: &EtcdCluster, view: &mut ClusterView) {
    let mut reporter = EtcdFindingReporter { cluster, view };
    cluster.list_leaders().for_each(|leader| reporter.report_unlisted_members(leader));
    reporter.report_forks();
    reporter.report_unverified_aliases();
    reporter.report_health();
    reporter.report_denied_statuses();
    let find_version = |node: &ClusterNode| {
        let member = cluster.members.iter().find(|member| *member.get_address() == node.address)?;
        ServerVersion::parse(&member.get_status()?.version)
    };
    let node_versions = view.nodes.iter().filter_map(|node| Some((node, find_version(node)?)));
    view.findings.extend(report_untested_versions("etcd", NEWEST_TESTED_VERSION, node_versions));
}

impl<'a> EtcdFindingReporter<'a, '_> {
    fn filter_members(&self, predicate: impl Fn(&'a EtcdMember) -> bool) -> Vec<&'a EtcdMember> {
        self.cluster.members.iter().copied().filter(|member| predicate(member)).collect()
    }

    fn format_names(&self, members: &[&'a EtcdMember]) -> String {
        format_list(members.iter().map(|member| self.cluster.get_display_name(member)))
    }

    /// Adds `finding` unless `members` is empty. The first `{}` in its message is replaced with their names.
    fn add_finding(&mut self, mut finding: Finding, members: &[&'a EtcdMember]) {
        finding.message = finding.message.replacen("{}", &self.format_names(members), 1);
        let finding = finding
            .with_addresses(members.iter().map(|member| member.get_address()))
            .with_evidence(members.iter().flat_map(|member| member.list_evidence()));
        self.view.findings.extend((!members.is_empty()).then_some(finding));
    }

    fn report_unlisted_members(&mut self, leader: &'a EtcdMember) {
        let Some(member_configs) = leader.get_member_configs() else { return };
        let dropped_members = self.filter_members(|member| leader.is_forced_from(member));
        if !dropped_members.is_empty() {
            let message = format!(
                "{{}} was forced into a cluster of its own: it has dropped {}, which still {} it.",
                self.format_names(&dropped_members),
                select_plural(dropped_members.len(), "lists", "list")
            );
            let advice = format!(
                "Do not heal: it would tell them that they were removed, and they would exit. {DATA_RETENTION_ADVICE}"
            );
            // Replacing the members one at a time results in the same member lists as `--force-new-cluster`.
            let is_known_voter = |id: &_| dropped_members.iter().any(|member| member.list_voters().contains(id));
            let is_force_confirmed = leader.list_voters().iter().all(is_known_voter)
                || leader.get_flags().is_some_and(|flags| flags.is_flag_enabled("force-new-cluster"));
            let finding = match is_force_confirmed {
                true => Finding::from_verdict(Verdict::SplitBrain, "forced-alone", message),
                false => {
                    let member_names = self.format_names(&dropped_members);
                    let message = format!(
                        "{{}} has dropped {member_names} and added new members. It was forced, or else they were replaced one at a time while partitioned."
                    );
                    Finding::from_verdict(Verdict::Unknown, "forced-alone", message)
                }
            };
            return self.add_finding(finding.with_advice(advice), &[leader]);
        }
        let removed_members = self.filter_members(|member| {
            member.get_leader().is_none()
                && member.get_cluster_id() == leader.get_cluster_id()
                && self.cluster.list_leaders().all(|leader| leader.has_member(member) == Some(false))
        });
        let (ambiguous_members, removed_members): (Vec<_>, Vec<_>) =
            removed_members.into_iter().partition(|member| member.is_member_list_missing());
        let message = "The leader does not list {}, whose own member list was not received. It was removed, or else the leader was forced.";
        self.add_finding(
            Finding::from_verdict(Verdict::Unknown, "removed-or-dropped", message).with_advice(DATA_RETENTION_ADVICE),
            &ambiguous_members,
        );
        let finding = Finding::from_verdict(
            Verdict::Degraded,
            "removed",
            "The cluster has removed {}, which has not been notified yet.",
        );
        self.add_finding(
            finding.with_advice("It exits once notified. To rejoin it, move its data aside and add it as a learner."),
            &removed_members,
        );

        let is_unlisted = |node: &&ClusterNode| {
            let is_listed = member_configs.iter().any(|config| Some(config.id.to_node_id()) == node.profile.id);
            node.status.is_unresponsive() && !node.is_confirmed_down && node.is_possible_voter() && !is_listed
        };
        let unlisted_nodes = self.view.nodes.iter().filter(is_unlisted).collect_vec();
        if unlisted_nodes.len() >= leader.list_voters().len() && self.cluster.list_leaders().count() == 1 {
            let message = format!(
                "{{}} leads a cluster that lists none of {}, which {} unresponsive. If it was forced, they exited on connecting to it, and may hold the authoritative history.",
                format_list(unlisted_nodes.iter().map(|node| node.get_name())),
                select_plural(unlisted_nodes.len(), "is", "are")
            );
            let advice = format!(
                "{DATA_RETENTION_ADVICE} Block peer traffic to {}, then start them unchanged.",
                self.format_names(&[leader])
            );
            let finding =
                Finding::from_verdict(Verdict::Unknown, "forced-alone", message).with_advice(advice).into_root_cause();
            self.add_finding(
                finding.with_evidence(unlisted_nodes.iter().flat_map(|node| node.exchange_indices.clone())),
                &[leader],
            );
        }
    }

    fn report_unverified_aliases(&mut self) {
        for &(member, alias) in &self.cluster.aliases {
            let Some(error) = [member, alias].into_iter().find_map(|entry| get_error(&entry.responses.start_time))
            else {
                continue;
            };
            let message = format!(
                "{{}} at {} has the same ids as {}. They are one process, or else two clusters that each accept writes: {}.",
                member.get_address(),
                alias.get_address(),
                error.message
            );
            let finding = Finding::from_verdict(Verdict::Unknown, "unverified-alias", message)
                .with_advice("If both addresses reach one process, give only one of them.")
                .with_evidence([error.exchange_index]);
            self.add_finding(finding, &[member]);
        }
    }

    fn report_denied_statuses(&mut self) {
        let members = self.filter_members(|member| get_value(&member.responses.raft_metrics).is_some());
        if !members.is_empty() {
            let member_names = self.format_names(&members);
            let reason =
                format!("the alarms and keys of {member_names}: a member with no leader cannot authenticate users");
            self.view.unchecked_reasons.push(reason);
        }
    }

    fn report_forks(&mut self) {
        let has_competing_history = |member: &EtcdMember, other_member: &EtcdMember| {
            member.get_leader().is_none()
                && member.get_cluster_id() == other_member.get_cluster_id()
                && histories::has_forked_from(member, other_member)
        };
        let forked_members = match self.cluster.list_leaders().next() {
            Some(_) => self.filter_members(|member| {
                self.cluster.list_leaders().all(|leader| has_competing_history(member, leader))
            }),
            None => self.filter_members(|member| {
                self.cluster.members.iter().any(|other_member| has_competing_history(member, other_member))
            }),
        };
        let finding = Finding::from_verdict(
            Verdict::SplitBrain,
            "forked-history",
            "Two histories were both committed: the keys on {} have changes that the others never made.",
        );
        self.add_finding(
            finding
                .with_advice("Keep their data, and salvage it before any heal.")
                .with_evidence(forked_members.iter().flat_map(|member| histories::list_evidence(member))),
            &forked_members,
        );
    }

    fn report_health(&mut self) {
        let filter_members_by_alarm = |alarm_name| {
            self.filter_members(|member| member.get_status().is_some_and(|status| status.has_alarm(alarm_name)))
        };
        let (corrupt_members, over_quota_members) =
            (filter_members_by_alarm("CORRUPT"), filter_members_by_alarm("NOSPACE"));
        if self.view.data_check.mismatches.is_empty() {
            let message =
                "The CORRUPT alarm is active on {}: etcd found that the members' data differs, and refuses requests.";
            let verdict = if self.view.data_check.is_content_verified { Verdict::Degraded } else { Verdict::Unknown };
            let advice = "`etcdctl alarm list` names the member. Replace it, and only then disarm the alarm.";
            self.add_finding(
                Finding::from_verdict(verdict, "corrupt-alarm", message).with_advice(advice),
                &corrupt_members,
            );
        }
        let finding = Finding::from_verdict(
            Verdict::Degraded,
            "no-space",
            "The NOSPACE alarm is active on {}, so writes are refused. The cause is the storage quota, not a split brain.",
        );
        self.add_finding(
            finding.with_advice("Compact, defragment each member in turn, then `etcdctl alarm disarm`."),
            &over_quota_members,
        );

        let get_applied_index = |member: &EtcdMember| member.get_status().map_or(0, |status| status.raft_applied_index);
        let lagging_members = self.filter_members(|member| {
            self.cluster.find_leader(member).is_some_and(|leader| {
                get_applied_index(leader).saturating_sub(get_applied_index(member)) > MAX_APPLY_LAG
            })
        });
        self.view.data_check.rebuilding_count = lagging_members.len();
        self.add_finding(
            Finding::from_verdict(Verdict::Degraded, "behind", "{} has applied far fewer entries than its leader.")
                .with_advice("Check that member for a slow disk."),
            &lagging_members,
        );

        let learners = self.filter_members(|member| member.get_status().is_some_and(|status| status.is_learner));
        self.add_finding(
            Finding::new(Severity::Info, "learner", "{} is a learner: it holds the data, and has no vote."),
            &learners,
        );
        let force_flag_members = self.filter_members(|member| {
            member.get_flags().is_some_and(|flags| flags.is_flag_enabled("force-new-cluster"))
        });
        let finding = Finding::new(
            Severity::Warning,
            "force-flag",
            "{} runs with --force-new-cluster. If that is in its configuration, its next start drops every other member.",
        );
        self.add_finding(finding.with_advice("Remove the flag from its unit or manifest."), &force_flag_members);

        let unstarted_members = self
            .cluster
            .list_leaders()
            .filter_map(EtcdMember::get_member_configs)
            .flatten()
            .filter(|config| config.name.is_empty());
        let unstarted_members = unstarted_members.map(|config| config.id.to_node_id().0).collect_vec();
        if !unstarted_members.is_empty() {
            let finding = Finding::from_verdict(
                Verdict::Degraded,
                "unstarted",
                format!(
                    "The member list on {{}} has a member that was added and never started: {}.",
                    format_list(unstarted_members)
                ),
            );
            self.add_finding(
                finding.with_advice("Start it, or remove it."),
                &self.cluster.list_leaders().collect_vec(),
            );
        }
        if self.view.data_check.unchecked_count > 0 {
            self.view.unchecked_reasons.push("the hashes of the keys: the database is large, or the peer port, where older versions serve them, is unreachable from this host; --deep reads the keys".into());
        }
    }
}
