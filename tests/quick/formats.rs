//! Pins every serialized name: stored files, `--json` output, template variables and the files that users write.
//!
//! The names are read from the `serde` derives in the source, so every variant and optional field is covered.
//! Type names are left out, and a Rust rename changes no snapshot as long as it keeps the serialized name.

use crate::support::run_quorate;
use heck::{ToKebabCase, ToLowerCamelCase, ToShoutySnakeCase, ToSnakeCase, ToUpperCamelCase};
use itertools::Itertools;
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};
use syn::{
    Attribute, Expr, ExprLit, Fields, Ident, Lit, Meta, Token, ext::IdentExt, punctuated::Punctuated, visit::Visit,
};

/// The `serde` options that affect a format. The values of the other options are Rust paths.
const FORMAT_OPTIONS: [&str; 9] = [
    "tag",
    "content",
    "alias",
    "untagged",
    "transparent",
    "deny_unknown_fields",
    "other",
    "skip_serializing",
    "skip_deserializing",
];

/// Returns the arguments of every attribute called `name`, each with its string value or an empty string.
fn parse_options(attributes: &[Attribute], name: &str) -> BTreeMap<String, String> {
    let parse_option = |option: Meta| {
        let key = option.path().segments.last().unwrap().ident.to_string();
        match &option {
            Meta::NameValue(name_value) if let Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) = &name_value.value => {
                (key, text.value())
            }
            _ => (key, String::new()),
        }
    };
    let attributes = attributes.iter().filter(|attribute| attribute.path().is_ident(name));
    attributes
        .flat_map(|attribute| attribute.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated).unwrap())
        .map(parse_option)
        .collect()
}

fn format_options(options: &BTreeMap<String, String>) -> String {
    let options = options.iter().filter(|(key, _)| FORMAT_OPTIONS.contains(&key.as_str()));
    options.map(|(key, value)| format!("<{}>", format!("{key} {value}").trim_end())).collect()
}

/// Returns the serialized name, with a `?` suffix if the member is optional, or `None` if it is skipped.
fn format_member(ident: &Ident, attributes: &[Attribute], case_rule: Option<&String>) -> Option<String> {
    let (options, rust_name) = (parse_options(attributes, "serde"), ident.unraw().to_string());
    let name = match (options.get("rename"), case_rule.map(String::as_str)) {
        _ if options.contains_key("skip") => return None,
        _ if options.contains_key("flatten") => return Some("..".into()),
        (Some(name), _) => name.clone(),
        (None, None) => rust_name,
        (None, Some("lowercase")) => rust_name.to_lowercase(),
        (None, Some("UPPERCASE")) => rust_name.to_uppercase(),
        (None, Some("kebab-case")) => rust_name.to_kebab_case(),
        (None, Some("snake_case")) => rust_name.to_snake_case(),
        (None, Some("camelCase")) => rust_name.to_lower_camel_case(),
        (None, Some("PascalCase")) => rust_name.to_upper_camel_case(),
        (None, Some("SCREAMING_SNAKE_CASE")) => rust_name.to_shouty_snake_case(),
        (None, Some(rule)) => panic!("unknown rename_all rule {rule:?}"),
    };
    let is_optional = ["default", "skip_serializing_if"].iter().any(|key| options.contains_key(*key));
    Some(format!("{name}{}{}", if is_optional { "?" } else { "" }, format_options(&options)))
}

fn format_fields(fields: &Fields, case_rule: Option<&String>) -> String {
    let mut names = fields.iter().filter_map(|field| format_member(field.ident.as_ref()?, &field.attrs, case_rule));
    match fields {
        Fields::Named(_) => format!("{{{}}}", names.join(" ")),
        Fields::Unnamed(_) => format!("({})", fields.len()),
        Fields::Unit => String::new(),
    }
}

fn is_serialized(attributes: &[Attribute]) -> bool {
    parse_options(attributes, "derive").keys().any(|name| ["Serialize", "Deserialize"].contains(&name.as_str()))
}

/// One line for each serialized type.
#[derive(Default)]
struct SchemaCollector(BTreeSet<String>);

impl Visit<'_> for SchemaCollector {
    fn visit_item_struct(&mut self, item: &syn::ItemStruct) {
        if is_serialized(&item.attrs) {
            let options = parse_options(&item.attrs, "serde");
            self.0.insert(format_fields(&item.fields, options.get("rename_all")) + &format_options(&options));
        }
    }

    fn visit_item_enum(&mut self, item: &syn::ItemEnum) {
        let options = parse_options(&item.attrs, "serde");
        let format_variant = |variant: &syn::Variant| {
            let name = format_member(&variant.ident, &variant.attrs, options.get("rename_all"))?;
            let variant_options = parse_options(&variant.attrs, "serde");
            let case_rule = variant_options.get("rename_all").or(options.get("rename_all_fields"));
            let is_untagged = options.contains_key("untagged") || variant_options.contains_key("untagged");
            Some(format!("{}{}", if is_untagged { "_" } else { &name }, format_fields(&variant.fields, case_rule)))
        };
        if is_serialized(&item.attrs) {
            self.0.insert(item.variants.iter().filter_map(format_variant).join(" | ") + &format_options(&options));
        }
    }
}

#[test]
fn keeps_every_serialized_name() {
    let mut collector = SchemaCollector::default();
    for entry in walkdir::WalkDir::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src")) {
        let path = entry.unwrap().into_path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            collector.visit_file(&syn::parse_file(&fs::read_to_string(path).unwrap()).unwrap());
        }
    }
    insta::assert_snapshot!(collector.0.iter().join("\n"));
}

#[test]
fn keeps_every_command_and_flag() {
    let script = run_quorate(&["completions", "fish"]).stdout;
    let pattern = regex::Regex::new(r#"using_subcommand ([\w-]+)[^"]*" (?:-s \w )?-l ([\w-]+)"#).unwrap();
    let flags = pattern.captures_iter(&script).map(|flag| (flag[1].to_owned(), format!("--{}", &flag[2])));
    let commands = flags.into_group_map().into_iter().sorted();
    let mut lines = commands.map(|(command, flags)| format!("{command}: {}", flags.iter().sorted().dedup().join(" ")));
    insta::assert_snapshot!(lines.join("\n"));
}
