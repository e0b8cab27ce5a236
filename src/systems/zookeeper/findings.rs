//! ZooKeeper-specific findings.

use super::{
    CLIENT_PORT,
    capabilities::{NEWEST_TESTED_VERSION, ZkCapability},
    leader_map::{ZkLeaderMap, ZkResolvedLeader},
    oracle::ZkOracleQuorum,
    reader::{ZkReader, ZkServer},
    replies::{ZkMode, ZkMonitor},
    server_index::{ZkServerIndex, get_node_id},
    view::ZkViewBuilder,
};
use crate::{
    model::{
        diagnosis::{Finding, Severity, Verdict},
        view::ClusterView,
    },
    systems::version::{ServerVersion, report_untested_versions},
    util::text::{format_count, format_list, select_plural},
};
use itertools::Itertools;

const WHITELIST_ADVICE: &str = "Set 4lw.commands.whitelist=srvr,conf,mntr,hash,envi, or enable the AdminServer; both need a restart, so do it later. Meanwhile read each zoo.cfg.";
/// An ensemble with fewer voters cannot tolerate the failure of one.
const MIN_FAULT_TOLERANT_VOTERS: usize = 3;

fn format_server_names(servers: &[&ZkServer]) -> String {
    format_list(servers.iter().map(|server| server.get_name(CLIENT_PORT)))
}

struct ZkFindingReporter<'a, 'b> {
    servers: &'b ZkServerIndex<'a>,
    leader_map: &'b ZkLeaderMap<'a>,
    is_membership_declared: bool,
    has_oracle: Option<bool>,
    view: &'b mut ClusterView,
}

pub fn add_findings<'a>(
    reader: &ZkReader,
    servers: &ZkServerIndex<'a>,
    leader_map: &ZkLeaderMap<'a>,
    view: &mut ClusterView,
) {
    let mut reporter = ZkFindingReporter {
        servers,
        leader_map,
        is_membership_declared: reader.is_membership_declared,
        has_oracle: reader.has_oracle,
        view,
    };
    reporter.report_standalone_servers();
    reporter.report_leaders_without_list();
    reporter.report_oracle_quorums();
    reporter.report_ambiguous_followers();
    reporter.report_unlisted_nodes();
    reporter.report_differing_lists();
    reporter.report_read_only_servers();
    reporter.report_unchecked_state();
    reporter.report_missing_metrics();
    let node_versions = servers.list_responding_servers().filter_map(|server| {
        let node = view.nodes.iter().find(|node| node.address == *server.get_address())?;
        Some((node, ServerVersion::parse(&server.get_stats()?.version)?))
    });
    let version_notice = report_untested_versions("ZooKeeper", NEWEST_TESTED_VERSION, node_versions);
    view.findings.extend(version_notice);
}

impl<'a> ZkFindingReporter<'a, '_> {
    fn add_finding(&mut self, finding: Finding, servers: &[&ZkServer]) {
        let evidence = servers.iter().flat_map(|server| server.responses.exchange_indices.iter().copied());
        let finding = finding.with_addresses(servers.iter().map(|server| server.get_address()));
        self.view.findings.push(finding.with_evidence(evidence));
    }

    fn filter_servers(&self, predicate: impl Fn(&ZkServer) -> bool) -> Vec<&'a ZkServer> {
        self.servers.list_responding_servers().filter(|server| predicate(server)).collect()
    }

    fn get_view_builder(&self) -> ZkViewBuilder<'a, '_> {
        ZkViewBuilder { servers: self.servers, leader_map: self.leader_map, has_oracle: self.has_oracle }
    }

    fn filter_servers_by_mode(&self, mode: ZkMode) -> Vec<&'a ZkServer> {
        self.filter_servers(|server| server.get_stats().is_some_and(|stats| stats.mode == mode))
    }

    fn report_standalone_servers(&mut self) {
        let standalone_servers = self.filter_servers_by_mode(ZkMode::Standalone);
        if standalone_servers.is_empty() {
            return;
        }
        let message = format!(
            "{} {} standalone, with no server list, and {} with no peer.",
            format_server_names(&standalone_servers),
            select_plural(standalone_servers.len(), "runs", "run"),
            select_plural(standalone_servers.len(), "replicates", "replicate")
        );
        let advice = "If this should be an ensemble, give every server's address. Do not just add the list: the highest zxid would pick among unrelated trees. Set standaloneEnabled=false afterwards.";
        self.add_finding(
            Finding::new(Severity::Warning, "standalone", message).with_advice(advice),
            &standalone_servers,
        );
    }

    /// Reports leaders whose quorum cannot be verified because their server list is unavailable.
    fn report_leaders_without_list(&mut self) {
        let leaders = self.filter_servers_by_mode(ZkMode::Leader);
        let polled_voter_count = self.get_view_builder().list_polled_voters().len();
        for &leader in leaders.iter().filter(|leader| leader.get_server_list().is_none()) {
            let (leader_id, leader_name) = (get_node_id(leader), leader.get_name(CLIENT_PORT));
            let vote_count = self
                .leader_map
                .list_followers(self.servers, &leader_id)
                .filter(|server| server.get_stats().is_some_and(|stats| stats.mode != ZkMode::Observer))
                .count();
            let message = if !self.get_view_builder().can_have_majority(&leader_id) {
                format!(
                    "{leader_name} leads with {vote_count} of the {polled_voter_count} servers that were named. It is stale, or has a shorter server list, or the others are observers."
                )
            } else if polled_voter_count < MIN_FAULT_TOLERANT_VOTERS && !self.is_membership_declared {
                format!("{leader_name} leads, and does not report the other members of its ensemble.")
            } else {
                continue;
            };
            let list_advice = match leader.lacks_capability(ZkCapability::DynamicConfig) {
                true => "This version reports no server list, so read each zoo.cfg.",
                false => WHITELIST_ADVICE,
            };
            let advice = format!(
                "Give every server's address. A stale leader steps down within syncLimit ticks: try --for 30s. If two leaders outlast that, it is a split brain: do not heal. {list_advice}"
            );
            self.add_finding(
                Finding::from_verdict(Verdict::Unknown, "unlisted-leader", message).with_advice(advice),
                &[leader],
            );
        }
    }

    fn report_oracle_quorums(&mut self) {
        for leader in self.filter_servers_by_mode(ZkMode::Leader) {
            let leader_name = leader.get_name(CLIENT_PORT);
            let finding = match self.get_view_builder().get_oracle_quorum(leader) {
                None => continue,
                Some(ZkOracleQuorum::Granted) => Finding::new(
                    Severity::Warning,
                    "oracle-quorum",
                    format!("{leader_name} commits without the other of its two voters, as an oracle allows."),
                )
                .with_advice("The file at oraclePath must start with 1 on at most one server."),
                Some(ZkOracleQuorum::Possible) => Finding::from_verdict(
                    Verdict::Unknown,
                    "possible-oracle",
                    format!("{leader_name} leads without the other of its two voters. It is about to step down, or an oracle lets it commit alone."),
                )
                .with_advice("Without an oracle it steps down within syncLimit ticks: try --for 30s. If zoo.cfg sets oraclePath, add ?oracle=true to the target, or else ?oracle=false."),
            };
            self.add_finding(finding, &[leader]);
        }
    }

    fn report_ambiguous_followers(&mut self) {
        let ambiguous_followers = self
            .filter_servers(|server| matches!(self.leader_map.get_leader(server), Some(ZkResolvedLeader::Ambiguous)));
        if !ambiguous_followers.is_empty() {
            let message = format!(
                "More than one server reports that it leads, and it is unknown which of them {} {}.",
                format_server_names(&ambiguous_followers),
                select_plural(ambiguous_followers.len(), "follows", "follow")
            );
            let advice = "From 3.6, the AdminServer's /commands/leader reports it; give its port as ?admin=PORT. The next write also shows it.";
            self.add_finding(
                Finding::from_verdict(Verdict::Unknown, "unclear-leader", message).with_advice(advice),
                &ambiguous_followers,
            );
        }
    }

    /// Reports leaderless servers that the only leader's server list omits, or a list that may have been truncated.
    fn report_unlisted_nodes(&mut self) {
        let Ok(leader) = self
            .filter_servers(|server| server.get_stats().is_some_and(|stats| stats.is_leader()))
            .into_iter()
            .exactly_one()
        else {
            return;
        };
        let is_standalone = leader.get_stats().is_some_and(|stats| stats.mode == ZkMode::Standalone);
        let is_unlisted = |server: &ZkServer| {
            self.leader_map.get_leader(server).is_none()
                && (is_standalone
                    || leader.has_complete_list() && self.servers.is_listed_by(leader, server) == Some(false))
        };
        let (unlisted_nodes, leader_name) = (self.filter_servers(is_unlisted), leader.get_name(CLIENT_PORT));
        let voters = leader.get_server_list().map(|server_list| server_list.list_voters()).unwrap_or_default();
        if !unlisted_nodes.is_empty() {
            let message = format!(
                "{} {} no leader, and {} not in the server list of {leader_name}.",
                format_server_names(&unlisted_nodes),
                select_plural(unlisted_nodes.len(), "has", "have"),
                select_plural(unlisted_nodes.len(), "is", "are")
            );
            let finding = if unlisted_nodes.len() >= voters.len() {
                Finding::from_verdict(
                    Verdict::Unknown,
                    "not-in-list",
                    format!("{message} If its list was truncated, they may hold committed writes that it lacks."),
                )
            } else {
                Finding::new(Severity::Warning, "not-in-list", message)
            };
            let advice = "Find out whether they were removed on purpose. If not, this is a split brain: do not restore the full lists while they keep their data.";
            self.add_finding(finding.with_advice(advice), &[unlisted_nodes, vec![leader]].concat());
        } else if let Some(&highest_id) = voters.last().filter(|_| {
            voters.len() < MIN_FAULT_TOLERANT_VOTERS
                && self.servers.distinct_servers.len() == voters.len()
                && !self.is_membership_declared
        }) {
            let message = format!(
                "The list of {leader_name} has only {}, numbered {}.",
                format_count(voters.len(), "voter", "voters"),
                format_list(&voters)
            );
            let finding = match highest_id > voters.len() as u64 {
                true => Finding::from_verdict(
                    Verdict::Unknown,
                    "short-list",
                    format!("{message} It may have been truncated, and the omitted servers may still be running."),
                ),
                false => Finding::new(Severity::Warning, "short-list", format!("{message} It tolerates no failure.")),
            };
            self.add_finding(finding.with_advice("If there are other servers, give their addresses."), &[leader]);
        }
    }

    fn report_differing_lists(&mut self) {
        let servers_with_list = self.filter_servers(ZkServer::has_complete_list);
        let list_voters = |server: &&ZkServer| {
            server.get_server_list().map(|server_list| {
                server_list
                    .list_voters()
                    .iter()
                    .map(|&server_id| (self.servers.resolve_node_id(server, server_id), server_id))
                    .collect_vec()
            })
        };
        let groups = servers_with_list
            .iter()
            .copied()
            .into_group_map_by(list_voters)
            .into_iter()
            .sorted_by(|a, b| a.0.cmp(&b.0))
            .collect_vec();
        if groups.len() < 2 {
            return;
        }
        let descriptions = groups.iter().take(4).map(|(voters, servers)| {
            format!(
                "{} on {}",
                voters.iter().flatten().map(|(_, server_id)| server_id).join(" "),
                format_server_names(servers)
            )
        });
        let message = format!("The lists of voters differ: {}.", descriptions.format("; "));
        let advice = "Unless a server is being added or removed right now, each side of a network partition could form its own quorum.";
        self.add_finding(
            Finding::from_verdict(Verdict::Degraded, "lists-differ", message).with_advice(advice),
            &servers_with_list,
        );
    }

    fn report_read_only_servers(&mut self) {
        let servers = self.filter_servers_by_mode(ZkMode::ReadOnly);
        if !servers.is_empty() {
            let message = format!(
                "{} {} no quorum, and {} stale data to read-only clients.",
                format_server_names(&servers),
                select_plural(servers.len(), "has", "have"),
                select_plural(servers.len(), "serves", "serve")
            );
            self.add_finding(
                Finding::new(Severity::Warning, "read-only", message)
                    .with_advice("A read-only server accepts no writes, so the trees do not diverge."),
                &servers,
            );
        }
    }

    /// Lists the metrics that `mntr` omitted or that did not parse. The `whitelist` finding covers a denied `mntr`.
    fn report_missing_metrics(&mut self) {
        let is_metric_missing = |server: &ZkServer, has_metric: fn(&ZkMonitor) -> bool| {
            !server.list_denied_commands().contains(&"mntr") && !server.get_monitor().is_some_and(has_metric)
        };
        let [leaders, followers] = [ZkMode::Leader, ZkMode::Follower].map(|mode| self.filter_servers_by_mode(mode));
        let (digestless_servers, mut digest_servers): (Vec<_>, Vec<_>) = leaders
            .iter()
            .copied()
            .chain(followers)
            .partition(|server| server.lacks_capability(ZkCapability::TreeDigests));
        digest_servers.retain(|server| is_metric_missing(server, |monitor| monitor.digest_mismatches_count.is_some()));
        let mut leaders = leaders;
        leaders.retain(|leader| is_metric_missing(leader, |monitor| monitor.synced_followers.is_some()));
        for (mut servers, subject, reason) in [
            (digestless_servers, "digests", "this version computes none"),
            (digest_servers, "digest mismatches", "mntr gave no count"),
            (leaders, "synced followers", "mntr gave no count"),
        ] {
            servers.sort_by_key(|server| server.get_address());
            if !servers.is_empty() {
                self.view.unchecked_reasons.push(format!("{subject} on {}: {reason}", format_server_names(&servers)));
            }
        }
    }

    fn report_unchecked_state(&mut self) {
        let restricted_servers =
            self.filter_servers(|server| server.get_stats().is_some() && !server.list_denied_commands().is_empty());
        if let Some(commands) = restricted_servers.first().map(|server| server.list_denied_commands()) {
            let hidden_data = commands.iter().map(|command| {
                if *command == "conf" { "ids, server lists and paths" } else { "follower counts and digest mismatches" }
            });
            let hidden_data = hidden_data.format("; ").to_string();
            let message = format!(
                "{} {} {}, which hides {hidden_data}. Leaders, zxids and sizes are still reported.",
                format_server_names(&restricted_servers),
                select_plural(restricted_servers.len(), "refuses", "refuse"),
                format_list(&commands)
            );
            self.add_finding(
                Finding::new(Severity::Info, "whitelist", message).with_advice(WHITELIST_ADVICE),
                &restricted_servers,
            );
            self.view.unchecked_reasons.push(format!("{hidden_data}: not in the whitelist"));
        }
        let leaderless_servers = self.filter_servers(|server| server.get_stats().is_none());
        if !leaderless_servers.is_empty() {
            self.view.unchecked_reasons.push(format!(
                "the tree and the server list on {}: a server with no leader shows neither",
                format_server_names(&leaderless_servers)
            ));
        }
        let is_standalone =
            |server: &ZkServer| server.get_stats().is_some_and(|stats| stats.mode == ZkMode::Standalone);
        if !self.is_membership_declared
            && self.servers.list_responding_servers().any(|server| !is_standalone(server))
            && self.filter_servers(ZkServer::has_complete_list).is_empty()
        {
            self.view.unchecked_reasons.push("whether there are more servers: no server reports its full list".into());
        }
    }
}
