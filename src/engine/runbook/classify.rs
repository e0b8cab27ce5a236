//! Infers from a command's name and text which safety rules apply, independently of its declared `kind`.
//! The patterns cover the usual spellings; they are not a shell parser.

use crate::model::action::ActionKind;
use itertools::Itertools;
use regex::Regex;
use std::sync::LazyLock;

/// The remainder of one simple shell command.
const ARGUMENTS_PATTERN: &str = r"[^;&|\n]*";
const SERVER_PROGRAM_PATTERN: &str = "(?:etcd|mongod|elasticsearch|opensearch)";

#[allow(clippy::expect_used, reason = "the patterns are constants, and tested")]
fn compile_pattern(alternatives: &[&str]) -> Regex {
    let pattern =
        alternatives.join("|").replace("ARGUMENTS", ARGUMENTS_PATTERN).replace("SERVER", SERVER_PROGRAM_PATTERN);
    Regex::new(&pattern).expect("a valid pattern")
}

static START_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(&[
        r"\b(?:systemctl|supervisorctl|service|docker|podman|nerdctl|crictl|snap|monit)\s(?:ARGUMENTS\s)?(?:try-|reload-or-)?(?:re)?start(?:$|[^\w./-])",
        r"\bsystemctl\sARGUMENTS(?:\benable\sARGUMENTS--now|--now\s+enable)",
        r"(?:/etc/init\.d/\S+|\bzkServer(?:\.sh)?)\s(?:ARGUMENTS\s)?(?:re)?start\b",
        r"\bcompose\s(?:ARGUMENTS\s)?(?:up|start|restart)\b",
        r"\bkubectl\sARGUMENTS(?:rollout\s+restart|--replicas[= ]+'?[1-9]|delete\s+pod)",
        r"(?:(?:^|[;&|(\n]|\b(?:exec|nohup|setsid|sudo)\s)\s*|\bbin/)SERVER\s+-ARGUMENTS",
    ])
});
static FORCE_QUORUM_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(&[
        r"\betcd\sARGUMENTS--force-new-cluster",
        r"(?s:(?:replSetReconfig|\brs\.reconfig).*\bforce\W{0,4}:\s*true)",
        r"-node\s+unsafe-bootstrap",
    ])
});
static ONLINE_CHANGE_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(&[
        r"\bmember[ /]+(?:add|remove|promote|update)\b",
        r#"^\s*\{\s*"(?:add-learner|remove|promote)"\s*:"#,
        r"replSetReconfig|\brs\.(?:add|addArb|remove|reconfig\w*)\(",
        r"/_cluster/voting_config_exclusions",
        r"\breconfig\s(?:ARGUMENTS\s)?-(?:add|remove|file|members)\b",
    ])
});
static OFFLINE_CHANGE_PATTERN: LazyLock<Regex> = LazyLock::new(|| compile_pattern(&[r"-node\s+detach-cluster"]));

/// The kind that the built-in runbooks give to the command `name`.
pub fn classify_name(name: &str) -> Option<ActionKind> {
    Some(match name {
        "start" | "join" | "launch" | "rebuild-by-hand" => ActionKind::StartWithData,
        "member-add" | "member-remove" | "member-promote" | "admit" | "enfranchise" => ActionKind::ChangeMembership,
        "relist" | "relist-by-hand" | "shorten-list" | "detach" => ActionKind::ChangeMembershipOffline,
        "stop" => ActionKind::Stop,
        "set-aside" => ActionKind::Quarantine,
        "force-quorum" => ActionKind::ForceQuorum,
        "heal" | "bring-back" => ActionKind::Heal,
        _ => return None,
    })
}

/// The kinds inferred from `text`: a shell script, an HTTP request line or an admin command.
pub fn classify_command(text: &str) -> Vec<ActionKind> {
    let text = text.replace("\\\n", " ");
    let is_server_start = |pattern_match: regex::Match| {
        !["--version", "--help", "--shutdown"].iter().any(|flag| pattern_match.as_str().contains(flag))
    };
    let is_forced_quorum = FORCE_QUORUM_PATTERN.is_match(&text);
    [
        (ActionKind::StartWithData, START_PATTERN.find_iter(&text).any(is_server_start)),
        (ActionKind::ForceQuorum, is_forced_quorum),
        (ActionKind::ChangeMembership, !is_forced_quorum && ONLINE_CHANGE_PATTERN.is_match(&text)),
        (ActionKind::ChangeMembershipOffline, OFFLINE_CHANGE_PATTERN.is_match(&text)),
    ]
    .into_iter()
    .filter_map(|(kind, is_match)| is_match.then_some(kind))
    .collect()
}

/// The kinds inferred from `name` and `text` whose rules `declared_kind` does not already include.
pub fn list_undeclared_kinds(declared_kind: ActionKind, name: &str, text: &str) -> Vec<ActionKind> {
    let is_covered = |inferred_kind: ActionKind| match (declared_kind, inferred_kind) {
        (ActionKind::Start | ActionKind::ForceQuorum, ActionKind::StartWithData) => true,
        (ActionKind::ForceQuorum, ActionKind::ChangeMembership | ActionKind::ChangeMembershipOffline) => true,
        _ => declared_kind == inferred_kind,
    };
    let inferred_kind = classify_name(name).into_iter().chain(classify_command(text));
    inferred_kind.filter(|&kind| !is_covered(kind)).unique().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classifies_starts_and_membership_changes() {
        let start_commands = [
            "systemctl start etcd",
            "sudo systemctl --no-block restart mongod",
            "systemctl enable --now etcd",
            "service zookeeper start",
            "/opt/zk/bin/zkServer.sh start",
            "docker start node-1",
            "docker compose -f a.yml up -d",
            "kubectl scale sts/es --replicas=3",
            "cd /data && mongod --config m.conf",
            "runuser -u es -- /opt/es/bin/opensearch \\\n -d",
        ];
        let online_changes = [
            "etcdctl --endpoints a member remove 1f",
            "POST /v3/cluster/member/add",
            r#"{"promote": 7}"#,
            r#"{"replSetReconfig": {}}"#,
            "mongosh --eval 'rs.remove(\"a:1\")'",
            "POST /_cluster/voting_config_exclusions?node_names=a",
            "zkCli.sh reconfig -remove 3",
        ];
        let force_commands = [r#"{"replSetReconfig": {}, "force": true}"#, "bin/opensearch-node unsafe-bootstrap"];
        for (commands, expected) in [
            (&start_commands[..], ActionKind::StartWithData),
            (&online_changes, ActionKind::ChangeMembership),
            (&force_commands, ActionKind::ForceQuorum),
            (&["bin/elasticsearch-node detach-cluster"], ActionKind::ChangeMembershipOffline),
        ] {
            for command in commands {
                assert_eq!(classify_command(command), [expected], "{command}");
            }
        }
    }

    #[test]
    fn ignores_read_and_stop_commands() {
        for command in [
            "systemctl stop etcd; echo start",
            "systemctl disable --now etcd",
            "etcd --version",
            "mongod --dbpath /data --shutdown",
            "pgrep -x etcd",
            "journalctl -u etcd -q",
            "etcdctl member list",
            "kubectl scale sts/es --replicas=0",
            "grep -qe --force-new-cluster once",
            r#"{"replSetStepDown": 60, "force": true}"#,
        ] {
            assert_eq!(classify_command(command), [], "{command}");
        }
    }
}
