//! The program, as a person or a script runs it.

use std::process::{Output, Stdio};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::{Story, soon, yardmaster};

#[derive(Debug)]
pub struct Said {
    pub code: i32,
    pub out: String,
    pub errors: String,
}

impl From<Output> for Said {
    fn from(output: Output) -> Self {
        let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap(), out, errors }
    }
}

impl Said {
    pub async fn by(command: &mut Command) -> Self {
        soon("the command ends", command.output()).await.unwrap().into()
    }

    /// `parts` are looked for with each run of spaces as one.
    #[track_caller]
    pub fn is(self, code: i32, parts: &[&str]) -> Self {
        let all = format!("{}{}", self.out, self.errors);
        let squeezed = all.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
        assert!(
            self.code == code && parts.iter().all(|part| squeezed.contains(part)),
            "not {code} {parts:?}: {}\n{all}",
            self.code
        );
        assert!(all.chars().all(|character| !character.is_control() || "\n\t".contains(character)), "{all:?}");
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap()
    }
}

/// A command that is still running.
pub struct Running {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    pub async fn until_line(&mut self, part: &str) -> String {
        loop {
            let line =
                soon(part, self.lines.next_line()).await.unwrap().unwrap_or_else(|| panic!("it ended before {part}"));
            if line.contains(part) {
                return line;
            }
        }
    }

    pub async fn code(mut self) -> i32 {
        soon("the command ends", self.child.wait()).await.unwrap().code().unwrap()
    }
}

impl Story {
    /// With the contexts `hub`, which is current and in the team's namespace, `eu` and `us`.
    pub fn command(&self, arguments: &str) -> Command {
        let clusters = [("hub", self.hub_cluster()), ("eu", &self.eu.cluster), ("us", &self.us.cluster)];
        let mut whole = json!({"current-context": "hub", "clusters": [], "users": [], "contexts": []});
        for (name, cluster) in clusters {
            let own: Value = serde_saphyr::from_str(&cluster.kubeconfig()).unwrap();
            let context = json!({"cluster": name, "user": name, "namespace": self.team});
            for (list, field, entry) in [
                ("clusters", "cluster", &own["clusters"][0]["cluster"]),
                ("users", "user", &own["users"][0]["user"]),
                ("contexts", "context", &context),
            ] {
                whole[list].as_array_mut().unwrap().push(json!({"name": name, field: entry}));
            }
        }
        let (kubeconfig, mut command) = (self.folder.path().join("contexts"), yardmaster());
        // Another command may be reading it.
        if std::fs::read_to_string(&kubeconfig).ok() != Some(whole.to_string()) {
            std::fs::write(&kubeconfig, whole.to_string()).unwrap();
        }
        command.env("KUBECONFIG", kubeconfig).env("YARDMASTER_NAMESPACE", &self.system).stdin(Stdio::null());
        command.env_remove("CLICOLOR_FORCE").env_remove("NO_COLOR").args(arguments.split(' '));
        command
    }

    pub async fn say(&self, arguments: &str) -> Said {
        Said::by(&mut self.command(arguments)).await
    }
}
