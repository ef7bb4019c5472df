//! `yardmaster demo`, run as a newcomer would run it.

use std::path::Path;
use std::process::Stdio;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::support::*;

/// The demo, run outside the checkout and with a temporary folder of its own.
fn demo(folder: &Path) -> Command {
    let mut command = yardmaster();
    command.arg("demo").current_dir(folder).env("TMPDIR", folder);
    command
}

/// Every server has the sandbox's folder among its arguments, so `ps` shows any that still runs.
async fn assert_nothing_is_left(folder: &Path) {
    let processes = Command::new("ps").args(["-A", "-ww", "-o", "args="]).output().await.unwrap().stdout;
    let processes = String::from_utf8_lossy(&processes);
    assert_contains(&processes, "ps -A");
    assert!(!processes.contains(folder.to_str().unwrap()), "{processes}");
    assert_eq!(std::fs::read_dir(folder).unwrap().count(), 0);
}

#[tokio::test]
async fn the_demo_releases_stays_up_for_kubectl_and_leaves_nothing_behind_on_ctrl_c() {
    let folder = TempDir::new().unwrap();
    let mut demo = demo(folder.path()).arg("--keep").stdout(Stdio::piped()).process_group(0).spawn().unwrap();
    let (mut lines, mut lines_printed) = (BufReader::new(demo.stdout.take().unwrap()).lines(), Vec::new());
    while let Some(line) = with_timeout("the demo goes on", lines.next_line())
        .await
        .unwrap()
        .filter(|line| !line.starts_with("That kubeconfig"))
    {
        lines_printed.push(line);
    }
    for expected in [
        "checkout-1.4.2  stage preview ended on staging-eu: Succeeded",
        "checkout-1.4.1  stage deploy ended on prod-eu: Succeeded",
        "checkout-1.4.1  the release completed",
        "$ yardmaster status -A",
        "; 1.4.2 waits (",
        "checkout-1.4.0  finally stage teardown ended on build-eu: Succeeded",
        "yardmaster_cluster_up{cluster=\"prod-eu\"} 1",
    ] {
        assert_contains(&lines_printed.join("\n"), expected);
    }

    let board = lines_printed.iter().find_map(|line| line.strip_prefix("The release board is at ")).unwrap();
    let browser = browser::Browser::start().await;
    browser.open(board).await;
    browser.until_text("#finished", "the release completed").await;
    browser.open(lines_printed.iter().find_map(|line| line.strip_prefix("To approve as ann: ")).unwrap()).await;
    browser.click("main a", "payments").await;
    browser.click("#buttons a", "Approve").await;
    browser.until_text("#submit", "Approve").await;

    let printed = lines_printed.iter().skip_while(|line| !line.contains("export KUBECONFIG")).cloned();
    let ours = [
        "# The guides build on the calendar shop.",
        "yardmaster release create checkout --calendar shop -p version=1.11 --wait",
        "kubectl get yardmaster -A",
        "kubectl get validatingadmissionpolicybinding yardmaster-release-actions",
    ];
    let script = printed.chain(ours.map(String::from)).collect::<Vec<_>>().join("\n");
    let home = TempDir::new().unwrap();
    let shell = Command::new("sh")
        .args(["-ec", &script])
        .env("HOME", home.path())
        .env_remove("HTTPS_PROXY")
        .output()
        .await
        .unwrap();
    assert!(shell.status.success(), "{shell:?}");
    let shown = String::from_utf8(shell.stdout).unwrap();
    for expected in ["checkout-1.4.2", "stage migrate ended on prod-eu: Succeeded", "Superseded", "Connected"] {
        assert_contains(&shown, expected);
    }

    // A terminal sends Ctrl-C to the whole process group.
    let interrupt = format!("kill -s INT -- -{}", demo.id().unwrap());
    assert!(Command::new("sh").args(["-c", &interrupt]).status().await.unwrap().success());
    assert!(with_timeout("the demo ends", demo.wait()).await.unwrap().success());
    assert_nothing_is_left(folder.path()).await;
}

#[tokio::test]
async fn the_demo_exits_with_an_error_if_its_release_fails() {
    let folder = TempDir::new().unwrap();

    let output = demo(folder.path()).arg("--fail").output().await.unwrap();

    assert_eq!(output.status.code(), Some(1));
    for expected in ["checkout-1.4.2  stage deploy failed on prod-eu", "deploy-rollback"] {
        assert_contains(&String::from_utf8_lossy(&output.stdout), expected);
    }
    assert_nothing_is_left(folder.path()).await;
}
