//! Replaces every word outside an allowlist with a pseudonym. A denylist would miss some names.

use itertools::Itertools;
use regex::{Captures, Regex};
use serde_json::Value;
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

/// Matches a timestamp, an IP address or a word. Words include hyphens, or `ip-10-0-0-1` would keep its numbers.
const TOKEN_PATTERN: &str = r"([0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:.]+(?:Z|[+-][0-9:]+))|(\b(?:[0-9]{1,3}\.){3}[0-9]{1,3}\b|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:]*(?:(?:\.[0-9]+){3})?)|\w[\w-]*(?:(?:\.[0-9]+){3})?";
/// Matches a word, including a trailing IPv4 address as in `es-10.0.0.1`.
const WORD_PATTERN: &str = r"\w[\w-]*(?:(?:\.[0-9]+){3})?";

pub struct PseudonymTable {
    /// Shared by reference, because a clone of a `Regex` starts with an empty cache.
    token_regex: Arc<Regex>,
    word_regex: Arc<Regex>,
    allowed_words: HashSet<String>,
    /// The allowed words that end in a hyphen. A pseudonym keeps such a prefix.
    allowed_prefixes: Vec<String>,
    pseudonyms_by_name: HashMap<String, String>,
    counts_by_kind: HashMap<&'static str, u32>,
}

/// Whether `word` is a decimal or hexadecimal number, such as a count, a log position or a generated id.
fn is_number(word: &str) -> bool {
    let is_hex = |digits: &str| digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    // A trailing `e` is the exponent marker of a number such as 1.5e+06.
    word.strip_suffix('e').filter(|digits| !digits.is_empty()).unwrap_or(word).bytes().all(|byte| byte.is_ascii_digit())
        || word.strip_prefix("0x").is_some_and(is_hex)
        || word.len() >= 14 && is_hex(word)
}

impl PseudonymTable {
    pub fn new(protocol_keywords: &str) -> Result<Self, regex::Error> {
        let allowed_words: HashSet<String> = protocol_keywords.split_whitespace().map(Into::into).collect();
        let allowed_prefixes = allowed_words.iter().filter(|word| word.ends_with('-')).cloned().collect();
        Ok(Self {
            token_regex: Regex::new(TOKEN_PATTERN)?.into(),
            word_regex: Regex::new(WORD_PATTERN)?.into(),
            allowed_words,
            allowed_prefixes,
            pseudonyms_by_name: HashMap::new(),
            counts_by_kind: HashMap::new(),
        })
    }

    fn allocate_number(&mut self, kind: &'static str) -> u32 {
        *self.counts_by_kind.entry(kind).and_modify(|pseudonym_count| *pseudonym_count += 1).or_insert(1)
    }

    /// Assigns pseudonyms to the words of `name`. The first word's pseudonym includes `kind`, as in `node-x1`.
    pub fn register_pseudonym(&mut self, kind: &'static str, name: &str) {
        for (index, word) in self.word_regex.clone().find_iter(name).enumerate() {
            self.anonymize_word(if index == 0 { kind } else { "w" }, word.as_str());
        }
    }

    fn anonymize_word(&mut self, kind: &'static str, word: &str) -> String {
        if self.allowed_words.contains(word) || is_number(word) {
            return word.into();
        }
        let (prefix, lowercase_word) = (
            self.allowed_prefixes.iter().find(|prefix| word.starts_with(*prefix)).cloned().unwrap_or_default(),
            word.to_lowercase(),
        );
        if !self.pseudonyms_by_name.contains_key(&lowercase_word) {
            // The `x` distinguishes a pseudonym from a real name such as `node-1`.
            let pseudonym = format!("{prefix}{kind}-x{}", self.allocate_number(kind));
            self.pseudonyms_by_name.insert(lowercase_word.clone(), pseudonym);
        }
        self.pseudonyms_by_name[&lowercase_word].clone()
    }

    /// Maps an IPv4 loopback address to another loopback address, because discovery treats loopback specially.
    fn anonymize_address(&mut self, ip: IpAddr) -> String {
        if ip.is_unspecified() || [IpAddr::V4(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].contains(&ip) {
            return ip.to_string();
        }
        if !self.pseudonyms_by_name.contains_key(&ip.to_string()) {
            let address_number = self.allocate_number("address");
            let pseudonym = match ip {
                IpAddr::V4(ip) => {
                    Ipv4Addr::from_bits(if ip.is_loopback() { 0x7fc6_0000 } else { 0xc612_0000 } + address_number)
                        .to_string()
                }
                IpAddr::V6(_) => Ipv6Addr::from_bits((0x2001_0db8 << 96) + u128::from(address_number)).to_string(),
            };
            self.pseudonyms_by_name.insert(ip.to_string(), pseudonym);
        }
        self.pseudonyms_by_name[&ip.to_string()].clone()
    }

    pub fn anonymize_text(&mut self, text: &str) -> String {
        let (token_regex, word_regex) = (self.token_regex.clone(), self.word_regex.clone());
        let replace_token = |token: &Captures| match token[0].parse() {
            _ if token.get(1).is_some() => token[0].to_owned(),
            Ok(ip) => self.anonymize_address(ip),
            Err(_) => word_regex.replace_all(&token[0], |word: &Captures| self.anonymize_word("w", &word[0])).into(),
        };
        token_regex.replace_all(text, replace_token).into()
    }

    pub fn anonymize_json(&mut self, value: Value) -> Value {
        match value {
            Value::String(text) => self.anonymize_text(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.anonymize_json(item)).collect(),
            Value::Object(json_object) => json_object
                .into_iter()
                .map(|(key, value)| (self.anonymize_text(&key), self.anonymize_json(value)))
                .collect(),
            other_value => other_value,
        }
    }

    pub fn anonymize_response(&mut self, body: &str) -> String {
        match serde_json::from_str(body) {
            Ok(json) => self.anonymize_json(json).to_string(),
            Err(_) => self.anonymize_text(body),
        }
    }

    /// Anonymizes `text` that consists of `template_words` and known names. Returns `None` if it has any other word.
    pub fn anonymize_generated_text(&mut self, text: &str, template_words: &HashSet<String>) -> Option<String> {
        let (token_regex, mut has_only_known_words) = (self.token_regex.clone(), true);
        let replace_token = |token: &Captures| {
            let (token, lowercase_word) = (&token[0], token[0].to_lowercase());
            let is_literal = !self.pseudonyms_by_name.contains_key(&lowercase_word)
                && template_words.contains(&lowercase_word)
                || token.len() == 1;
            has_only_known_words &= is_literal
                || self.pseudonyms_by_name.contains_key(&lowercase_word)
                || self.allowed_words.contains(token)
                || !token.contains(char::is_alphabetic);
            if is_literal || !has_only_known_words { token.into() } else { self.anonymize_text(token) }
        };
        let anonymized_text = token_regex.replace_all(text, replace_token).into();
        has_only_known_words.then_some(anonymized_text)
    }

    pub fn extract_words(&self, text: &str) -> HashSet<String> {
        self.word_regex.find_iter(text).map(|word| word.as_str().to_lowercase()).collect()
    }

    /// Returns the map from pseudonym to real name.
    pub fn into_reverse_map(self) -> BTreeMap<String, String> {
        self.pseudonyms_by_name.into_iter().map(|(real_name, pseudonym)| (pseudonym, real_name)).sorted().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replaces_ip_addresses_inside_names_and_preserves_versions() {
        let text =
            PseudonymTable::new("").unwrap().anonymize_text("es-10.77.88.99 node_10.77.88.98 10.77.88.97 2.19.1");
        assert!(!text.contains("77") && text.ends_with(" 2.19.1"), "{text}");
    }
}
