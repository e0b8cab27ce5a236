//! MongoDB-specific findings.

use super::{
    capabilities::NEWEST_TESTED_VERSION,
    facts,
    oplogs::{OplogComparison, UnreplicatedEntries},
    reader::{MongoMember, get_reply},
    replica_set::{MongoReplicaSet, to_node_id},
    replies::{AUTHENTICATION_FAILED, MongoHello},
};
use crate::{
    model::{
        diagnosis::{Finding, Severity, Verdict},
        view::{ClusterView, NodeStatus, SystemFacts as _},
    },
    systems::{
        response::get_exchange_index,
        version::{ServerVersion, report_untested_versions},
    },
    util::text::{format_count, format_duration, format_list, select_plural},
};
use itertools::Itertools;
use std::time::Duration;

/// Both thresholds exceed the time that a healthy set takes to commit, or a healthy secondary to catch up.
const STALL_THRESHOLD_SECONDS: u32 = 15;
const LAG_THRESHOLD_SECONDS: u64 = 60;
const RECENT_RESTART_SECONDS: u64 = 1800;

fn format_member_names(members: &[&MongoMember]) -> String {
    format_list(members.iter().map(|member| member.get_label()))
}

struct MongoFindingReporter<'a, 'b> {
    replica_set: &'b MongoReplicaSet<'a>,
    view: &'b mut ClusterView,
}

pub fn add_findings<'a>(replica_set: &MongoReplicaSet<'a>, comparison: &OplogComparison<'a>, view: &mut ClusterView) {
    let mut reporter = MongoFindingReporter { replica_set, view };
    reporter.report_forks(comparison);
    reporter.report_uncommitted_writes(comparison);
    reporter.report_forced_configs();
    reporter.report_excluded_members(comparison);
    for side in replica_set.list_sides() {
        reporter.report_stalled_commits(&side);
        reporter.report_lagging_members(&side);
    }
    reporter.report_rollbacks();
    reporter.report_maintenance();
    reporter.report_unchecked_state(comparison);
    let node_versions = view.nodes.iter().filter_map(|node| {
        Some((node, ServerVersion::parse(&facts::MongoFacts::from_map(&node.profile.facts).version?)?))
    });
    view.findings.extend(report_untested_versions("MongoDB", NEWEST_TESTED_VERSION, node_versions));
}

fn describe_writes(unreplicated_entries: &UnreplicatedEntries) -> String {
    if unreplicated_entries.write_count == 0 && unreplicated_entries.common_point.is_some() {
        return "oplog entries, though no writes,".into();
    }
    let write_count_text = format_count(unreplicated_entries.write_count, "write", "writes");
    unreplicated_entries.common_point.map_or(format!("at least {write_count_text}"), |common_point| {
        format!("{write_count_text} after {common_point}")
    })
}

impl<'a> MongoFindingReporter<'a, '_> {
    fn add_finding(&mut self, finding: Finding, members: &[&MongoMember]) {
        let evidence = members.iter().flat_map(|member| member.list_evidence());
        self.view
            .findings
            .push(finding.with_addresses(members.iter().map(|member| member.get_address())).with_evidence(evidence));
    }

    fn filter_members(&self, predicate: impl Fn(&MongoMember) -> bool) -> Vec<&'a MongoMember> {
        self.replica_set.members.iter().copied().filter(|member| predicate(member)).collect()
    }

    fn report_forks(&mut self, comparison: &OplogComparison) {
        let Some(fork) = comparison.forks.first() else { return };
        let forked_members = comparison
            .forks
            .iter()
            .filter(|other| other.peer.get_address() == fork.peer.get_address())
            .map(|fork| fork.source)
            .collect_vec();
        let (member_names, peer_name) = (format_member_names(&forked_members), fork.peer.get_label());
        let (message, advice) = match fork.source.is_removed() {
            true => (
                format!(
                    "A forced config on {peer_name} has taken over. {member_names} {} REMOVED, with {} that {peer_name} lacks.",
                    select_plural(forked_members.len(), "is", "are"),
                    describe_writes(fork)
                ),
                "Those writes may have been acknowledged, and are now only on those disks. Do not rs.add the members as they are: they abort, and the primary loses its majority.",
            ),
            false if !fork.is_committed => (
                format!(
                    "The forced config on {peer_name} leaves out {member_names}, with {} that {peer_name} lacks.",
                    describe_writes(fork)
                ),
                "Do not heal or restart. Those writes may have been acknowledged, and a heal would leave them on REMOVED members.",
            ),
            false => (
                format!(
                    "Two histories were both committed: {member_names} {} {} that {peer_name} lacks.",
                    select_plural(forked_members.len(), "holds", "hold"),
                    describe_writes(fork)
                ),
                "Do not heal or restart. A committed write cannot be rolled back, so that member would abort, or rejoin with other data.",
            ),
        };
        let finding = Finding::from_verdict(Verdict::SplitBrain, "forked-history", message).with_advice(advice);
        self.add_finding(
            finding.with_evidence(comparison.forks.iter().flat_map(|fork| fork.evidence_indices)),
            &forked_members,
        );
    }

    fn report_uncommitted_writes(&mut self, comparison: &OplogComparison) {
        for unreplicated_entries in &comparison.uncommitted_entries {
            let message = format!(
                "{} holds {} that {} lacks. None reached a majority, but w:1 writes were acknowledged.",
                unreplicated_entries.source.get_label(),
                describe_writes(unreplicated_entries),
                unreplicated_entries.peer.get_label()
            );
            let finding = Finding::new(Severity::Critical, "doomed-writes", message)
                .with_advice("Export them before any heal: a rollback follows within seconds.");
            self.add_finding(
                finding.with_evidence(unreplicated_entries.evidence_indices),
                &[unreplicated_entries.source],
            );
        }
    }

    /// A forced config has a higher version, so it replaces the config of every member that receives it.
    fn report_forced_configs(&mut self) {
        for forced_leader in self.filter_members(|member| member.is_leader() && member.is_config_forced() == Some(true))
        {
            let excluded_members = self.filter_members(|other| {
                other.has_member_in_config(forced_leader)
                    && !forced_leader.has_member_in_config(other)
                    && !other.is_removed()
                    && self.replica_set.get_set_id(other) == self.replica_set.get_set_id(forced_leader)
            });
            if !excluded_members.is_empty() {
                let message = format!(
                    "The forced config on {} leaves out {}. It propagates as soon as they reconnect, and makes them REMOVED.",
                    forced_leader.get_label(),
                    format_member_names(&excluded_members)
                );
                let finding = Finding::new(Severity::Critical, "config-would-spread", message)
                    .with_advice("To prevent that, firewall or stop the forced member.");
                self.add_finding(finding, &[vec![forced_leader], excluded_members].concat());
            }
        }
    }

    fn report_excluded_members(&mut self, comparison: &OplogComparison) {
        let has_forked_history = |member: &MongoMember| {
            comparison.forks.iter().any(|fork| fork.source.get_address() == member.get_address())
        };
        let removed_members = self.filter_members(|member| member.is_removed() && !has_forked_history(member));
        let is_oplog_unverified = |member: &&MongoMember| {
            member.is_config_forced() == Some(true)
                && (member.get_last_entry().is_none()
                    || comparison.uncompared_members.iter().any(|other| other.get_address() == member.get_address()))
        };
        if !removed_members.is_empty() {
            let message = format!(
                "{} {} REMOVED: the config has no entry for {}.",
                format_member_names(&removed_members),
                select_plural(removed_members.len(), "is", "are"),
                select_plural(removed_members.len(), "it", "them")
            );
            let finding = match removed_members.iter().filter(|member| member.get_last_write() != Some(None)).any(is_oplog_unverified) {
                true => Finding::from_verdict(Verdict::Unknown, "removed", format!("{message} That config was forced, and the oplogs could not be compared."))
                    .with_advice("They may hold committed writes that the primary lacks. Do not add or wipe them; back up their data first."),
                false => Finding::from_verdict(Verdict::Degraded, "removed", message).with_advice("If that was intended, stop the process. If not, add it back with rs.add."),
            };
            self.add_finding(finding, &removed_members);
        }
        let standalone_members =
            self.filter_members(|member| member.get_hello().is_some_and(MongoHello::is_standalone));
        if !standalone_members.is_empty() {
            let message = format!(
                "{} {} without --replSet, as for maintenance.",
                format_member_names(&standalone_members),
                select_plural(standalone_members.len(), "runs", "run")
            );
            let advice = "It accepts writes without an oplog entry, so they are never replicated. After it rejoins, run `diagnose --deep`.";
            self.add_finding(
                Finding::from_verdict(Verdict::Degraded, "standalone", message).with_advice(advice),
                &standalone_members,
            );
        }
        let unauthorized_members = self.filter_members(|member| {
            member.get_auth_error().is_some() && member.get_hello().is_some_and(|hello| hello.isreplicaset)
        });
        let is_listed_by_peer = |member: &&MongoMember| {
            self.replica_set
                .members
                .iter()
                .any(|other| other.list_voters().contains(&member.get_id()) || other.has_member_in_config(member))
        };
        if !unauthorized_members.iter().all(is_listed_by_peer) {
            let message = format!(
                "{} {} in no config. Without a login, an empty member is indistinguishable from one that a forced config removed.",
                format_member_names(&unauthorized_members),
                select_plural(unauthorized_members.len(), "is", "are")
            );
            self.add_finding(
                Finding::from_verdict(Verdict::Unknown, "removed-or-empty", message)
                    .with_advice("Give a user with the clusterMonitor role."),
                &unauthorized_members,
            );
        }
    }

    fn report_stalled_commits(&mut self, side: &[&MongoMember]) {
        // A primary that cannot reach a majority is reported as a stale leader instead.
        let is_isolated = |member: &MongoMember| member.get_status().is_some() && !member.can_reach_majority();
        let Some((primary, hello)) = side
            .first()
            .filter(|member| member.is_leader() && !is_isolated(member))
            .and_then(|member| Some((*member, member.get_hello()?)))
        else {
            return;
        };
        let lag_seconds = hello
            .get_applied_optime()
            .zip(hello.get_commit_point())
            .map_or(0, |(applied_optime, commit_point)| applied_optime.ts.parts.t.saturating_sub(commit_point.parts.t));
        // An idle set writes a no-op every ten seconds, so a lag counts only if the commit point is also old.
        let is_commit_point_stale =
            hello.local_time.zip(hello.get_commit_point()).is_some_and(|(local_time, commit_point)| {
                local_time.time.timestamp() - i64::from(commit_point.parts.t) > STALL_THRESHOLD_SECONDS.into()
            });
        let has_too_few_replicas = primary.get_config().zip(primary.get_status()).is_some_and(|(config, status)| {
            let is_host_reachable =
                |host: &str| status.members.iter().any(|peer| peer.name == host && (peer.is_self || peer.health > 0.0));
            let data_bearing_voters = config.list_voters().filter(|member_config| !member_config.arbiter_only);
            data_bearing_voters.clone().filter(|member_config| is_host_reachable(&member_config.host)).count()
                < data_bearing_voters.count().min(config.list_voters().count() / 2 + 1)
        });
        if has_too_few_replicas || lag_seconds > STALL_THRESHOLD_SECONDS && is_commit_point_stale {
            let message = format!(
                "The commit point on {} has stalled, {} behind its last write{}.",
                primary.get_label(),
                format_duration(Duration::from_secs(lag_seconds.into())),
                if has_too_few_replicas { ": too few of the voters that it reaches hold data" } else { "" }
            );
            let advice = "w:majority writes wait, and w:1 writes can be rolled back. Bring a data-bearing voter back; do not restart the primary.";
            self.add_finding(
                Finding::from_verdict(Verdict::Degraded, "commit-stalled", message).with_advice(advice),
                &[primary],
            );
        }
    }

    fn report_lagging_members(&mut self, side: &[&MongoMember]) {
        let get_applied_seconds =
            |member: &MongoMember| Some(u64::from(member.get_hello()?.get_applied_optime()?.ts.parts.t));
        let newest_seconds = side.iter().filter_map(|member| get_applied_seconds(member)).max().unwrap_or(0);
        for &member in side
            .iter()
            .filter(|member| !member.is_leader() && member.get_hello().is_some_and(|hello| !hello.arbiter_only))
        {
            let delay_seconds = member.get_member_config().map(|member_config| member_config.get_delay_seconds());
            let lag_seconds = get_applied_seconds(member)
                .map_or(0, |applied_seconds| newest_seconds.saturating_sub(applied_seconds))
                .saturating_sub(delay_seconds.unwrap_or(0));
            let is_possibly_delayed = delay_seconds.is_none() && member.get_hello().is_some_and(|hello| hello.passive);
            let message = if !member.is_readable() {
                format!(
                    "{} is in {}, and serves no reads.",
                    member.get_label(),
                    facts::get_member_state(member).unwrap_or("recovery".into())
                )
            } else if lag_seconds > LAG_THRESHOLD_SECONDS && !is_possibly_delayed {
                format!("{} is {} behind.", member.get_label(), format_duration(Duration::from_secs(lag_seconds)))
            } else {
                self.view.unchecked_reasons.extend(
                    (delay_seconds > Some(0))
                        .then(|| format!("the data on {}: it is a delayed replica", member.get_label())),
                );
                continue;
            };
            self.add_finding(
                Finding::from_verdict(Verdict::Degraded, "behind", message)
                    .with_advice("Wait for it to catch up, and check that its lag decreases."),
                &[member],
            );
        }
    }

    /// The rollback id also increases after an unclean shutdown, so a log line or state transition must confirm it.
    fn report_rollbacks(&mut self) {
        for member in self.filter_members(|member| member.get_rollback_id() > Some(1)) {
            let log = get_reply(&member.responses.log).map_or(&[][..], |log| &log.log);
            let count_log_lines =
                |phrase: &str| log.iter().filter(|line| line.to_lowercase().contains(phrase)).count() as u64;
            let Some(server_status) = get_reply(&member.responses.server_status) else { continue };
            let member_name = member.get_label();
            let finding = if server_status.is_last_transition_rollback()
                || count_log_lines("rollback summary") + count_log_lines("rollback complete") > 0
            {
                Finding::from_verdict(
                    Verdict::Degraded,
                    "rolled-back",
                    format!(
                        "{member_name} has rolled back writes since it started. The members agree now, but those writes are missing unless they were restored."
                    ),
                )
            } else if member.get_rollback_id() > Some(1 + count_log_lines("rollback id after unclean shutdown")) {
                Finding::new(
                    Severity::Warning,
                    "rollback-id",
                    format!("{member_name} has at some time rolled back writes, or shut down uncleanly."),
                )
            } else {
                continue;
            };
            let advice = "The rollback directory in its dbPath has the rolled-back documents. A rolled-back delete leaves no file. Use w:majority.";
            let evidence =
                [get_exchange_index(&member.responses.server_status), get_exchange_index(&member.responses.log)];
            self.add_finding(finding.with_advice(advice).with_evidence(evidence.into_iter().flatten()), &[member]);
        }
    }

    fn report_maintenance(&mut self) {
        let versions = self
            .replica_set
            .members
            .iter()
            .filter_map(|member| get_reply(&member.responses.build_info))
            .map(|build_info| crate::util::text::truncate_line(&build_info.version, 20));
        let versions = versions.sorted().dedup().collect_vec();
        if versions.len() > 1 {
            let message = format!("The members run {}, as in a rolling upgrade.", format_list(versions));
            let finding = Finding::new(Severity::Info, "upgrade", message).with_advice(
                "Each restart moves the primary. Check that the application reaches every member that can become it.",
            );
            self.add_finding(finding, &self.replica_set.members.clone());
        }
        let Ok(primary) = self.filter_members(MongoMember::is_leader).into_iter().exactly_one() else { return };
        let Some(status) = primary.get_status() else { return };
        let is_stopped = |peer: &&super::replies::MongoMemberStatus| {
            let peer_node = self.view.nodes.iter().find(|node| node.profile.id == Some(to_node_id(&peer.name)));
            let heartbeat_message = peer.last_heartbeat_message.to_lowercase();
            peer_node.is_some_and(|node| matches!(node.status, NodeStatus::Refused | NodeStatus::Unreadable))
                && ["refused", "shut", "quiesce"].iter().any(|keyword| heartbeat_message.contains(keyword))
        };
        let stopped_hosts = status
            .members
            .iter()
            .filter(is_stopped)
            .map(|peer| crate::util::text::truncate_line(&peer.name, 100))
            .collect_vec();
        let has_stepped_up = status
            .election_candidate_metrics
            .as_ref()
            .is_some_and(|election_metrics| election_metrics.last_election_reason.starts_with("stepUpRequest"));
        let has_restarted = status
            .get_local_status()
            .and_then(|local_status| local_status.uptime)
            .is_some_and(|uptime| uptime < RECENT_RESTART_SECONDS);
        if stopped_hosts.len() == 1 && has_stepped_up && has_restarted {
            let message = format!(
                "This may be a rolling restart: {} is stopped, and {} was recently restarted and stepped up.",
                format_list(stopped_hosts),
                primary.get_label()
            );
            self.add_finding(
                Finding::new(Severity::Info, "maintenance", message)
                    .with_advice("Check for ongoing maintenance. Restart nothing else until that member is back."),
                &[primary],
            );
        }
    }

    fn report_unchecked_state(&mut self, comparison: &OplogComparison) {
        let denied_members = self.filter_members(|member| {
            member.get_auth_error().is_some()
                && member.get_hello().is_some_and(|hello| !hello.arbiter_only && hello.is_in_config())
        });
        if !denied_members.is_empty() {
            let has_auth_failed = denied_members
                .iter()
                .filter_map(|member| member.get_auth_error())
                .any(|error| error.code == AUTHENTICATION_FAILED);
            let (reason, advice) = match has_auth_failed {
                true => ("authentication failed", "Check the user, the password and ?authSource."),
                false => (
                    "other commands need an authorized user",
                    "Give a user with the clusterMonitor role, as mongodb://USER@host with the password in $QUORATE_PASSWORD.",
                ),
            };
            let message = format!("Only `hello` could be read on {}: {reason}.", format_member_names(&denied_members));
            self.add_finding(
                Finding::new(Severity::Warning, "hello-only", message).with_advice(advice),
                &denied_members,
            );
            self.view.unchecked_reasons.push("votes, hidden members, links, the set's id, forced configs, oplogs and rollbacks: they need clusterMonitor".into());
        }
        let list_unread_members = |is_unread: fn(&MongoMember) -> bool| {
            self.filter_members(|member| member.is_readable() && member.get_auth_error().is_none() && is_unread(member))
        };
        for (subject, members) in [
            ("votes and forced configs", list_unread_members(|member| member.get_config().is_none())),
            ("links", list_unread_members(|member| member.get_status().is_none())),
            ("rollbacks", list_unread_members(|member| member.get_rollback_id().is_none())),
        ] {
            self.view.unchecked_reasons.extend((!members.is_empty()).then(|| {
                format!("{subject} on {}: the reply is missing or incomplete", format_member_names(&members))
            }));
        }
        if !comparison.uncompared_members.is_empty() {
            let members =
                comparison.uncompared_members.iter().copied().unique_by(|member| member.get_address()).collect_vec();
            let message = format!(
                "The oplog of {} could not be compared with the others: they do not overlap, or were not read in time.",
                format_member_names(&members)
            );
            self.add_finding(
                Finding::new(Severity::Warning, "oplog-uncompared", message)
                    .with_advice("It may hold writes that they lack. Export before any heal."),
                &members,
            );
        }
    }
}
