//! Generates scenario files with random clusters and faults.

use fastrand::Rng;
use itertools::Itertools;

/// A cluster's configuration and its system-specific fault operations.
struct ClusterSpec {
    system: &'static str,
    version: &'static str,
    roles: Vec<Option<&'static str>>,
    /// The first `voter_count` nodes are voters.
    voter_count: usize,
    settings: String,
    /// The operation that starts a node with a new, independent history. It is `wipe` if the system has none.
    reinitialize_operation: &'static str,
    /// The operation that rejoins a forced node with its data intact.
    rejoin_operation: Option<&'static str>,
}

fn generate_roles(
    rng: &mut Rng,
    voter_count: usize,
    non_voter_role: &'static str,
    special_roles: &[&'static str],
) -> Vec<Option<&'static str>> {
    let node_count = voter_count + rng.usize(..=2);
    let select_role = |node_index| match rng.usize(..8) {
        _ if node_index >= voter_count => Some(non_voter_role),
        role_index => {
            special_roles.get(role_index).copied().filter(|_| node_index == 2 || node_index > 2 && role_index == 0)
        }
    };
    (0..node_count).map(select_role).collect()
}

fn generate_es_cluster(rng: &mut Rng, voter_count: usize) -> ClusterSpec {
    let versions = [
        "elasticsearch 6.8.23",
        "elasticsearch 7.17.0",
        "elasticsearch 8.19.3",
        "opensearch 2.19.1",
        "opensearch 3.5.0",
    ];
    let version = versions[rng.usize(..versions.len())];
    let is_zen = version.contains(" 6.");
    let special_roles: &[&str] =
        if is_zen || version.starts_with('o') { &["master"] } else { &["master", "voting-only"] };
    ClusterSpec {
        system: "elasticsearch",
        version,
        roles: generate_roles(rng, voter_count, "data", special_roles),
        voter_count,
        settings: if is_zen && rng.bool() {
            format!("minimum_master_nodes: {}", rng.usize(1..=2))
        } else {
            String::new()
        },
        reinitialize_operation: if is_zen { "wipe" } else { "rebuild" },
        rejoin_operation: (!is_zen).then_some("detach"),
    }
}

fn generate_zk_cluster(rng: &mut Rng, voter_count: usize) -> ClusterSpec {
    let roles = generate_roles(rng, voter_count, "observer", &[]);
    ClusterSpec {
        system: "zookeeper",
        version: "3.8.4",
        roles,
        voter_count,
        settings: String::new(),
        reinitialize_operation: "standalone",
        rejoin_operation: Some("rejoin"),
    }
}

fn generate_mongo_cluster(rng: &mut Rng, voter_count: usize) -> ClusterSpec {
    let roles = generate_roles(rng, voter_count, "non-voting", &["passive", "arbiter"]);
    let settings = if rng.bool() { "w: '1'" } else { "" }.into();
    ClusterSpec {
        system: "mongodb",
        version: "8.0.4",
        roles,
        voter_count,
        settings,
        reinitialize_operation: "initiate",
        rejoin_operation: None,
    }
}

fn generate_etcd_cluster(rng: &mut Rng, voter_count: usize) -> ClusterSpec {
    let roles = generate_roles(rng, voter_count, "learner", &[]);
    let version = ["3.4.23", "3.6.5"][rng.usize(..2)];
    ClusterSpec {
        system: "etcd",
        version,
        roles,
        voter_count,
        settings: String::new(),
        reinitialize_operation: "wipe",
        rejoin_operation: None,
    }
}

fn generate_fault(rng: &mut Rng, cluster: &ClusterSpec) -> Vec<String> {
    let node_count = cluster.roles.len();
    let (node_index, voter_index) = (rng.usize(..node_count), rng.usize(..cluster.voter_count));
    let mut node_names = (0..node_count).map(|node_index| format!("n{node_index}")).collect_vec();
    rng.shuffle(&mut node_names);
    let (first_side, second_side) = node_names.split_at(rng.usize(1..node_count));
    let isolate_step = format!(
        "cut n{voter_index} / {}",
        node_names.iter().filter(|other_name| **other_name != format!("n{voter_index}")).join(" ")
    );
    let generate_wait_step = |rng: &mut Rng| format!("wait {}s", rng.u8(..150));
    let mut steps = match (rng.u8(..12), cluster.rejoin_operation) {
        (0..=3, _) => vec![format!("cut {} / {}", first_side.join(" "), second_side.join(" "))],
        (4, _) => vec!["heal".into()],
        (5, _) => vec![format!("restart n{node_index}")],
        (6, _) => vec![format!("pause n{node_index}"), generate_wait_step(rng), format!("resume n{node_index}")],
        (7, _) => vec![format!("{} n{node_index}", cluster.reinitialize_operation)],
        (8, _) => vec![format!("{} n{node_index}", ["stop", "wipe", "destroy"][rng.usize(..3)])],
        (9, rejoin_operation) => {
            let split_steps = [
                isolate_step,
                "wait 50s".into(),
                format!("force n{voter_index}"),
                format!("clients n{voter_index}"),
                "wait 200s".into(),
            ];
            // If writes continue, the primary's position catches up, and the counts no longer show the divergence.
            let clients_step = if rng.bool() { "clients".into() } else { format!("clients {}", node_names.join(" ")) };
            let rejoin_step = rejoin_operation.map(|operation| format!("{operation} n{voter_index}"));
            split_steps
                .into_iter()
                .chain([clients_step, "heal".into()])
                .chain(rejoin_step)
                .chain(["wait 30s".into()])
                .collect()
        }
        _ => vec![isolate_step, generate_wait_step(rng), format!("force n{voter_index}")],
    };
    steps.push(generate_wait_step(rng));
    steps
}

/// `seed % 4` selects the system.
pub fn generate_scenario(seed: u64, rng: &mut Rng) -> String {
    let voter_count = rng.usize(3..=5);
    let cluster = [generate_es_cluster, generate_zk_cluster, generate_mongo_cluster, generate_etcd_cluster]
        [(seed % 4) as usize](rng, voter_count);
    let format_role = |role: &Option<&str>| role.map(|role| format!(", role: {role}")).unwrap_or_default();
    let nodes_yaml = cluster
        .roles
        .iter()
        .enumerate()
        .map(|(node_index, node_role)| format!("{{ id: n{node_index}{} }}", format_role(node_role)))
        .join(", ");
    let faults_yaml =
        (0..rng.usize(1..=3)).flat_map(|_| generate_fault(rng, &cluster)).map(|step| format!("  - {step}\n")).join("");
    let ClusterSpec { system, version, settings, .. } = cluster;
    format!(
        "title: t\nsystem: {system}\nversion: {version}\nbriefing: b\nanswer: a\nnodes: [{nodes_yaml}]\nsettings: {{ {settings} }}\nfault:\n{faults_yaml}  - wait 200s\n"
    )
}
