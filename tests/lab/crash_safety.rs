//! Sends SIGKILL at each stage of an action and at random times, during `run`, `salvage` and `export`. `KILLS` sets the total count.

use crate::{
    cluster::{LAB_NAME, LabCluster, LabSystem, NET_SCRIPT, get_binary_path},
    support::{join_path, run_quorate, terminal::Terminal},
};
use fastrand::Rng;
use std::{
    fs,
    io::{Seek, SeekFrom},
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

fn read_kill_count() -> usize {
    std::env::var("KILLS").map_or(1000, |kill_count| kill_count.parse().unwrap())
}

/// Runs quorate and kills it within 110% of `max_delay`. Returns whether the process was still running.
fn kill_after_random_delay(arguments: &[&str], max_delay: Duration, rng: &mut Rng) -> bool {
    let mut child = Command::new(NET_SCRIPT)
        .args([LAB_NAME, "run", "ops", &get_binary_path()])
        .args(arguments)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    sleep(max_delay.mul_f64(rng.f64() * 1.1));
    child.kill().unwrap();
    child.wait().unwrap().code().is_none()
}

fn measure_duration(operation: impl FnOnce()) -> Duration {
    let started_at = Instant::now();
    operation();
    started_at.elapsed()
}

/// The state that a round waits for before it sends SIGKILL.
#[derive(Clone, Copy, Debug, PartialEq)]
enum KillPoint {
    /// The first frame of the task, followed by a random delay.
    Idle,
    /// A note was typed. The kill races with its journal entry.
    NoteSent,
    NoteAcknowledged,
    /// A run was confirmed. The kill races with its journal entry.
    RunSent,
    RunRequested,
    ActionStarted,
    CommandExecuted,
}

const KILL_POINTS: [KillPoint; 7] = {
    use KillPoint::*;
    [Idle, NoteSent, NoteAcknowledged, RunSent, RunRequested, ActionStarted, CommandExecuted]
};

/// Polls 100 times as often as `Terminal::wait_until`, so that the kill follows the state closely.
fn wait_for_kill_point(terminal: &Terminal, kill_point: KillPoint, is_reached: impl Fn() -> bool) {
    let started_at = Instant::now();
    while !is_reached() {
        assert!(started_at.elapsed().as_secs() < 60, "{kill_point:?} was not reached:\n{}", terminal.read_screen());
        sleep(Duration::from_micros(200));
    }
}

/// Returns the content of the file at `path` after its first `offset` bytes.
fn read_file_suffix(path: &str, offset: u64) -> String {
    let mut file = fs::File::open(path).unwrap();
    file.seek(SeekFrom::Start(offset)).unwrap();
    // A concurrent write can end inside a character.
    std::io::read_to_string(file).unwrap_or_default()
}

fn kill_during_run(cluster: &LabCluster, kill_count: usize, rng: &mut Rng) {
    let (run_log_path, bundle_path) = (join_path(&cluster.home_directory, "runs"), cluster.get_incident_directory());
    let journal_path = format!("{bundle_path}/journal.jsonl");
    let read_file_size = |path: &str| fs::metadata(path).unwrap().len();
    fs::write(&run_log_path, "").unwrap();
    let cluster_path = cluster.write_cluster_file(&format!(
        "keep-logs = {{ local = 'echo >> {run_log_path}' }}\nkeep-logs-check = {{ local = 'true' }}"
    ));
    // Remove the `exec` line, so that quorate does not collect logs at each start.
    fs::write(&cluster_path, fs::read_to_string(&cluster_path).unwrap().split_once('\n').unwrap().1).unwrap();
    let mut terminal = cluster.spawn_quorate(&["run", "--cluster", &cluster_path, "--execute", "--dir", &bundle_path]);
    cluster.follow_runbook(&mut terminal, "Keep the logs");
    let (mut acknowledged_rounds, mut submitted_count) = (Vec::new(), 0);
    for (round_index, kill_point) in KILL_POINTS.into_iter().cycle().take(kill_count).enumerate() {
        terminal.wait_for_text("Run from this machine");
        let [journal_size, run_log_size] = [&journal_path, &run_log_path].map(|path| read_file_size(path));
        match kill_point {
            KillPoint::Idle => {}
            KillPoint::NoteSent | KillPoint::NoteAcknowledged => terminal.send_keys(&format!("nnote {round_index}.\r")),
            _ => {
                terminal.send_keys("x");
                terminal.wait_for_text("Type n1 to run it");
                terminal.send_keys("n1\r");
                submitted_count += 1;
            }
        }
        let has_new_event = |event_type| read_file_suffix(&journal_path, journal_size).contains(event_type);
        match kill_point {
            KillPoint::Idle | KillPoint::NoteSent | KillPoint::RunSent => sleep(Duration::from_millis(rng.u64(..90))),
            KillPoint::NoteAcknowledged => {
                wait_for_kill_point(&terminal, kill_point, || terminal.read_screen().contains("Noted."))
            }
            KillPoint::RunRequested => wait_for_kill_point(&terminal, kill_point, || has_new_event("run-requested")),
            KillPoint::ActionStarted => wait_for_kill_point(&terminal, kill_point, || has_new_event("action-started")),
            KillPoint::CommandExecuted => {
                wait_for_kill_point(&terminal, kill_point, || {
                    has_new_event("action-started") && read_file_size(&run_log_path) > run_log_size
                });
            }
        }
        acknowledged_rounds.extend(terminal.read_screen().contains("Noted.").then_some(round_index));
        terminal.send_signal("KILL");
        terminal.wait_for_exit();
        terminal = cluster.spawn_quorate(&["resume", &bundle_path, "--execute"]);
    }
    terminal.wait_for_text("Run from this machine").send_signal("TERM");
    terminal.wait_for_exit();
    run_quorate(&["verify", &bundle_path]).expect_output(0, "is intact");
    let journal = fs::read_to_string(journal_path).unwrap();
    let lost_rounds: Vec<_> =
        acknowledged_rounds.iter().filter(|round_index| !journal.contains(&format!("note {round_index}."))).collect();
    assert!(
        !acknowledged_rounds.is_empty() && lost_rounds.is_empty(),
        "{} notes were acknowledged; the journal lacks those of rounds {lost_rounds:?}",
        acknowledged_rounds.len()
    );
    let count_run_events =
        |entries: &str| ["run-requested", "action-started"].map(|name| entries.matches(name).count());
    for process_entries in journal.split(r#""type":"attached""#) {
        let [requested_count, started_count] = count_run_events(process_entries);
        assert!(started_count <= requested_count, "a process started an action unasked:\n{process_entries}");
    }
    let ([requested_count, started_count], executed_count) =
        (count_run_events(&journal), read_file_size(&run_log_path) as usize);
    println!(
        "run: {kill_count} kills, {} notes acknowledged; {submitted_count} runs submitted, {requested_count} recorded, {started_count} started, {executed_count} executed",
        acknowledged_rounds.len()
    );
    assert!([1, executed_count, started_count, requested_count, submitted_count].is_sorted());
}

#[test]
#[ignore = "needs the lab"]
fn survives_sigkill_without_lost_notes_reruns_or_partial_archives() {
    let (cluster, mut rng) = (LabCluster::start_in_state(LabSystem::Etcd, 5, "force-new-cluster"), Rng::with_seed(9));
    kill_during_run(&cluster, (read_kill_count() * 4 / 10).max(KILL_POINTS.len()), &mut rng);

    let (archive_path, bundle_path) =
        (join_path(&cluster.home_directory, "case.tar.gz"), cluster.get_incident_directory());
    let (export_arguments, mut killed_count) = (["export", &bundle_path, "-o", &archive_path], 0);
    let run_duration =
        measure_duration(|| drop(cluster.run_on_operator_host(&export_arguments).expect_output(0, "Wrote")));
    while killed_count < read_kill_count() * 3 / 10 {
        if fs::exists(&archive_path).unwrap() {
            run_quorate(&["verify", &archive_path]).expect_output(0, "is intact");
            fs::remove_file(&archive_path).unwrap();
        }
        killed_count += usize::from(kill_after_random_delay(&export_arguments, run_duration, &mut rng));
    }
    println!("export: {killed_count} kills");

    let (output_directory, url) = (join_path(&cluster.home_directory, "out"), cluster.system.get_url(1));
    let (salvage_arguments, mut killed_count) = (["salvage", &url, "--dir", &output_directory], 0);
    let complete_salvage = || {
        cluster.run_on_operator_host(&salvage_arguments).expect_output(3, "20 keys only on n5");
        let differences = cluster.run_shell(None, &format!("cat {output_directory}/salvage/*/differences.jsonl"));
        fs::remove_dir_all(&output_directory).unwrap();
        differences
    };
    let (expected_differences, run_duration) =
        (complete_salvage(), measure_duration(|| drop(cluster.run_on_operator_host(&salvage_arguments))));
    fs::remove_dir_all(&output_directory).unwrap();
    while killed_count < read_kill_count() * 3 / 10 {
        killed_count += (0..3).filter(|_| kill_after_random_delay(&salvage_arguments, run_duration, &mut rng)).count();
        assert_eq!(complete_salvage(), expected_differences);
    }
    println!("salvage: {killed_count} kills");
}
