//! Tests that `set-aside` leaves in the dbPath the files that the server needs in order to start.

use crate::support::{create_temp_directory, run_command};
use minijinja::value::Serde;
use quorate::{
    engine::runbook::{Runbook, template::EscapeMode},
    systems,
};
use serde_json::{Value, json};
use std::process::Command;

/// `link` is a symbolic link to the dbPath, and `etc/key` is one into it. The server's working directory is the root.
const SETUP_SCRIPT: &str = r#"
    mkdir -p db/journal db/log 'db/my certs' etc quorate-n1; ln -s db link; ln -s ../db/key etc/key
    touch db/WiredTiger db/journal/1 db/key db/log/mongod.log 'db/my certs/ca.pem'
    printf '%s\n' 'storage:' "  dbPath: $HOME/link" 'replication:' '  replSetName: journal' 'systemLog:' \
      '  path: db/log/mongod.log # rotated' 'net:' "  tls:" "    CAFile: \"$HOME/link/my certs/ca.pem\"" > db/mongod.conf
    cd quorate-n1; echo "$HOME" > dir; echo "$HOME/db" > data
    printf '%s\0' mongod -f db/mongod.conf "--keyFile=$HOME/etc/key" > command
"#;

/// `build_facts` receives the root directory, and returns `node.facts`.
fn assert_only_option_paths_remain(build_facts: impl Fn(&str) -> Value) {
    let root_directory = create_temp_directory();
    let root_path = root_directory.path().to_str().unwrap();
    let runbook = Runbook::load_built_in_runbook(&systems::find_system("mongodb").unwrap().adapter).unwrap();
    let context = json!({ "node": { "name": "n1", "facts": build_facts(root_path) }, "job": { "stamp": "T" } });
    let run_script = |template: &str| {
        let script = runbook.templates.render_template(EscapeMode::Shell, template, &Serde(&context).into()).unwrap();
        let mut shell = Command::new("/bin/sh");
        shell.args(["-ec", &script]).current_dir(root_path).env("HOME", root_path).env("LC_ALL", "C");
        run_command(&mut shell).expect_output(0, "").stdout
    };
    run_script(&format!(r#"{SETUP_SCRIPT} {{% include "note-paths" %}}"#));
    assert_eq!(run_script(r#"{% include "set-aside-check" %}"#), "present\n");
    run_script(r#"{% include "set-aside" %}"#);
    assert_eq!(run_script(r#"{% include "set-aside-check" %}"#), "aside\n");
    assert_eq!(run_script("ls db"), "key\nlog\nmongod.conf\nmy certs\nquorate-aside-T\n");
    assert_eq!(run_script("ls db/quorate-aside-T"), "WiredTiger\njournal\n");
}

#[test]
fn keeps_paths_that_server_reports() {
    assert_only_option_paths_remain(|root_path| {
        let [db_path, key_path, ca_path] =
            ["link", "etc/key", "link/my certs/ca.pem"].map(|path| format!("{root_path}/{path}"));
        json!({ "db_path": db_path, "option_paths": ["db/mongod.conf", db_path, key_path, ca_path, "db/log/mongod.log"] })
    });
}

#[test]
fn keeps_paths_from_command_line_and_config_file_without_login() {
    assert_only_option_paths_remain(|_| json!({ "db_path": null, "option_paths": [] }));
}
