//! Detects commands that no runbook or cluster file may contain. It catches accidents, and is not a sandbox.

const DELETE_COMMANDS: [&str; 5] = ["rm", "unlink", "shred", "-delete", "mkfs"];

fn is_delete_command(token: &str, command: &str) -> bool {
    let program = token.rsplit_once("bin/").map_or(token, |(_, name)| name).trim_start_matches('\\');
    DELETE_COMMANDS.contains(&program)
        || program.starts_with("mkfs.")
        || program.starts_with("--delete") && command.contains("rsync")
}

/// The reason that `command` is forbidden, if it deletes files or matches an entry of `forbidden_commands`.
pub fn find_forbidden_reason(forbidden_commands: &[(&str, &'static str)], command: &str) -> Option<&'static str> {
    let mut tokens = command.split(|c: char| c.is_whitespace() || ";&|()`'\"".contains(c));
    let find_system_reason =
        || forbidden_commands.iter().find(|(text, _)| command.contains(text)).map(|(_, reason)| *reason);
    tokens
        .any(|token| is_delete_command(token, command))
        .then_some("it deletes files, and data is only ever moved")
        .or_else(find_system_reason)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn detects_every_form_of_delete_command() {
        for command in ["a;/bin/rm x", "\\rm x", "unlink x", "mkfs.ext4 x", "rsync --delete-after a b"] {
            assert!(find_forbidden_reason(&[], command).is_some(), "{command}");
        }
        assert_eq!(find_forbidden_reason(&[], "docker run --rm x mv /data/rm /farm; iptables --delete INPUT 1"), None);
    }
}
