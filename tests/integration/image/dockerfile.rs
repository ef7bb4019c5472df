//! The image that the Dockerfile describes, made without Docker.
//!
//! The program is the one that `cargo test` has built, and this machine stands in for the first stage's base image.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tokio::sync::OnceCell;

use crate::support::process::{command, run};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

#[derive(Default)]
pub struct Image {
    pub root: PathBuf,
    /// As `USER` gives it, which Kubernetes can check only if it is a number.
    pub user: (u32, u32),
    pub env: BTreeMap<String, String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub exposed_ports: Vec<u64>,
}

/// A keyword, and the rest of its line.
pub type Instruction = (String, String);

/// The instructions of the stage that builds, and of the last stage. Each begins with its `FROM`.
pub fn stages() -> [Vec<Instruction>; 2] {
    let text = fs::read_to_string(Path::new(REPOSITORY).join("Dockerfile")).unwrap().replace("\\\n", "");
    let mut stages = Vec::new();
    for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (keyword, rest) = line.split_once(' ').unwrap();
        if keyword == "FROM" {
            stages.push(Vec::new());
        }
        stages.last_mut().unwrap().push((keyword.to_owned(), rest.to_owned()));
    }
    stages.try_into().expect("the Dockerfile has two stages")
}

impl Image {
    /// Builds the image when a test first needs it.
    pub async fn get() -> &'static Self {
        static IMAGE: OnceCell<Image> = OnceCell::const_new();
        IMAGE.get_or_init(Self::build).await
    }

    async fn build() -> Self {
        assert!(rustix::process::geteuid().is_root(), "this test needs root, to run a program as another user");
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("image");
        if folder.exists() {
            fs::remove_dir_all(&folder).unwrap();
        }
        let ([first, last], first_root) = (stages(), folder.join("build"));
        run_first_stage(&first, &first_root).await;

        let mut image = Self { root: folder.join("root"), ..Self::default() };
        for (keyword, rest) in &last {
            let words = Vec::from_iter(rest.split_whitespace());
            match (keyword.as_str(), &words[..]) {
                ("FROM", ["scratch"]) => fs::create_dir(&image.root).unwrap(),
                ("COPY", ["--from=build", from, to]) => copy(&under(&first_root, from), &under(&image.root, to)).await,
                ("COPY", [from, to]) => copy(&under(Path::new(REPOSITORY), from), &under(&image.root, to)).await,
                ("ENV", pairs) => image.env.extend(pairs.iter().map(|pair| split(pair, '='))),
                ("USER", [ids]) => image.user = split(ids, ':'),
                ("EXPOSE", ports) => image.exposed_ports.extend(ports.iter().map(|it| it.parse::<u64>().unwrap())),
                ("ENTRYPOINT", _) => image.entrypoint = serde_json::from_str(rest).unwrap(),
                ("CMD", _) => image.cmd = serde_json::from_str(rest).unwrap(),
                _ => panic!("teach this test what `{keyword} {rest}` does"),
            }
        }
        fs::remove_dir_all(first_root).unwrap();
        image
    }
}

/// Runs each `RUN` with `root` as its root folder, except the one that compiles.
async fn run_first_stage(instructions: &[Instruction], root: &Path) {
    let mut workdir = "/";
    for (keyword, rest) in instructions {
        match keyword.as_str() {
            // `.ci/run` compiles what is copied.
            "FROM" | "COPY" => {}
            "WORKDIR" => workdir = rest,
            "RUN" if rest.starts_with("cargo build --release") => {
                let program = under(root, workdir).join("target/release/yardmaster");
                copy(Path::new(env!("CARGO_BIN_EXE_yardmaster")), &program).await;
            }
            "RUN" => {
                let mut shell = command("bwrap");
                shell.arg("--bind").arg(root).args(["/", "--dev", "/dev", "--chdir", workdir]);
                for folder in ["/bin", "/etc", "/lib", "/lib64", "/usr"] {
                    shell.args(["--ro-bind-try", folder, folder]);
                }
                run(shell.args(["/bin/sh", "-c", &format!("umask 022; {rest}")])).await;
            }
            _ => panic!("teach this test what `{keyword} {rest}` does"),
        }
    }
}

fn split<T: std::str::FromStr>(pair: &str, separator: char) -> (T, T) {
    let parsed = pair.split_once(separator).and_then(|(left, right)| left.parse().ok().zip(right.parse().ok()));
    parsed.unwrap_or_else(|| panic!("cannot read {pair} in the Dockerfile"))
}

/// Where `path` is, if `root` is the root folder.
pub fn under(root: &Path, path: &str) -> PathBuf {
    root.join(path.trim_start_matches('/'))
}

/// Copies a file, or a folder's contents, as `COPY` does: with their modes, but not their owners.
pub async fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to.parent().unwrap()).unwrap();
    run(command("cp").args(["--recursive", "--preserve=mode", "--no-target-directory"]).arg(from).arg(to)).await;
}
