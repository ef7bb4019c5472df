//! `yardmaster cluster add`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use futures::TryStreamExt;
use jiff::SignedDuration;
use kube::config::Kubeconfig;
use serde_json::{Value, json};

use super::account::{self, Account, apply};
use super::registration::{Existing, confined_worker, find_existing};
use crate::api::names::{MAX_LABEL, slug};
use crate::api::{WorkerCluster, labels};
use crate::cli::cluster_access::{ClusterArgs, connect, select_context};
use crate::cli::error::{Error, ExitError, ExitStatus};
use crate::cli::flag_values;
use crate::cli::output::{Format, escape_controls};
use crate::cli::terminal::{print, print_stderr};
use crate::operations::lookup;
use crate::runtime::client::Client;
use crate::runtime::config::Name;

/// Register a context of your kubeconfig as a worker.
///
/// This creates a ServiceAccount on the worker that may only run PipelineRuns and read logs, checks that it works, and
/// stores its token in a Secret for the hub. Your own credentials are not stored. Run the command again to renew the
/// token and the account's role.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster cluster add prod-eu --context hub --label tier=prod")]
pub struct Args {
    /// The worker's context
    #[arg(value_name = "CONTEXT", required_unless_present = "all_contexts")]
    worker: Option<String>,
    /// Register every context of the kubeconfig
    #[arg(long, conflicts_with_all = ["worker", "name", "server"])]
    all_contexts: bool,
    /// The kubeconfig that has the worker's context [default: the hub's]
    #[arg(long, value_name = "FILE")]
    worker_kubeconfig: Option<PathBuf>,
    /// The worker's name [default: the context's, in lower-case letters, digits and dashes]
    #[arg(long)]
    name: Option<Name>,
    /// A label for placement policies and freezes. It may be repeated.
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = flag_values::name_and_value)]
    label: Vec<(String, String)>,
    /// Confine the hub to these namespaces of the worker
    #[arg(long, value_delimiter = ',', value_name = "NAME,…")]
    namespaces: Vec<Name>,
    /// The worker's address as the hub reaches it [default: the context's]
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// How long the token is valid [default: for ever, if the worker allows that]
    #[arg(long, value_name = "DURATION", value_parser = flag_values::duration)]
    token_duration: Option<SignedDuration>,
    /// Replace a registered worker that has this name but another address
    #[arg(long)]
    replace: bool,
    /// How long to wait for the hub to connect to the worker; 0s skips the wait
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = flag_values::duration)]
    timeout: SignedDuration,
    /// Print the manifests, and change nothing
    #[arg(long)]
    dry_run: bool,
}

type Labels = BTreeMap<String, String>;

/// What the hub has under the worker's name already.
#[derive(Default)]
struct ExistingRegistration {
    registered: Option<Arc<WorkerCluster>>,
    labels: Labels,
    has_another_address: bool,
}

struct NewWorker {
    name: String,
    /// The user's own credentials for the worker.
    admin_config: kube::Config,
    /// The `cluster` entry for the hub's kubeconfig of this worker. Its CA is inline, since the hub cannot read the
    /// user's files.
    cluster_entry: Value,
    account: Account,
}

impl Args {
    /// With `--all-contexts`, a context that fails does not stop the others.
    pub async fn run(&self, hub: &ClusterArgs) -> Result<(), Error> {
        let kubeconfig = hub.read_kubeconfig(self.worker_kubeconfig.as_deref())?;
        if let Some(context) = &self.worker {
            return self.add(hub, &kubeconfig, context).await;
        }
        let mut failed = Vec::new();
        for context in kubeconfig.contexts.iter().map(|context| context.name.as_str()) {
            if let Err(error) = self.add(hub, &kubeconfig, context).await {
                print_stderr(&format!("{context}: {error}"));
                failed.push(context);
            }
        }
        match kubeconfig.contexts.len() {
            0 => Err("the kubeconfig has no contexts".into()),
            _ if failed.is_empty() => Ok(()),
            all => {
                Err(format!("{} of {all} contexts are not ready as workers: {}", failed.len(), failed.join(", "))
                    .into())
            }
        }
    }

    async fn add(&self, hub: &ClusterArgs, kubeconfig: &Kubeconfig, context: &str) -> Result<(), Error> {
        let (worker, hub_namespace) = (self.read_context(kubeconfig, context).await?, &hub.hub_namespace.0);
        if self.dry_run {
            let token_secret = self.token_duration.is_none().then(|| worker.account.token_secret());
            let on_worker = Format::Yaml.manifests(worker.account.manifests.iter().chain(&token_secret))?;
            let on_hub =
                Format::Yaml.manifests(self.hub_manifests(&worker, hub_namespace, "TOKEN", Labels::new())?)?;
            return Ok(print(&format!(
                "# On the worker, {}:\n{on_worker}# On the hub, with the account's token:\n{on_hub}",
                escape_controls(context)
            ))?);
        }
        let (name, client) = (&worker.name, hub.client().await?);
        let existing = self.check_existing_registration(&client, &worker, hub_namespace).await?;
        let token = async {
            let administrator = connect(worker.admin_config.clone())?;
            worker.account.create(&administrator).await?;
            let token = worker.account.issue_token(&administrator, self.token_duration).await?;
            let mut account_config = worker.admin_config.clone();
            account_config.auth_info =
                kube::config::AuthInfo { token: Some(token.text.clone().into()), ..Default::default() };
            worker.account.verify(&connect(account_config)?).await.map(|()| token)
        };
        let token = token.await.map_err(|error| format!("worker {name}: {error}"))?;
        for object in self.hub_manifests(&worker, hub_namespace, &token.text, existing.labels.clone())? {
            apply(&client, &object).await?;
        }
        let expiry = token.expiry.map(|time| format!(". Its token expires at {time}: run this again before then"));
        print(&format!("worker {name} registered{}\n", expiry.unwrap_or_default()))?;
        match existing.registered.as_ref().map(|it| &it.spec.namespaces).filter(|_| !self.namespaces.is_empty()) {
            Some(all) if all.is_empty() => print_stderr(&format!(
                "warning: its former account has rights in all namespaces. {}",
                account::how_to_revoke(name, all)
            )),
            Some(former) => {
                worker.account.revoke_dropped_namespaces(&connect(worker.admin_config.clone())?, former).await?
            }
            None => {}
        }
        let former = existing.registered.as_deref().filter(|_| existing.has_another_address).and_then(address_of);
        self.wait_until_ready(&client, name, former).await
    }

    async fn read_context(&self, kubeconfig: &Kubeconfig, context: &str) -> Result<NewWorker, Error> {
        let admin_config = select_context(kubeconfig.clone(), Some(context)).await?;
        let name = self.name.clone().map_or_else(|| slug(context, MAX_LABEL), |name| name.0);
        let used = kubeconfig.contexts.iter().find(|it| it.name == context).and_then(|it| it.context.as_ref());
        let named = kubeconfig.clusters.iter().find(|cluster| used.is_some_and(|used| used.cluster == cluster.name));
        let cluster = named.and_then(|named| named.cluster.as_ref()).ok_or("the context names no cluster")?;
        if name.is_empty() {
            return Err(format!("cannot derive a worker name from context {context}: pass --name").into());
        }
        let from_a_file =
            cluster.certificate_authority.as_ref().map(std::fs::read).transpose()?.map(|pem| BASE64.encode(pem));
        let fields = [
            ("server", json!(self.server.as_ref().or(cluster.server.as_ref()))),
            ("certificate-authority-data", json!(cluster.certificate_authority_data.clone().or(from_a_file))),
            ("tls-server-name", json!(cluster.tls_server_name)),
            ("proxy-url", json!(cluster.proxy_url)),
            ("insecure-skip-tls-verify", json!(cluster.insecure_skip_tls_verify)),
        ];
        let cluster_entry = fields.into_iter().filter(|(_, value)| !value.is_null()).collect();
        let account = Account::new(&name, self.namespaces.iter().map(|name| name.0.clone()).collect())?;
        Ok(NewWorker { name, admin_config, cluster_entry, account })
    }

    /// Refuses to overwrite a different registration: pointing a name at another cluster would send that worker's
    /// stages there.
    async fn check_existing_registration(
        &self,
        client: &Client,
        worker: &NewWorker,
        hub_namespace: &str,
    ) -> Result<ExistingRegistration, Error> {
        let NewWorker { name, cluster_entry, .. } = worker;
        let Existing { worker: registered, secret } =
            find_existing(client, name, hub_namespace, &self.namespaces).await?;
        let Some(secret) = secret else {
            return Ok(ExistingRegistration { registered, ..ExistingRegistration::default() });
        };
        let stored =
            secret.data.as_ref().and_then(|data| serde_saphyr::from_slice::<Value>(&data.get("kubeconfig")?.0).ok());
        let has_another_address =
            stored.is_none_or(|stored| stored.pointer("/clusters/0/cluster/server") != cluster_entry.get("server"));
        let labels = secret.metadata.labels.clone().unwrap_or_default();
        if has_another_address && !self.replace {
            Err(format!("worker {name} exists, at another address: pass --name or --replace").into())
        } else {
            Ok(ExistingRegistration { registered, labels, has_another_address })
        }
    }

    fn hub_manifests(
        &self,
        NewWorker { name, cluster_entry, .. }: &NewWorker,
        hub_namespace: &str,
        token: &str,
        mut secret_labels: Labels,
    ) -> Result<Vec<Value>, Error> {
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": "yardmaster"}}],
            "clusters": [{"name": name, "cluster": cluster_entry}],
            "users": [{"name": "yardmaster", "user": {"token": token}}],
        });
        secret_labels.extend(self.label.iter().cloned().chain([(labels::CLUSTER.to_owned(), name.clone())]));
        let text = serde_saphyr::to_string(&kubeconfig)?;
        let metadata = json!({"name": name, "namespace": hub_namespace, "labels": secret_labels});
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"kubeconfig": text}});
        Ok(confined_worker(name, &self.namespaces).into_iter().chain([secret]).collect())
    }

    /// A status that still has the `former` address is about the replaced worker, and does not count.
    async fn wait_until_ready(&self, client: &Client, name: &str, former: Option<&String>) -> Result<(), Error> {
        if self.timeout.is_zero() {
            return Ok(());
        }
        let (mut states, mut why) = (
            lookup::watch_object::<WorkerCluster>(client, "", name)?,
            "no hub has seen it: see `yardmaster check`".to_owned(),
        );
        let ready = async {
            while let Some(worker) = states.try_next().await? {
                match worker.as_ref().and_then(|worker| worker.ready_condition()) {
                    Some(ready) if ready.status != "True" => why.clone_from(&ready.message),
                    Some(_) if former.is_none() || worker.as_deref().and_then(address_of) != former => break,
                    _ => {}
                }
            }
            Ok(print(&format!("worker {name} is ready\n"))?)
        };
        let outcome = tokio::time::timeout(self.timeout.unsigned_abs(), ready).await;
        outcome.unwrap_or_else(|_| {
            Err(ExitError(ExitStatus::TimedOut, format!("worker {name} is not ready: {why}")).into())
        })
    }
}

fn address_of(worker: &WorkerCluster) -> Option<&String> {
    Some(&worker.status.as_ref()?.identity.as_ref()?.address)
}
