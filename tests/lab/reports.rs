//! Tests postmortem reports against the lab's known events, the merging of two sides' archives, and signatures.

use crate::{
    cluster::{LabCluster, LabSystem, get_lab_home},
    support::{join_path, run_quorate},
};
use chrono::{NaiveTime, Utc};
use regex::Regex;
use std::fs;

/// Returns the text between `heading` and the next heading.
fn extract_section<'a>(report: &'a str, heading: &str) -> &'a str {
    report.split_once(heading).unwrap().1.split("\n#").next().unwrap()
}

/// `isolated_nodes` is the original leader, followed by the other nodes on its side of the partition.
fn check_report(cluster: LabCluster, scenario: &str, isolated_nodes: &[&str]) -> LabCluster {
    let started_at = Utc::now();
    cluster.run_script(&["scenario", scenario]);
    let (split_at, report) = (Utc::now(), join_path(&cluster.home_directory, "report.md"));
    std::thread::sleep(std::time::Duration::from_secs(3));
    cluster
        .run_on_operator_host(&[
            "collect",
            "--cluster",
            &cluster.write_cluster_file(""),
            "--dir",
            &cluster.get_incident_directory(),
        ])
        .expect_output(0, "The evidence has the logs of");
    run_quorate(&["report", &cluster.get_incident_directory(), "-o", &report]).expect_output(0, "Wrote");
    if let Ok(report_directory) = std::env::var("KEEP_REPORTS") {
        run_quorate(&[
            "export",
            &cluster.get_incident_directory(),
            "-o",
            &format!("{report_directory}/{}.tar.gz", cluster.system.get_name()),
        ]);
    }
    let report = fs::read_to_string(report).unwrap();
    let find_captures = |heading, pattern: &str| {
        let captures = Regex::new(pattern).unwrap().captures(extract_section(&report, heading));
        let captures = captures
            .unwrap_or_else(|| panic!("no match for {pattern} in\n{}", report.split("## Evidence").next().unwrap()));
        captures.iter().skip(1).map(|group| group.unwrap().as_str().to_owned()).collect::<Vec<_>>()
    };
    let parse_offset_seconds = |time: &str| (time.parse::<NaiveTime>().unwrap() - started_at.time()).num_seconds();
    let scenario_window = -1..=(split_at - started_at).num_seconds() + 3;

    let contact_loss_captures =
        find_captures("Who lost contact first?", r"- At (\S+)Z, (\S+) (?:lost contact with|saw) (\S+?)(?: leave)?\. ");
    assert!(
        scenario_window.contains(&parse_offset_seconds(&contact_loss_captures[0]))
            && isolated_nodes.contains(&&contact_loss_captures[1][..])
                != isolated_nodes.contains(&&contact_loss_captures[2][..]),
        "{contact_loss_captures:?}"
    );
    assert_eq!(find_captures("Who led before?", r"- (\S+) led before")[0], isolated_nodes[0]);
    let election_captures = find_captures(
        "For how long could two",
        r"For at least \d+s\.[^$]*It began by (\S+)Z, when (\S+) became leader",
    );
    assert!(
        scenario_window.contains(&parse_offset_seconds(&election_captures[0]))
            && parse_offset_seconds(&election_captures[0]) >= parse_offset_seconds(&contact_loss_captures[0])
            && isolated_nodes.contains(&&election_captures[1][..]),
        "{election_captures:?}"
    );
    let snapshot_captures =
        find_captures("How old was the last snapshot?", r"s old when contact was lost: .*?at (\S+)Z");
    assert!((-60..=0).contains(&parse_offset_seconds(&snapshot_captures[0])), "{snapshot_captures:?}");
    find_captures("Who lost contact first?", "Port check: the host of");
    find_captures("## Each node over time", r"The clocks of .* were within \d+ ms");
    // n4, on the forced etcd member's side, has exited, and the lab has no journald from which to read its log.
    let is_unexpected_failure = |line: &str| line.contains("| failed |") && !line.contains(" from n4: ");
    assert!(!report.lines().any(is_unexpected_failure), "{}", extract_section(&report, "## Timeline"));
    cluster
}

#[test]
#[ignore = "needs the lab"]
fn reports_opensearch_incident() {
    check_report(LabCluster::start_healthy(LabSystem::OpenSearch, 3), "unsafe-bootstrap", &["node-1"]);
}

#[test]
#[ignore = "needs the lab"]
fn reports_zookeeper_incident() {
    check_report(LabCluster::start_healthy(LabSystem::ZooKeeper, 5), "two-ensembles", &["node-5", "node-4"]);
}

#[test]
#[ignore = "needs the lab"]
fn reports_etcd_incident() {
    check_report(LabCluster::start_healthy(LabSystem::Etcd, 5), "force-new-cluster", &["n5", "n4"]);
}

#[test]
#[ignore = "needs the lab"]
fn reports_mongodb_incident_and_merges_archives_of_both_sides() {
    let cluster = LabCluster::start_healthy(LabSystem::MongoDb, 3);
    cluster.run_shell(
        None,
        &format!("{}/mongo-tools/bin/mongodump --host 127.77.0.1 --archive=/dev/null", get_lab_home()),
    );
    let cluster = check_report(cluster, "forced-reconfig", &["node-1"]);
    assert!(
        !cluster.run_shell(None, &format!("cat {}/files/*", cluster.get_incident_directory())).contains("minority-")
    );
    check_merged_diagnosis(&cluster, "1", "2 3");
}

#[test]
#[ignore = "needs the lab"]
fn merges_archives_of_two_clusters() {
    check_merged_diagnosis(&LabCluster::start_in_state(LabSystem::OpenSearch, 3, "two-clusters"), "3", "1 2");
}

fn check_merged_diagnosis(cluster: &LabCluster, loser_nodes: &str, winner_nodes: &str) {
    let [first_archive, second_archive] = [("a", loser_nodes), ("b", winner_nodes)].map(|(name, unreachable_nodes)| {
        let (bundle_path, archive_path) =
            (join_path(&cluster.home_directory, name), join_path(&cluster.home_directory, &format!("{name}.tar.gz")));
        let rules = unreachable_nodes
            .split(' ')
            .map(|node_number| format!("add rule inet apart in ip saddr 127.77.0.{node_number} drop;"));
        let nft_script = format!(
            "add table inet apart; add chain inet apart in {{ type filter hook input priority 0; }}; {}",
            rules.collect::<String>()
        );
        cluster.run_net_script(&["run", "ops", "nft", &nft_script]).expect_output(0, "");
        assert!(
            !cluster
                .run_against_nodes(&["collect", "--dir", &bundle_path])
                .expect_output(0, "Saved in")
                .stdout
                .contains("SPLIT BRAIN")
        );
        cluster.run_net_script(&["run", "ops", "nft", "delete table inet apart"]).expect_output(0, "");
        run_quorate(&["export", &bundle_path, "-o", &archive_path]).expect_output(0, "Wrote");
        archive_path
    });
    let merged_diagnosis = run_quorate(&["diagnose", "--json", &first_archive, &second_archive])
        .expect_output(2, "split-brain")
        .parse_json();
    let recommended_side = merged_diagnosis["sides"]
        .as_array()
        .unwrap()
        .iter()
        .find(|side| side["id"] == merged_diagnosis["recommended"]["side"])
        .unwrap();
    assert_eq!(
        Regex::new(r"\.(\d):")
            .unwrap()
            .captures_iter(&recommended_side["nodes"].to_string())
            .map(|captures| captures[1].to_owned())
            .collect::<Vec<_>>()
            .join(" "),
        winner_nodes
    );
}

#[test]
#[ignore = "needs ssh-keygen"]
fn accepts_valid_signature_and_rejects_forgery() {
    let (temp_directory, fixture_path) =
        (tempfile::tempdir().unwrap(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/etcd/recovered.tar.gz"));
    let run_shell = |script: &str| {
        crate::support::run_command(std::process::Command::new("sh").args(["-ec", script]).current_dir(&temp_directory))
    };
    run_shell("for key in ours theirs; do ssh-keygen -qt ed25519 -N '' -f $key; done; echo oncall@example.com $(cat ours.pub) > allowed").expect_output(0, "");
    let export_archive = |name: &str, options: &[&str]| {
        run_quorate(&[&["export", fixture_path, "-o", &join_path(&temp_directory, name)], options].concat())
    };
    let verify_archive = |name: &str| {
        run_quorate(&[
            "verify",
            &join_path(&temp_directory, name),
            "--allowed-signers",
            &join_path(&temp_directory, "allowed"),
        ])
    };
    export_archive("signed.tar.gz", &["--sign", &join_path(&temp_directory, "ours")]).expect_output(0, "Wrote");
    export_archive("foreign.tar.gz", &["--sign", &join_path(&temp_directory, "theirs")]).expect_output(0, "Wrote");
    export_archive("plain.tar.gz", &["--anonymize"]).expect_output(0, "Wrote");
    export_archive("never.tar.gz", &["--sign", &join_path(&temp_directory, "allowed")])
        .expect_output(64, "cannot sign");
    verify_archive("signed.tar.gz").expect_output(0, "signed by oncall@example.com");
    run_quorate(&["verify", &join_path(&temp_directory, "signed.tar.gz")]).expect_output(0, "was not checked");
    verify_archive("foreign.tar.gz").expect_output(65, "not among the allowed signers");
    verify_archive("plain.tar.gz").expect_output(65, "it is unsigned");
    let verify_command = "ssh-keygen -Y verify -f ../allowed -I oncall@example.com -n quorate -s tagmanifest-sha256.txt.sig < tagmanifest-sha256.txt";
    run_shell(&format!(
        "tar xzf signed.tar.gz; cd signed; {verify_command}; python3 {}/bagit/bagit.py --validate .",
        get_lab_home()
    ))
    .expect_output(0, "Good");
    run_shell("tar xzf plain.tar.gz; cp signed/*.sig plain; tar czf forged.tar.gz plain").expect_output(0, "");
    verify_archive("forged.tar.gz").expect_output(65, "the signature is invalid");
}
