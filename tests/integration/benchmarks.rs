//! `yardmaster bench`, at a small size. The counts are checked; the times are not.

use serde_json::json;

use crate::support::cli::CliOutput;
use crate::support::*;

/// Runs a benchmark. It has no timeout here, since it starts API servers of its own and limits its own waits.
async fn bench(arguments: &[&str]) -> CliOutput {
    CliOutput::from(yardmaster().arg("bench").args(arguments).output().await.unwrap())
}

/// The rows of the table, without its heading.
fn figure_count(output: &CliOutput) -> usize {
    output.stdout.lines().skip(1).count()
}

#[tokio::test]
async fn a_short_soak_breaks_no_guarantee() {
    bench(&["soak", "--size", "4"]).await.assert_exit(0, &["Releases 40", "merges 12"]);
}

#[tokio::test]
async fn a_stage_takes_no_reads_and_with_only_warnings_no_events() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("config.yaml");
    std::fs::write(&config, json!({"events": "warnings"}).to_string()).unwrap();
    let output = bench(&["releases", "--size", "1", "--quick", "--config", config.to_str().unwrap()]).await;
    output
        .assert_exit(0, &["of which Events 0 0 -", "of which reads 0 0 -", "of which for sealing 3 - -"])
        .assert_exit(0, &["Sealing writes during hand-overs 0 - -"]);
}

/// The benchmark ends only once a healthy worker's three runs are recorded and reported, and a standby has started one.
#[tokio::test]
async fn the_fleet_benchmark_gives_every_figure_for_each_fleet() {
    let output = bench(&["fleet", "--size", "1"]).await;

    let output = output.assert_exit(0, &["10 workers, 2 of them real, 1 hanging", "FIGURE 10 2 TARGET"]);
    assert_eq!(figure_count(&output), 12, "{output:?}");
}

/// Each step ends only once the hub has written as many reports as the step announces.
#[tokio::test]
async fn the_history_benchmark_gives_every_figure_for_each_size() {
    let output = bench(&["history", "--size", "1"]).await;

    let output = output.assert_exit(0, &["Writing 200 releases and 600 reports", "FIGURE 200 20 0 TARGET"]);
    assert_eq!(figure_count(&output), 6, "{output:?}");
}

#[tokio::test]
async fn the_growth_benchmark_gives_every_figure() {
    let output = bench(&["growth", "--size", "1"]).await.assert_exit(0, &["1 and 10 attempts of one release"]);
    assert_eq!(figure_count(&output), 7, "{output:?}");
}

#[tokio::test]
async fn a_benchmark_says_which_of_its_files_is_wrong() {
    bench(&["releases", "--hub", "no-such-hub"]).await.assert_exit(1, &["cannot find no-such-hub"]);
    bench(&["releases", "--peer", "no-such-peer", "--peer-crds", "crds"])
        .await
        .assert_exit(1, &["lacks the peer's CRDs"]);
    bench(&["fleet", "--config", "Cargo.toml"]).await.assert_exit(1, &["the config file Cargo.toml is not valid"]);
}

/// The benchmark ends only once its page has shown the last change.
#[tokio::test]
async fn the_console_benchmark_gives_every_figure() {
    let output = bench(&["console", "--size", "1"]).await.assert_exit(0, &["20 RELEASES, 1 PAGES"]);
    assert_eq!(figure_count(&output), 5, "{output:?}");
}

/// The benchmark ends only once releases have completed on each of the three routes.
#[tokio::test]
async fn the_tunnel_benchmark_gives_every_figure_for_each_route() {
    let output = bench(&["tunnel", "--size", "1"]).await.assert_exit(0, &["FIGURE TUNNEL RELAYED DIRECT TARGET"]);
    assert_eq!(figure_count(&output), 3, "{output:?}");
}
