//! Tests that each secret syntax is masked in files, notes and responses, and that other text is unchanged.

use crate::{
    mock::start_three_nodes,
    runbooks::format_runbook,
    screen::spawn_quorate,
    support::{create_temp_directory, join_path, run_command, run_quorate},
};
use itertools::Itertools;
use quorate::util::redact;
use serde_json::{Value, json};
use std::{fs, process::Command};

const SECRET_MARKER: &str = "MARKER";

const SINGLE_LINE_SAMPLES: &[&str] = &[
    "curl -ku elastic:MARKER https://es1:9200",
    "curl -sSku 'elastic:two MARKER' https://es1:9200",
    "curl -XGET -fsku \"elastic:two MARKER\"",
    "curl -kuelastic:MARKER",
    "curl -ku elastic:/MARKER",
    "curl --proxy-user=proxy:'two MARKER'",
    "  -ku elastic:MARKER \\",
    r#"["curl", "-ku", "elastic:MARKER"]"#,
    "etcdctl --user root:MARKER get /",
    "etcdctl user add root:MARKER",
    "mongosh --password \"MARKER\"",
    "mongosh --password \",two MARKER\" --quiet",
    "mongosh --password 'a \"b\" MARKER'",
    "mongosh --password=\"a \\\" MARKER\"",
    "mongosh --password a\\MARKER",
    "mongosh -u admin -p MARKER",
    "mongosh \"mongodb://db1/?a=1&b=2\" --eval 'a(); b()' -u admin -p \"two MARKER\"",
    "ssh -p 22 db1 /usr/bin/mongodump -uadmin -pMARKER",
    "mongo admin -u admin -p MARKER",
    "mongo -p 'MARKER' --username admin",
    "sshpass -p MARKER ssh db1",
    r#"["mongosh", "-u", "admin", "-p", "MARKER"]"#,
    "['mongosh', '-p', 'MARKER']",
    "['--password', 'two MARKER']",
    "keytool -list -storepass MARKER",
    "env: [{name: ELASTIC_PASSWORD, value: MARKER}]",
    r#"{"name": "ELASTIC_PASSWORD", "value": "MARKER"}"#,
    r#"<property name="password" value="MARKER"/>"#,
    "ENV ELASTIC_PASSWORD MARKER",
    "The generated password for the elastic built-in superuser is : MARKER",
    "PASSWORD kibana_system = MARKER",
    "join with eyJ2ZXIiOiI4LjE0LjAiLCJhZHIiOlsiMTcyLjE4LjAuMjo5MjAwMARKER==",
    "user_kafka-broker=\"MARKER\"",
    "required user_a.b@example.com = \"two MARKER\";",
    "[zk: localhost:2181(CONNECTED) 0] addauth digest super:MARKER",
    "zk.addAuthInfo(\"digest\", \"super:MARKER\".getBytes())",
    "setAcl /app auth:super:MARKER:cdrwa",
    "db.auth(\"admin\",\"MARKER\")",
    "db.getSiblingDB('admin').auth( 'admin', 'two MARKER' )",
    "db.changeUserPassword(\"admin\", \"MARKER\")",
    "mongosh --eval \"db.auth(\\\"admin\\\",\\\"MARKER\\\")\"",
    "Elasticsearch(basic_auth=(\"elastic\", \"MARKER\"))",
    "db.createUser({user:\"admin\",pwd:\"MARKER\"})",
    "db.createUser({pwd:'two MARKER'})",
    "{'password': 'MARKER'}",
    "{'password': \"it's MARKER\"}",
    "{ :password => \"MARKER\" }",
    "connect password='пароль MARKER'",
    "connect password={SHA}MARKER",
    "connect password: {MARKER}",
    "connect password=[MARKER",
    "E11000 duplicate key error index: token_1 dup key: { token: \"MARKER\" }",
];

const MULTILINE_SAMPLES: &[&str] = &[
    "args:\n  - --password\n  - MARKER",
    "args:\n- \"--password\"\n# a comment\n- \"two MARKER\"",
    "args:\n  - -ku\n  - elastic:MARKER",
    "command:\n  - mongosh\n  - -u\n  - admin\n  - -p\n  - MARKER",
    "command: [\"mongosh\"]\nargs: [\"-u\", \"admin\", \"-p\", \"MARKER\"]",
    "\"args\": [\n  \"--password\",\n  \"MARKER\"\n]",
    "mongosh --host db1 \\\n  -u admin \\\n  -p MARKER",
    "mongosh --password \\\n  MARKER",
    "ssl.password=MARKER\\\n  MARKER\\\n  MARKER",
    "env:\n- name: ELASTIC_PASSWORD\n  value: MARKER",
    "env:\n  - name: \"ELASTIC_PASSWORD\" # a comment\n    value: >-\n      two MARKER\n      MARKER",
    "  \"name\": \"ELASTIC_PASSWORD\",\n  \"value\": \"MARKER\"",
    "tls.key: |\n  two MARKER\n\n  MARKER",
    "ℹ️  Password for the elastic user (reset with `bin/elasticsearch-reset-password -u elastic`):\n  MARKER",
    "-> Password for the \x1b[1melastic\x1b[22m user (reset with `bin/elasticsearch-reset-password -u elastic`):\r\n  \x1b[1mMARKER\x1b[22m\r",
    "• Copy the following enrollment token and paste it into Kibana in your browser (valid for the next 30 minutes):\n  MARKER",
    "Password for the [elastic] user successfully reset.\nNew value: MARKER",
    "The new root password:\n\nMARKER",
    PRIVATE_KEY,
];

const PRIVATE_KEY: &str = "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,MARKER\n\n\
    MARKERAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA+/AA\n\
    AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA+/AAMARKER\n\
    MARKER==\n-----END RSA PRIVATE KEY-----";

const LOG_PREFIXES: [&str; 7] = [
    "",
    "2027-01-07T02:00:00.123456789Z stdout F ",
    "2027-01-07T02:00:00Z ",
    "es01-1  | ",
    "[pod/es-0/elasticsearch] 2027-01-07T02:00:00Z ",
    "Jan 07 02:00:00 es1 elasticsearch[812]: ",
    "[2027-01-07T02:00:00,000][INFO ][o.e.n.Node] [es1] ",
];

const NON_SECRET_TEXT: &[&str] = &[
    "ssh -p 22 db1",
    "ssh mongo -p 22",
    "mkdir -p /var/lib/mongo",
    "mongosh --quiet && mkdir -p /backup",
    "mongodump --out /backup; ssh -p 22 db2",
    "ran mongosh over ssh -p 22",
    "mongosh --port 27017 -u admin -p --quiet",
    "docker run --name mongo -p 27017:27017 mongo:8",
    "docker exec mongo mkdir -p /backup",
    "journalctl -u etcd -p err",
    "date -u +%H:%M",
    "rsync -avu db1:/var/lib/etcd .",
    "java -Djute.maxbuffer=1 -Duser.dir=C:/zk -XX:+UseG1GC",
    "mongosh \\\n  --quiet\nmkdir -p /backup",
    "command:\n  - mkdir\n  - -p\n  - /backup",
    "args:\n  - --password\n  - --quiet",
    "env:\n- name: CLUSTER_NAME\n  value: shop",
    "- name: ELASTIC_PASSWORD\n  valueFrom: {}\n- name: ZONE\n  value: a",
    "HTTP CA certificate SHA-256 fingerprint:\n  0123abcd",
    "the password is wrong, so use --password\nthen restart db1",
    "failed to parse the token:\nconnection reset by peer",
    "E11000 duplicate key error collection: shop.users index: email_1 dup key: { email: \"a@example.com\" }",
    "E11000 duplicate key error index: shop.users.$email_1 dup key: { : 7 }",
    "invalid shard key: {region: 1}, and sort key: [ 1, 2 ], and index key: {}",
    "mongosh --password {{ vars.login }} --apiKey={{ vars.login }}",
];

fn add_prefix(prefix: &str, text: &str) -> String {
    text.split('\n').map(|line| format!("{prefix}{line}")).join("\n")
}

fn list_secret_samples() -> impl Iterator<Item = &'static str> {
    SINGLE_LINE_SAMPLES.iter().chain(MULTILINE_SAMPLES).copied()
}

#[test]
fn masks_every_sample_with_any_log_prefix_and_keeps_next_line() {
    let mut failures = Vec::new();
    for (sample, prefix) in list_secret_samples().cartesian_product(LOG_PREFIXES) {
        let input = add_prefix(prefix, &format!("{sample}\nthe node started"));
        for output in [redact::mask_free_text(&input), redact::mask_secrets(&input).into_owned()] {
            let is_output_intact =
                output.ends_with("the node started") && output.lines().count() == input.lines().count();
            failures.extend((output.contains(SECRET_MARKER) || !is_output_intact).then_some(output));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn masks_every_sample_in_json_and_keeps_json_valid() {
    let mut failures = Vec::new();
    for sample in list_secret_samples() {
        let nested_json = json!({ "reason": sample }).to_string();
        let reply = json!({ "reason": sample, "log": [nested_json], "name": "kept" }).to_string();
        let output = redact::mask_secrets(&reply).into_owned();
        let is_output_intact = serde_json::from_str::<Value>(&output).is_ok_and(|reply| reply["name"] == "kept");
        failures.extend((output.contains(SECRET_MARKER) || !is_output_intact).then_some(output));

        let docker_log =
            sample.split('\n').map(|line| json!({ "log": format!("{line}\n"), "stream": "stdout" })).join("\n");
        let output = redact::mask_free_text(&docker_log);
        let is_output_intact = output.lines().all(|line| serde_json::from_str::<Value>(line).is_ok());
        failures.extend((output.contains(SECRET_MARKER) || !is_output_intact).then_some(output));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn keeps_json_valid_when_string_ends_inside_sample() {
    for sample in SINGLE_LINE_SAMPLES {
        for (offset, _) in sample.char_indices() {
            let (head, tail) = sample.split_at(offset);
            let reply = json!([head, tail, { head: tail }, 1]).to_string();
            let output = redact::mask_secrets(&reply);
            assert!(serde_json::from_str::<Value>(&output).is_ok(), "{reply}\n{output}");
        }
    }
}

#[test]
fn preserves_non_secret_text() {
    for (text, prefix) in NON_SECRET_TEXT.iter().cartesian_product(LOG_PREFIXES) {
        let input = add_prefix(prefix, text);
        assert_eq!(redact::mask_free_text(&input), input);
        let reply = json!({ "reason": input }).to_string();
        assert_eq!(redact::mask_secrets(&reply), reply);
    }
}

#[test]
fn masks_private_key_with_unknown_prefix_or_interleaved_lines() {
    let prefixed_key = add_prefix("<14>1 host app - ", PRIVATE_KEY);
    let interleaved_key = PRIVATE_KEY.replace('\n', "\nthe node started\n");
    for input in [prefixed_key, interleaved_key] {
        let output = redact::mask_free_text(&input);
        assert!(!output.contains(SECRET_MARKER), "{output}");
        assert_eq!(output.matches("the node started").count(), input.matches("the node started").count());
    }
}

#[test]
fn preserves_log_after_truncated_private_key() {
    let log_text = format!("{}stopped", "the node started\n".repeat(20));
    assert!(redact::mask_free_text(&format!("-----BEGIN PRIVATE KEY-----\nMARKER\n{log_text}")).ends_with(&log_text));
}

#[test]
fn masks_value_whose_label_is_on_skipped_line() {
    let mut redactor = redact::LineRedactor::default();
    redactor.skip_line("tls.key: |");
    assert_eq!(redactor.mask_line("  MARKER"), "  [redacted]");
}

#[test]
fn excludes_reply_file_and_note_secrets_from_bundle() {
    let ports =
        start_three_nodes("8.19.3", |_, node| node.settings = json!({ "notes": list_secret_samples().collect_vec() }));
    let temp_directory = create_temp_directory();
    let bundle_path = join_path(&temp_directory, "bundle");
    let mut terminal = spawn_quorate(&["run", &ports[0].get_url(), "--dir", &bundle_path]);
    terminal.wait_for_text("enter continue");
    terminal.send_keys("ncurl -ku elastic:MARKER and mongosh --password \"MARKER\" failed\r");
    terminal.wait_for_text("Noted.");
    terminal.send_keys("q");
    assert_eq!(terminal.wait_for_exit(), 0);

    let samples_text = list_secret_samples().join("\nthe node started\n");
    for (file_name, content) in
        [("pod.yaml", samples_text.clone()), ("server.log", add_prefix(LOG_PREFIXES[1], &samples_text))]
    {
        fs::write(join_path(&temp_directory, file_name), content).unwrap();
        run_quorate(&["attach", &bundle_path, &join_path(&temp_directory, file_name), "--node", "a", "--zone", "UTC"])
            .expect_output(0, "Kept");
    }
    let search_bundle = |text| run_command(Command::new("grep").args(["-rF", text, &bundle_path]));
    search_bundle(SECRET_MARKER).expect_output(1, "");
    search_bundle("curl -ku elastic:[redacted] and").expect_output(0, "journal.jsonl");
    search_bundle("the node started").expect_output(0, "files/");
}

/// Asserts that no file of the bundle in `temp_directory`, or of its archive, contains `SECRET_MARKER`.
fn assert_bundle_and_archive_are_masked(temp_directory: &tempfile::TempDir) {
    let [bundle_path, archive_path] = ["bundle", "case.tar.gz"].map(|name| join_path(temp_directory, name));
    run_command(Command::new("grep").args(["-rF", SECRET_MARKER, &bundle_path])).expect_output(1, "");
    run_quorate(&["export", &bundle_path, "-o", &archive_path]).expect_output(0, "Wrote");
    let archive_text = run_command(Command::new("tar").args(["-xzOf", &archive_path])).stdout;
    assert!(archive_text.contains(redact::MASK) && !archive_text.contains(SECRET_MARKER), "{archive_text}");
}

/// Two tasks with secrets in their commands, and in each kind of text that the journal stores.
const TASKS_WITH_SECRETS: &str = "### Log in with --password MARKER
Enter the password:
```action
kind: other
local: mongosh --password MARKER1
keeps: https://admin:MARKER@backups/
until:
  - attest: It accepts password=MARKER
```
### Notify
```action
kind: other
local: curl -u elastic:MARKER2 localhost
until:
  - attest: Done
```
";

#[test]
fn masks_runbook_copy_and_resumes_with_original_commands() {
    let (temp_directory, ports) = (create_temp_directory(), start_three_nodes("8.19.3", |_, _| {}));
    let [bundle_path, runbook_path, moved_path] =
        ["bundle", "mine.md", "moved.md"].map(|name| join_path(&temp_directory, name));
    let source = format_runbook(TASKS_WITH_SECRETS);
    fs::write(&runbook_path, &source).unwrap();
    let mut terminal = spawn_quorate(&["run", &ports[0].get_url(), "--runbook", &runbook_path, "--dir", &bundle_path]);
    terminal.wait_for_text("mongosh --password MARKER1");
    terminal.send_keys("a");
    terminal.wait_for_text("a I attest");
    terminal.send_keys("a");
    terminal.wait_for_text("elastic:MARKER2");
    terminal.send_keys("q");
    assert_eq!(terminal.wait_for_exit(), 0);

    let assert_resumes = |options: &[&str]| {
        let mut terminal = spawn_quorate(&[&["resume", &bundle_path], options].concat());
        terminal.wait_for_text("Run from this machine");
        assert_eq!(terminal.copy_to_clipboard(), "curl -u elastic:MARKER2 localhost");
        terminal.send_keys("q");
        assert_eq!(terminal.wait_for_exit(), 0);
    };
    assert_resumes(&[]);
    fs::rename(&runbook_path, &moved_path).unwrap();
    assert_resumes(&["--runbook", &moved_path]);

    let assert_resume_fails = |expected_error: &str| {
        let mut terminal = spawn_quorate(&["resume", &bundle_path]);
        terminal.wait_until(expected_error, |_| terminal.read_raw_output().contains(expected_error).then_some(()));
        assert!(terminal.read_raw_output().contains("Name it with --runbook"));
        assert_ne!(terminal.wait_for_exit(), 0);
    };
    assert_resume_fails("cannot read");
    let line_number = source.lines().position(|line| line.contains("MARKER2")).unwrap() + 1;
    for (changed_source, expected_error) in [
        (source.replace("localhost", "other"), format!("line {line_number} differs")),
        (source.replace("MARKER2", redact::MASK), format!("line {line_number} still has [redacted]")),
        (source.replace("### Notify", "### Inserted\n### Notify"), "differs".into()),
        (format!("{source}### Appended\n"), "differs".into()),
    ] {
        fs::write(&runbook_path, changed_source).unwrap();
        assert_resume_fails(&expected_error);
    }
    assert_bundle_and_archive_are_masked(&temp_directory);
    let mut terminal = spawn_quorate(&["replay", &bundle_path]);
    terminal.wait_for_text("REPLAY 1/");
    terminal.send_keys(".");
    terminal.wait_for_text("Log in with --password [redacted]").wait_for_text("Enter the password:");
}

#[test]
fn replays_and_attaches_when_masking_breaks_runbook_syntax() {
    let (temp_directory, ports) = (create_temp_directory(), start_three_nodes("8.19.3", |_, _| {}));
    let [bundle_path, runbook_path, config_path] =
        ["bundle", "mine.md", "node.yml"].map(|name| join_path(&temp_directory, name));
    let task = "### Log in\n```action\nkind: other\nlocal: 'mysql --password=MARKER'\nuntil:\n  - attest: Done\n```\n";
    fs::write(&runbook_path, format_runbook(task)).unwrap();
    let mut terminal = spawn_quorate(&["run", &ports[0].get_url(), "--runbook", &runbook_path, "--dir", &bundle_path]);
    terminal.wait_for_text("mysql --password=MARKER");
    terminal.send_keys("q");
    assert_eq!(terminal.wait_for_exit(), 0);
    fs::write(&config_path, "node.name: a").unwrap();
    run_quorate(&["attach", &bundle_path, &config_path, "--node", "a"]).expect_output(0, "Kept");
    spawn_quorate(&["replay", &bundle_path]).wait_for_text("REPLAY");
    assert_bundle_and_archive_are_masked(&temp_directory);
}

#[test]
fn masks_drill_file_text_in_bundle() {
    let temp_directory = create_temp_directory();
    let [bundle_path, drill_path] = ["bundle", "mine.yaml"].map(|name| join_path(&temp_directory, name));
    let source = include_str!("../../assets/drills/etcd-forced.yaml");
    let add_secret = |source: &str, key: &str| source.replace(key, &format!("{key}  Use --password MARKER now.\n"));
    fs::write(&drill_path, add_secret(&add_secret(source, "briefing: >\n"), "answer: >\n")).unwrap();
    let mut terminal = spawn_quorate(&["drill", &drill_path, "--dir", &bundle_path]);
    terminal.wait_for_text("--password MARKER");
    terminal.send_keys("\r");
    terminal.wait_for_text("enter continue");
    terminal.send_keys("q");
    assert_eq!(terminal.wait_for_exit(), 0);
    assert_bundle_and_archive_are_masked(&temp_directory);
}

#[test]
fn keeps_built_in_runbooks_unchanged_by_masking() {
    // Otherwise every runbook that is derived from one would need its file to resume.
    for system in quorate::systems::list_adapters() {
        let source = system.expand_runbook();
        source.lines().zip(redact::mask_free_text(&source).lines()).for_each(|(line, masked)| assert_eq!(line, masked));
    }
}
