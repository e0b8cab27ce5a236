//! End-to-end tests: the binary runs the runbook in a pseudo-terminal against a real ZooKeeper ensemble.

use crate::{
    cluster::{LAB_NAME, LAB_SOURCE_DIRECTORY, LabCluster, LabSystem, get_binary_path},
    support::{join_path, run_command},
    write_log::{AcknowledgedWriteLog, read_records, write_records},
};
use serde_json::json;
use std::process::Command;

/// Returns a `relist-by-hand` command. It replaces the operator on 3.4, where no response has a server list to copy.
pub fn format_manual_relist_command() -> String {
    format!(
        "relist-by-hand = {{ local = 'LAB={LAB_NAME} {LAB_SOURCE_DIRECTORY}/zookeeper relist {{{{ vars.number }}}}' }}"
    )
}

/// Returns the Java class path of the version that `ZOOKEEPER_VERSION` selects.
pub fn get_classpath() -> String {
    run_command(Command::new(format!("{LAB_SOURCE_DIRECTORY}/zookeeper")).arg("classpath")).stdout.trim().into()
}

fn start_two_ensembles() -> (LabCluster, AcknowledgedWriteLog) {
    let (cluster, mut write_log) = AcknowledgedWriteLog::start_scenario(LabSystem::ZooKeeper, 5, "two-ensembles");
    write_log.write_to_both_sides(&cluster, 4, 1);
    (cluster, write_log)
}

#[test]
#[ignore = "needs the lab"]
fn recovers_two_ensembles_with_execute() {
    let (cluster, write_log) = start_two_ensembles();
    write_log.check_salvage(&cluster, &[]);
    let mut terminal = cluster.start_incident_with_commands(&format_manual_relist_command());
    terminal.assert_heal_blocked("the higher zxid wins, whichever side is correct", |node, command| {
        cluster.run_shell(node, command)
    });
    cluster.finish_incident(terminal);
    write_log.check_recovery(&cluster);
    cluster.assert_equal_by_content();
}

#[test]
#[ignore = "needs the lab"]
fn keeps_minority_with_pasted_commands() {
    let (cluster, mut write_log) = start_two_ensembles();
    write_log.swap_sides();
    // The deletes in this side's workload prevent the proof for its earlier inserts.
    write_log.write_provable_insert(&cluster, 1);
    let mut terminal = cluster.start_read_only_incident(1);
    cluster.follow_runbook(&mut terminal, "Which side is kept?");
    terminal.send_keys("\x1b[C");
    terminal.wait_for_text("▶ B");
    cluster.follow_runbook(&mut terminal, "Let the nodes reach each other");
    cluster.run_net_script(&["heal"]);
    cluster.finish_incident(terminal);
    write_log.check_recovery(&cluster);
}

/// Writes a record through node 1, recovers with side A as the winner, and asserts that every node has the record.
fn recover_scenario(scenario: &str, node_count: usize, selection_keys: &str) {
    let cluster = LabCluster::start_in_state(LabSystem::ZooKeeper, node_count, scenario);
    write_records(&cluster, 1, &json!([{ "kept": "1" }]), "");
    let mut terminal = cluster.start_executing_incident();
    cluster.follow_runbook(&mut terminal, "Which side is kept?");
    terminal.send_keys(selection_keys);
    terminal.wait_for_text("▶ A");
    cluster.finish_incident(terminal);
    assert!((1..=node_count).all(|node_number| read_records(&cluster, node_number)["kept"] == "1"));
    cluster.assert_equal_by_content();
}

#[test]
#[ignore = "needs the lab"]
fn rebuilds_servers_that_rejoined_with_divergent_data() {
    recover_scenario("rejoined-diverged", 5, "");
}

#[test]
#[ignore = "needs the lab"]
fn merges_three_standalone_servers_into_one_ensemble() {
    recover_scenario("standalone", 3, "\x1b[C");
}

#[test]
#[ignore = "needs the lab"]
fn forces_quorum_on_remaining_servers() {
    let cluster = LabCluster::start_healthy(LabSystem::ZooKeeper, 5);
    write_records(&cluster, 1, &json!([{ "kept": "1" }]), "");
    ["3", "4", "5"].iter().for_each(|node_number| cluster.run_script(&["stop", node_number]));
    let mut terminal = cluster.start_executing_incident();
    cluster.follow_runbook(&mut terminal, "Get the missing node responses");
    terminal.select_path("no-quorum");
    for (question, keys) in [
        ("Has any server run outside the ensemble?", "jj"),
        ("Can the voters come back?", "jj"),
        ("Which server has the highest zxid?", "j"),
    ] {
        cluster.follow_runbook(&mut terminal, question);
        terminal.select_option(keys);
    }
    cluster.finish_incident(terminal);
    assert!((1..=2).all(|node_number| read_records(&cluster, node_number)["kept"] == "1"));
}

fn run_kazoo_script(cluster: &LabCluster, node_number: usize, script: &str) {
    let script = format!(
        "from kazoo.client import *; from kazoo.security import *\nzk = KazooClient('127.77.0.{node_number}'); zk.start(60)\n{script}\nzk.stop()"
    );
    cluster.run_net_script(&["run", "ops", "/usr/bin/python3", "-c", &script]).expect_output(0, "");
}

#[test]
#[ignore = "needs the lab"]
fn restores_parent_before_child_and_reports_unknown_path() {
    let cluster = LabCluster::start_healthy(LabSystem::ZooKeeper, 5);
    run_kazoo_script(&cluster, 1, "zk.create('/tree')");
    cluster.run_script(&["scenario", "two-ensembles"]);
    run_kazoo_script(
        &cluster,
        4,
        "t = zk.transaction(); t.create('/tree/a'); t.create('/tree/b'); t.commit(); zk.create('/tree/a/c')",
    );
    let output_directory = join_path(&cluster.home_directory, "out");
    cluster
        .run_against_nodes(&["salvage", "--dir", &output_directory, "--only", "/tree,/tree/a"])
        .expect_output(1, "3 proven new");
    let salvage_directory = format!("{output_directory}/salvage/127.77.0.5-vs-127.77.0.3");
    cluster
        .run_against_nodes(&["salvage", "--dir", &output_directory, "--only", "/tere"])
        .expect_output(3, "on either side matches `/tere`");
    ["4", "5"].iter().for_each(|node| cluster.run_script(&["stop", node]));
    cluster
        .run_on_operator_host(&["restore", &salvage_directory, "--to", "zk://127.77.0.1"])
        .expect_output(0, "3 restored.");
}

#[test]
#[ignore = "needs the lab"]
fn classifies_recreated_parent_and_acl_changes() {
    let cluster = LabCluster::start_healthy(LabSystem::ZooKeeper, 5);
    run_kazoo_script(&cluster, 1, "zk.create('/shared'); zk.create('/jobs/done', makepath=True)");
    cluster.run_script(&["scenario", "two-ensembles"]);
    run_kazoo_script(
        &cluster,
        1,
        "zk.delete('/jobs', recursive=True); zk.create('/jobs'); zk.set_acls('/shared', READ_ACL_UNSAFE)",
    );
    run_kazoo_script(
        &cluster,
        4,
        "zk.set_acls('/shared', [make_acl('world', 'anyone', read=True, write=True)]); zk.create('/guarded', acl=READ_ACL_UNSAFE + [make_digest_acl('app', 'x', all=True)])",
    );
    let output_directory = join_path(&cluster.home_directory, "out");
    cluster.run_against_nodes(&["salvage", "--dir", &output_directory]).expect_output(1, "in conflict");
    let salvage_directory =
        quorate::model::records::SalvageDirectory::from_name(output_directory.as_ref(), "127.77.0.5-vs-127.77.0.3");
    let find_difference = |key| {
        salvage_directory.read_differences().unwrap().flatten().find(|difference| difference.key == key).expect(key)
    };
    assert!(!find_difference("/jobs/done").should_restore && find_difference("/shared").winner_record.is_some());
    assert!(find_difference("/guarded").review_reason.unwrap().contains("masked"));
}

#[test]
#[ignore = "needs the lab"]
fn withholds_ephemeral_and_sequential_znodes_and_imports_with_zkcli() {
    let cluster = LabCluster::start_in_state(LabSystem::ZooKeeper, 5, "two-ensembles");
    let (output_directory, binary_path) = (join_path(&cluster.home_directory, "out"), crate::support::QUORATE);
    let script = format!(
        "import kazoo.client, os\nzk = kazoo.client.KazooClient('127.77.0.4', timeout=40); zk.start()\n\
        zk.create('/app/lock', ephemeral=True); zk.create('/app/job-', sequence=True); zk.create('/app/odd name', b\"it's\")\n\
        os.system('{binary_path} salvage zk://127.77.0.1 --dir {output_directory}')"
    );
    cluster.run_net_script(&["run", "ops", "/usr/bin/python3", "-c", &script]).expect_output(0, "only on 127.77.0.5");
    let salvage_directory = format!("{output_directory}/salvage/127.77.0.5-vs-127.77.0.3");
    let differences = std::fs::read_to_string(format!("{salvage_directory}/differences.jsonl")).unwrap();
    assert!(differences.contains("it is ephemeral") && differences.contains("it may be sequential"));
    let cli_command = format!("java -cp '{}' org.apache.zookeeper.ZooKeeperMain -server 127.77.0.1", get_classpath());
    let listing = cluster.run_shell(
        None,
        &format!("(cat {salvage_directory}/created/*; echo 'get \"/app/odd name\"'; echo ls /app) | {cli_command}"),
    );
    assert!(listing.contains("it's") && listing.contains("[config, odd name, orders]"), "{listing}");
}

#[test]
#[ignore = "needs the lab"]
fn detects_divergence_from_prometheus_mismatch_count() {
    if !LabSystem::ZooKeeper.supports_scenario("prometheus") {
        return println!("skipped: this version has no Prometheus provider; set ZOOKEEPER_VERSION=3.9");
    }
    let cluster = LabCluster::start_in_state(LabSystem::ZooKeeper, 5, "prometheus");
    cluster.run_script(&["scenario", "two-ensembles"]);
    // The scenario creates 5 znodes on this side and 20 on the other. Equalize the counts, and pass the other's zxid.
    run_kazoo_script(
        &cluster,
        1,
        "t = zk.transaction(); [t.create(f'/app/{index}') for index in range(15)]; t.commit()\n\
        for _ in range(20): zk.set('/app/config', b'majority')",
    );
    cluster.run_script(&["rejoin"]);
    run_kazoo_script(&cluster, 1, "zk.set('/app/config', b'rejoined')");
    (4..=5).for_each(|node_number| run_kazoo_script(&cluster, node_number, "zk.sync('/')"));
    cluster.run_against_nodes(&["diagnose"]).expect_output(2, "DIVERGED").expect_output(2, "digest mismatches");
}

#[test]
#[ignore = "needs the lab"]
fn salvages_and_restores_protected_znodes_with_digest_login() {
    const PRELUDE: &str = "zk.add_auth('digest', 'app:secret-1'); acl = [make_digest_acl('app', 'secret-1', all=True)]";
    let cluster = LabCluster::start_healthy(LabSystem::ZooKeeper, 5);
    run_kazoo_script(&cluster, 1, &format!("{PRELUDE}; zk.create('/private', acl=acl)"));
    cluster.run_script(&["scenario", "two-ensembles"]);
    run_kazoo_script(&cluster, 4, &format!("{PRELUDE}; zk.create('/private/new', b'value', acl=acl)"));
    let run_with_password = |password: &str, arguments: &[&str]| {
        let password_variable = format!("QUORATE_PASSWORD={password}");
        cluster.run_net_script(&[&["run", "ops", "env", &password_variable, &get_binary_path()], arguments].concat())
    };
    let run_salvage = |password: &str, directory_name: &str| {
        let output_directory = join_path(&cluster.home_directory, directory_name);
        let target = "zk://app@127.77.0.1,127.77.0.2,127.77.0.3,127.77.0.4,127.77.0.5";
        let options = ["--keep", "127.77.0.3:2181", "--only", "/private", "--dir", &output_directory];
        run_with_password(password, &[&["salvage", target], &options[..]].concat())
    };
    let denied_output = run_salvage("wrong-1", "denied");
    let denied_text = format!("{}{}", denied_output.stdout, denied_output.stderr);
    assert!(
        denied_output.exit_code > 1 && denied_text.contains("denies"),
        "{}: {denied_text}",
        denied_output.exit_code
    );
    run_salvage("secret-1", "out").expect_output(1, "1 proven new");
    let salvage_directory = join_path(&cluster.home_directory, "out/salvage/127.77.0.5-vs-127.77.0.3");
    ["4", "5"].iter().for_each(|node| cluster.run_script(&["stop", node]));
    run_with_password("secret-1", &["restore", &salvage_directory, "--to", "zk://app@127.77.0.1"])
        .expect_output(0, "1 restored.");
    let assertion = "assert (zk.get('/private/new')[0], zk.get_acls('/private/new')[0]) == (b'value', acl)";
    run_kazoo_script(&cluster, 1, &format!("{PRELUDE}; {assertion}"));
}
