//! Formats a diagnosis or a preflight report as plain text.

use crate::{
    app::tables,
    engine::preflight::{FailureScenario, PreflightReport},
    model::diagnosis::{Diagnosis, Finding, Severity},
    util::text::format_count,
};
use itertools::Itertools;
use unicode_width::UnicodeWidthStr;

const LINE_WIDTH: usize = 80;
const MAX_SIDES: usize = 4;

fn format_heading(status_label: &str, diagnosis: &Diagnosis) -> String {
    let cluster_label = diagnosis.cluster_name.iter().chain([&diagnosis.product.title]).join(" · ");
    format!("{status_label}  {cluster_label} · {}", diagnosis.polled_at.format("%FT%TZ"))
}

pub fn format_diagnosis(diagnosis: &Diagnosis) -> String {
    let mut output_sections = vec![format_heading(&diagnosis.verdict.format_title(), diagnosis)];
    let (mut findings, mut summary) = (diagnosis.findings.as_slice(), wrap_text("", &diagnosis.summary));
    if let Some((first_finding, remaining_findings)) =
        findings.split_first().filter(|(first_finding, _)| first_finding.message == diagnosis.summary)
    {
        summary.extend(first_finding.advice.iter().map(|advice| format!("\n{}", wrap_text("→ ", advice))));
        findings = remaining_findings;
    }
    output_sections.push(summary);
    if diagnosis.sides.len() > 1 {
        output_sections.push(format_table(tables::build_side_table(
            diagnosis,
            &diagnosis.sides[..diagnosis.sides.len().min(MAX_SIDES)],
        )));
        output_sections.extend(diagnosis.recommendation.iter().map(|recommendation| {
            wrap_text("", &format!("Keep side {}. {}", recommendation.side_id, recommendation.reasons.join(" ")))
        }));
    }
    let node_rows = diagnosis.nodes.iter().sorted_by_key(|node| (node.side_id.is_none(), &node.side_id)).map(|node| {
        let address = Some(node.address.to_string()).filter(|address| address != node.get_name()).unwrap_or_default();
        vec![
            node.side_id.clone().unwrap_or("-".into()),
            node.get_name().into(),
            address,
            node.get_state_label().into(),
            tables::format_term(node),
            tables::format_identity(node),
            tables::format_links(node),
        ]
    });
    output_sections.push(format_table(node_rows.collect()));
    output_sections.push(format_findings(findings, &diagnosis.unchecked_reasons));
    output_sections.iter().filter(|section| !section.is_empty()).join("\n\n")
}

fn format_findings(findings: &[Finding], skipped_checks: &[String]) -> String {
    let format_finding = |finding: &Finding| {
        let label = match finding.severity {
            Severity::Critical => "critical  ",
            Severity::Warning => "warning   ",
            Severity::Info => "info      ",
        };
        [wrap_text(label, &finding.message)]
            .into_iter()
            .chain(finding.advice.iter().map(|advice| wrap_text("          → ", advice)))
            .join("\n")
    };
    findings
        .iter()
        .map(format_finding)
        .chain(skipped_checks.iter().map(|reason| wrap_text("unchecked ", reason)))
        .join("\n")
}

pub fn format_audit(audit_report: &PreflightReport, diagnosis: &Diagnosis) -> String {
    let status_label = ["PASSED", "WARNINGS", "FAILED", "CANNOT TELL"][usize::from(audit_report.get_exit_code())];
    let mut output_sections = vec![format_heading(status_label, diagnosis)];
    if let Some(fault_tolerance) = &audit_report.fault_tolerance {
        let failure_count_text = format_count(fault_tolerance.tolerated_failure_count, "failure", "failures");
        output_sections.push(format!(
            "{}, {} needed, {failure_count_text} tolerated.",
            format_count(fault_tolerance.voter_count, "voter", "voters"),
            fault_tolerance.quorum_size
        ));
        let format_row = |scenario: &FailureScenario| {
            vec![
                format!("{} {}", scenario.kind, scenario.name),
                format!("{}:{}", scenario.remaining_vote_count, scenario.lost_vote_count),
                if scenario.can_elect_leader { "yes" } else { "NO" }.into(),
            ]
        };
        let header = ["without", "votes left:lost", "a leader"].map(Into::into).to_vec();
        output_sections
            .push(format_table([header].into_iter().chain(fault_tolerance.scenarios.iter().map(format_row)).collect()));
    }
    let connectivity = audit_report.connectivity_results.iter().map(|connectivity| {
        let stages = connectivity
            .stages
            .iter()
            .map(|(stage, duration_ms)| format!("{stage} {duration_ms} ms"))
            .chain(connectivity.error.iter().map(|_| "FAILED".into()));
        vec![connectivity.address.to_string(), stages.collect_vec().join(", ")]
    });
    output_sections.extend([
        format_table(connectivity.collect()),
        format_findings(&audit_report.findings, &audit_report.skipped_checks),
    ]);
    output_sections.iter().filter(|section| !section.is_empty()).join("\n\n")
}

pub fn wrap_text(label: &str, text: &str) -> String {
    let indent = " ".repeat(label.width());
    let options = textwrap::Options::new(LINE_WIDTH)
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .word_separator(textwrap::WordSeparator::AsciiSpace);
    textwrap::fill(text, options.break_words(false).initial_indent(label).subsequent_indent(&indent))
}

fn format_table(rows: Vec<Vec<String>>) -> String {
    let column_count = rows.first().map_or(0, Vec::len);
    let column_widths: Vec<usize> = (0..column_count)
        .map(|column_index| rows.iter().map(|row| row[column_index].width()).max().unwrap_or(0))
        .collect();
    let format_line = |row: &Vec<String>| {
        let cells = row.iter().zip(&column_widths).filter(|(_, width)| **width > 0);
        format!("  {}", cells.map(|(cell, width)| format!("{cell}{}", " ".repeat(width - cell.width()))).join("  "))
            .trim_end()
            .to_owned()
    };
    rows.iter().map(format_line).join("\n")
}
