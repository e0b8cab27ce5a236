//! Tests verdicts on mock ZooKeeper servers: version 3.4, an unresponsive AdminServer, and malformed responses.

use crate::{
    mock::MockPort,
    support::{
        CommandOutput,
        drill_runner::{DrillRunner, block_on},
        run_quorate,
    },
};
use itertools::Itertools;
use quorate::{
    engine::incident::{ChoiceValue, JobKind, UserCommand},
    model::diagnosis::Verdict,
    simulator::DrillScenario,
};
use std::{
    io::{Read, Write},
    net::TcpListener,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// Serves four-letter commands with `handler(command, port)` on a loopback port, and returns the address.
pub fn start_server(handler: impl Fn(&str, u16) -> String + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut command = [0; 4];
            if stream.read_exact(&mut command).is_ok() {
                let _ = stream.write_all(handler(&String::from_utf8_lossy(&command), address.port()).as_bytes());
            }
        }
    });
    address.to_string()
}

pub fn format_srvr_reply(version: &str, mode: &str, zxid: u64, znode_count: u64) -> String {
    format!(
        "Zookeeper version: {version}, built on 03/06/2019 16:18 GMT\nLatency min/avg/max: 0/0/9\nReceived: 9\nSent: 9\n\
        Connections: 1\nOutstanding: 0\nZxid: {zxid:#x}\nMode: {mode}\nNode count: {znode_count}\n"
    )
}

/// ZooKeeper 3.4 reports no server list, and closes the connection on an unknown command.
fn start_v3_4_server(server_id: u8, mode: &'static str, zxid: u64, znode_count: u64) -> String {
    start_server(move |command, port| match command {
        "srvr" => format_srvr_reply("3.4.14-4c25d480", mode, zxid, znode_count),
        "conf" => format!(
            "clientPort={port}\ndataDir=/data/version-2\ndataLogDir=/data/version-2\ntickTime=2000\nserverId={server_id}\n"
        ),
        "mntr" => format!("zk_version\t3.4.14\nzk_server_state\t{mode}\nzk_znode_count\t{znode_count}\n"),
        _ => String::new(),
    })
}

fn diagnose_servers(servers: &[String], admin_option: &str) -> CommandOutput {
    run_quorate(&["diagnose", "--timeout", "5s", &format!("zk://{}?admin={admin_option}", servers.iter().join(","))])
}

#[test]
fn reports_split_brain_for_three_standalone_servers() {
    let servers = [(0x91, 40), (0x1f3, 33), (0x2a, 51)]
        .map(|(zxid, znode_count)| start_v3_4_server(0, "standalone", zxid, znode_count));
    diagnose_servers(&servers, "off")
        .expect_output(2, "SPLIT BRAIN")
        .expect_output(2, "No side is recommended")
        .expect_output(2, "Do not just add the list");
}

#[test]
fn diagnoses_from_counts_and_leaders_without_server_list() {
    let start_ensemble = |last_server| {
        [
            start_v3_4_server(1, "follower", 0x2_0000_0009, 30),
            start_v3_4_server(2, "leader", 0x2_0000_0009, 30),
            last_server,
        ]
    };
    diagnose_servers(&start_ensemble(start_v3_4_server(3, "follower", 0x2_0000_0009, 30)), "off")
        .expect_output(0, "HEALTHY");
    diagnose_servers(&start_ensemble(start_v3_4_server(3, "follower", 0x2_0000_0009, 31)), "off")
        .expect_output(2, "DIVERGED");
}

#[test]
fn reports_unknown_for_possibly_stale_leader_without_server_list() {
    let diagnose_minority_leader = |epoch: u64, is_committing: bool| {
        let commit_count = AtomicU64::new(4);
        let minority_leader = start_server(move |command, _| match command {
            "srvr" => {
                let zxid = epoch << 32 | commit_count.fetch_add(is_committing.into(), Relaxed);
                format_srvr_reply("3.4.14", "leader", zxid, 20)
            }
            _ => String::new(),
        });
        let majority =
            [(1, "follower"), (2, "leader")].map(|(id, mode)| start_v3_4_server(id, mode, 0x2_0000_0009, 30));
        diagnose_servers(&[&majority[..], &[minority_leader]].concat(), "off")
    };
    diagnose_minority_leader(1, false).expect_output(3, "UNKNOWN").expect_output(3, "stale");
    diagnose_minority_leader(1, true).expect_output(2, "SPLIT BRAIN");
    diagnose_minority_leader(2, false).expect_output(2, "SPLIT BRAIN");
    diagnose_minority_leader(3, false).expect_output(2, "SPLIT BRAIN");
}

#[test]
fn requires_equal_epochs_for_split_brain_if_followers_are_ambiguous() {
    let diagnose_leaders = |leader_zxids: [u64; 2]| {
        let leaders =
            [(4, leader_zxids[0]), (5, leader_zxids[1])].map(|(id, zxid)| start_v3_4_server(id, "leader", zxid, 9));
        let followers = [1, 2, 3].map(|server_id| start_v3_4_server(server_id, "follower", 0x1_0000_0007, 9));
        diagnose_servers(&[&leaders[..], &followers[..]].concat(), "off")
    };
    diagnose_leaders([0x2_0000_0000, 0x3_0000_0000]).expect_output(3, "UNKNOWN");
    diagnose_leaders([0x1_0000_0008, 0x1_0000_0009]).expect_output(2, "SPLIT BRAIN");
}

#[test]
fn counts_synced_followers_as_voters_without_server_list() {
    let leader = start_server(|command, _| match command {
        "srvr" => format_srvr_reply("3.4.14", "leader", 0x2_0000_0009, 30),
        "mntr" => "zk_server_state\tleader\nzk_synced_followers\t6\n".into(),
        _ => String::new(),
    });
    let followers = [1, 2].map(|server_id| start_v3_4_server(server_id, "follower", 0x2_0000_0009, 30));
    diagnose_servers(&[&followers[..], &[leader]].concat(), "off").expect_output(3, "only part of the cluster");
}

/// Starts a leader and two followers with equal zxids. The last has `mismatch_count`, and the others have 0.
fn start_ensemble_with_mismatch_count(version: &'static str, mismatch_count: &'static str) -> [String; 3] {
    [("leader", "0.0"), ("follower", "0.0"), ("follower", mismatch_count)].map(|(mode, mismatch_count)| {
        start_server(move |command, _| match command {
            "srvr" => format_srvr_reply(version, mode, 0x1_0000_0005, 9),
            "mntr" => format!(
                "zk_server_state\t{mode}\nzk_synced_followers\t2.0\nzk_digest_mismatches_count\t{mismatch_count}\n"
            ),
            _ => String::new(),
        })
    })
}

#[test]
fn parses_prometheus_metrics_and_lists_invalid_count_as_unchecked() {
    let diagnose_count = |count| diagnose_servers(&start_ensemble_with_mismatch_count("3.9.7", count), "off");
    for mismatch_count in ["3.0", "1.2E7"] {
        diagnose_count(mismatch_count).expect_output(2, "DIVERGED");
    }
    for invalid_count in ["NaN", "-1.0", "0.5", "null"] {
        diagnose_count(invalid_count).expect_output(0, "unchecked digest mismatches on");
    }
    let output = diagnose_count("0.0").expect_output(0, "HEALTHY");
    assert!(!output.stdout.contains("digest mismatches") && !output.stdout.contains("synced"), "{}", output.stdout);
}

#[test]
fn parses_prometheus_metrics_from_admin_server() {
    let admin_port = MockPort::new();
    let servers = ["leader", "follower", "follower"].map(|mode| {
        start_server(move |command, _| match command {
            "srvr" => format_srvr_reply("3.9.7", mode, 0x1_0000_0002, 9),
            _ => format!("{command} is not executed because it is not in the whitelist.\n"),
        })
    });
    let leader_port = servers[0].rsplit(':').next().unwrap().to_owned();
    admin_port.serve_http(move |path| {
        let fields = match path.ends_with("conf") {
            true => format!(r#""client_port": {leader_port}, "server_id": 1, "data_dir": "/d", "data_log_dir": "/d""#),
            false => r#""quorum_size": 7.0, "synced_followers": 6.0"#.into(),
        };
        (200, format!(r#"{{{fields}, "command": "mock", "error": null}}"#))
    });
    diagnose_servers(&servers, &admin_port.get_port_number().to_string()).expect_output(3, "only part of the cluster");
}

#[test]
fn reports_version_newer_than_tested() {
    let diagnose_version = |version| diagnose_servers(&start_ensemble_with_mismatch_count(version, "0"), "off");
    diagnose_version("3.11.0").expect_output(0, "3.11.0 is newer than");
    assert!(!diagnose_version("3.10.2").expect_output(0, "HEALTHY").stdout.contains("newer than"));
}

const TWO_V3_4_ENSEMBLES_DRILL: &str = "
title: Two ensembles that report no server list
system: zookeeper
version: zookeeper 3.4.14
briefing: A test.
nodes: [{ id: a }, { id: b }, { id: c }, { id: d }, { id: e }]
fault: [cut a b / c d e, wait 40s, force a, force b, clients a b, wait 3m]
answer: A test.
";

/// Keeps the side with `winner_size` servers, answers the question about its server list, and follows the runbook.
async fn recover_two_ensembles(
    drill_yaml: &str,
    winner_size: usize,
    list_answer: &str,
) -> (DrillRunner, anyhow::Result<()>) {
    let scenario = DrillScenario::parse_yaml("test", "test", drill_yaml).unwrap();
    let mut runner = DrillRunner::start_drill(&scenario, 1, None).await;
    assert_eq!(runner.get_verdict(), Verdict::SplitBrain);
    for _ in 0..2 {
        runner.run_until(|job| matches!(job.kind, JobKind::Choice { .. })).await.unwrap();
        let job = runner.get_current_job();
        let JobKind::Choice { candidates, .. } = job.kind else { unreachable!() };
        let value = candidates.into_iter().map(|candidate| candidate.value).find(|value| match value {
            ChoiceValue::Side(nodes) => nodes.len() == winner_size,
            value => *value == ChoiceValue::Option(list_answer.into()),
        });
        let command = UserCommand::Choose { job: job.id, value: value.unwrap(), reason: "a test".into() };
        runner.submit_command(command).await.unwrap();
    }
    let result = runner.run_to_completion().await;
    (runner, result)
}

#[test]
fn recovers_either_side_without_reported_server_list() {
    let srvr_only_drill = TWO_V3_4_ENSEMBLES_DRILL.replace("3.4.14", "3.10.0\nsettings: { whitelist: srvr }");
    for (drill_yaml, (winner_size, list_answer)) in
        itertools::iproduct!([TWO_V3_4_ENSEMBLES_DRILL, &srvr_only_drill], [(3, "complete"), (2, "short")])
    {
        let (runner, result) = block_on(recover_two_ensembles(drill_yaml, winner_size, list_answer));
        result.unwrap();
        let debrief = runner.build_debrief();
        assert_eq!((debrief.actual_verdict, debrief.write_outcomes.lost_count), (Verdict::Healthy, 0));
    }
}

#[test]
fn blocks_rejoin_if_winner_list_is_wrongly_declared_complete() {
    let (runner, result) = block_on(recover_two_ensembles(TWO_V3_4_ENSEMBLES_DRILL, 2, "complete"));
    assert!(result.is_err());
    assert!(runner.get_current_job().title.starts_with("Check the server list"), "{}", runner.format_timeline());
}

#[test]
fn ignores_equal_old_digests_given_later_difference_or_mismatch_count() {
    let start_ensemble = |last_digests: &'static str, mismatch_count: u8| {
        [
            ("leader", "100000080: 7\n100000100: 8\n", 0),
            ("follower", "100000080: 7\n", 0),
            ("follower", last_digests, mismatch_count),
        ]
        .map(|(mode, digests, mismatch_count)| {
            start_server(move |command, _| match command {
                "srvr" => format_srvr_reply("3.8.4-9316c2a7", mode, 0x1_0000_0105, 9),
                "mntr" => format!(
                    "zk_version\t3.8.4\nzk_server_state\t{mode}\nzk_digest_mismatches_count\t{mismatch_count}\n"
                ),
                "hash" => digests.into(),
                _ => String::new(),
            })
        })
    };
    diagnose_servers(&start_ensemble("100000080: 7\n100000100: 8\n", 0), "off").expect_output(0, "HEALTHY");
    diagnose_servers(&start_ensemble("100000080: 7\n100000100: 9\n", 0), "off").expect_output(2, "DIVERGED");
    diagnose_servers(&start_ensemble("100000080: 7\n", 3), "off").expect_output(3, "--deep");
}

#[test]
fn tolerates_unresponsive_admin_server() {
    let unresponsive_port = MockPort::new();
    let servers = ["leader", "follower", "follower"].map(|mode| {
        start_server(move |command, _| match command {
            "srvr" => format_srvr_reply("3.9.3-c26634f3", mode, 0x1_0000_0002, 9),
            _ => format!("{command} is not executed because it is not in the whitelist.\n"),
        })
    });
    diagnose_servers(&servers, &unresponsive_port.get_port_number().to_string())
        .expect_output(0, "HEALTHY")
        .expect_output(0, "4lw.commands.whitelist=");
}

#[test]
fn rejects_malformed_response_without_panic() {
    let valid_reply = format_srvr_reply("3.8.4", "leader", u64::MAX, u64::MAX);
    let invalid_membership = "membership: \nserver.1=\nserver.-1=[:::\ngroup.1=9:9\nweight.9=99999999999999999999\n";
    for reply in [
        "",
        "HTTP/1.1 400 Bad Request\r\n\r\n",
        "Mode: leader\nZxid: 0xzz\n",
        &valid_reply[..60],
        invalid_membership,
        "\x1b[2J",
    ] {
        let reply = reply.to_owned();
        let address = start_server(move |_, _| reply.clone());
        for target in [format!("zk://{address}?admin=off"), format!("mongodb://{address}")] {
            let output =
                run_quorate(&["diagnose", "--timeout", "300ms", &target]).expect_output(3, "No node returned its view");
            assert!(!output.stdout.contains('\x1b'));
        }
    }
    let overflow_server_address =
        start_server(move |command, _| if command == "srvr" { valid_reply.clone() } else { invalid_membership.into() });
    assert!(matches!(diagnose_servers(&[overflow_server_address], "off").exit_code, 0..=3));
}

#[test]
fn prints_hint_for_invalid_target() {
    run_quorate(&["diagnose", "zk://a?amdin=1"]).expect_output(64, "did you mean `admin`?");
    run_quorate(&["diagnose", "zk://a", "mongodb://a:2181"]).expect_output(64, "give one cluster");
    run_quorate(&["diagnose", "mongodb://127.0.0.1:1/?tlsCRLFile=x"])
        .expect_output(64, "`tlsCRLFile` is not supported");
}

#[test]
fn excludes_unsynced_followers_from_leader_without_writes() {
    let diagnose_with_synced_count = |synced_count: u8| {
        let leader = start_server(move |command, _| match command {
            "srvr" => format_srvr_reply("3.4.14", "leader", 0x3_0000_0000, 9),
            "mntr" => format!("zk_server_state\tleader\nzk_synced_followers\t{synced_count}\n"),
            _ => String::new(),
        });
        let followers = [1, 2, 4].map(|server_id| start_v3_4_server(server_id, "follower", 0x2_0000_0007, 9));
        diagnose_servers(
            &[&[leader, format!("127.0.0.1:{}", crate::mock::get_closed_port(0))], &followers[..]].concat(),
            "off",
        )
    };
    diagnose_with_synced_count(3).expect_output(1, "DEGRADED");
    diagnose_with_synced_count(2).expect_output(3, "UNKNOWN");
}

/// Starts one leader without followers for each (epoch, is_committing) in `leaders`. The server list has two voters.
fn start_single_leaders(version: &'static str, leaders: &[(u64, bool)]) -> Vec<String> {
    let start_leader = |(server_id, &(epoch, is_committing)): (u8, &(u64, bool))| {
        let commit_count = AtomicU64::new(5);
        start_server(move |command, port| match command {
            "srvr" => format_srvr_reply(
                version,
                "leader",
                epoch << 32 | commit_count.fetch_add(is_committing.into(), Relaxed),
                9,
            ),
            "conf" => format!(
                "clientPort={port}\ndataDir=/data\ndataLogDir=/data\nserverId={server_id}\nmembership: \n\
                server.1=127.0.0.1:2888:3888:participant\nserver.2=127.0.0.1:2889:3889:participant\nversion=0\n"
            ),
            "mntr" => "zk_server_state\tleader\nzk_synced_followers\t0\n".into(),
            _ => String::new(),
        })
    };
    (1..).zip(leaders).map(start_leader).collect()
}

#[test]
fn reports_split_brain_for_two_leaders_committing_through_oracles() {
    diagnose_servers(&start_single_leaders("3.8.4", &[(1, true), (2, true)]), "off").expect_output(2, "SPLIT BRAIN");
    let idle_leaders = start_single_leaders("3.8.4", &[(1, false), (2, false)]);
    diagnose_servers(&idle_leaders, "off").expect_output(3, "?oracle=true");
    diagnose_servers(&idle_leaders, "off&oracle=true").expect_output(2, "SPLIT BRAIN");
}

#[test]
fn requires_oracle_evidence_for_quorum_of_single_leader() {
    let diagnose_leader = |version, is_committing, options| {
        let peer = start_server(|_, _| "This ZooKeeper instance is not currently serving requests\n".into());
        diagnose_servers(&[start_single_leaders(version, &[(2, is_committing)]), vec![peer]].concat(), options)
    };
    diagnose_leader("3.8.4", true, "off").expect_output(1, "commits without");
    diagnose_leader("3.8.4", false, "off&oracle=true").expect_output(1, "commits without");
    diagnose_leader("3.8.4", false, "off").expect_output(3, "?oracle=true");
    diagnose_leader("3.8.4", false, "off&oracle=false").expect_output(2, "NO QUORUM");
    diagnose_leader("custom", false, "off").expect_output(3, "?oracle=true");
    diagnose_leader("3.7.2", false, "off").expect_output(2, "NO QUORUM");
}
