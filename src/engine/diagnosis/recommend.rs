//! Recommends the side to keep. Terms, versions and write counts never select a side.

use crate::{
    model::diagnosis::{ClusterSide, Membership, MembershipSource, Recommendation, SideOrigin, Verdict},
    util::text::format_list,
};

/// The reason that no side is recommended.
#[derive(Debug, thiserror::Error)]
pub enum RecommendationError {
    #[error("the sides report different voters; a cluster file would resolve this")]
    DifferentVoters,
    #[error("every node has a divergent replica")]
    AllDivergent,
    #[error("the previously recommended side no longer exists separately")]
    PreviousSideMissing,
    #[error("{0}")]
    Uncertain(String),
    #[error("side {side_id} has the quorum but none of the datasets")]
    NoDatasets { side_id: String },
    #[error("no side holds a majority of the {voter_count} intended votes")]
    NoMajority { voter_count: usize },
    #[error("side {side_id} has {vote_count} of {voter_count} votes, but {reason}")]
    RejectedSide { side_id: String, vote_count: usize, voter_count: usize, reason: &'static str },
}

/// Returns the side to keep, or the reason that there is none. `Err(None)` if `verdict` is itself the reason.
pub fn recommend_side(
    verdict: Verdict,
    sides: &[ClusterSide],
    membership: &Membership,
    uncertainty: Option<String>,
) -> Result<Recommendation, Option<RecommendationError>> {
    let build_recommendation = |side: &ClusterSide, reasons| Ok(Recommendation { side_id: side.id.clone(), reasons });
    match verdict {
        Verdict::Unknown | Verdict::NoQuorum | Verdict::Unsettled => Err(None),
        Verdict::SplitBrain => choose_history(sides, membership).map_err(Some),
        Verdict::Diverged => match (uncertainty, sides.iter().find(|side| side.origin != SideOrigin::DivergentReplica))
        {
            (None, Some(side)) => build_recommendation(
                side,
                vec!["Its replicas match their primaries and outnumber the divergent ones.".into()],
            ),
            (uncertainty, _) => {
                Err(Some(uncertainty.map_or(RecommendationError::AllDivergent, RecommendationError::Uncertain)))
            }
        },
        Verdict::Partitioned | Verdict::Degraded | Verdict::Healthy => {
            let side = sides.iter().find(|side| side.has_quorum).ok_or(None)?;
            if side.dataset_count == Some(0) && sides.iter().any(|other_side| other_side.dataset_count > Some(0)) {
                return Err(Some(RecommendationError::NoDatasets { side_id: side.id.clone() }));
            }
            build_recommendation(side, vec!["It is the only side with a quorum.".into()])
        }
    }
}

/// Compares by ratio and not with zero, because a new cluster accepts a few writes before it is first polled.
fn is_below_record_ratio(side: &ClusterSide, other_side: &ClusterSide) -> bool {
    const MIN_RECORD_RATIO: u64 = 50;
    side.record_count
        .zip(other_side.record_count)
        .is_some_and(|(local_count, peer_count)| local_count < peer_count / MIN_RECORD_RATIO)
}

fn choose_history(sides: &[ClusterSide], membership: &Membership) -> Result<Recommendation, RecommendationError> {
    let voter_count = membership.voter_count;
    if voter_count == 0 {
        return Err(RecommendationError::DifferentVoters);
    }
    let Some((side, vote_count)) =
        sides.iter().find_map(|side| Some((side, side.vote_count.filter(|_| side.has_intended_quorum)?)))
    else {
        return Err(RecommendationError::NoMajority { voter_count });
    };
    let (side_id, other_sides) = (&side.id, sides.iter().filter(|other_side| other_side.id != side.id));
    let rejection_reason = match side.origin {
        _ if !side.has_quorum => Some("it cannot commit"),
        SideOrigin::Forced => Some("it was split from another side by a forced quorum"),
        SideOrigin::Unread => Some("whether it was forced could not be read"),
        SideOrigin::CreatedLater => Some("it was bootstrapped later and has none of the older data"),
        _ if side.record_count == Some(0)
            && other_sides.clone().any(|other_side| other_side.record_count > Some(0)) =>
        {
            Some("it is empty and another side is not")
        }
        _ if other_sides.clone().any(|other_side| is_below_record_ratio(side, other_side)) => {
            Some("it has far fewer records than another side")
        }
        _ if side.dataset_count.is_none()
            || other_sides
                .clone()
                .any(|other_side| other_side.identity.is_some() && other_side.dataset_count.is_none()) =>
        {
            Some("the sides' data could not be compared")
        }
        _ if other_sides
            .clone()
            .any(|other_side| other_side.origin == SideOrigin::Original && other_side.identity != side.identity) =>
        {
            Some("another side is the original cluster")
        }
        _ => None,
    };
    if let Some(reason) = rejection_reason {
        return Err(RecommendationError::RejectedSide { side_id: side_id.clone(), vote_count, voter_count, reason });
    }
    let mut reasons = vec![format!(
        "It holds {vote_count} of the {voter_count} intended votes{}.",
        if membership.source == MembershipSource::Declared { " in the cluster file" } else { "" }
    )];
    for (origin, reason) in [
        (SideOrigin::Forced, "was created by forcing a quorum on a minority"),
        (SideOrigin::CreatedLater, "was bootstrapped later, without the older data"),
    ] {
        let matching_ids: Vec<&String> = other_sides
            .clone()
            .filter(|other_side| other_side.origin == origin)
            .map(|other_side| &other_side.id)
            .collect();
        if !matching_ids.is_empty() {
            reasons.push(format!("Side {} {reason}.", format_list(matching_ids)));
        }
    }
    if side.has_missing_data {
        reasons.push("Some of its data has no replica on this side and must be restored.".into());
    }
    if let Some(larger_side) = other_sides
        .clone()
        .find(|other_side| side.record_count.is_some() && other_side.record_count > side.record_count)
    {
        reasons.push(format!("Side {} has more data: save it, but it is not authoritative.", larger_side.id));
    }
    Ok(Recommendation { side_id: side_id.clone(), reasons })
}
