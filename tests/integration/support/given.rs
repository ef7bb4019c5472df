//! Workers that the tests know only by their kubeconfig files, so that they may be real clusters.

use std::path::{Path, PathBuf};

use kube::config::Kubeconfig;
use serde_json::{Value, json};

use super::terminal::Said;
use super::{Objects, Story, text, until};

/// Two kubeconfig files, joined as in `PATH`. Without it, the files are those of the sandbox's workers.
const FILES: &str = "YARDMASTER_TEST_WORKERS";

const REGISTRATION: &str = "admissionregistration.k8s.io/v1";

pub struct GivenWorker {
    pub name: String,
    pub runs: Objects,
    pub tasks: Objects,
    /// It runs Tekton itself, and not the simulator.
    pub is_real: bool,
    client: kube::Client,
    team: String,
}

impl Story {
    /// With two workers that `cluster add` has confined to a new namespace. The first is the default cluster.
    pub async fn on_given_workers() -> (Self, [GivenWorker; 2]) {
        let mut story = Self::begin_in(|_| format!("yardmaster-test-{:08x}", fastrand::u32(..))).await;
        let own = [&story.eu, &story.us].map(|worker| {
            let file = story.folder.path().join(worker.cluster.name());
            std::fs::write(&file, worker.cluster.kubeconfig()).unwrap();
            file
        });
        let files: Vec<PathBuf> = std::env::var_os(FILES).map_or(own.into(), |it| std::env::split_paths(&it).collect());
        let [first, second] = &files[..] else { panic!("{FILES} must name two kubeconfig files, not {files:?}") };
        for name in ["eu", "us"] {
            story.secrets.delete(name).await;
        }
        let workers = [story.add_worker("a", first).await, story.add_worker("b", second).await];
        story.config["defaultCluster"] = json!(workers[0].name);
        (story, workers)
    }

    async fn add_worker(&self, letter: &str, file: &Path) -> GivenWorker {
        let (kubeconfig, team) = (Kubeconfig::read_from(file).unwrap(), self.team.clone());
        let context = kubeconfig.current_context.clone().expect("the kubeconfig needs a current context");
        let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
        config.proxy_url = config.proxy_url.filter(|_| config.cluster_url.host() != Some("127.0.0.1"));
        let client = kube::Client::try_from(config).unwrap();
        let tekton = |kind| Objects::through(client.clone(), "tekton.dev/v1", &team, kind);
        let worker = GivenWorker {
            name: format!("{letter}-{}", team.rsplit('-').next().unwrap()),
            runs: tekton("PipelineRun"),
            tasks: tekton("TaskRun"),
            is_real: std::env::var_os(FILES).is_some(),
            client,
            team,
        };
        worker.objects("v1", "", "Namespace").apply(&self.team, json!({})).await;
        // Without a controller manager, nobody else makes it.
        worker.objects("v1", &self.team, "ServiceAccount").apply("default", json!({})).await;
        let add = format!("cluster add --name {} --namespaces {} --token-duration 1h", worker.name, self.team);
        let mut command = self.command(&format!("{add} --timeout 0s --worker-kubeconfig"));
        Said::by(command.arg(file).arg(context)).await.is(0, &["registered"]);
        worker
    }
}

impl GivenWorker {
    fn objects(&self, api_version: &str, namespace: &str, kind: &str) -> Objects {
        Objects::through(self.client.clone(), api_version, namespace, kind)
    }

    /// Each TaskRun as `stage reason`, once all have ended. Only a run that began has one.
    pub async fn until_tasks_have_ended(&self) -> Vec<String> {
        let has_ended = |task: &Value| task["status"]["completionTime"].is_string();
        let tasks = self.tasks.until_list("have ended", |tasks| tasks.iter().all(has_ended)).await;
        let line = |task: &Value| {
            format!(
                "{} {}",
                text(&task["metadata"]["labels"]["stage"]),
                text(&task["status"]["conditions"][0]["reason"])
            )
        };
        let mut lines: Vec<_> = tasks.iter().map(line).collect();
        lines.sort();
        lines
    }

    /// Has every write to a run of this namespace fail as it does while Tekton's webhook is down.
    pub async fn break_admission(&self) {
        let webhook = json!({
            "name": "down.test.yardmaster.dev",
            "clientConfig": {"service": {"namespace": self.team, "name": "nothing"}},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.team}},
            "rules": [{
                "apiGroups": ["tekton.dev"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"],
                "resources": ["pipelineruns", "pipelineruns/status"],
            }],
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        });
        let webhooks = self.objects(REGISTRATION, "", "ValidatingWebhookConfiguration");
        webhooks.apply(&self.team, json!({"webhooks": [webhook]})).await;
        let probe = json!({"spec": {"managedBy": "example.com/nobody", "pipelineRef": {"name": "none"}}});
        let write = async || {
            let mut probe = probe.clone();
            probe["metadata"] = json!({"annotations": {"try": fastrand::u32(..).to_string()}});
            self.runs.try_apply("probe", probe).await.err().unwrap_or_default()
        };
        until("admission fails", write, |error| error.contains("failed calling webhook")).await;
    }

    pub async fn mend_admission(&self) {
        self.objects(REGISTRATION, "", "ValidatingWebhookConfiguration").delete(&self.team).await;
    }

    /// Checks that the hub has let go of every run, and removes the test's namespace and account.
    pub async fn leave(self) {
        let is_free = |run: &Value| !run["metadata"]["finalizers"].to_string().contains("yardmaster");
        self.runs.until_list("are let go", |runs| runs.iter().all(is_free)).await;
        self.objects("v1", "yardmaster-worker", "ServiceAccount").delete(&format!("yardmaster-{}", self.name)).await;
        self.objects("v1", "", "Namespace").delete(&self.team).await;
    }
}
