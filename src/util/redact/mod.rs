//! Removes secrets from text before it is parsed, shown or stored.

mod multiline;
mod patterns;

use multiline::MultilineMasker;
use patterns::{InputSyntax, apply_rules, compile_template, has_secret_keyword, has_trigger};
use regex::bytes::{Captures, Regex};
use std::{
    borrow::Cow,
    sync::{LazyLock, PoisonError, RwLock},
};

pub const MASK: &str = "[redacted]";

/// The maximum nesting depth at which JSON inside a JSON string is decoded.
const MAX_JSON_DEPTH: u8 = 3;

/// Masks the secrets in `text` that will be parsed: valid JSON stays valid.
pub fn mask_secrets(text: &str) -> Cow<'_, str> {
    mask_document(text, MAX_JSON_DEPTH)
}

fn mask_document(text: &str, remaining_depth: u8) -> Cow<'_, str> {
    static JSON_STRING: LazyLock<Regex> =
        LazyLock::new(|| compile_template(r#"()("{json_char}*")"#, InputSyntax::Json));
    if !has_secret_keyword(text) || !text.contains('\\') && !text.contains('\n') && !has_trigger(text) {
        return text.into();
    }
    let is_json =
        text.trim_start().starts_with(['{', '[']) && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
    if is_json && remaining_depth > 0 && text.contains('\\') {
        // Escapes hide the quotes and line breaks that the patterns depend on.
        let decoded_text =
            rewrite_json_strings(&JSON_STRING, text, |value| mask_document(value, remaining_depth - 1).into_owned());
        apply_rules(&decoded_text, InputSyntax::Json).into_owned().into()
    } else if is_json {
        apply_rules(text, InputSyntax::Json)
    } else if text.contains('\n') {
        let mut masker = MultilineMasker::default();
        let masked_text = map_lines(text, |line| {
            let is_relevant = masker.is_active() || has_secret_keyword(line);
            is_relevant.then(|| masker.mask_line(line)).flatten().map_or(line.into(), Cow::from)
        });
        apply_rules(&masked_text, InputSyntax::Text).into_owned().into()
    } else {
        apply_rules(text, InputSyntax::Text)
    }
}

/// Applies `transform` to the decoded value of each JSON string literal in group 2 of `regex`. Group 1 is preserved.
fn rewrite_json_strings(regex: &Regex, text: &str, mut transform: impl FnMut(&str) -> String) -> String {
    let output = regex.replace_all(text.as_bytes(), |captures: &Captures| {
        let changed_literal = serde_json::from_slice::<String>(&captures[2])
            .ok()
            .and_then(|value| Some(transform(&value)).filter(|transformed_text| *transformed_text != value))
            .and_then(|transformed_text| serde_json::to_vec(&transformed_text).ok());
        [&captures[1], changed_literal.as_deref().unwrap_or(&captures[2])].concat()
    });
    String::from_utf8_lossy(&output).into_owned()
}

fn map_lines<'a>(text: &'a str, mut transform: impl FnMut(&'a str) -> Cow<'a, str>) -> String {
    let mut output = String::with_capacity(text.len());
    for (index, line) in text.split('\n').enumerate() {
        output.extend([if index > 0 { "\n" } else { "" }, &transform(line)]);
    }
    output
}

/// Masks the secrets in `text`, and truncates it to one printable line of `max_chars` characters.
pub fn mask_and_truncate_text(text: &str, max_chars: usize) -> String {
    crate::util::text::truncate_line(&mask_secrets(text), max_chars)
}

/// The secrets supplied to this process. `MIN_SECRET_LENGTH` prevents the masking of ordinary words.
static REGISTERED_SECRETS: RwLock<Vec<String>> = RwLock::new(Vec::new());
const MIN_SECRET_LENGTH: usize = 8;

/// Makes `LineRedactor` mask every occurrence of `secret`, unless it is shorter than `MIN_SECRET_LENGTH`.
pub fn register_secret(secret: &str) {
    REGISTERED_SECRETS
        .write()
        .unwrap_or_else(PoisonError::into_inner)
        .extend((secret.len() >= MIN_SECRET_LENGTH).then(|| secret.into()));
}

/// Masks logs, files and command output line by line. The line count is preserved.
#[derive(Default)]
pub struct LineRedactor {
    multiline_masker: MultilineMasker,
}

impl LineRedactor {
    pub fn mask_line<'a>(&mut self, line: &'a str) -> Cow<'a, str> {
        if !self.is_relevant_line(line) {
            return mask_registered_secrets(line.into());
        }
        match mask_registered_secrets(self.mask_line_by_context(line).map_or(line.into(), Cow::from)) {
            Cow::Borrowed(line) => mask_secrets(line),
            Cow::Owned(line) => mask_secrets(&line).into_owned().into(),
        }
    }

    /// Updates the state for a `line` that is not stored, because it can label a secret on the next line.
    pub fn skip_line(&mut self, line: &str) {
        if self.is_relevant_line(line) {
            self.mask_line_by_context(line);
        }
    }

    fn is_relevant_line(&self, line: &str) -> bool {
        self.multiline_masker.is_active() || has_secret_keyword(line)
    }

    fn mask_line_by_context(&mut self, line: &str) -> Option<String> {
        /// The field in which Docker, journald or a JSON logger wraps one line of output.
        static LOG_MESSAGE: LazyLock<Regex> =
            LazyLock::new(|| compile_template(r#"("(?:log|message)" *: *)("{json_char}*")"#, InputSyntax::Json));
        let is_json_record = line.starts_with('{') && line.ends_with('}');
        if is_json_record && LOG_MESSAGE.is_match(line.as_bytes()) {
            Some(rewrite_json_strings(&LOG_MESSAGE, line, |message| {
                map_lines(message, |line| self.mask_plain_line(line).map_or(line.into(), Cow::from))
            }))
        } else if is_json_record && !self.multiline_masker.is_active() && !line.contains("PRIVATE KEY") {
            // The common case in a structured log: a whole record is neither a setting nor a label.
            None
        } else {
            self.mask_plain_line(line)
        }
    }

    fn mask_plain_line(&mut self, line: &str) -> Option<String> {
        self.multiline_masker.mask_line(line).or_else(|| multiline::mask_setting(line))
    }
}

fn mask_registered_secrets(mut line: Cow<'_, str>) -> Cow<'_, str> {
    for secret in REGISTERED_SECRETS.read().unwrap_or_else(PoisonError::into_inner).iter() {
        if line.contains(secret) {
            line = line.replace(secret, MASK).into();
        }
    }
    line
}

/// Masks the secrets in `text` that will not be parsed, including registered and multi-line secrets.
pub fn mask_free_text(text: &str) -> String {
    let mut redactor = LineRedactor::default();
    map_lines(text, |line| redactor.mask_line(line))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_secrets_and_preserves_valid_json() {
        let response = r#"{"s3.secret_key":"hun\"ter2","url":"https://u:hunter2@h/","a":["-DkeyStorePassword=a hunter2"],
            "x.password":["a","hunter2"],"b":["-Dproxy.proxyPass=hunter2","-Dlicense_key=hunter2"],"d":"-----BEGIN EC PRIVATE KEY-----\nhunter2","c":"curl -u \"u:hunter2\"",
            "transport_address":"token-es-0:9300","empty":["-Dpassword=","x"],"secrets":{"uuid":"kept"}}"#;
        let redacted_text = mask_secrets(response);
        assert!(!redacted_text.contains("ter2"), "{redacted_text}");
        let json: serde_json::Value = serde_json::from_str(&redacted_text).unwrap();
        assert_eq!(json["secrets"]["uuid"], "kept");
        assert_eq!(json["transport_address"], "token-es-0:9300");
        assert_eq!(json["url"], "https://u:[redacted]@h/");
    }

    #[test]
    fn masks_secrets_in_commands_and_output() {
        for text in [
            "ES_PASSWORD=hunter2 start",
            "ES_PASSWORD=\"a hunter2\" start",
            "password: 'a hunter2'",
            "curl -u elastic:hunter2 http://a",
            "curl -u \"elastic:hunter2\" http://a",
            "curl -uelastic:hunter2",
            "https://u:a/hunter2@h/",
            "password:hunter2",
            "Authorization: Bearer hunter2",
            "X-Api-Key: hunter2",
            "Cookie: a=1; sid=hunter2",
            "https://h/?access_token=hunter2",
            "mongosh --password hunter2",
            r#"["--tlsCertificateKeyFilePassword","hunter2"]"#,
            r#"{"msg":"body {\"password\":\"hunter2\"}"}"#,
            "-Dzookeeper.DigestAuthenticationProvider.superDigest=super:hunter2",
            "user_admin=\"hunter2\"",
            "<password>hunter2</password>",
            "ssl.keyStore.password = hunter2",
        ] {
            assert!(!mask_secrets(text).contains("hunter2"), "{}", mask_secrets(text));
        }
    }

    #[test]
    fn masks_multiline_secrets_and_preserves_other_lines() {
        let content = "a.password: two hunter2\nb.secret: |\n  hunter2\n\n  hunter2\nkept: 1\npasswords:\n- hunter2\n\
            -----BEGIN PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n\nhunter2\n-----END PRIVATE KEY-----\nkept: 2\n";
        let redacted_text = mask_free_text(content);
        assert!(!redacted_text.contains("hunter2") && redacted_text.matches("kept").count() == 2, "{redacted_text}");
        assert_eq!(redacted_text.lines().count(), content.lines().count());
    }
}
