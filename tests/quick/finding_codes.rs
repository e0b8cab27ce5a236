//! Generates the tables in `docs/findings.md` from the finding codes in `src/`.
//!
//! The codes and their systems come from the source. The meanings are written in the page, and are preserved.
//! `UPDATE_DOCS=1` rewrites the page.

use regex::Regex;
use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    sync::LazyLock,
};

const SOURCE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/");
const PAGE_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/findings.md");
const SECTIONS: [&str; 2] = ["Diagnosis", "Preflight"];
const SYSTEM_LABELS: [(&str, &str); 4] =
    [("elasticsearch", "Elasticsearch"), ("etcd", "etcd"), ("mongodb", "MongoDB"), ("zookeeper", "ZooKeeper")];
/// The files in which `add_finding` or `add_node_finding` passes its `code` parameter to a constructor.
const FORWARDING_FILES: [&str; 2] = ["engine/preflight/mod.rs", "systems/elasticsearch/findings.rs"];

/// Matches a call that creates or adds a finding. `literal` is its code, and `parameter` is a forwarded code. `value`
/// starts the arguments of a helper that receives a finding, whose constructor is matched separately.
static FINDING_CALL: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?x)
        (?<definition>fn\ )? \b (?: Finding::(?:new|from)\w* | add_(?:node_)?finding ) \( \s*
        (?: (?:[\w:]+,\s*)? (?: "(?<literal>[a-z0-9-]*)" | (?<parameter>code) ),
          | (?<value>finding\b|&)
        )?"#;
    Regex::new(pattern).unwrap()
});

/// The systems that report each code, by section and code.
type CodeTable = BTreeMap<(&'static str, String), BTreeSet<&'static str>>;

/// Returns the codes in `source`, or an error for a call whose code cannot be read. `file` is relative to `src/`.
fn list_codes(relative_path: &str, source: &str) -> Result<Vec<String>, String> {
    let mut codes = Vec::new();
    for call_match in FINDING_CALL.captures_iter(source).filter(|call_match| call_match.name("definition").is_none()) {
        let (prefix, suffix) = source.split_at(call_match.get_match().end());
        let is_existing_finding = call_match.name("value").is_some() || suffix.starts_with("Finding::");
        let is_code_forwarded = call_match.name("parameter").is_some() && FORWARDING_FILES.contains(&relative_path);
        if let Some(literal) = call_match.name("literal") {
            codes.extend((!literal.is_empty()).then(|| literal.as_str().to_owned()));
        } else if !is_existing_finding && !is_code_forwarded {
            return Err(format!(
                "src/{relative_path}:{}: expected a string literal as the code",
                prefix.lines().count()
            ));
        }
    }
    Ok(codes)
}

fn collect_code_table() -> CodeTable {
    let mut code_table = CodeTable::new();
    for entry in walkdir::WalkDir::new(SOURCE_DIRECTORY) {
        let path = entry.unwrap().into_path();
        let relative_path = path.strip_prefix(SOURCE_DIRECTORY).unwrap().to_str().unwrap();
        if !relative_path.ends_with(".rs") {
            continue;
        }
        let is_preflight = relative_path.starts_with("engine/preflight/") || relative_path.ends_with("audit.rs");
        let section = SECTIONS[usize::from(is_preflight)];
        let system_label =
            relative_path.strip_prefix("systems/").filter(|path| path.contains('/')).map_or("All", |system_path| {
                let system = SYSTEM_LABELS.iter().find(|(directory, _)| system_path.starts_with(directory));
                system.map_or("UNKNOWN: extend SYSTEM_LABELS", |(_, label)| label)
            });
        for code in list_codes(relative_path, &fs::read_to_string(&path).unwrap()).unwrap() {
            code_table.entry((section, code)).or_default().insert(system_label);
        }
    }
    code_table
}

fn find_description<'a>(page: &'a str, section: &str, code: &str) -> Option<&'a str> {
    let section_text = page.split("\n## ").find(|text| text.starts_with(section))?;
    let cells = section_text.lines().find_map(|line| line.strip_prefix(&format!("| `{code}` |")))?;
    Some(cells.split_once('|')?.1.trim_end_matches('|').trim())
}

/// Returns `page` with everything from its first second-level heading regenerated from `table`.
fn format_page(page: &str, code_table: &CodeTable) -> String {
    let mut output = page.split("\n## ").next().unwrap().to_owned();
    for section in SECTIONS {
        output += &format!("\n## {section}\n\n| Code | Systems | Meaning |\n|---|---|---|\n");
        for ((_, code), systems) in code_table.iter().filter(|((code_section, _), _)| *code_section == section) {
            let systems = if systems.contains("All") { vec!["All"] } else { systems.iter().copied().collect() };
            let description = find_description(page, section, code).unwrap_or_default();
            output += &format!("| `{code}` | {} | {description} |\n", systems.join(", "));
        }
    }
    output
}

#[test]
fn documents_every_finding_code() {
    let (actual_page, code_table) = (fs::read_to_string(PAGE_PATH).unwrap(), collect_code_table());
    let expected_page = format_page(&actual_page, &code_table);
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PAGE_PATH, &expected_page).unwrap();
    } else {
        assert!(
            actual_page == expected_page,
            "docs/findings.md is out of date; run `UPDATE_DOCS=1 cargo test --test quick finding_codes`"
        );
    }
    let is_code_undocumented =
        |(section, code): &&(&str, String)| find_description(&expected_page, section, code) == Some("");
    let undocumented_codes: Vec<_> = code_table.keys().filter(is_code_undocumented).collect();
    assert!(undocumented_codes.is_empty(), "docs/findings.md has no meaning for {undocumented_codes:?}");
}

#[test]
fn reads_literal_codes_and_rejects_computed_codes() {
    let source = r#"
        self.add_finding(Finding::from_verdict(Verdict::Unknown, "first", message), nodes);
        audit.add_node_finding(
            Warning,
            "second-code",
            nodes,
        );
        Finding::new_pending_comparison("third", message)"#;
    assert_eq!(list_codes("a.rs", source).unwrap(), ["first", "second-code", "third"]);
    for source in ["Finding::new(severity, code, message)", "audit.add_finding(Warning, CODE, message)"] {
        assert!(list_codes("a.rs", source).is_err(), "{source}");
    }
}
