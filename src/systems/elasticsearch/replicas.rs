//! Compares the replicas of each shard.
//!
//! Healthy replicas often differ: writes are in flight, and a document count changes only on a refresh. The two initial
//! reads can therefore only show that replicas match, or select candidates. A divergence is confirmed by two more
//! reads, separated by a delay; a count mismatch also requires empty indexing buffers.

use super::{
    endpoint_responses::{EsShardId, EsShardSamples, NodeStateResponse},
    reader::EsReader,
    replies::{EsIndexSummary, EsNodeInfo, EsSeqNoStats, EsShardSample},
};
use crate::{
    model::{
        address::Address,
        view::{DataCheck, NodeId, ReplicaGroup, ReplicaMismatch},
    },
    systems::response::{ParsedResponse, get_response},
    util::text::{format_list, truncate_line},
};
use itertools::Itertools;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, PartialEq)]
enum EsReadPhase {
    InitialReads,
    ConfirmationReads,
}

#[derive(Default)]
pub struct EsReplicaComparison {
    pub data_check: DataCheck,
    /// Replicas outside the cluster with acknowledged writes that the cluster's primary lacks.
    pub forked_replicas: Vec<EsDivergentReplica>,
    /// Replicas that appeared forked in the initial reads, and whose confirmation reads are missing.
    pub unconfirmed_forks: Vec<EsDivergentReplica>,
    /// Replicas outside the cluster with writes that did not reach every replica.
    pub uncommitted_writes: Vec<EsDivergentReplica>,
    /// Replicas on masterless nodes with acknowledged writes that a node with an equal or newer cluster state lacks.
    pub unreplicated_writes: Vec<EsDivergentReplica>,
    /// Replicas whose stable `max_seq_no` differs from the primary's, and whose confirmation reads are missing.
    pub unconfirmed_differences: Vec<EsDivergentReplica>,
    pub unchecked_reasons: Vec<String>,
    candidate_nodes: BTreeSet<Address>,
}

pub struct EsDivergentReplica {
    pub node_address: Address,
    pub shard_name: String,
    pub evidence: Vec<usize>,
}

/// One node's replica of one shard.
#[derive(Clone, Copy)]
struct EsShardReplica<'a> {
    response: NodeStateResponse<'a>,
    shard_id: &'a EsShardId,
    is_primary: bool,
}

/// The statistics of one replica in two consecutive reads.
struct ReplicaSamples<'a> {
    replica: EsShardReplica<'a>,
    first_sample: &'a EsShardSample,
    second_sample: &'a EsShardSample,
    reads: [&'a ParsedResponse<EsShardSamples>; 2],
}

impl<'a> EsShardReplica<'a> {
    fn get_samples(self, reads: EsReadPhase) -> Option<ReplicaSamples<'a>> {
        let sample_offset = if reads == EsReadPhase::ConfirmationReads { 2 } else { 0 };
        let reads = [
            get_response(&self.response.endpoint.shard_samples[sample_offset])?,
            get_response(&self.response.endpoint.shard_samples[sample_offset + 1])?,
        ];
        Some(ReplicaSamples {
            replica: self,
            first_sample: reads[0].value.get(self.shard_id)?,
            second_sample: reads[1].value.get(self.shard_id)?,
            reads,
        })
    }

    fn get_address(&self) -> Address {
        self.response.endpoint.get_address().clone()
    }
}

fn get_shard_position(shard: &EsShardSample) -> (Option<u64>, Option<i64>) {
    (shard.docs.map(|docs| docs.count), shard.seq_no.map(|seq_stats| seq_stats.max_seq_no))
}

impl ReplicaSamples<'_> {
    fn is_stable(&self) -> bool {
        let is_contiguous =
            self.second_sample.seq_no.is_none_or(|seq_stats| seq_stats.local_checkpoint == seq_stats.max_seq_no);
        self.first_sample.docs.is_some()
            && get_shard_position(self.first_sample) == get_shard_position(self.second_sample)
            && is_contiguous
    }

    /// Whether the indexing buffer was empty in both reads, so that the document count includes every operation.
    fn is_count_current(&self) -> bool {
        let get_buffered_bytes = |shard: &EsShardSample| shard.segments.as_ref()?.index_writer_memory_in_bytes;
        get_buffered_bytes(self.first_sample) == Some(0) && get_buffered_bytes(self.second_sample) == Some(0)
    }

    /// Whether this replica's `select_seq_no` value, both before the last read of `other` and in the second sample,
    /// exceeds `max_seq_no` of `other`. In-flight writes cannot cause that.
    fn is_ahead_of(&self, select_seq_no: fn(EsSeqNoStats) -> i64, other: &ReplicaSamples, phase: EsReadPhase) -> bool {
        // A slow node's first confirmation read can finish after `other`'s last read starts. Then use an initial read.
        let prior_reads =
            std::iter::once(self.reads[0]).chain(get_response(&self.replica.response.endpoint.shard_samples[1]));
        let prior_stats = prior_reads
            .filter(|read| phase == EsReadPhase::InitialReads || read.received_at <= other.reads[1].sent_at)
            .find_map(|read| read.value.get(self.replica.shard_id)?.seq_no);
        let seq_nos =
            (prior_stats.map(select_seq_no), self.second_sample.seq_no.map(select_seq_no), other.second_sample.seq_no);
        matches!(seq_nos, (Some(prior_seq_no), Some(second_seq_no), Some(other)) if prior_seq_no.min(second_seq_no) > other.max_seq_no)
    }

    fn is_divergent_from(&self, primary: &ReplicaSamples, phase: EsReadPhase) -> bool {
        let (local_position, primary_position) =
            (get_shard_position(self.second_sample), get_shard_position(primary.second_sample));
        let has_current_counts =
            phase == EsReadPhase::InitialReads || self.is_count_current() && primary.is_count_current();
        let has_same_state = self.replica.response.state.state_uuid == primary.replica.response.state.state_uuid;
        self.is_ahead_of(|seq_stats| seq_stats.max_seq_no, primary, phase)
            || has_same_state && primary.is_ahead_of(|seq_stats| seq_stats.global_checkpoint, self, phase)
            || self.is_stable()
                && primary.is_stable()
                && local_position.1 == primary_position.1
                && local_position.0 != primary_position.0
                && has_current_counts
    }

    fn to_divergent_replica(&self, peer_samples: &ReplicaSamples) -> EsDivergentReplica {
        EsDivergentReplica {
            node_address: self.replica.get_address(),
            shard_name: format_shard_name(self.replica.shard_id),
            evidence: vec![self.reads[1].exchange_index, peer_samples.reads[1].exchange_index],
        }
    }

    fn format_position(&self) -> String {
        let (document_count, max_seq_no) = get_shard_position(self.second_sample);
        format!(
            "{} documents{}",
            document_count.unwrap_or(0),
            max_seq_no.map(|max_seq_no| format!(" at seq_no {max_seq_no}")).unwrap_or_default()
        )
    }
}

fn format_shard_name((index_name, shard_number): &EsShardId) -> String {
    format!("{index_name}[{shard_number}]")
}

fn list_active_replicas(response: NodeStateResponse<'_>) -> impl Iterator<Item = EsShardReplica<'_>> {
    let shards = get_response(&response.endpoint.shard_samples[0]).into_iter().flat_map(|read| &read.value);
    let active_shards = shards.filter(|(_, shard)| shard.routing.is_active());
    active_shards.map(move |(shard_id, shard)| EsShardReplica { response, shard_id, is_primary: shard.routing.primary })
}

/// Lists the names of the data nodes in `member_responses` or `members` whose shard statistics were not read.
fn list_unread_nodes(
    member_responses: &[NodeStateResponse],
    members: Option<&BTreeMap<NodeId, EsNodeInfo>>,
) -> Vec<String> {
    let responding_ids: BTreeSet<&NodeId> = member_responses.iter().map(|response| response.id).collect();
    let unresponsive_members = members.into_iter().flatten().filter(|(id, _)| !responding_ids.contains(id));
    let unread_members = member_responses
        .iter()
        .filter(|response| get_response(&response.endpoint.shard_samples[0]).is_none())
        .map(|response| response.node_info);
    let nodes = unread_members
        .chain(unresponsive_members.map(|(_, node_info)| node_info))
        .filter(|node_info| node_info.is_data_node());
    nodes.map(|node_info| truncate_line(&node_info.name, 100)).sorted().collect()
}

/// Lists the nodes whose replicas need confirmation reads.
pub fn list_candidate_nodes(reader: &EsReader) -> BTreeSet<Address> {
    compare_replicas(reader, &reader.list_responses()).candidate_nodes
}

pub fn compare_replicas(reader: &EsReader, responses: &[NodeStateResponse]) -> EsReplicaComparison {
    let mut comparison = EsReplicaComparison::default();
    let mut responses_by_leader_term: BTreeMap<String, Vec<NodeStateResponse>> = BTreeMap::new();
    for &response in responses.iter().filter(|response| response.state.get_master().is_some()) {
        responses_by_leader_term.entry(response.get_leader_term_key()).or_default().push(response);
    }
    for (leader_term_key, mut member_responses) in responses_by_leader_term {
        // A node that the master has removed may still report that master, and have stale replicas.
        let master = member_responses.iter().find(|response| response.state.get_master() == Some(response.id));
        let members = master.and_then(|master| reader.members.get_response(&master.get_state_key()));
        if let Some(members) = members {
            member_responses.retain(|response| members.value.nodes.contains_key(response.id));
        }
        let Some(&representative) = member_responses.first() else { continue };
        let mut replicas_by_shard: BTreeMap<&EsShardId, Vec<EsShardReplica>> = BTreeMap::new();
        for replica in member_responses.iter().flat_map(|&response| list_active_replicas(response)) {
            replicas_by_shard.entry(replica.shard_id).or_default().push(replica);
        }
        let members = members.or_else(|| reader.members.get_response(&representative.get_state_key()));
        let unread_names = list_unread_nodes(&member_responses, members.map(|members| &members.value.nodes));
        // The statistics omit a shard during a state transition, without an error.
        let read_replica_count: usize = replicas_by_shard.values().map(Vec::len).sum();
        let active_replica_count =
            reader.health.get_response(&leader_term_key).and_then(|health| health.value.active_shards);
        let unread_reason = match active_replica_count {
            _ if !unread_names.is_empty() => Some(format!("no statistics from {}", format_list(&unread_names))),
            Some(active_replica_count) if active_replica_count > read_replica_count => {
                Some(format!("the statistics have {read_replica_count} of {active_replica_count} active replicas"))
            }
            _ => None,
        };
        let previous_equal_count = comparison.data_check.equal_count;
        let indices = reader
            .indices
            .get_response(&leader_term_key)
            .map(|parsed_response| &parsed_response.value.metadata.indices);
        for (shard_id, shard_replicas) in &replicas_by_shard {
            comparison.compare_cluster_replicas(shard_replicas, indices.and_then(|indices| indices.get(&shard_id.0)));
        }
        // Any shard may have an unread replica, so count the matching shards as unchecked.
        if let Some(reason) = unread_reason {
            let matching_shard_count =
                std::mem::replace(&mut comparison.data_check.equal_count, previous_equal_count) - previous_equal_count;
            comparison.data_check.unchecked_count += matching_shard_count.max(1);
            comparison.unchecked_reasons.push(format!("shard replicas: {reason}"));
        }
        let is_stale = |response: &&NodeStateResponse| {
            let has_older_term =
                response.state.get_master().is_none() || response.state.get_term() < representative.state.get_term();
            has_older_term && response.get_cluster_uuid() == representative.get_cluster_uuid()
        };
        for &stale_node in responses.iter().filter(is_stale) {
            let local_indices = reader
                .indices
                .get_response(&stale_node.get_leader_term_key())
                .map(|parsed_response| &parsed_response.value.metadata.indices);
            for replica in list_active_replicas(stale_node) {
                let uuids = [indices, local_indices].map(|indices| indices?.get(&replica.shard_id.0)?.get_uuid());
                let primary =
                    replicas_by_shard.get(replica.shard_id).into_iter().flatten().find(|replica| replica.is_primary);
                if let Some(&primary) = primary.filter(|_| uuids[0].is_some() && uuids[0] == uuids[1]) {
                    comparison.compare_isolated_replica(replica, primary);
                }
            }
        }
    }
    comparison.compare_masterless_replicas(responses);
    comparison
}

impl EsReplicaComparison {
    /// Fills `unreplicated_writes`. A gradual network partition can also cause this, so it calls for a backup but no
    /// verdict.
    fn compare_masterless_replicas(&mut self, responses: &[NodeStateResponse]) {
        let masterless_replicas = responses
            .iter()
            .filter(|response| response.state.get_master().is_none())
            .flat_map(|&response| list_active_replicas(response));
        let replicas_by_shard = masterless_replicas
            .filter_map(|replica| replica.get_samples(EsReadPhase::InitialReads))
            .into_group_map_by(|samples| (samples.replica.response.get_cluster_uuid(), samples.replica.shard_id));
        let get_state_version = |samples: &ReplicaSamples| {
            (samples.replica.response.state.get_term(), samples.replica.response.state.version)
        };
        for (_, shard_replicas) in replicas_by_shard.into_iter().sorted_by_key(|(key, _)| *key) {
            for local_samples in &shard_replicas {
                let lagging_replica = shard_replicas.iter().find(|peer_samples| {
                    get_state_version(peer_samples) >= get_state_version(local_samples)
                        && local_samples.is_ahead_of(
                            |seq_stats| seq_stats.global_checkpoint,
                            peer_samples,
                            EsReadPhase::InitialReads,
                        )
                });
                self.unreplicated_writes
                    .extend(lagging_replica.map(|peer_samples| local_samples.to_divergent_replica(peer_samples)));
            }
        }
    }

    fn compare_cluster_replicas(&mut self, shard_replicas: &[EsShardReplica], index: Option<&EsIndexSummary>) {
        if shard_replicas.len() < 2 {
            return;
        }
        // The primary comes first. Yields `None` during a relocation, when a shard briefly has two primaries.
        let collect_samples = |phase| {
            let primary = shard_replicas.iter().filter(|shard_replica| shard_replica.is_primary).exactly_one().ok()?;
            let replicas = shard_replicas.iter().filter(|shard_replica| !shard_replica.is_primary);
            std::iter::once(primary)
                .chain(replicas)
                .map(|shard_replica| shard_replica.get_samples(phase))
                .collect::<Option<Vec<ReplicaSamples>>>()
        };
        let (phase, samples) =
            match (collect_samples(EsReadPhase::ConfirmationReads), collect_samples(EsReadPhase::InitialReads)) {
                (Some(samples), _) => (EsReadPhase::ConfirmationReads, samples),
                (None, initial_samples) => (EsReadPhase::InitialReads, initial_samples.unwrap_or_default()),
            };
        let Some((primary, replicas)) = samples.split_first() else {
            self.data_check.unchecked_count += 1;
            return;
        };
        if samples.iter().all(|shard_replica| {
            shard_replica.is_stable()
                && get_shard_position(shard_replica.second_sample) == get_shard_position(primary.second_sample)
        }) {
            self.data_check.equal_count += 1;
            return;
        }
        let is_comparable = index.is_some_and(|index| !index.is_segment_replicated());
        let (divergent_replicas, matching_replicas): (Vec<&ReplicaSamples>, Vec<&ReplicaSamples>) =
            replicas.iter().partition(|replica| is_comparable && replica.is_divergent_from(primary, phase));
        if phase == EsReadPhase::InitialReads && !index.is_some_and(EsIndexSummary::is_segment_replicated) {
            // Neither an in-flight write nor a pending refresh explains stable but different `max_seq_no` values.
            let has_seq_no_mismatch = |replica: &&ReplicaSamples| {
                replica.is_stable()
                    && primary.is_stable()
                    && get_shard_position(replica.second_sample).1 != get_shard_position(primary.second_sample).1
                    && replica.is_divergent_from(primary, phase)
            };
            let mismatched_replicas = replicas.iter().filter(has_seq_no_mismatch);
            self.unconfirmed_differences
                .extend(mismatched_replicas.map(|replica| replica.to_divergent_replica(primary)));
        }
        if divergent_replicas.is_empty() || phase == EsReadPhase::InitialReads {
            self.data_check.unchecked_count += 1;
            self.candidate_nodes.extend(
                shard_replicas.iter().filter(|_| !divergent_replicas.is_empty()).map(EsShardReplica::get_address),
            );
            return;
        }
        let build_group = |shard_replicas: Vec<&ReplicaSamples>| ReplicaGroup {
            description: shard_replicas.first().map(|samples| samples.format_position()).unwrap_or_default(),
            nodes: shard_replicas.iter().map(|samples| samples.replica.get_address()).collect(),
        };
        let divergent_replicas = divergent_replicas
            .into_iter()
            .into_group_map_by(|samples| get_shard_position(samples.second_sample))
            .into_iter()
            .sorted_by_key(|(position, _)| *position);
        self.data_check.mismatches.push(ReplicaMismatch {
            shard_label: format_shard_name(primary.replica.shard_id),
            is_from_cached_stats: false,
            groups: std::iter::once([vec![primary], matching_replicas].concat())
                .chain(divergent_replicas.map(|(_, shard_replicas)| shard_replicas))
                .map(build_group)
                .collect(),
            exchange_indices: samples.iter().map(|samples| samples.reads[1].exchange_index).collect(),
        });
    }

    fn compare_isolated_replica(&mut self, isolated_replica: EsShardReplica, primary: EsShardReplica) {
        let get_sample_pair = |phase| isolated_replica.get_samples(phase).zip(primary.get_samples(phase));

        // Every in-sync replica has all operations up to the global checkpoint. A primary that lacks some of them was
        // allocated from a stale or empty replica.
        let get_global_checkpoint = |seq_stats: EsSeqNoStats| seq_stats.global_checkpoint;
        if let Some((isolated_samples, primary_samples)) = get_sample_pair(EsReadPhase::ConfirmationReads)
            && isolated_samples.is_ahead_of(get_global_checkpoint, &primary_samples, EsReadPhase::ConfirmationReads)
        {
            self.forked_replicas.push(isolated_samples.to_divergent_replica(&primary_samples));
        } else if let Some((isolated_samples, primary_samples)) = get_sample_pair(EsReadPhase::InitialReads) {
            if isolated_samples.is_ahead_of(get_global_checkpoint, &primary_samples, EsReadPhase::InitialReads) {
                self.candidate_nodes.extend([isolated_replica.get_address(), primary.get_address()]);
                if get_sample_pair(EsReadPhase::ConfirmationReads).is_none() {
                    return self.unconfirmed_forks.push(isolated_samples.to_divergent_replica(&primary_samples));
                }
            }
            let has_unreplicated_writes = isolated_replica.is_primary
                && isolated_samples
                    .second_sample
                    .seq_no
                    .is_some_and(|seq_stats| seq_stats.max_seq_no > seq_stats.global_checkpoint);
            if has_unreplicated_writes
                || isolated_samples.is_ahead_of(
                    |seq_stats| seq_stats.max_seq_no,
                    &primary_samples,
                    EsReadPhase::InitialReads,
                )
            {
                self.uncommitted_writes.push(isolated_samples.to_divergent_replica(&primary_samples));
            }
        }
    }
}
