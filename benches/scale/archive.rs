//! Benchmarks `attach`, `export` and `verify` on a bundle with 1 GB of logs. The baseline is `sha256sum` and `tar`.

use crate::{MockServerProcess, QUORATE, measure_command, mock_cluster, print_row};
use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
};

fn write_log(path: &Path, node_index: usize) {
    let (mut log_writer, mut rng) =
        (BufWriter::new(File::create(path).unwrap()), fastrand::Rng::with_seed(node_index as u64));
    for line_index in 0..600_000 {
        let timestamp = chrono::DateTime::from_timestamp_millis(1_798_000_000_000 + line_index * 100)
            .unwrap()
            .format("%FT%T,%3f+0000");
        let (index_number, shard_number, elapsed_ms, query_id) =
            (rng.u32(..250), rng.u32(..5), rng.u32(..9000), rng.u128(..));
        writeln!(log_writer, "[{timestamp}][WARN ][i.s.s.query              ] [node-{node_index}] [logs-{index_number}][{shard_number}] took_millis[{elapsed_ms}], search_type[QUERY_THEN_FETCH], id[{query_id:032x}]").unwrap();
    }
}

pub fn measure_large_archive() {
    let (_server, temp_directory) = (MockServerProcess::new(10, "whole"), tempfile::tempdir().unwrap());
    let prepend_cd_command = |command: &str| format!("cd {} && {command}", temp_directory.path().display());
    measure_command(
        1,
        "",
        &prepend_cd_command(&format!("{QUORATE} collect {} --dir bundle", mock_cluster::list_urls(1)[0])),
    );
    let attach_log = |node_index| {
        write_log(&temp_directory.path().join("server.log"), node_index);
        measure_command(
            1,
            "",
            &prepend_cd_command(&format!("{QUORATE} attach bundle server.log --node node-{node_index}")),
        )
        .elapsed_seconds
    };
    let attach_seconds: f64 = (0..10).map(attach_log).sum();
    let bundle_megabytes = measure_command(1, "", &prepend_cd_command("du -sm bundle | cut -f 1")).stdout_text;
    print_row(&format!("`attach`, {} MB of logs", bundle_megabytes.trim()), format!("{attach_seconds:.1} s"));
    let comparisons = [
        (
            "export",
            "bundle -o ours.tar.gz",
            "rm -f ours.tar.gz",
            "find bundle -type f | xargs sha256sum > sums && tar czf theirs.tar.gz bundle sums",
            "`sha256sum` and `tar czf`",
        ),
        (
            "verify",
            "ours.tar.gz",
            "rm -rf out && mkdir out",
            "cd out && tar xzf ../theirs.tar.gz && sha256sum -c sums",
            "`tar xzf` and `sha256sum -c`",
        ),
    ];
    for (command, arguments, setup_command, baseline_script, baseline_tools) in comparisons {
        let baseline_seconds =
            measure_command(1, &prepend_cd_command(setup_command), &prepend_cd_command(baseline_script))
                .elapsed_seconds;
        let measurement = measure_command(
            3,
            &prepend_cd_command(setup_command),
            &prepend_cd_command(&format!("{QUORATE} {command} {arguments}")),
        );
        print_row(
            &format!("`{command}`, that bundle"),
            format!(
                "{:.1} s, {} MB; {:.1} times as fast as {baseline_tools} ({baseline_seconds:.1} s)",
                measurement.elapsed_seconds,
                measurement.peak_megabytes,
                baseline_seconds / measurement.elapsed_seconds
            ),
        );
    }
}
