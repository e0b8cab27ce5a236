//! End-to-end tests: the binary runs the runbook in a pseudo-terminal against a real etcd cluster.

use crate::{
    cluster::{LAB_NAME, LAB_SOURCE_DIRECTORY, LabCluster, LabSystem},
    pki::TestPki,
    support::{join_path, run_command, run_quorate, terminal::Terminal},
    write_log::{AcknowledgedWriteLog, read_records, write_records},
};
use itertools::Itertools;
use serde_json::{Value, json};
use std::process::Command;

const ROOT_PASSWORD: &str = "hunter2hunter2";
const LOGIN_ARGUMENTS: [&str; 4] = ["--user", "root", "--password-command", "echo hunter2hunter2"];

/// The directory of the binaries that `ETCD_VERSION` or `ETCD_BIN` selects.
pub fn get_bin_directory() -> String {
    let output = run_command(Command::new(format!("{LAB_SOURCE_DIRECTORY}/etcd")).arg("bin"));
    output.expect_output(0, "").stdout.trim().into()
}

fn run_etcdctl(cluster: &LabCluster, node_number: usize, arguments: &str) -> Value {
    serde_json::from_str(
        &cluster.run_shell(
            None,
            &format!("LAB={LAB_NAME} {LAB_SOURCE_DIRECTORY}/etcd ctl {node_number} -w json {arguments}"),
        ),
    )
    .unwrap()
}

/// Asserts with `etcdctl` that each of `nodes` lists that many members, all voters, and has the same key hash.
fn assert_single_cluster(cluster: &LabCluster, node_numbers: &[usize]) {
    let read_hash_and_revision = |&node_number: &usize| {
        let members = run_etcdctl(cluster, node_number, "member list")["members"].as_array().unwrap().clone();
        assert!(
            members.len() == node_numbers.len() && members.iter().all(|member| member["isLearner"].is_null()),
            "{members:?}"
        );
        let hash = &run_etcdctl(cluster, node_number, "endpoint hashkv")[0]["HashKV"];
        (hash["hash"].as_u64().unwrap(), hash["header"]["revision"].as_u64().unwrap())
    };
    assert_eq!(node_numbers.iter().map(read_hash_and_revision).unique().count(), 1);
}

/// Returns a `start` command. The default needs systemd, which the lab lacks, if a member exited before any poll.
pub fn format_start_command() -> String {
    let bin_directory = get_bin_directory();
    format!(
        "start = {{ local = 'LAB={LAB_NAME} ETCD_BIN={bin_directory} {LAB_SOURCE_DIRECTORY}/etcd start {{{{ vars.number }}}}' }}"
    )
}

fn start_etcd_incident(cluster: &LabCluster) -> Terminal {
    cluster.start_incident_with_commands(&format_start_command())
}

fn start_authenticated_incident(cluster: &LabCluster) -> Terminal {
    let (cluster_path, directory) = (cluster.write_cluster_file(""), cluster.get_incident_directory());
    let arguments = ["run", "--cluster", &cluster_path, "--execute", "--timeout", "5s", "--dir", &directory];
    cluster.spawn_quorate(&[&arguments[..], &LOGIN_ARGUMENTS].concat())
}

fn get_authenticated_diagnosis(cluster: &LabCluster) -> Value {
    cluster.run_against_nodes(&[&["diagnose", "--json", "--timeout", "5s"][..], &LOGIN_ARGUMENTS].concat()).parse_json()
}

fn count_loser_keys(cluster: &LabCluster) -> u64 {
    run_etcdctl(cluster, 1, "get --prefix /app/orders/minority")["count"].as_u64().unwrap_or(0)
}

#[test]
#[ignore = "needs the lab"]
fn recovers_force_new_cluster_over_mutual_tls() {
    let (cluster, mut write_log) = AcknowledgedWriteLog::apply_scenario(
        LabCluster::start_with_pki(LabSystem::Etcd, 5, Some(TestPki::new("lab"))),
        "force-new-cluster",
    );
    write_log.write_to_both_sides(&cluster, 5, 1);
    write_log.check_salvage(&cluster, &[]);
    let mut terminal = start_etcd_incident(&cluster);
    terminal.assert_heal_blocked("their logs say to delete their data", |node_number, command| {
        cluster.run_shell(node_number, command)
    });
    cluster.finish_incident(terminal);
    write_log.check_recovery(&cluster);
    assert_single_cluster(&cluster, &[1, 2, 3, 4, 5]);
    assert_eq!(count_loser_keys(&cluster), 20);
    cluster.assert_equal_by_content();
    if let Ok(archive_directory) = std::env::var("KEEP_ARCHIVES") {
        run_quorate(&[
            "export",
            &cluster.get_incident_directory(),
            "-o",
            &format!("{archive_directory}/etcd/recovered.tar.gz"),
        ])
        .expect_output(0, "Wrote");
    }
}

#[test]
#[ignore = "needs the lab"]
fn restarts_exited_members_with_their_data_after_heal() {
    let cluster = LabCluster::start_in_state(LabSystem::Etcd, 5, "force-new-cluster-healed");
    cluster
        .run_on_operator_host(&["diagnose", &cluster.system.get_url(5)])
        .expect_output(3, "Do NOT delete their data");
    let mut terminal = start_etcd_incident(&cluster);
    cluster.follow_runbook(&mut terminal, "Do not delete any member's data");
    cluster.finish_incident(terminal);
    assert_single_cluster(&cluster, &[1, 2, 3, 4, 5]);
    assert_eq!(run_etcdctl(&cluster, 4, "get --prefix /app/orders/majority")["count"], 5);
    let has_quarantined_data = |node_number| {
        cluster
            .run_shell(None, &format!("ls {}/data", cluster.get_node_directory(node_number)))
            .contains("quorate-aside")
    };
    assert_eq!(
        ((1..=5).filter(|&node_number| has_quarantined_data(node_number)).collect_vec(), count_loser_keys(&cluster)),
        (vec![5], 20)
    );
}

#[test]
#[ignore = "needs the lab"]
fn keeps_forced_member_and_rejoins_other_members() {
    let (cluster, mut write_log) = AcknowledgedWriteLog::start_scenario(LabSystem::Etcd, 5, "force-new-cluster");
    write_log.write_to_both_sides(&cluster, 5, 1);
    let mut terminal = start_etcd_incident(&cluster);
    cluster.follow_runbook(&mut terminal, "Which side is kept?");
    terminal.send_keys("\x1b[C");
    terminal.wait_for_text("▶ B");
    cluster.finish_incident(terminal);
    // Member 4 never responded, so its data is unknown, and it is written off with its data directory intact.
    assert_single_cluster(&cluster, &[1, 2, 3, 5]);
    let records = read_records(&cluster, 2);
    assert_eq!([&records["changed-on-both"], &records["new-on-winner"]], ["l", "w"]);
}

#[test]
#[ignore = "needs the lab"]
fn replaces_member_with_modified_data_directory() {
    let cluster = LabCluster::start_in_state(LabSystem::Etcd, 5, "edited-offline");
    cluster.run_against_nodes(&["diagnose", "--deep"]).expect_output(2, "DIVERGED");
    cluster.finish_incident(cluster.start_executing_incident());
    assert_single_cluster(&cluster, &[1, 2, 3, 4, 5]);
}

#[test]
#[ignore = "needs the lab"]
fn forces_quorum_on_one_member_and_rejoins_other_member() {
    let cluster = LabCluster::start_healthy(LabSystem::Etcd, 5);
    write_records(&cluster, 1, &json!([{ "kept": "1" }]), "");
    ["3", "4", "5"].iter().for_each(|node_number| cluster.run_script(&["stop", node_number]));
    let mut terminal = cluster.start_executing_incident();
    terminal.wait_for_text("no leader");
    cluster.follow_runbook(&mut terminal, "Get the missing node responses");
    terminal.select_path("no-quorum");
    cluster.follow_runbook(&mut terminal, "Can the voters come back?");
    terminal.select_option("jj");
    cluster.finish_incident(terminal);
    assert_single_cluster(&cluster, &[1, 2]);
    assert_eq!(read_records(&cluster, 2)["kept"], "1");
}

#[test]
#[ignore = "needs the lab"]
fn withholds_leased_and_compacted_keys_and_imports_others_with_curl() {
    let cluster = LabCluster::start_in_state(LabSystem::Etcd, 5, "force-new-cluster");
    let lease_id = run_etcdctl(&cluster, 5, "lease grant 600")["ID"].as_u64().unwrap();
    run_etcdctl(&cluster, 5, &format!("put /app/lock held --lease {lease_id:x}"));
    let output_directory = join_path(&cluster.home_directory, "out");
    cluster
        .run_against_nodes(&["salvage", "--dir", &output_directory])
        .expect_output(3, "21 keys only on n5, 1 in conflict, 5 only on");
    assert!(
        cluster
            .run_shell(None, &format!("grep /app/lock {output_directory}/salvage/n5*/differences.jsonl"))
            .contains("it has a lease")
    );
    cluster.run_shell(None, &format!("cat {output_directory}/salvage/n5*/created/* | xargs -d '\\n' -n 1 curl --noproxy '*' 127.77.0.1:2379/v3/kv/txn -d"));
    assert_eq!(count_loser_keys(&cluster), 20);

    // The loser's log keeps the insert of /app/late, and loses that of /app/early with the rest of its transaction.
    let revision = run_etcdctl(&cluster, 5, "put /app/early 1")["header"]["revision"].as_u64().unwrap();
    run_etcdctl(&cluster, 5, "put /app/late 1");
    cluster.run_shell(None, &format!("LAB={LAB_NAME} {LAB_SOURCE_DIRECTORY}/etcd ctl 5 compact {revision}"));
    let salvage_report = cluster
        .run_against_nodes(&["salvage", "--json", "--only", "/app/", "--dir", &output_directory])
        .expect_output(3, "do not reach back")
        .parse_json();
    assert!(!salvage_report.to_string().contains("on either side matches"), "{salvage_report}");
    let differences =
        format!("{output_directory}/salvage/{}/differences.jsonl", salvage_report["salvages"][0]["folder"]);
    let select_keys = |filter: &str| cluster.run_shell(None, &format!("jq -r 'select({filter}) | .key' {differences}"));
    assert_eq!(select_keys(".restore").trim(), "/app/late");
    assert!(select_keys(r#".cause == "undecided""#).contains("/app/early"));
}

#[test]
#[ignore = "needs the lab"]
fn recovers_split_brain_with_authentication() {
    let cluster = LabCluster::start_healthy(LabSystem::Etcd, 3);
    cluster.run_script(&["enable-auth", ROOT_PASSWORD]);
    let diagnosis = get_authenticated_diagnosis(&cluster);
    assert_eq!([&diagnosis["verdict"], &diagnosis["unchecked"]], [&json!("healthy"), &json!([])], "{diagnosis:#}");
    cluster
        .run_against_nodes(&["diagnose", "--user", "root", "--password-command", "echo wrong"])
        .expect_output(69, "invalid user ID or password");
    let output = cluster.run_against_nodes(&["diagnose", "--deep"]);
    assert!(output.stdout.split_whitespace().join(" ").contains("user name is empty"), "{}", output.stdout);

    cluster.run_script(&["scenario", "minority-isolated"]);
    let diagnosis = get_authenticated_diagnosis(&cluster);
    assert_eq!(diagnosis["verdict"], "partitioned", "{diagnosis:#}");

    cluster.run_script(&["force", "3"]);
    run_etcdctl(&cluster, 3, "put /app/orders/minority-0 minority");
    cluster.finish_incident(start_authenticated_incident(&cluster));
    assert_single_cluster(&cluster, &[1, 2, 3]);
    assert_eq!(count_loser_keys(&cluster), 1);
}

#[test]
#[ignore = "needs the lab"]
fn forces_quorum_on_newest_member_with_authentication() {
    let cluster = LabCluster::start_healthy(LabSystem::Etcd, 3);
    cluster.run_script(&["enable-auth", ROOT_PASSWORD]);
    cluster.run_net_script(&["cut", "1", "2 3"]);
    run_etcdctl(&cluster, 3, "put /app/orders/newest 1");
    // A linearizable read returns only after member 2 has applied the write.
    run_etcdctl(&cluster, 2, "get /app/orders/newest");
    cluster.run_script(&["stop", "3"]);
    cluster.run_script(&["wait-leaderless", "1", "2"]);
    let diagnosis = get_authenticated_diagnosis(&cluster);
    assert_eq!(diagnosis["verdict"], "no-quorum", "{diagnosis:#}");

    let mut terminal = start_authenticated_incident(&cluster);
    cluster.follow_runbook(&mut terminal, "Can the voters come back?");
    terminal.select_option("jj");
    cluster.finish_incident(terminal);
    assert_single_cluster(&cluster, &[1, 2]);
    assert_eq!(run_etcdctl(&cluster, 1, "get /app/orders/newest")["count"], 1);
}
