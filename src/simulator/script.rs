//! The script of a drill, and its facilitator guide.

use super::{DrillOperation, Simulation};
use crate::{
    engine::system::SystemAdapter,
    model::{action::ActionKind, diagnosis::Verdict},
};

/// A scenario instantiated for one seed, which fixes its names, node order and write counts.
pub struct DrillScript {
    pub name: String,
    pub title: String,
    pub seed: u64,
    pub system: &'static SystemAdapter,
    pub briefing: String,
    pub fault_operations: Vec<DrillOperation>,
    pub injects: Vec<DrillInject>,
    pub hints: Vec<String>,
    pub review_questions: Vec<String>,
    pub answer: String,
    /// The index of a node on the side that should win.
    pub expected_winner: Option<usize>,
    /// The operations that reproduce the typical mistake.
    pub mistake_operations: Vec<DrillOperation>,
    pub initial_verdict: Verdict,
    /// Acknowledged writes that the fault itself destroyed.
    pub initial_lost_count: usize,
    /// The cluster before the fault.
    pub healthy_simulation: Simulation,
}

pub struct DrillInject {
    pub offset_seconds: u64,
    pub message: String,
    /// Running an action of this kind before the inject fires counts as a mistake.
    pub permitted_action: Option<ActionKind>,
    pub operations: Vec<DrillOperation>,
}

impl DrillScript {
    /// Renders the guide as Markdown.
    pub fn render_facilitator_guide(&self) -> String {
        let format_seconds = |seconds| crate::util::text::format_duration(std::time::Duration::from_secs(seconds));
        let format_bullets =
            |items: &mut dyn Iterator<Item = String>| items.map(|item| format!("- {item}\n")).collect::<String>();
        let format_operations = |operations: &[DrillOperation]| {
            format_bullets(
                &mut operations.iter().map(|operation| self.healthy_simulation.describe_operation(operation)),
            )
        };
        let format_inject = |inject: &DrillInject| {
            let effects = inject
                .operations
                .iter()
                .map(|operation| format!(" [{}]", self.healthy_simulation.describe_operation(operation)))
                .collect::<String>();
            format!("{}: {}", format_seconds(inject.offset_seconds), format!("{}{effects}", inject.message).trim())
        };
        let sections = [
            ("Briefing", format!("{}\n", self.briefing)),
            ("What really happened", format_operations(&self.fault_operations)),
            ("The answer", format!("The initial verdict is `{}`. {}\n", self.initial_verdict, self.answer)),
            ("The typical mistake (press d to make it)", format_operations(&self.mistake_operations)),
            ("Injects (i fires the next one early)", format_bullets(&mut self.injects.iter().map(format_inject))),
            ("Hints (h shows the next)", format_bullets(&mut self.hints.iter().cloned())),
            ("Questions for afterwards", format_bullets(&mut self.review_questions.iter().cloned())),
        ];
        let sections: String = sections
            .iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(title, text)| format!("\n## {title}\n\n{text}"))
            .collect();
        format!(
            "# {}\n\nFor the facilitator; keep it off the shared screen. These names apply to `--seed {}`.\n{sections}",
            self.title, self.seed
        )
    }
}
