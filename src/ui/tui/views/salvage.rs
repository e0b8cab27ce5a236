//! The salvage view: a salvage's counts, and each differing record with both versions side by side.

use super::{render_fixed_header, render_scrollable_text};
use crate::{
    model::records::{RestoreTotals, SalvageDirectory, SalvageSummary},
    salvage::{RecordDifference, fields},
    ui::tui::{
        app::TuiApp,
        theme,
        wrap::{WrappedText, fit_text_to_width},
    },
    util::text::truncate_line,
};
use itertools::Itertools;
use ratatui::{
    Frame,
    layout::Rect,
    text::{Line, Span},
};

/// The limit on loaded differences, applied separately to those that need review. The salvage files contain them all.
const MAX_DISPLAYED_DIFFERENCES: usize = 500;
const MAX_LOADED_BYTES: usize = 16 << 20;
const MAX_SCANNED_DIFFERENCES: usize = 50_000;

/// The differences of one salvage, sorted with those that need manual review first.
pub struct DifferenceBrowser {
    summary: SalvageSummary,
    differences: anyhow::Result<Vec<RecordDifference>>,
    pub selected_index: usize,
}

impl DifferenceBrowser {
    fn load_differences(directory: &SalvageDirectory, summary: &SalvageSummary) -> Self {
        let measure_size = |difference: &RecordDifference| {
            [&difference.loser_record, &difference.winner_record]
                .into_iter()
                .flatten()
                .map(|record| record.get().len())
                .sum::<usize>()
        };
        let read_differences = || {
            let (mut buckets, mut byte_count) = ([Vec::new(), Vec::new()], 0);
            for difference in directory.read_differences()?.take(MAX_SCANNED_DIFFERENCES) {
                let difference = difference?;
                byte_count += measure_size(&difference);
                let bucket = &mut buckets[usize::from(!difference.needs_review())];
                bucket.extend((bucket.len() < MAX_DISPLAYED_DIFFERENCES).then_some(difference));
                if byte_count > MAX_LOADED_BYTES {
                    break;
                }
            }
            let get_priority_key = |difference: &RecordDifference| {
                (
                    !difference.needs_review(),
                    difference.loser_record.is_none() || difference.winner_record.is_none(),
                    difference.cause,
                )
            };
            anyhow::Ok(buckets.into_iter().flatten().sorted_by_key(get_priority_key).collect())
        };
        Self { summary: summary.clone(), differences: read_differences(), selected_index: 0 }
    }

    pub fn count_differences(&self) -> usize {
        self.differences.as_ref().map_or(0, Vec::len)
    }

    pub fn get_selected_difference(&self) -> Option<&RecordDifference> {
        self.differences.as_ref().ok()?.get(self.selected_index)
    }
}

pub fn render_salvage(tui_app: &mut TuiApp, frame: &mut Frame, area: Rect) {
    let (session, mut header) = (&tui_app.driver.session, WrappedText::new(area.width));
    let salvages = &session.incident.salvages;
    let salvage_index = salvages.len().saturating_sub(1 + tui_app.salvage_offset % salvages.len().max(1));
    let Some(summary) = salvages.get(salvage_index) else {
        header.push_text(
            "No sides have been compared yet. The guide offers a comparison when there are two sides.",
            theme::MUTED_STYLE,
        );
        return render_scrollable_text(frame, area, header, &mut 0);
    };
    let directory = SalvageDirectory::from_name(session.get_directory(), &summary.directory_name);
    tui_app.difference_browser.take_if(|browser| browser.summary.directory_name != summary.directory_name);
    let browser =
        tui_app.difference_browser.get_or_insert_with(|| DifferenceBrowser::load_differences(&directory, summary));
    let record_label = session.get_diagnosis().map_or("records", |diagnosis| diagnosis.product.record_label);
    header.push_text(
        &summary.format_summary(record_label),
        if summary.incomplete_reasons.is_empty() { theme::BOLD_STYLE } else { theme::WARNING_STYLE.bold() },
    );
    let restore_totals = session.incident.restores.get(&summary.directory_name);
    let counts_text = match restore_totals
        .filter(|restore_totals| restore_totals.is_finished && restore_totals.pending_review_count.is_some())
    {
        Some(restore_totals) => restore_totals.format_summary(),
        None => {
            let progress_text = restore_totals
                .map_or(format!("{} can be restored", summary.counts.restorable_count), RestoreTotals::format_summary);
            format!("{progress_text}; {} left for manual review", summary.counts.review_count)
        }
    };
    let navigation_hint = if salvages.len() > 1 {
        format!(" Salvage {} of {}; enter shows the next.", salvage_index + 1, salvages.len())
    } else {
        String::new()
    };
    header.push_text(&format!("{counts_text}.{navigation_hint}"), theme::PLAIN_STYLE);
    header.push_text(&format!("Files: {}", directory.0.display()), theme::MUTED_STYLE);
    header.push_blank_line();
    let mut body = WrappedText::new(area.width);
    match (&browser.differences, browser.get_selected_difference()) {
        (Err(error), _) => header.push_text(&format!("{error:#}"), theme::ERROR_STYLE),
        (_, Some(difference)) => {
            let total_count = summary.counts.count_differences();
            let total_note = if total_count > browser.count_differences() as u64 {
                format!(" (the files have all {total_count})")
            } else {
                String::new()
            };
            let position_label =
                format!("{} of {}{total_note}  ", browser.selected_index + 1, browser.count_differences());
            header.push_spans(Span::styled(position_label, theme::MUTED_STYLE), &format_record_name(difference));
            let cause_label = difference.cause.format_label(&summary.loser.name, &summary.winner.name);
            header.push_marked_text("cause: ", theme::MUTED_STYLE, &cause_label);
            difference.review_reason.iter().for_each(|reason| {
                header.push_text(&format!("Not restored automatically: {reason}."), theme::WARNING_STYLE)
            });
            if difference.should_restore && restore_totals.is_some() {
                header.push_text("These values are from before the restore.", theme::MUTED_STYLE);
            }
            render_record_comparison(&mut header, &mut body, difference, summary);
        }
        _ => {}
    }
    let body_area = render_fixed_header(frame, area, header);
    render_scrollable_text(frame, body_area, body, &mut tui_app.scroll_position);
}

/// Labels the dataset and the key of `difference`. Omits an empty value, and a dataset that is a path prefix.
fn format_record_name(difference: &RecordDifference) -> Vec<Span<'static>> {
    let dataset = if difference.dataset.starts_with('/') { "" } else { &difference.dataset };
    [("dataset: ", dataset), ("key: ", difference.key.as_str())]
        .into_iter()
        .filter(|(_, field_value)| !field_value.is_empty())
        .flat_map(|(label, field_value)| {
            let field_value = Span::styled(truncate_line(field_value, 200), theme::KEY_STYLE);
            [Span::styled(label, theme::MUTED_STYLE), field_value, Span::raw("  ")]
        })
        .collect()
}

/// Renders the loser's and the winner's record in two columns. Differing fields are sorted first and marked `≠`.
fn render_record_comparison(
    header: &mut WrappedText,
    body: &mut WrappedText,
    difference: &RecordDifference,
    summary: &SalvageSummary,
) {
    const MAX_FIELDS: usize = 2000;
    let [loser_fields, winner_fields] = [&difference.loser_record, &difference.winner_record]
        .map(|record| record.as_deref().map(fields::flatten_json).unwrap_or_default());
    let field_paths = loser_fields
        .keys()
        .merge(winner_fields.keys())
        .dedup()
        .sorted_by_key(|path| loser_fields.get(*path) == winner_fields.get(*path))
        .take(MAX_FIELDS)
        .collect_vec();
    let format_path = |path: &[String]| path.concat().trim_start_matches('.').to_owned();
    let name_width =
        field_paths.iter().map(|path| format_path(path).chars().count() + 2).max().unwrap_or(0).min(header.width / 3);
    let column_width = header.width.saturating_sub(name_width + 2) / 2;
    let format_row = |marker: &'static str, field_name: &str, field_values: [&str; 2], style| {
        let cells = field_values.map(|field_value| {
            Span::styled(
                format!(
                    "{} ",
                    fit_text_to_width(&truncate_line(field_value, column_width), column_width.saturating_sub(1))
                ),
                style,
            )
        });
        Line::from_iter(
            [
                Span::styled(marker, theme::WARNING_STYLE),
                Span::styled(fit_text_to_width(&truncate_line(field_name, 200), name_width), theme::MUTED_STYLE),
            ]
            .into_iter()
            .chain(cells),
        )
    };
    header.lines.push(format_row(
        "  ",
        "",
        [&format!("on {}", summary.loser.name), &format!("on {}", summary.winner.name)],
        theme::BOLD_STYLE,
    ));
    let is_conflict = !loser_fields.is_empty() && !winner_fields.is_empty();
    for path in field_paths {
        let field_values = [&loser_fields, &winner_fields].map(|fields| fields.get(path).copied().unwrap_or("-"));
        let is_different = is_conflict && field_values[0] != field_values[1];
        body.lines.push(format_row(
            if is_different { "≠ " } else { "  " },
            &format_path(path),
            field_values,
            if is_different { theme::WARNING_STYLE } else { theme::PLAIN_STYLE },
        ));
    }
}
