//! Tests that intact bundles and archives pass verification, and that each kind of corruption is reported.

use crate::{
    mock::start_three_nodes,
    recordings,
    support::{CommandOutput, QUORATE, create_temp_directory, join_path, run_command, run_quorate},
};
use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};
use tempfile::TempDir;

pub fn run_shell(working_directory: &str, script: &str) {
    run_command(Command::new("sh").args(["-ec", script]).current_dir(working_directory)).expect_output(0, "");
}

/// Creates a directory with `bundle`, its export `case.tar.gz`, and that archive extracted as `case`.
fn create_evidence_directory() -> TempDir {
    let (temp_directory, ports) = (
        create_temp_directory(),
        start_three_nodes("8.19.3", |index, node| node.cluster_uuid = if index == 2 { "uuid-b" } else { "uuid-a" }),
    );
    run_quorate(&["collect", &ports[0].get_url(), "--dir", &join_path(&temp_directory, "bundle")])
        .expect_output(0, "SPLIT BRAIN");
    run_quorate(&["export", &join_path(&temp_directory, "bundle"), "-o", &join_path(&temp_directory, "case.tar.gz")])
        .expect_output(0, "Wrote");
    run_shell(&join_path(&temp_directory, ""), "tar xzf case.tar.gz");
    temp_directory
}

#[test]
fn writes_valid_private_bundle_and_archive_with_equal_diagnosis() {
    let temp_directory = create_evidence_directory();
    let diagnosis = run_quorate(&["diagnose", "--json", &join_path(&temp_directory, "bundle")])
        .expect_output(2, "split-brain")
        .parse_json();
    for name in ["bundle", "case.tar.gz", "case"] {
        run_quorate(&["verify", &join_path(&temp_directory, name)]).expect_output(0, "is intact");
        assert_eq!(
            run_quorate(&["diagnose", "--json", "--at", "last", &join_path(&temp_directory, name)]).parse_json(),
            diagnosis
        );
    }
    for name in ["bundle", "bundle/journal.jsonl", "case.tar.gz"] {
        assert_eq!(fs::metadata(join_path(&temp_directory, name)).unwrap().permissions().mode() & 0o077, 0, "{name}");
    }
    run_shell(&join_path(&temp_directory, "case"), "sha256sum -c manifest-sha256.txt tagmanifest-sha256.txt");
    run_quorate(&["diagnose", "--at", "9", &join_path(&temp_directory, "bundle")])
        .expect_output(64, "a number from 1 to 1");
}

#[test]
fn reports_each_kind_of_corruption_in_verify() {
    let temp_directory = create_evidence_directory();
    let reply_file_name = fs::read_dir(join_path(&temp_directory, "bundle/replies"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .file_name()
        .into_string()
        .unwrap();
    let corruptions = [
        (format!("echo x >> replies/{reply_file_name}"), format!("replies/{reply_file_name} was changed")),
        (format!("rm replies/{reply_file_name}"), format!("replies/{reply_file_name} is missing")),
        ("echo x > replies/extra.txt".into(), "replies/extra.txt was added".into()),
        (format!("cp replies/{reply_file_name} replies/{}.txt", "0".repeat(64)), "0000.txt was added".into()),
        ("sed -i 2d journal.jsonl".into(), "journal.jsonl lacks entry 2".into()),
        ("sed -i '$d' journal.jsonl".into(), "at its end".into()),
        ("sed -i s/split-brain/healthy/ journal.jsonl".into(), "journal.jsonl was changed on line 3".into()),
        ("tail -n 1 journal.jsonl >> journal.jsonl".into(), "journal.jsonl has entry".into()),
        ("rm head.json".into(), "head.json is missing".into()),
    ];
    for (script, expected_message) in corruptions {
        run_shell(
            &join_path(&temp_directory, ""),
            &format!(
                "rm -rf a b; cp -a bundle a; cp -a case b; (cd a; {script}); (cd b/data; {script}); tar czf b.tar.gz b"
            ),
        );
        for corrupted_name in ["a", "b.tar.gz"] {
            run_quorate(&["verify", &join_path(&temp_directory, corrupted_name)]).expect_output(65, &expected_message);
        }
        run_quorate(&["export", &join_path(&temp_directory, "a"), "-o", &join_path(&temp_directory, "never.tar.gz")])
            .expect_output(65, "is damaged");
    }
    run_shell(&join_path(&temp_directory, ""), "echo x >> case/bag-info.txt; echo x > case/note.txt");
    run_quorate(&["verify", &join_path(&temp_directory, "case")])
        .expect_output(65, "bag-info.txt was changed")
        .expect_output(65, "note.txt was added");
    assert!(!Path::new(&join_path(&temp_directory, "never.tar.gz")).exists());
}

#[test]
fn rejects_truncated_or_malicious_archive() {
    let temp_directory = create_evidence_directory();
    run_shell(
        &join_path(&temp_directory, ""),
        "head -c 2000 case.tar.gz > cut.tar.gz; tar czPf out.tar.gz case/../case/bagit.txt; ln -s / case/link; tar czf link.tar.gz case",
    );
    run_quorate(&["verify", &join_path(&temp_directory, "cut.tar.gz")]).expect_output(65, "is not a valid .tar.gz");
    run_quorate(&["verify", &join_path(&temp_directory, "out.tar.gz")]).expect_output(65, "points outside the archive");
    run_quorate(&["diagnose", &join_path(&temp_directory, "link.tar.gz")]).expect_output(65, "is a link");
    for (name, entry_size, expected_message) in
        [("a/data/files/x", 1 << 40, "exceeds 16 GiB"), ("a/data/journal.jsonl", 1 << 30, "exceeds 256 MiB")]
    {
        let mut header = tar::Header::new_gnu();
        header.set_path(name).unwrap();
        header.set_size(entry_size);
        header.set_cksum();
        fs::write(join_path(&temp_directory, "bomb"), header.as_bytes()).unwrap();
        run_shell(&join_path(&temp_directory, ""), "gzip -f bomb");
        run_quorate(&["verify", &join_path(&temp_directory, "bomb.gz")]).expect_output(65, expected_message);
    }
}

#[test]
fn refuses_to_overwrite_existing_paths() {
    let temp_directory = create_evidence_directory();
    run_quorate(&["export", &join_path(&temp_directory, "bundle"), "-o", &join_path(&temp_directory, "case.tar.gz")])
        .expect_output(64, "exists");
    run_quorate(&[
        "export",
        &join_path(&temp_directory, "bundle"),
        "-o",
        &join_path(&temp_directory, "bundle/x.tar.gz"),
    ])
    .expect_output(64, "inside the bundle");
    run_quorate(&["collect", "http://127.0.0.1:1", "--dir", &join_path(&temp_directory, "bundle")])
        .expect_output(64, "already contains an incident");
    run_quorate(&["collect", "http://127.0.0.1:1", "--dir", &join_path(&temp_directory, "case")])
        .expect_output(64, "is not empty");
}

#[test]
fn reuses_directory_after_crash_before_first_entry() {
    let temp_directory = create_temp_directory();
    run_shell(&join_path(&temp_directory, ""), "mkdir bundle; touch bundle/journal.jsonl");
    run_quorate(&["collect", "http://127.0.0.1:1", "--dir", &join_path(&temp_directory, "bundle")])
        .expect_output(3, "Saved in");
    run_quorate(&["verify", &join_path(&temp_directory, "bundle")]).expect_output(0, "is intact");
}

#[test]
fn opens_format_1_archive_with_complete_recovery() {
    let archive_path = recordings::get_opensearch_fixture("recovered");
    run_quorate(&["verify", &archive_path]).expect_output(0, "is intact");
    run_quorate(&["diagnose", &archive_path]).expect_output(2, "SPLIT BRAIN");
    run_quorate(&["diagnose", "--at", "last", &archive_path]).expect_output(0, "HEALTHY");
    let temp_directory = create_temp_directory();
    run_quorate(&["report", &archive_path, "-o", &join_path(&temp_directory, "report.md")]).expect_output(0, "Wrote");
    assert!(fs::read_to_string(join_path(&temp_directory, "report.md")).unwrap().contains("**Outcome:** recovered"));
    run_quorate(&["export", &archive_path, "-o", &join_path(&temp_directory, "again.tar.gz")])
        .expect_output(0, "Wrote");
    run_quorate(&["verify", &join_path(&temp_directory, "again.tar.gz")]).expect_output(0, "is intact");
}

/// Runs quorate in `directory` with a file size limit of zero, so that every write fails as on a full disk.
fn run_with_failing_writes(temp_directory: &TempDir, arguments: &[&str]) -> CommandOutput {
    let script = "trap '' XFSZ; ulimit -f 0; exec \"$0\" \"$@\"";
    run_command(Command::new("sh").args(["-c", script, QUORATE]).args(arguments).current_dir(temp_directory))
}

fn list_file_names(directory: impl AsRef<Path>) -> Vec<std::ffi::OsString> {
    let mut names: Vec<_> = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    names
}

#[test]
fn keeps_bundle_valid_after_failed_or_killed_attach() {
    let temp_directory = create_evidence_directory();
    let (bundle_path, config_path) = (join_path(&temp_directory, "bundle"), join_path(&temp_directory, "node.yml"));
    fs::write(&config_path, "cluster.name: shop\n").unwrap();
    let attach_arguments = ["attach", &bundle_path, &config_path, "--node", "a"];
    let initial_file_names = list_file_names(&bundle_path);
    run_with_failing_writes(&temp_directory, &attach_arguments).expect_output(74, "cannot write");
    assert_eq!(list_file_names(&bundle_path), initial_file_names);
    run_quorate(&["verify", &bundle_path]).expect_output(0, "is intact");

    // The state after a SIGKILL during the first write of head.json.
    fs::write(join_path(&temp_directory, "bundle/incoming.tmp"), "{\"format\"").unwrap();
    run_quorate(&["verify", &bundle_path]).expect_output(0, "is intact");
    run_quorate(&["export", &bundle_path, "-o", &join_path(&temp_directory, "after.tar.gz")]).expect_output(0, "Wrote");
    run_quorate(&["verify", &join_path(&temp_directory, "after.tar.gz")]).expect_output(0, "is intact");
    run_quorate(&attach_arguments).expect_output(0, "Kept");
    assert_eq!(list_file_names(&bundle_path), initial_file_names);

    fs::write(join_path(&temp_directory, "case/data/incoming.tmp"), "").unwrap();
    run_quorate(&["verify", &join_path(&temp_directory, "case")]).expect_output(65, "incoming.tmp was added");
}

#[test]
fn keeps_bundle_valid_after_failed_crash_recovery() {
    let temp_directory = create_evidence_directory();
    let bundle_path = join_path(&temp_directory, "bundle");
    // Simulate an unlisted file after a crash. The size limit permits writing head.json, but not copying that file.
    run_shell(&bundle_path, &format!("sed -i s/false/true/ head.json; seq 9999 >files/{}.txt", "0".repeat(64)));
    let script = "trap '' XFSZ; ulimit -f 1; exec \"$0\" attach \"$1\" unused.yml";
    run_command(Command::new("sh").args(["-c", script, QUORATE, &bundle_path])).expect_output(74, "cannot write");
    run_quorate(&["verify", &bundle_path]).expect_output(0, "is intact");
}

#[test]
fn leaves_no_file_after_failed_report_init_or_export() {
    let (temp_directory, ports) = (create_evidence_directory(), start_three_nodes("8.19.3", |_, _| ()));
    let url = ports[0].get_url();
    let commands: [&[&str]; 3] = [
        &["report", "bundle", "-o", "report.md"],
        &["init", &url, "--timeout", "10s", "-o", "quorate.toml"],
        &["export", "bundle", "-o", "second.tar.gz"],
    ];
    for arguments in commands {
        let initial_file_names = list_file_names(&temp_directory);
        run_with_failing_writes(&temp_directory, arguments).expect_output(74, "cannot write");
        assert_eq!(list_file_names(&temp_directory), initial_file_names);
        run_command(Command::new(QUORATE).args(arguments).current_dir(&temp_directory)).expect_output(0, "Wrote");
    }
}

#[test]
fn keeps_export_temp_files_private_and_removes_them_on_signal() {
    let temp_directory = create_evidence_directory();
    // Signing is the last step of an export, so this mock runs while every temporary file exists.
    let mock_script = "#!/bin/sh\nfind tmp out -mindepth 1 -printf '%m %p\\n' >modes\nkill -$SIGNAL $PPID\n\
        for attempt in $(seq 600); do kill -0 $PPID || break; sleep 0.1; done\nexit 1\n";
    fs::write(join_path(&temp_directory, "mock"), mock_script).unwrap();
    run_shell(&join_path(&temp_directory, ""), "mkdir bin tmp out; install mock bin/ssh-keygen");
    let script = "umask 022; PATH=$PWD/bin:$PATH TMPDIR=$PWD/tmp exec env --default-signal \"$0\" \
        export case.tar.gz --anonymize --sign key -o out/case.tar.gz";
    for (signal, expected_code) in [("HUP", 129), ("INT", 130), ("TERM", 143)] {
        run_command(
            Command::new("sh").args(["-c", script, QUORATE]).env("SIGNAL", signal).current_dir(&temp_directory),
        )
        .expect_output(expected_code, "");
        let file_modes = fs::read_to_string(join_path(&temp_directory, "modes")).unwrap();
        assert!(file_modes.contains("anonymous/journal.jsonl") && file_modes.contains(" out/."), "{file_modes}");
        assert!(file_modes.lines().all(|line| line.starts_with("700 ") || line.starts_with("600 ")), "{file_modes}");
        for name in ["tmp", "out"] {
            assert!(list_file_names(join_path(&temp_directory, name)).is_empty(), "{name} after SIG{signal}");
        }
    }
}

#[test]
fn reports_locked_bundle_as_runtime_error() {
    let temp_directory = create_evidence_directory();
    let journal = fs::File::open(join_path(&temp_directory, "bundle/journal.jsonl")).unwrap();
    journal.lock().unwrap();
    run_quorate(&["attach", &join_path(&temp_directory, "bundle"), "unused.yml"])
        .expect_output(69, "another quorate process has");
}
