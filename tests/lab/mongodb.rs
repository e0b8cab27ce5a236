//! End-to-end tests: the binary runs the runbook in a pseudo-terminal against a real MongoDB replica set.

use crate::{
    cluster::{LAB_NAME, LAB_SOURCE_DIRECTORY, LabCluster, LabSystem, get_lab_home},
    pki::TestPki,
    support::{QUORATE, join_path, run_command},
    write_log::{AcknowledgedWriteLog, read_records, write_records},
};
use serde_json::json;
use std::{fs, process::Command};

/// Before MongoDB 4.4, a removed member closes its connections and still reports its replica set name.
const WAIT_FOR_REMOVAL_SCRIPT: &str = "while True:
    try:
        if 'hosts' not in c.admin.command('hello'): break
    except pymongo.errors.AutoReconnect: time.sleep(.2)";

pub fn get_script_path() -> String {
    format!("{LAB_SOURCE_DIRECTORY}/mongodb")
}

/// Returns the directory with `mongod` and `mongos` of the version that `$MONGODB_VERSION` selects.
pub fn get_bin_directory() -> String {
    format!("{}/bin", run_command(Command::new(get_script_path()).arg("home")).expect_output(0, "").stdout.trim())
}

/// `roles` has a letter per member, as in `PSA`. Every `mongod` gets `server_arguments`.
fn start_with_roles(roles: &str, server_arguments: &[&str]) -> LabCluster {
    let (node_count, home_directory) = (roles.len(), tempfile::tempdir().unwrap());
    let cluster = LabCluster { system: LabSystem::MongoDb, node_count, home_directory, pki: None };
    cluster.run_script(&[&["up", roles], server_arguments].concat());
    cluster
}

/// Returns the host, votes and priority of each member in the config of member 1, one member per line.
fn describe_members(cluster: &LabCluster) -> String {
    let script = "for member in sorted(c.admin.command('replSetGetConfig')['config']['members'], key=lambda member: member['host']):
    print(member['host'], member['votes'], int(member['priority']))";
    run_python(cluster, 1, script)
}

fn start_forced_reconfig() -> (LabCluster, AcknowledgedWriteLog) {
    let (cluster, mut write_log) = AcknowledgedWriteLog::start_scenario(LabSystem::MongoDb, 3, "forced-reconfig");
    write_log.write_to_both_sides(&cluster, 1, 2);
    (cluster, write_log)
}

fn run_python(cluster: &LabCluster, node_number: usize, script: &str) -> String {
    let script = format!(
        "import pymongo, time\nc = pymongo.MongoClient('127.77.0.{node_number}', directConnection=True)\n{script}"
    );
    cluster
        .run_net_script(&["run", "ops", &get_script_path(), "python", "-c", &script])
        .expect_output(0, "")
        .stdout
        .trim()
        .into()
}

fn assert_three_consistent_voters(cluster: &LabCluster) {
    let read_hash = |node_number| {
        run_python(
            cluster,
            node_number,
            "print(c.shop.command('dbHash')['md5'], [m['votes'] for m in c.admin.command('replSetGetConfig')['config']['members']])",
        )
    };
    assert!(
        read_hash(1).ends_with("[1, 1, 1]") && read_hash(1) == read_hash(2) && read_hash(1) == read_hash(3),
        "{}",
        read_hash(1)
    );
}

#[test]
#[ignore = "needs the lab"]
fn recovers_forced_reconfig_with_execute() {
    let (cluster, write_log) = start_forced_reconfig();
    write_log.check_salvage(&cluster, &[]);
    let mut terminal = cluster.start_executing_incident();
    terminal.assert_heal_blocked("the forced config wins within seconds", |node_number, command| {
        cluster.run_shell(node_number, command)
    });
    cluster.finish_incident(terminal);
    write_log.check_recovery(&cluster);
    assert_three_consistent_voters(&cluster);
    // Record content must appear only under `salvage/`, and not in the evidence archive.
    let search_command = format!(
        "cd {} && grep -rl new-on-loser . | cut -d/ -f2 | sort -u; tar xzOf ../incident.tar.gz | grep -c new-on-loser",
        cluster.get_incident_directory()
    );
    assert_eq!(cluster.run_shell(None, &search_command), "salvage\n0\n");
}

#[test]
#[ignore = "needs the lab"]
fn keeps_forced_side_and_restores_other_members_to_config() {
    let (cluster, mut write_log) = start_forced_reconfig();
    write_log.swap_sides();
    let mut terminal = cluster.start_executing_incident();
    cluster.follow_runbook(&mut terminal, "Which side is kept?");
    terminal.send_keys("\x1b[C");
    terminal.wait_for_text("▶ B");
    cluster.finish_incident(terminal);
    write_log.check_recovery(&cluster);
    assert_three_consistent_voters(&cluster);
}

#[test]
#[ignore = "needs the lab"]
fn forces_removed_members_back_after_heal() {
    let (cluster, write_log) = start_forced_reconfig();
    cluster.run_net_script(&["heal"]);
    for node_number in [2, 3] {
        run_python(&cluster, node_number, WAIT_FOR_REMOVAL_SCRIPT);
    }
    let output_directory = join_path(&cluster.home_directory, "removed");
    cluster
        .run_against_nodes(&["salvage", "--keep", "127.77.0.1", "--dir", &output_directory])
        .expect_output(3, "only its oplog is exported");
    assert!(
        fs::read_to_string(format!("{output_directory}/salvage/127.77.0.2-vs-127.77.0.1/log-of-loser.jsonl"))
            .unwrap()
            .contains("new-on-winner")
    );
    let mut terminal = cluster.start_executing_incident();
    for (question, keys) in [("Which side is kept?", "\x1b[C"), ("The winner has no primary", "jj")] {
        cluster.follow_runbook(&mut terminal, question);
        terminal.select_option(keys);
    }
    cluster.finish_incident(terminal);
    write_log.check_recovery(&cluster);
    assert_three_consistent_voters(&cluster);
}

#[test]
#[ignore = "needs the lab"]
fn forces_psa_set_with_replacement_arbiter() {
    let cluster = start_with_roles("PSA", &[]);
    cluster.run_net_script(&["cut", "1", "2"]);
    run_python(&cluster, 1, "c.shop.command('insert', 'orders', documents=[{'_id': 'latest'}], writeConcern={'w': 1})");
    cluster.run_script(&["stop", "3", "KILL"]);
    run_python(&cluster, 1, "while c.admin.command('isMaster')['ismaster']: time.sleep(.2)");
    run_python(&cluster, 2, "while 'primary' in c.admin.command('isMaster'): time.sleep(.2)");
    let mut terminal = cluster.start_executing_incident();
    cluster.follow_runbook(&mut terminal, "Can the voters come back?");
    terminal.select_option("jj");
    // The arbiter of a version before 5.0 is not needed, because such a server has no implicit default write concern.
    let needs_arbiter = cluster.get_diagnosis()["nodes"][0]["facts"]["needs_arbiter"] == true;
    if needs_arbiter {
        cluster.follow_runbook(&mut terminal, "Start a replacement arbiter");
        let arbiter_directory = format!("{}/arbiter", cluster.get_node_directory(1));
        let start_command = format!(
            "mkdir {arbiter_directory}; {}/mongod --replSet rs0 --bind_ip 127.77.0.1 --port 27018 --nounixsocket --fork --dbpath {arbiter_directory} --logpath {arbiter_directory}.log",
            get_bin_directory()
        );
        cluster.run_shell(Some("1"), &start_command);
        terminal.send_keys("\r");
        terminal.wait_for_text("enter record");
        terminal.send_keys("127.77.0.1:27018\r");
        terminal.wait_for_text("Force a config on");
    }
    cluster.finish_incident(terminal);
    let arbiter_line = if needs_arbiter { "127.77.0.1:27018 1 0\n" } else { "" };
    assert_eq!(describe_members(&cluster), format!("127.77.0.1:27017 1 1\n{arbiter_line}127.77.0.2:27017 1 1"));
    assert_eq!(run_python(&cluster, 2, "print(c.shop.orders.count_documents({}))"), "6");
}

#[test]
#[ignore = "needs the lab"]
fn readmits_psa_members_to_second_set_and_keeps_option_files() {
    let cluster = start_with_roles("PSA", &[]);
    // The server does not start if the directory of its PID file is missing.
    let pid_directory = format!("{}/db/run", cluster.get_node_directory(2));
    fs::create_dir(&pid_directory).unwrap();
    cluster.run_script(&["stop", "2"]);
    cluster.run_script(&["start", "2", "--pidfilepath", &format!("{pid_directory}/mongod.pid")]);
    cluster.run_script(&["scenario", "second-set"]);
    let mut terminal = cluster.start_executing_incident();
    cluster.follow_runbook(&mut terminal, "Which side is kept?");
    terminal.send_keys("\x1b[C");
    terminal.wait_for_text("▶ B");
    cluster.finish_incident(terminal);
    assert_eq!(describe_members(&cluster), "127.77.0.1:27017 1 1\n127.77.0.2:27017 1 1\n127.77.0.3:27017 1 0");
    let default_write_concern = cluster.get_diagnosis()["nodes"][0]["facts"]["default_write_concern"].clone();
    assert!(default_write_concern == 1 || default_write_concern.is_null(), "{default_write_concern}");
}

#[test]
#[ignore = "needs the lab"]
fn identifies_members_through_split_horizon() {
    let pki = TestPki::new("operator");
    let (ca_option, certificate_option) = (
        format!("--tlsCAFile={}", pki.get_path("ca.pem")),
        format!("--tlsCertificateKeyFile={}", pki.get_path("node-with-key.pem")),
    );
    let cluster = start_with_roles(
        "PSS",
        &["--tlsMode=allowTLS", "--tlsAllowConnectionsWithoutCertificates", &ca_option, &certificate_option],
    );
    run_python(
        &cluster,
        1,
        "config = c.admin.command('replSetGetConfig')['config']; config['version'] += 1
for member in config['members']: member['horizons'] = {'outside': f\"db{member['_id']}.lab.test:27017\"}
c.admin.command('replSetReconfig', config)
while any(member['configVersion'] != config['version'] for member in c.admin.command('replSetGetStatus')['members']): time.sleep(.2)",
    );
    let netns_directory = format!("/etc/netns/{LAB_NAME}-ops");
    fs::create_dir_all(&netns_directory).unwrap();
    let host_lines = (1..=3).map(|node_number| format!("127.77.0.{node_number} db{node_number}.lab.test\n"));
    fs::write(format!("{netns_directory}/hosts"), host_lines.collect::<String>()).unwrap();
    let run_diagnose =
        || cluster.run_on_operator_host(&["diagnose", "--json", "--insecure", "mongodb://db2.lab.test/?tls=true"]);
    let healthy_output = run_diagnose();
    cluster.run_script(&["stop", "3", "KILL"]);
    let degraded_output = run_diagnose();
    fs::remove_dir_all(netns_directory).unwrap();
    for (diagnosis, expected_verdict) in
        [(healthy_output.parse_json(), "healthy"), (degraded_output.parse_json(), "degraded")]
    {
        let addresses: Vec<_> = diagnosis["nodes"].as_array().unwrap().iter().map(|node| &node["address"]).collect();
        assert_eq!(diagnosis["verdict"], expected_verdict, "{diagnosis:#}");
        assert_eq!(addresses, ["db1.lab.test:27017", "db2.lab.test:27017", "db3.lab.test:27017"]);
    }
}

#[test]
#[ignore = "needs the lab"]
fn exports_isolated_minority_before_heal() {
    // The isolated primary delays its step-down in this scenario, so it still accepts writes.
    let (cluster, mut write_log) = AcknowledgedWriteLog::start_scenario(LabSystem::MongoDb, 3, "stale-primary");
    write_log.write_to_side(0, &cluster, 1, "W=1");
    write_log.write_to_side(1, &cluster, 2, "");
    run_python(&cluster, 1, "c.admin.command('replSetStepDown', 60, secondaryCatchUpPeriodSecs=0, force=True)");
    write_log.check_salvage(&cluster, &[]);
    cluster.finish_incident(cluster.start_executing_incident());
    write_log.check_recovery(&cluster);
    assert_three_consistent_voters(&cluster);
}

#[test]
#[ignore = "needs the lab"]
fn rebuilds_member_that_rejoined_with_divergent_documents() {
    let cluster = LabCluster::start_in_state(LabSystem::MongoDb, 3, "silent-divergence");
    cluster.finish_incident(cluster.start_executing_incident());
    assert_three_consistent_voters(&cluster);
    assert_eq!(
        run_python(
            &cluster,
            3,
            "print([c.shop.orders.count_documents({'_id': {'$regex': tag}}) for tag in ('ghost', 'minority', 'winner')])"
        ),
        "[2, 8, 4]"
    );
}

#[test]
#[ignore = "needs the lab"]
fn imports_second_set_documents_exactly_with_mongoimport() {
    let cluster = LabCluster::start_in_state(LabSystem::MongoDb, 3, "second-set");
    write_records(&cluster, 1, &json!([{ "a": "1" }, { "b": "2" }]), "");
    let output_directory = join_path(&cluster.home_directory, "out");
    cluster
        .run_against_nodes(&["salvage", "--only", "shop.led*", "--rate", "100", "--dir", &output_directory])
        .expect_output(1, "2 documents only on 127.77.0.1");
    // The file is in `created/` if the winner's oplog starts at the set's initiation, and otherwise in `review/`.
    let command = format!(
        "{}/mongo-tools/bin/mongoimport --host 127.77.0.2 -d shop -c ledger --file {output_directory}/salvage/*/*/shop.ledger.json 2>&1",
        get_lab_home()
    );
    let import_output = cluster.run_shell(None, &command);
    assert!(import_output.contains("2 document(s) imported"), "{import_output}");
    assert_eq!(read_records(&cluster, 2), read_records(&cluster, 1));
}

#[test]
#[ignore = "needs the lab"]
fn reads_more_with_login_and_lists_all_members_with_wrong_login() {
    let cluster = LabCluster::start_in_state(LabSystem::MongoDb, 3, "auth-enabled");
    let run_diagnose = |credentials_prefix: &str| {
        cluster.run_net_script(&[
            "run",
            "ops",
            QUORATE,
            "diagnose",
            &format!("mongodb://{credentials_prefix}127.77.0.2"),
        ])
    };
    run_diagnose("").expect_output(0, "other commands need an authorized user");
    run_diagnose("monitor:wrong@").expect_output(0, "authentication failed");
    assert!(!run_diagnose("monitor:lab@").expect_output(0, "sees 127.77.0.1").stdout.contains("hello"));
}

#[test]
#[ignore = "needs the lab"]
fn discovers_members_from_srv_records() {
    let cluster = LabCluster::start_healthy(LabSystem::MongoDb, 3);
    let netns_directory = format!("/etc/netns/{LAB_NAME}-ops");
    fs::create_dir_all(&netns_directory).unwrap();
    fs::write(format!("{netns_directory}/resolv.conf"), "nameserver 127.77.0.254\n").unwrap();
    let dns_record_flags = (1..=3).map(|node_number| format!(" --host-record=db{node_number}.lab.test,127.77.0.{node_number} --srv-host=_mongodb._tcp.shop.lab.test,db{node_number}.lab.test,27017"));
    cluster.run_shell(
        None,
        &format!(
            "dnsmasq --no-resolv --no-hosts --local=/test/ --pid-file= --user=root{}",
            dns_record_flags.collect::<String>()
        ),
    );
    let run_diagnose = |host: &str| {
        cluster.run_net_script(&[
            "run",
            "ops",
            QUORATE,
            "diagnose",
            "--json",
            &format!("mongodb+srv://{host}.lab.test/?tls=false"),
        ])
    };
    let (resolved_output, unresolved_output) = (run_diagnose("shop"), run_diagnose("other"));
    fs::remove_dir_all(netns_directory).unwrap();
    assert_eq!(
        (&resolved_output.parse_json()["verdict"], resolved_output.parse_json()["nodes"].as_array().unwrap().len()),
        (&json!("healthy"), 3)
    );
    unresolved_output.expect_output(69, "cannot look up the members of other.lab.test");
}

#[test]
#[ignore = "needs the lab"]
fn lists_shards_when_target_is_mongos() {
    let cluster = LabCluster::start_healthy(LabSystem::MongoDb, 1);
    let (bin_directory, node_directory) = (get_bin_directory(), cluster.get_node_directory(1));
    for (role, set_name, port) in [("configsvr", "settings", 27019), ("shardsvr", "one", 27018)] {
        cluster.run_shell(Some("1"), &format!("mkdir {node_directory}/{set_name}; {bin_directory}/mongod --{role} --replSet {set_name} --bind_ip 127.77.0.1 --nounixsocket --fork --dbpath {node_directory}/{set_name} --logpath {node_directory}/{set_name}.log"));
        run_python(
            &cluster,
            1,
            &format!(
                "pymongo.MongoClient('127.77.0.1:{port}', directConnection=True).admin.command('replSetInitiate')"
            ),
        );
    }
    cluster.run_shell(Some("1"), &format!("{bin_directory}/mongos --configdb settings/127.77.0.1:27019 --port 27020 --bind_ip 127.77.0.1 --nounixsocket --fork --logpath {node_directory}/mongos.log"));
    run_python(
        &cluster,
        1,
        "pymongo.MongoClient('127.77.0.1:27020').admin.command('addShard', 'one/127.77.0.1:27018')",
    );
    cluster
        .run_net_script(&["run", "ops", QUORATE, "diagnose", "127.77.0.1:27020"])
        .expect_output(3, "Point at one shard at a time: mongodb://127.77.0.1:27018");
}
