//! A real OpenID Connect provider: npm's `oidc-provider`, with the accounts of `server.mjs`.

use std::path::{Path, PathBuf};

use tokio::sync::OnceCell;
use yardmaster::sandbox::Tool;

use super::cli::RunningCommand;
use super::process::{command, ensure_tool, run};

const PACKAGE: &str = "oidc-provider@9.16.1";

/// It needs encoding, both in a form and for HTTP's basic authentication.
pub const CLIENT_SECRET: &str = "s3cret+:/&=";

pub struct Provider {
    pub address: String,
    _server: RunningCommand,
}

impl Provider {
    /// Each provider has a new key, for `algorithm`.
    pub async fn start(issuer: &str, console: &str, algorithm: &str) -> Self {
        static INSTALLED: OnceCell<(PathBuf, PathBuf)> = OnceCell::const_new();
        let (node, script) = INSTALLED.get_or_init(install).await;
        let arguments = [issuer, &format!("{console}/callback"), CLIENT_SECRET, algorithm];
        let mut server = RunningCommand::start(command(node).arg(script).args(arguments));
        Self {
            address: server.until_line("listening on").await.rsplit(' ').next().unwrap().to_owned(),
            _server: server,
        }
    }
}

/// Returns the paths of Node.js and of the script.
async fn install() -> (PathBuf, PathBuf) {
    let (node, folder) = (ensure_tool(Tool::NODE).await, Path::new(env!("CARGO_TARGET_TMPDIR")).join(PACKAGE));
    let script = folder.join("server.mjs");
    // The script is written last, and so shows that the installation was not interrupted.
    if !script.exists() {
        let mut npm = command("npm");
        npm.env("PATH", format!("{}:{}", node.parent().unwrap().display(), std::env::var("PATH").unwrap()));
        run(npm.args(["install", "--ignore-scripts", "--no-audit", PACKAGE, "--prefix"]).arg(&folder)).await;
    }
    std::fs::write(&script, include_str!("server.mjs")).unwrap();
    (node, script)
}
