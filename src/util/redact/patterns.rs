//! Patterns for a secret that is on the same line as its label.

use super::MASK;
use regex::bytes::{Regex, RegexBuilder, RegexSet, RegexSetBuilder};
use std::{
    borrow::Cow,
    sync::{LazyLock, OnceLock},
};

/// The syntax of the input. Masking keeps valid JSON valid.
#[derive(Clone, Copy)]
pub enum InputSyntax {
    Text,
    /// An unescaped double quote ends the enclosing string, so it never delimits a value inside one.
    Json,
}

/// Expansions that are the same in each `InputSyntax`. An expansion may use the placeholders after it.
const FRAGMENTS: [(&str, &str); 8] = [
    ("{key}", "[a-z0-9_.-]*{name}"),
    // The end of a setting's name.
    (
        "{name}",
        "(?:(?:passw(?:or)?d|passphrase|secret|token|credential|authorization|cookie)[a-z0-9_.-]*|key|pass|pwd|superdigest)",
    ),
    // The `key` suffix alone is excluded: `--key` takes a path.
    (
        "{password_option}",
        r#"(?:--|(?:^|[\s"'])-)[a-z0-9_.-]*(?:passw(?:or)?d|passphrase|pass|pwd|secret|token|(?:api|secret|access)[_-]?key)"#,
    ),
    ("{user_option}", r#"(?:--(?:proxy-)?user|--auth|(?:^|[\s"'])-[a-z0-9#]{0,10}u)"#),
    // Programs whose `-p` takes a password. `mongo` is also a common host or container name, and has its own rule.
    (
        "{client}",
        r"\b(?:mongo(?:sh|dump|restore|export|import|stat|top|files)|mysql(?:dump|admin)?|elasticsearch-users)",
    ),
    // Operand counts are bounded, so that a match ends before the next command in a sentence.
    ("{options}", r"(?:[ \t]+-{word}(?:[ \t]+{word}){0,2}?)*?"),
    ("{user}", r#"[^\s:"'\\+][^\s:"'\\]*"#),
    ("{json_char}", r#"(?:[^"\\\n]|\\.)"#),
];

/// Substitutes the placeholders in `template`.
pub fn expand_template(template: &str, syntax: InputSyntax) -> String {
    let (quote, bare_char, single_quoted_char, word) = match syntax {
        InputSyntax::Text => (
            r#"(?:\\*["'])"#,
            r#"(?:[^\s"\\]|\\+[^\s"\\])"#,
            r"[^'\n]",
            r#"(?:[^\s"'|;&]|&[a-z]|'[^'\n]*'|"[^"\n]*")+"#,
        ),
        InputSyntax::Json => {
            (r#"(?:'|\\")"#, r#"[^\s"\\]"#, r#"[^'"\\\n]"#, r#"(?:[^\s"'|;&\\]|&[a-z]|'[^'"\\\n]*')+"#)
        }
    };
    // Matches a string in single, escaped double or double quotes, and captures its content after `prefix`.
    let format_quoted_pattern = |prefix: &str| {
        let double_quoted_pattern = match syntax {
            InputSyntax::Text => format!(r#"|"{prefix}((?:[^"\\\n]|\\.)+)"#),
            InputSyntax::Json => String::new(),
        };
        format!(
            r#"(?:'{prefix}({single_quoted_char}+)'|\\(?:\\\\)*"{prefix}((?:[^"\\\n]|\\+[^"\\\n])+){double_quoted_pattern})"#
        )
    };
    let syntax_fragments = [
        ("{credentials}", format!("(?:{}|{{user}}:(?:{{quoted}}|({{bare_char}}+)))", format_quoted_pattern("{user}:"))),
        ("{operand}", r#"(?:{quoted}|([^\s"\\-]{bare_char}*))"#.into()),
        ("{quoted}", format_quoted_pattern("")),
        ("{quote}", quote.into()),
        ("{bare_char}", bare_char.into()),
    ];
    let fragments = syntax_fragments.iter().map(|(placeholder, expansion)| (*placeholder, expansion.as_str()));
    fragments
        .chain(FRAGMENTS)
        .chain([("{word}", word)])
        .fold(template.into(), |pattern, (placeholder, expansion)| pattern.replace(placeholder, expansion))
}

/// Every capture group of a template is masked. `trigger` is a cheap necessary condition for a match: compiling all
/// templates takes longer than a diagnosis, and most input contains no secret.
struct RedactionRule {
    trigger: &'static str,
    templates: &'static [&'static str],
}

const RULES: [RedactionRule; 12] = [
    RedactionRule {
        trigger: r#"{name}["'\\\s]*[:=]"#,
        templates: &[
            // "s3.secret_key": "value"
            r#""{key}"\s*:\s*"({json_char}+)"#,
            // "password": ["value", "value"]
            r#""{key}"\s*:\s*\[\s*"({json_char}*(?:"\s*,\s*"{json_char}*)*)"#,
            // "-DkeyStorePassword=value", where the value extends to the end of the JSON string
            r#""-[a-z0-9_.:-]*{name}=({json_char}+)"#,
            // Authorization: Basic value
            r#"authorization *[:=] *[a-z]+ +([^\s"'\\]+)"#,
            // Cookie: a=value; b=value
            r#"cookie: *([^\n"'\\]+)"#,
            // pwd:"value", 'password': 'value', \"password\":\"value\"
            r"{name}{quote}?[ \t]*(?:=>|[:=])[ \t]*{quoted}",
            // PASSWORD=value, password: value
            r"{name}(?:[ \t]*=[ \t]*|:[ \t]+)({bare_char}+)",
            // password:value, but not a host of that name and its port
            r#"(?:passw(?:or)?d|pwd):([^\s"\\0-9]{bare_char}*)"#,
        ],
    },
    RedactionRule {
        trigger: r#"{name}["'\\\s,]+value"#,
        templates: &[
            // {"name": "ES_PASSWORD", "value": "value"}
            r#""name"\s*:\s*"{key}"\s*,\s*"value"\s*:\s*"({json_char}+)"#,
            // {name: ES_PASSWORD, value: value}, <property name="password" value="value"/>
            r"name{quote}? *[:=] *{quote}?{key}{quote}?[ ,]+{quote}?value{quote}? *[:=] *(?:{quoted}|({bare_char}+))",
        ],
    },
    RedactionRule { trigger: "{name}>", templates: &[r#"<{key}>([^<"\\\n]+)"#] },
    // A private key inside a JSON string
    RedactionRule {
        trigger: "private key",
        templates: &["-----BEGIN [a-z ]*PRIVATE KEY(?: BLOCK)?-----({json_char}+)"],
    },
    RedactionRule {
        trigger: r#"{password_option}[\s"'\\]"#,
        templates: &[
            r"{password_option}[ \t]+{operand}",
            // ["--password", "value"], ['--password', 'value']
            r#"{password_option}"\s*,\s*"([^"\\-]{json_char}*)"#,
            r"{password_option}{quote} *, *{quoted}",
        ],
    },
    RedactionRule {
        trigger: r#"(?:{user_option}|curl.* -[a-z]*u)[\s="'\\,]*[^\s:]+:"#,
        templates: &[
            r"(?:\s-u|--(?:proxy-)?user|--auth)[ \t=]*{credentials}",
            r"\bcurl(?:[ \t]+{word})*?[ \t]+-[a-z0-9#]{0,10}?u[ \t]*{credentials}",
            // A group of short options on a continuation line, but not `rsync -au host:/path`
            r#"(?:^|\s)-[a-z0-9#]{0,10}u[ \t]+{quote}?{user}:([^\s"'\\/~]{bare_char}*)"#,
            r#"{user_option}"\s*,\s*"{user}:({json_char}+)"#,
            r"{user_option}{quote} *, *{credentials}",
        ],
    },
    RedactionRule {
        trigger: r#"(?:mongo|mysql|elasticsearch-users|sshpass)(?s:.)*[\s"']-p"#,
        templates: &[
            r"{client}(?:[ \t]+{word})??{options}[ \t]+(?-i:-p)[ \t=]*{operand}",
            r#"{client}["'](?:\s*,\s*["'][^"'\n]*["'])*?\s*,\s*["'](?-i:-p)(?:"\s*,\s*"({json_char}+)|' *, *{quoted})"#,
            r"\bmongo(?:[ \t]+{word})??{options}[ \t]+(?:-u|--username)[ \t=]*{word}{options}[ \t]+-p[ \t=]*{operand}",
            r"\bmongo(?:[ \t]+{word})??{options}[ \t]+-p[ \t=]*{operand}{quote}?{options}[ \t]+(?:-u|--username)",
            r"\bsshpass[ \t]+(?-i:-p)[ \t]*{operand}",
        ],
    },
    // scheme://user:value@host, up to the last @; a port and a path are not a password
    RedactionRule { trigger: r"://\S*@", templates: &[r#"://[^\s/:@"\\]*:([^\s"\\0-9][^\s"\\]*|[^\s/"\\]+)@"#] },
    // JAAS: user_kafka-broker="value"
    RedactionRule { trigger: r#"user_\S+ *[=:]"#, templates: &[r#"\buser_[^\s=:"'\\]+(?: *= *|: +){quoted}"#] },
    RedactionRule {
        trigger: r"add_?auth|user add |auth:\S|(?:auth|password)[ =]*\(",
        templates: &[
            // addauth digest user:value, addAuthInfo("digest", "user:value"), etcdctl user add user:value
            r"(?:add_?auth(?:info)?[ \t(]+{quote}?[a-z]+{quote}?[ \t,]+|\buser add +){credentials}",
            // setAcl /path auth:user:value:cdrwa
            r"\bauth:{user}:({bare_char}+):[cdrwa]+\b",
            // db.auth("user", "value"), db.changeUserPassword(...), basic_auth=("user", "value")
            r#"(?:auth|password)[ =]*\( *{quote}?[^,()"'\\\n]*{quote}? *, *{quoted}"#,
        ],
    },
    RedactionRule {
        trigger: r"(?:password|token) .*[:=]|env +{key} ",
        templates: &[
            // The generated password for the elastic built-in superuser is : value
            r#"(?:password|token)(?: (?:for|of) [^:"\\\n]{1,100})? is *: *{operand}"#,
            // The output of elasticsearch-setup-passwords
            r"\b(?-i:PASSWORD) [a-z0-9_-]+ = ({bare_char}+)",
            // A Dockerfile's ENV NAME value
            r"\b(?-i:ENV) +{key} +{operand}",
        ],
    },
    // Base64 of a JSON object, such as a JWT or an enrollment token, and a bearer token without its header name
    RedactionRule {
        trigger: "(?-i:eyJ)|bearer ",
        templates: &[r"\b((?-i:eyJ)[a-z0-9_+/=.-]{40,})", r"\bbearer +([a-z0-9_+/=.~-]{16,})"],
    },
];

/// The patterns match bytes: ASCII classes compile and search faster, and every delimiter is ASCII.
#[allow(clippy::expect_used, reason = "the templates are constants, and tested")]
pub fn compile_template(template: &str, syntax: InputSyntax) -> Regex {
    let pattern = expand_template(template, syntax);
    RegexBuilder::new(&pattern).case_insensitive(true).unicode(false).build().expect("a valid pattern")
}

#[allow(clippy::expect_used, reason = "the templates are constants, and tested")]
static TRIGGERS: LazyLock<RegexSet> = LazyLock::new(|| {
    let patterns = RULES.iter().map(|rule| expand_template(rule.trigger, InputSyntax::Text));
    RegexSetBuilder::new(patterns).case_insensitive(true).unicode(false).build().expect("valid patterns")
});

/// Indexed by rule, then by `InputSyntax`.
static COMPILED_RULES: [[OnceLock<Vec<Regex>>; 2]; RULES.len()] =
    [const { [const { OnceLock::new() }; 2] }; RULES.len()];

/// A necessary condition for any single-line match, and for the first line of a multi-line form.
pub fn has_secret_keyword(text: &str) -> bool {
    static KEYWORDS: LazyLock<Regex> = LazyLock::new(|| {
        compile_template(
            r#"pass|pwd|secret|token|credential|auth|cookie|key|digest|user|bearer|(?-i:eyJ)|@|mongo|mysql|curl|(?:^|[\s"'])-(?:u|[a-z0-9#]+u\b)"#,
            InputSyntax::Text,
        )
    });
    KEYWORDS.is_match(text.as_bytes())
}

pub fn has_trigger(text: &str) -> bool {
    TRIGGERS.is_match(text.as_bytes())
}

pub fn apply_rules(text: &str, syntax: InputSyntax) -> Cow<'_, str> {
    let mut output = Cow::from(text);
    for index in TRIGGERS.matches(text.as_bytes()) {
        let compile_rule =
            || RULES[index].templates.iter().map(|template| compile_template(template, syntax)).collect();
        for regex in COMPILED_RULES[index][syntax as usize].get_or_init(compile_rule) {
            if let Some(masked_text) = mask_captures(regex, &output) {
                output = masked_text.into();
            }
        }
    }
    output
}

/// Whether `value` is only the start of an object, a list or a template expression, as in `dup key: { email: 1 }`.
/// Masking it would hide nothing. A secret inside the structure has its own label.
fn is_structure_start(value: &[u8]) -> bool {
    static STRUCTURE_START: LazyLock<Regex> =
        LazyLock::new(|| compile_template(r"^[\[{]+(?:[a-z_][a-z0-9_.]*:|[\]}]+,?)?$", InputSyntax::Text));
    matches!(value, [b'{' | b'[', ..]) && STRUCTURE_START.is_match(value)
}

/// Replaces each capture group of each match with `MASK`. Returns `None` if `regex` does not match.
pub fn mask_captures(regex: &Regex, text: &str) -> Option<String> {
    let input = text.as_bytes();
    if !regex.is_match(input) {
        return None;
    }
    let (mut output, mut offset) = (Vec::with_capacity(input.len()), 0);
    for captures in regex.captures_iter(input) {
        for group in captures.iter().skip(1).flatten().filter(|group| !is_structure_start(group.as_bytes())) {
            output.extend_from_slice(input.get(offset..group.start()).unwrap_or_default());
            output.extend_from_slice(MASK.as_bytes());
            offset = group.end();
        }
    }
    output.extend_from_slice(&input[offset..]);
    Some(String::from_utf8_lossy(&output).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compiles_every_template_with_a_capture_in_each_syntax() {
        for template in RULES.iter().flat_map(|rule| rule.templates) {
            for syntax in [InputSyntax::Text, InputSyntax::Json] {
                assert!(compile_template(template, syntax).captures_len() > 1, "{template}");
            }
        }
    }
}
