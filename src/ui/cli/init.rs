//! `quorate init`

use super::{ConnectionArgs, print_error, print_text, text_output};
use crate::{
    app::cluster_file::ClusterFile,
    model::diagnosis::Verdict,
    util::{error::UsageError, private, text::format_count},
};
use anyhow::{Context, ensure};
use clap::Args;
use std::path::PathBuf;

#[derive(Args)]
pub struct InitArgs {
    /// Any node, such as http://es1:9200; the others are discovered
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    #[command(flatten)]
    connection_args: ConnectionArgs,
    /// The file to write
    #[arg(short = 'o', long = "output", value_name = "FILE", default_value = "quorate.toml")]
    output_path: PathBuf,
}

impl InitArgs {
    pub async fn run_command(self) -> anyhow::Result<u8> {
        let display_path = self.output_path.display();
        ensure!(
            !self.output_path.exists(),
            UsageError(format!(
                "{display_path} exists, and may hold your edits; move it, or give another name with -o"
            ))
        );
        let connection = self.connection_args.connect_to_cluster(&self.targets).await?;
        let diagnosis = connection.diagnose_cluster(self.connection_args.timeout).await;
        // The file declares the intended membership, so it must not be derived from an unhealthy cluster.
        if diagnosis.verdict != Verdict::Healthy {
            print_text(&text_output::format_diagnosis(&diagnosis))?;
            print_error(&format!(
                "\nquorate: nothing was written: the cluster is {}, and the file must describe a healthy one",
                diagnosis.verdict
            ));
            return Ok(diagnosis.verdict.get_exit_code());
        }
        let text = ClusterFile::render_toml(&diagnosis, &connection.config)?;
        private::write_new_file(&self.output_path, text.as_bytes())
            .with_context(|| format!("cannot write {display_path}"))?;
        let node_count_text =
            format_count(diagnosis.nodes.iter().filter(|node| node.view.is_some()).count(), "node", "nodes");
        print_text(&format!(
            "Wrote {display_path}: {node_count_text}. Set `exec` in it, and keep it where an outage cannot reach."
        ))?;
        Ok(0)
    }
}
