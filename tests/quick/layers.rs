//! Enforces the dependency rules between the top-level modules, and the purity of `model` and `engine`.

use regex::Regex;
use std::{fs, path::Path, sync::LazyLock};
use syn::{
    Item, UseTree,
    visit::{self, Visit},
};

const SOURCE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

/// Each top-level module, with the modules that it may import.
const ALLOWED_IMPORTS: [(&str, &[&str]); 10] = [
    ("util", &[]),
    ("model", &["util"]),
    ("engine", &["util", "model"]),
    ("transport", &["util", "model"]),
    ("salvage", &["util", "model", "transport"]),
    ("bundle", &["util", "model"]),
    ("simulator", &["util", "model", "engine", "transport", "salvage"]),
    ("systems", &["util", "model", "engine", "transport", "salvage", "simulator"]),
    ("app", &["util", "model", "engine", "transport", "salvage", "bundle", "simulator", "systems"]),
    ("ui", &["util", "model", "engine", "transport", "salvage", "bundle", "simulator", "systems", "app"]),
];
const SYSTEMS: [&str; 4] = ["elasticsearch", "etcd", "mongodb", "zookeeper"];
const PURE_MODULES: [&str; 2] = ["model", "engine"];

/// Matches a resolved path that does I/O or reads a clock.
static IMPURE_PATH: LazyLock<Regex> = LazyLock::new(|| {
    let prefixes = "tokio|std::fs|std::process|crate::util::private";
    Regex::new(&format!(r"^({prefixes})\b|\b(Instant|SystemTime|read_user_file)\b|::now$")).unwrap()
});
/// Matches a path in the text of a macro's or an attribute's tokens.
static TOKEN_PATH: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w+(\s*::\s*\w+)+").unwrap());

struct ImportChecker {
    /// The path of the module being visited, without `crate`.
    module_path: Vec<String>,
    is_in_unit_tests: bool,
    violations: Vec<String>,
}

impl ImportChecker {
    /// Replaces a leading `self` or `super` with the absolute path.
    fn resolve_path<'a>(&'a self, segments: &'a [String]) -> Vec<&'a str> {
        let mut resolved_segments = Vec::new();
        if ["self", "super"].contains(&segments[0].as_str()) {
            resolved_segments.push("crate");
            resolved_segments.extend(self.module_path.iter().map(String::as_str));
        }
        for segment in segments.iter().filter(|segment| *segment != "self") {
            if segment == "super" {
                resolved_segments.pop();
            } else {
                resolved_segments.push(segment);
            }
        }
        resolved_segments
    }

    fn check_path(&mut self, segments: &[String]) {
        let (module, resolved_segments) = (self.module_path[0].as_str(), self.resolve_path(segments));
        let is_allowed = match resolved_segments[..] {
            ["crate", "systems", system, ..] if module == "systems" && SYSTEMS.contains(&system) => {
                self.module_path.get(1).is_none_or(|importing_system| importing_system == system)
            }
            ["crate", imported_module, ..] if imported_module != module => ALLOWED_IMPORTS
                .iter()
                .any(|(name, allowed_modules)| *name == module && allowed_modules.contains(&imported_module)),
            ["clap", ..] => module == "ui",
            _ => true,
        };
        let path = resolved_segments.join("::");
        let should_be_pure = PURE_MODULES.contains(&module) && !self.is_in_unit_tests;
        if !is_allowed || should_be_pure && IMPURE_PATH.is_match(&path) {
            self.violations.push(path);
        }
    }

    fn check_use_tree(&mut self, tree: &UseTree, prefix: &[String]) {
        let extend_prefix = |segment: String| [prefix, &[segment]].concat();
        match tree {
            UseTree::Path(path) => self.check_use_tree(&path.tree, &extend_prefix(path.ident.to_string())),
            UseTree::Name(name) => self.check_path(&extend_prefix(name.ident.to_string())),
            UseTree::Rename(rename) => self.check_path(&extend_prefix(rename.ident.to_string())),
            UseTree::Glob(_) => self.check_path(&extend_prefix("*".into())),
            UseTree::Group(group) => group.items.iter().for_each(|item| self.check_use_tree(item, prefix)),
        }
    }

    fn check_tokens(&mut self, tokens: &str) {
        for path in TOKEN_PATH.find_iter(tokens) {
            self.check_path(&path.as_str().split("::").map(|segment| segment.trim().into()).collect::<Vec<_>>());
        }
    }
}

impl Visit<'_> for ImportChecker {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        let is_parent_in_unit_tests = self.is_in_unit_tests;
        self.is_in_unit_tests |= item.ident == "tests";
        self.module_path.push(item.ident.to_string());
        visit::visit_item_mod(self, item);
        self.module_path.pop();
        self.is_in_unit_tests = is_parent_in_unit_tests;
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.check_use_tree(&item.tree, &[]);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.check_path(&path.segments.iter().map(|segment| segment.ident.to_string()).collect::<Vec<_>>());
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, invocation: &syn::Macro) {
        self.visit_path(&invocation.path);
        self.check_tokens(&invocation.tokens.to_string());
    }

    fn visit_meta_list(&mut self, attribute: &syn::MetaList) {
        self.visit_path(&attribute.path);
        self.check_tokens(&attribute.tokens.to_string());
    }
}

/// Returns the forbidden paths in `source`. `file` is relative to `src/`.
fn list_violations(relative_path: &str, source: &str) -> Vec<String> {
    let module_path =
        relative_path.trim_end_matches(".rs").trim_end_matches("/mod").split('/').map(Into::into).collect();
    let mut checker = ImportChecker { module_path, is_in_unit_tests: false, violations: Vec::new() };
    checker
        .visit_file(&syn::parse_file(source).unwrap_or_else(|error| panic!("cannot parse {relative_path}: {error}")));
    checker.violations
}

#[test]
fn declares_only_layer_modules_in_crate_root() {
    let source = fs::read_to_string(Path::new(SOURCE_DIRECTORY).join("lib.rs")).unwrap();
    let get_module_name = |item| match item {
        Item::Mod(module) => module.ident.to_string(),
        _ => panic!("src/lib.rs has an item that is not a module declaration"),
    };
    let mut declared_modules: Vec<_> =
        syn::parse_file(&source).unwrap().items.into_iter().map(get_module_name).collect();
    let mut expected_modules = ALLOWED_IMPORTS.map(|(name, _)| name);
    declared_modules.sort();
    expected_modules.sort();
    assert_eq!(declared_modules, expected_modules);
}

#[test]
fn uses_only_allowed_paths_in_every_module() {
    let mut violations = Vec::new();
    for entry in walkdir::WalkDir::new(SOURCE_DIRECTORY).min_depth(2).sort_by_file_name() {
        let path = entry.unwrap().into_path();
        let relative_path = path.strip_prefix(SOURCE_DIRECTORY).unwrap().to_str().unwrap();
        if relative_path.ends_with(".rs") {
            let forbidden_paths = list_violations(relative_path, &fs::read_to_string(&path).unwrap());
            violations.extend(
                forbidden_paths
                    .iter()
                    .map(|forbidden_path| format!("src/{relative_path} must not use {forbidden_path}")),
            );
        }
    }
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}

#[test]
fn reports_each_kind_of_import_violation() {
    let cases: [(&str, &str, &[&str]); 10] = [
        ("engine/a.rs", "use crate::{model::A, transport::{self}};", &["crate::transport"]),
        ("engine/a/mod.rs", "type A = Vec<super::super::app::B>;", &["crate::app::B"]),
        ("engine/a.rs", "mod b { use super::super::C; }", &[]),
        ("bundle/a.rs", "fn a() { vec![crate::salvage::B]; }", &["crate::salvage::B"]),
        ("systems/etcd/a.rs", "use super::super::{mongodb, reply};", &["crate::systems::mongodb"]),
        ("model/a.rs", "use std::{fmt, fs as files};", &["std::fs"]),
        ("engine/a.rs", "#[tokio::main] fn a() { Utc::now(); }", &["tokio::main", "Utc::now"]),
        ("engine/a.rs", "mod tests { use {crate::ui, std::process}; }", &["crate::ui"]),
        ("transport/a.rs", "use tokio::time::Instant;", &[]),
        ("transport/a.rs", "use clap::Args;", &["clap::Args"]),
    ];
    for (relative_path, source, expected) in cases {
        assert_eq!(list_violations(relative_path, source), expected, "{relative_path}: {source}");
    }
}
