//! Masks a secret whose label is on an earlier line. Lines may have a log prefix.

use super::{
    MASK,
    patterns::{InputSyntax, compile_template, mask_captures},
};
use regex::bytes::Regex;
use std::sync::LazyLock;

/// A private key with no END line ends after this many consecutive lines that are not key material.
const MAX_INTERLEAVED_LINES: u8 = 10;

macro_rules! define_patterns {
    ($($(#[$comment:meta])* $name:ident = $template:expr;)*) => {$(
        $(#[$comment])*
        static $name: LazyLock<Regex> = LazyLock::new(|| compile_template($template, InputSyntax::Text));
    )*};
}

define_patterns! {
    /// The prefix that a container runtime, Compose, kubectl, syslog or log4j writes before a message.
    LOG_PREFIX = concat!(
        r"^(?:(?:\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]*(?:Z|[+-]\d\d:?\d\d)?(?: std(?:out|err) [FP]| \S+ \S+\[\d+\]:)?",
        r"|[a-z]{3} [ \d]\d \d\d:\d\d:\d\d[.\d]* \S+ \S+:",
        r"|[\w.-]+ +\|)(?: |$)",
        r"|(?:\[[^\]]*\])+ |(?-i:TRACE|DEBUG|INFO |WARN |ERROR) )+"
    );
    /// `password: two words` in a configuration file, where the value extends to the end of the line.
    SETTING = r"^\s*(?:#\s*|- |export )?{key}\s*[:=]\s*(\S.*)";
    /// A setting whose value is on the indented lines that follow.
    BLOCK_START = r#"^\s*(?:#\s*|- |export )?["']?{key}["']?\s*[:=]\s*(?:[|>][+\d-]*|\[)?\s*(?:\s#.*)?$"#;
    /// A setting whose value continues after a backslash. After a value and a space, the next line is a new word.
    CONTINUED_SETTING = r"^\s*(?:export )?{key}\s*[:=]\s*\S*\\$";
    ENV_NAME = r#"^\s*(?:- +)?["']?name["']?\s*[:=]\s*["']?{key}["']?,?\s*(?:#.*)?$"#;
    ENV_VALUE = r#"^\s*["']?value["']?\s*[:=]\s*(.*)"#;
    /// An option that is a whole list item, or the last word before a line continuation.
    PASSWORD_OPTION = r#"^\s*(?:- *)?["']?{password_option}["']?,?\s*$|{password_option}\s+\\$"#;
    USER_OPTION = r#"^\s*(?:- *)?["']?{user_option}["']?,?\s*$|{user_option}\s+\\$"#;
    SHORT_PASSWORD_OPTION = r#"^\s*(?:- +)?["']?(?-i:-p)["']?,?\s*$|\s(?-i:-p)\s+\\$"#;
    SHORT_PASSWORD = r#"(?:^|[\s"'])(?-i:-p)(?:["'] *, *|[ \t=]*){operand}"#;
    /// A client program whose arguments continue on the next line.
    CLIENT_START = r#"{client}\s(?:.*\s)?\\$|(?:{client}|^\s*- +["']?mongo)(?:["'][\],]*)?\s*$"#;
    ARGUMENT_LINE = r#"^\s*(?:- |["']|args["']?:)|\\$"#;
    ARGUMENT = r#"^\s*(?:- +["']?|["'])?([^\s"'-].*)"#;
    CREDENTIALS = r#"^\s*(?:- +)?["']?{user}:(\S.*)"#;
    /// The labels in Elasticsearch's first-start banner, and in the output of elasticsearch-reset-password.
    BANNER_LABEL = r"(?:password for the |enrollment token).*:(?:\s|\x1b\[[\d;]*m)*$|password for the .* successfully reset";
    LABEL = r"(?:password|passphrase|token|secret)\b.*:\s*$";
    LAST_WORD = r"(\S+)\s*$";
    SINGLE_WORD = r"^\s*(\S*[^\s:])\s*$";
    KEY_MATERIAL = r"([a-z0-9+/=]{40,})|(?:Proc-Type|DEK-Info): *(.+)";
    /// The last line of a key's body is short.
    KEY_MATERIAL_END = r"\s((?:[a-z0-9+/=]{4})+)\s*$";
}

/// The kind of secret expected on the next non-blank line.
#[derive(Clone, Copy)]
enum PendingValue {
    /// The `value` of an `env` entry.
    EnvValue,
    /// The operand of a password option.
    Password,
    /// The operand of a user option, as `user:password`.
    Credentials,
    /// A banner's value, after a log prefix of any format.
    LastWord,
    /// A secret only if the line is one word.
    SingleWord,
}

#[derive(Default)]
pub struct MultilineMasker {
    /// Inside a private key: the number of lines since its last line of key material.
    key_line_distance: Option<u8>,
    /// The indent of a secret's name whose value is on the lines below.
    block_indent: Option<usize>,
    pending_value: Option<PendingValue>,
    /// Inside the argument list of a program whose `-p` takes a password.
    is_in_client_arguments: bool,
}

fn split_log_prefix(line: &str) -> (&str, &str) {
    let prefix_length = LOG_PREFIX.find(line.as_bytes()).map_or(0, |prefix| prefix.end());
    line.split_at_checked(prefix_length).unwrap_or(("", line))
}

/// Masks the whole value of a line that is one setting. Returns `None` for any other line.
pub fn mask_setting(line: &str) -> Option<String> {
    let (prefix, message) = split_log_prefix(line);
    let masked_message = mask_captures(&SETTING, message).filter(|_| !BLOCK_START.is_match(message.as_bytes()))?;
    Some(format!("{prefix}{masked_message}"))
}

impl MultilineMasker {
    /// Whether a multi-line secret may continue. If false, a line that fails `has_secret_keyword` can be skipped.
    pub fn is_active(&self) -> bool {
        self.key_line_distance.is_some()
            || self.block_indent.is_some()
            || self.pending_value.is_some()
            || self.is_in_client_arguments
    }

    /// Masks the next `line` of the input. Returns `None` if `line` contains no value of an earlier label.
    pub fn mask_line(&mut self, line: &str) -> Option<String> {
        let (prefix, message) = split_log_prefix(line);
        let message = message.trim_end_matches('\r');
        if message.trim().is_empty() {
            return None;
        }
        let indent = message.len() - message.trim_start().len();
        let is_list_item = message.trim_start().starts_with("- ");
        self.block_indent.take_if(|&mut start_indent| indent < start_indent || indent == start_indent && !is_list_item);
        let is_key_delimiter = ["PRIVATE KEY-----", "PRIVATE KEY BLOCK-----"]
            .iter()
            .any(|delimiter_suffix| line.contains(delimiter_suffix));
        if is_key_delimiter {
            self.key_line_distance = (line.rfind("-----BEGIN") > line.rfind("-----END")).then_some(0);
        }
        if is_key_delimiter || self.block_indent.is_some() {
            self.pending_value = None;
            return Some(format!("{prefix}{}{MASK}", &message[..indent]));
        }
        let masked_message = self.mask_key_material(message).or_else(|| self.mask_pending_value(message, indent));
        let masked_message = masked_message
            .or_else(|| self.is_in_client_arguments.then(|| mask_captures(&SHORT_PASSWORD, message)).flatten());
        self.detect_label(message.as_bytes(), indent);
        masked_message.map(|message| format!("{prefix}{message}"))
    }

    fn mask_key_material(&mut self, message: &str) -> Option<String> {
        let distance = self.key_line_distance?;
        let masked_message = mask_captures(&SINGLE_WORD, message).or_else(|| mask_captures(&KEY_MATERIAL, message));
        self.key_line_distance = match masked_message {
            Some(_) => Some(0),
            None => (distance < MAX_INTERLEAVED_LINES).then_some(distance + 1),
        };
        masked_message.or_else(|| mask_captures(&KEY_MATERIAL_END, message).filter(|_| distance == 0))
    }

    fn mask_pending_value(&mut self, message: &str, indent: usize) -> Option<String> {
        let pending_value = self.pending_value.take()?;
        if message.trim_start().starts_with("# ") {
            self.pending_value = Some(pending_value);
            return None;
        }
        let regex: &Regex = match pending_value {
            PendingValue::EnvValue => &ENV_VALUE,
            PendingValue::Password => &ARGUMENT,
            PendingValue::Credentials => &CREDENTIALS,
            PendingValue::LastWord => &LAST_WORD,
            PendingValue::SingleWord => &SINGLE_WORD,
        };
        let masked_message = mask_captures(regex, message)?;
        match pending_value {
            // The value can be a block scalar, or be folded over several lines.
            PendingValue::EnvValue => self.block_indent = Some(indent),
            PendingValue::Password if message.ends_with('\\') && !message.ends_with(" \\") => {
                self.pending_value = Some(pending_value);
            }
            _ => {}
        }
        Some(masked_message)
    }

    fn detect_label(&mut self, message: &[u8], indent: usize) {
        if BLOCK_START.is_match(message) {
            self.block_indent = Some(indent);
        }
        self.is_in_client_arguments =
            self.is_in_client_arguments && ARGUMENT_LINE.is_match(message) || CLIENT_START.is_match(message);
        let is_short_option = self.is_in_client_arguments && SHORT_PASSWORD_OPTION.is_match(message);
        let labels = [
            (&ENV_NAME, PendingValue::EnvValue),
            (&PASSWORD_OPTION, PendingValue::Password),
            (&CONTINUED_SETTING, PendingValue::Password),
            (&USER_OPTION, PendingValue::Credentials),
            (&BANNER_LABEL, PendingValue::LastWord),
            (&LABEL, PendingValue::SingleWord),
        ];
        let labelled_value = labels.into_iter().find(|(label, _)| label.is_match(message)).map(|(_, value)| value);
        self.pending_value =
            is_short_option.then_some(PendingValue::Password).or(labelled_value).or(self.pending_value);
    }
}
