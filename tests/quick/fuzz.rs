//! Fuzzes each of the project's parsers with seeded mutations of valid input. `ROUNDS` sets the iteration count.

use crate::{recordings::get_fixture_path, support::create_temp_directory};
use fastrand::Rng;
use quorate::{
    app::{
        report::{Postmortem, ReportFormat},
        session::RecordedIncident,
    },
    engine::{
        logs::{LogScanner, NodeAliasIndex},
        poll::PollResult,
        runbook::Runbook,
    },
    model::request::RequestOutcome,
    simulator::{BUILT_IN_DRILLS, DrillScenario},
    systems,
    util::redact,
};
use std::panic::{AssertUnwindSafe, catch_unwind};

const MUTATION_TOKENS: [&str; 24] = [
    "",
    "\n",
    "\r\n",
    "\t",
    "\0",
    "é",
    "一",
    "\u{feff}",
    "{{",
    "{%",
    "```",
    "\"",
    "\\",
    ":",
    "@",
    ",",
    "[",
    "://",
    "-1",
    "0",
    "18446744073709551615",
    "9223372036854775807",
    "null",
    "9999-12-31T23:59:60",
];

fn mutate_text(text: &str, rng: &mut Rng) -> String {
    let mut text = text.to_owned();
    for _ in 0..rng.usize(1..=3) {
        let mut select_char_boundary = |start: usize, max_offset: usize| {
            (start + rng.usize(..=max_offset)..)
                .find(|&index| text.is_char_boundary(index) || index > text.len())
                .unwrap()
                .min(text.len())
        };
        let start = select_char_boundary(0, text.len());
        let end = select_char_boundary(start, 12);
        let token = MUTATION_TOKENS[rng.usize(..MUTATION_TOKENS.len())];
        match (rng.u8(..4), text[start..].find(|c: char| c.is_ascii_digit())) {
            // Replace an entire integer with a boundary value, so that the surrounding text still parses.
            (0 | 1, Some(digit_offset)) => {
                let digit_count = text[start + digit_offset..].bytes().take_while(u8::is_ascii_digit).count();
                text.replace_range(
                    start + digit_offset..start + digit_offset + digit_count,
                    MUTATION_TOKENS[rng.usize(18..22)],
                );
            }
            _ => text.replace_range(start..end, token),
        }
    }
    text
}

/// Asserts that `parse` never panics and accepts some input. If it accepts none, only its first check is covered.
fn fuzz_parser(round_divisor: usize, samples: &[&str], mut parse_input: impl FnMut(&str) -> bool) {
    let (round_count, mut rng) = (
        std::env::var("ROUNDS").map_or(3000, |round_count| round_count.parse().unwrap()) / round_divisor,
        Rng::with_seed(1),
    );
    let mut accepted_count = 0;
    for round_index in 0..round_count {
        let input = mutate_text(samples[round_index % samples.len()], &mut rng);
        accepted_count += usize::from(
            catch_unwind(AssertUnwindSafe(|| parse_input(&input)))
                .unwrap_or_else(|_| panic!("round {round_index}: {input:.2000}")),
        );
    }
    assert!(accepted_count > 0);
}

#[test]
fn fuzz_targets() {
    let samples = [
        "https://u:p@a:9200,[::1]:9201/_cat",
        "zk://a,b:2182/k?admin=80",
        "mongodb://u:p@a,b/d?tls=true&w=1",
        "etcd://a:2379?tls=true",
    ];
    fuzz_parser(1, &samples, |text| {
        quorate::app::target::mask_password(text);
        quorate::app::target::parse_targets(&[text.into()]).is_ok()
    });
}

#[test]
fn fuzz_runbooks_and_scenarios() {
    let runbooks = systems::list_adapters().map(|system| system.expand_runbook());
    fuzz_parser(100, &runbooks.each_ref().map(String::as_str), |text| {
        Runbook::parse_checked_source("fuzzed", text, &systems::list_adapters())
            .map_err(|diagnostics| diagnostics.to_string())
            .is_ok()
    });
    fuzz_parser(20, &BUILT_IN_DRILLS.map(|(_, source)| source), |text| {
        DrillScenario::parse_yaml("fuzzed", "fuzzed", text).map_err(|diagnostics| diagnostics.to_string()).is_ok()
    });
}

#[test]
fn fuzz_replies_and_four_letter_commands() {
    for (system, state) in [
        ("zookeeper", "two-ensembles"),
        ("etcd", "force-new-cluster"),
        ("mongodb", "forced-reconfig"),
        ("opensearch", "diverged-replica"),
    ] {
        let (recording, mut rng) =
            (RecordedIncident::from_path(get_fixture_path(system, state).as_ref()).unwrap(), Rng::with_seed(2));
        let capture = recording.bundle.load_capture(&recording.list_observations().next().unwrap().1.capture).unwrap();
        fuzz_parser(30, &[system], |_| {
            let mut capture = capture.clone();
            for exchange in &mut capture.exchanges {
                if let (RequestOutcome::Response { body, .. }, 0) = (&mut exchange.outcome, rng.u8(..4)) {
                    *body = mutate_text(body, &mut rng).into();
                }
            }
            let poll = PollResult::replay_capture(recording.system, capture);
            quorate::engine::preflight::PreflightReport::from_poll(recording.system, &poll, Some(&Default::default()));
            poll.diagnosis.verdict.has_competing_histories()
        });
    }
}

#[test]
fn fuzz_logs() {
    let recording = RecordedIncident::from_path(get_fixture_path("opensearch", "healthy").as_ref()).unwrap();
    let diagnosis = recording.replay_poll(&recording.list_observations().next().unwrap().1.capture).unwrap().diagnosis;
    let (log_parser, time_zone) = (recording.system.log_parser, "-11:30".parse().unwrap());
    let alias_index = NodeAliasIndex::new(log_parser, &diagnosis);
    let mut scanner = LogScanner::new(log_parser, &alias_index, &diagnosis.nodes[0].address, Some(&time_zone)).unwrap();
    let samples = [
        "[2027-01-02T03:04:05,678] [a] master_left [{node-2}] password: x\n  y",
        "0000-01-01 00:00:00+2359 node-left[{node-3}",
    ];
    fuzz_parser(1, &samples, |text| {
        redact::mask_free_text(text).lines().for_each(|line| scanner.scan_line(line));
        true
    });
    assert!(!scanner.into_log().events.is_empty());
}

/// An attacker can recompute the hash chain, so arbitrary journal entries must not cause a panic.
#[test]
fn fuzz_journals() {
    let (temp_directory, archive_path) = (create_temp_directory(), get_fixture_path("etcd", "recovered"));
    let mut recording = RecordedIncident::from_path(archive_path.as_ref()).unwrap();
    let (journal, entries) = (
        std::fs::read_to_string(recording.bundle.get_directory().join("journal.jsonl")).unwrap(),
        recording.entries.clone(),
    );
    fuzz_parser(10, &[&journal], |text| {
        std::fs::write(temp_directory.path().join("journal.jsonl"), text).unwrap();
        !quorate::bundle::verify_bundle(temp_directory.path()).unwrap().integrity_errors.is_empty()
    });
    let lines: Vec<&str> = journal.lines().collect();
    fuzz_parser(20, &lines, |line| {
        let Ok(entry) = serde_json::from_str::<quorate::model::journal::JournalEntry<_>>(line) else { return false };
        let index = (entry.sequence_number as usize).clamp(2, entries.len()) - 1;
        recording.entries = entries.clone();
        recording.entries[index] = entry;
        recording.incident = quorate::engine::incident::Incident::from_entries(&recording.entries).unwrap();
        recording.rebuild_session(index).is_ok()
            && Postmortem::from_recorded_incident(&recording)
                .and_then(|report| report.render_report(ReportFormat::Html))
                .is_ok()
    });
}
