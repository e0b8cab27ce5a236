//! Parses Markdown into a `Runbook`.

use super::{
    CommandTemplate, Diagnostic, Runbook, RunbookStep, RunbookTask, SubjectGroup, TaskBody, TaskScope, TemplateSource,
    UnfenceTarget,
    code_blocks::{BLOCK_LANGUAGES, parse_task_block, parse_yaml},
    template::TemplateEngine,
};
use crate::{engine::system::SystemAdapter, model::diagnosis::Verdict, util::text::suggest_name};
use pulldown_cmark::{CodeBlockKind, Event, HeadingLevel, Options, Parser, Tag};
use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;
use std::collections::BTreeMap;
use strum::VariantArray;

impl<'de> Deserialize<'de> for TemplateSource {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spanned_text = Spanned::<String>::deserialize(deserializer)?;
        Ok(Self { line_number: spanned_text.referenced.line() as usize, text: spanned_text.value })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FrontMatter {
    name: String,
    system: TemplateSource,
    paths: BTreeMap<Verdict, Vec<TemplateSource>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StepBlock {
    label: String,
    #[serde(rename = "each")]
    subject_group: Option<SubjectGroup>,
    #[serde(rename = "when")]
    condition: Option<TemplateSource>,
}

enum MarkdownBlock<'a> {
    FrontMatter(&'a str),
    Heading(HeadingLevel, &'a str),
    /// A typed code block's language and content.
    Code(String, &'a str),
    Text(&'a str),
}

/// The top-level blocks of `source`, each with its first line number.
fn split_blocks<'a>(source: &'a str, diagnostics: &mut Vec<Diagnostic>) -> Vec<(usize, MarkdownBlock<'a>)> {
    let (mut blocks, mut depth) = (Vec::new(), 0);
    for (event, range) in Parser::new_ext(source, Options::ENABLE_YAML_STYLE_METADATA_BLOCKS).into_offset_iter() {
        let Event::Start(tag) = event else {
            depth -= usize::from(matches!(event, Event::End(_)));
            continue;
        };
        depth += 1;
        let get_line_number = || source[..range.start].matches('\n').count() + 1;
        if depth > 1 {
            if matches!(&tag, Tag::CodeBlock(CodeBlockKind::Fenced(language)) if is_block_language(language)) {
                let hint = "start it at the left margin, after a blank line";
                diagnostics.push(Diagnostic::new(
                    get_line_number(),
                    "this code block is inside a list or a quote",
                    hint,
                ));
            }
            continue;
        }
        let text = &source[range.clone()];
        let content = text
            .trim_end()
            .split_once('\n')
            .and_then(|(_, remainder)| remainder.rsplit_once('\n'))
            .map_or("", |(content, _)| content);
        let block = match tag {
            Tag::MetadataBlock(_) => MarkdownBlock::FrontMatter(content),
            Tag::Heading { level, .. } => {
                MarkdownBlock::Heading(level, text.lines().next().unwrap_or_default().trim_start_matches('#').trim())
            }
            Tag::CodeBlock(CodeBlockKind::Fenced(language)) if is_block_language(&language) => {
                MarkdownBlock::Code(language.trim().to_lowercase(), content)
            }
            _ => MarkdownBlock::Text(text),
        };
        blocks.push((get_line_number(), block));
    }
    blocks
}

/// Matches approximately, so that a misspelled `action` is an error and not plain text without safety rules.
fn is_block_language(language: &str) -> bool {
    let language = language.trim().to_lowercase();
    BLOCK_LANGUAGES.iter().any(|known_language| {
        strsim::damerau_levenshtein(&language, known_language) <= if known_language.len() > 4 { 2 } else { 1 }
    }) && language != "awk"
}

#[derive(Default)]
struct RunbookBuilder {
    front_matter: Option<FrontMatter>,
    title: String,
    steps: Vec<RunbookStep>,
    commands: BTreeMap<String, CommandTemplate>,
}

pub fn parse_runbook(
    source: &str,
    systems: &[&'static SystemAdapter],
    diagnostics: &mut Vec<Diagnostic>,
) -> Option<Runbook> {
    let source = source.trim_end();
    let mut builder = RunbookBuilder::default();
    for (line_number, block) in split_blocks(source, diagnostics) {
        diagnostics.extend(builder.add_block(source, line_number, block).err());
    }
    let RunbookBuilder { front_matter, title, mut steps, commands } = builder;
    let Some(front_matter) = front_matter else {
        let hint = "start the file with `---`, then `name`, `system` and `paths`, then `---`; `quorate runbook show elasticsearch` prints one to copy";
        diagnostics.extend(diagnostics.is_empty().then(|| Diagnostic::new(1, "there is no front matter", hint)));
        return None;
    };
    for step in steps.iter().filter(|step| step.label.is_empty() && !step.tasks.is_empty()) {
        diagnostics.extend(diagnostics.is_empty().then(|| {
            Diagnostic::new(
                step.line_number,
                "this step has no label",
                "add a `step` code block with `label: ...` under its heading",
            )
        }));
    }
    steps.retain(|step| !step.label.is_empty());
    let paths = resolve_paths(&front_matter, &steps, diagnostics);
    steps.push(build_closing_step());
    let Some(&system) = systems.iter().find(|system| system.spec.name == front_matter.system.text) else {
        let hint = suggest_name(&front_matter.system.text, systems.iter().map(|system| system.spec.name));
        diagnostics.push(Diagnostic::new(
            front_matter.system.line_number,
            format!("unknown system `{}`", front_matter.system.text),
            hint,
        ));
        return None;
    };
    let templates = TemplateEngine::new(&commands);
    Some(Runbook {
        name: front_matter.name,
        title,
        system,
        paths,
        steps,
        commands,
        source: format!("{source}\n"),
        file_path: None,
        templates,
        schema: Default::default(),
    })
}

fn resolve_paths(
    front_matter: &FrontMatter,
    steps: &[RunbookStep],
    diagnostics: &mut Vec<Diagnostic>,
) -> BTreeMap<Verdict, Vec<usize>> {
    let has_earlier_errors = !diagnostics.is_empty();
    let mut paths = BTreeMap::new();
    for &verdict in Verdict::VARIANTS {
        let Some(labels) = front_matter.paths.get(&verdict) else {
            diagnostics.push(Diagnostic::new(
                front_matter
                    .paths
                    .values()
                    .flatten()
                    .map(|label| label.line_number)
                    .min()
                    .unwrap_or(front_matter.system.line_number),
                format!("there is no path for `{verdict}`"),
                format!("add `{verdict}: [...]` under `paths`"),
            ));
            continue;
        };
        let mut path = Vec::new();
        for label in labels {
            match steps.iter().position(|step| step.label == label.text) {
                Some(step) if path.contains(&step) => diagnostics.push(Diagnostic::new(
                    label.line_number,
                    format!("`{}` is in this path twice", label.text),
                    "a path visits each step once",
                )),
                Some(step) => path.push(step),
                None if has_earlier_errors => {}
                None => diagnostics.push(Diagnostic::new(
                    label.line_number,
                    format!("no step has the label `{}`", label.text),
                    suggest_name(&label.text, steps.iter().map(|step| &step.label)),
                )),
            }
        }
        path.push(steps.len());
        paths.insert(verdict, path);
    }
    paths
}

/// The built-in last step of every path, so that no runbook can omit lifting the fences or the closing checks.
fn build_closing_step() -> RunbookStep {
    let build_task = |title: &str, body_markdown: &str, body| RunbookTask {
        title: title.into(),
        body_markdown: body_markdown.into(),
        body,
        ..RunbookTask::default()
    };
    let tasks = vec![
        build_task("Lift the fences", "", TaskBody::Unfence(UnfenceTarget::All)),
        build_task("Close the incident", "Closing also writes the evidence archive.", TaskBody::Close),
    ];
    RunbookStep { title: "Finish".into(), tasks, ..RunbookStep::default() }
}

impl RunbookBuilder {
    fn add_block(&mut self, source: &str, line_number: usize, block: MarkdownBlock) -> Result<(), Diagnostic> {
        let build_nesting_error = |block_kind: &str, heading: &str| {
            Diagnostic::new(
                line_number,
                format!("this {block_kind} is not under a `{heading}` heading"),
                "a step is a `##` heading, and each of its tasks a `###` heading",
            )
        };
        match block {
            MarkdownBlock::FrontMatter(text) if self.front_matter.is_none() => {
                self.front_matter = Some(parse_yaml(source, line_number, text)?)
            }
            MarkdownBlock::FrontMatter(_) => {}
            MarkdownBlock::Heading(HeadingLevel::H1, title) => self.title = title.into(),
            MarkdownBlock::Heading(HeadingLevel::H2, title) => {
                self.steps.push(RunbookStep { title: title.into(), line_number, ..RunbookStep::default() });
            }
            MarkdownBlock::Heading(HeadingLevel::H3, title) => {
                let title = TemplateSource { text: title.into(), line_number };
                let task = RunbookTask { title, ..RunbookTask::default() };
                self.steps.last_mut().ok_or_else(|| build_nesting_error("task", "##"))?.tasks.push(task);
            }
            MarkdownBlock::Heading(_, text) | MarkdownBlock::Text(text) => {
                if let Some(step) = self.steps.last_mut() {
                    let body_markdown =
                        step.tasks.last_mut().map_or(&mut step.intro_markdown, |task| &mut task.body_markdown);
                    body_markdown.line_number =
                        if body_markdown.text.is_empty() { line_number } else { body_markdown.line_number };
                    body_markdown.text.extend([text.trim_end(), "\n\n"]);
                }
            }
            MarkdownBlock::Code(language, text) => match language.as_str() {
                "commands" => {
                    self.commands.extend(parse_yaml::<BTreeMap<String, CommandTemplate>>(source, line_number, text)?)
                }
                "step" => {
                    let StepBlock { label, subject_group, condition } = parse_yaml(source, line_number, text)?;
                    if self.steps.iter().any(|step| step.label == label) {
                        return Err(Diagnostic::new(
                            line_number,
                            format!("the label `{label}` is empty or already in use"),
                            "each step needs a unique label",
                        ));
                    }
                    let step = self.steps.last_mut().ok_or_else(|| build_nesting_error("code block", "##"))?;
                    (step.label, step.scope) = (label, TaskScope { subject_group, condition });
                }
                _ => {
                    let task = self
                        .steps
                        .last_mut()
                        .and_then(|step| step.tasks.last_mut())
                        .ok_or_else(|| build_nesting_error("code block", "###"))?;
                    if !matches!(task.body, TaskBody::Read) {
                        return Err(Diagnostic::new(
                            line_number,
                            "this task has a code block already",
                            "give this one a `###` heading of its own",
                        ));
                    }
                    parse_task_block(task, &language, source, line_number, text)?;
                }
            },
        }
        Ok(())
    }
}
