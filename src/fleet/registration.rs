//! Deciding what the Secrets that ask for a name mean for the `WorkerCluster` of that name.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::discovery;
use crate::api::names::is_short_object_name;
use crate::api::{SecretRef, WorkerCluster, WorkerClusterSpec, labels};
use crate::runtime::object::{Key, Object};

/// Everything that bears on one worker's registration.
pub struct Registration<'a> {
    /// The hub's namespace.
    pub hub_namespace: &'a str,
    pub name: &'a str,
    pub cluster: Option<&'a WorkerCluster>,
    /// The Secrets that ask for the name.
    pub secrets: Vec<&'a Arc<Secret>>,
    pub has_runs_under_way: bool,
}

#[derive(Debug, PartialEq)]
pub enum Write {
    Create(WorkerCluster),
    Replace(WorkerCluster),
    Delete(WorkerCluster),
}

impl Registration<'_> {
    pub fn needed_write(&self) -> Option<Write> {
        match (self.cluster, self.chosen_secret()) {
            (None, Some(secret)) => self
                .updated_from(WorkerCluster::new(self.name, WorkerClusterSpec::default()), secret)
                .map(Write::Create),
            (Some(cluster), Some(secret)) => {
                self.updated_from(cluster.clone(), secret).filter(|updated| updated != cluster).map(Write::Replace)
            }
            // While another Secret asks for the name, deleting the worker would hand the name over.
            (Some(cluster), None) if self.secrets.is_empty() && is_unedited(cluster) && !self.has_runs_under_way => {
                Some(Write::Delete(cluster.clone()))
            }
            _ => None,
        }
    }

    /// The Secrets that have no effect, and what to tell their owners.
    pub fn ignored_secrets(&self) -> Vec<(&Arc<Secret>, String)> {
        let (name, label) = (self.name, labels::CLUSTER);
        let referred = self.cluster.map(|cluster| secret_key(&cluster.spec.secret_ref, self.hub_namespace));
        let in_use = self.chosen_secret().map(Object::key).or(referred);
        let why = |secret: &Secret| match &in_use {
            Some(key) if *key == secret.key() => discovery::namespaces(secret).err().map(str::to_owned),
            Some(other) => Some(format!(
                "worker {name} uses Secret {}, so this one is ignored; give it another name with the label \
                 {label}, or delete that Secret and, if it stays, the WorkerCluster",
                self.reference(other)
            )),
            None => Some(format!("{label}={name} cannot name a worker; use lower-case letters, digits and dashes")),
        };
        self.secrets.iter().filter_map(|secret| Some((*secret, why(secret)?))).collect()
    }

    /// The Secret in use stays in use, so that a second one cannot take a worker over. Only within the
    /// hub's namespace does a labelled Secret succeed one that has gone, which is a way to rotate.
    fn chosen_secret(&self) -> Option<&Secret> {
        let in_use = match self.cluster {
            None => None,
            Some(cluster) => Some(
                registering_secret(cluster, self.hub_namespace)
                    .filter(|owner| *owner == secret_key(&cluster.spec.secret_ref, self.hub_namespace))?,
            ),
        };
        let is_labelled = |secret: &Secret| {
            secret.key().namespace == self.hub_namespace && secret.labels().contains_key(labels::CLUSTER)
        };
        let is_eligible = |secret: &&Secret| {
            in_use
                .as_ref()
                .is_none_or(|key| *key == secret.key() || key.namespace == self.hub_namespace && is_labelled(secret))
        };
        let rank = |secret: &&Secret| (Some(secret.key()) != in_use, !is_labelled(secret), secret.creation_timestamp());
        let chosen = self.secrets.iter().map(|secret| secret.as_ref()).filter(is_eligible).min_by_key(rank);
        chosen.filter(|_| is_short_object_name(self.name))
    }

    /// `cluster` as the Secret would have it. `None` if the Secret's list of namespaces is not valid.
    fn updated_from(&self, mut cluster: WorkerCluster, secret: &Secret) -> Option<WorkerCluster> {
        // Someone's edit stands until the Secret's own list changes.
        let namespaces = discovery::namespaces(secret).ok()?;
        if namespaces != annotation_list(&cluster, labels::COPIED_NAMESPACES) {
            cluster.annotations_mut().insert(labels::COPIED_NAMESPACES.to_owned(), namespaces.join(","));
            cluster.spec.namespaces = namespaces;
        }
        let reference = self.reference(&secret.key());
        cluster.spec.secret_ref = SecretRef { key: cluster.spec.secret_ref.key, ..secret_ref(&reference) };
        cluster.annotations_mut().insert(labels::REGISTERED_BY.to_owned(), reference);
        cluster.annotations_mut().remove(labels::AWAITS_SECRET);
        Some(with_labels_of(cluster, secret))
    }

    fn reference(&self, secret: &Key) -> String {
        if secret.namespace == self.hub_namespace { secret.name.clone() } else { secret.to_string() }
    }
}

/// The Secret for which the hub created the cluster, if it did.
pub fn registering_secret(cluster: &WorkerCluster, hub_namespace: &str) -> Option<Key> {
    Some(secret_key(&secret_ref(cluster.annotations().get(labels::REGISTERED_BY)?), hub_namespace))
}

pub fn secret_key(secret: &SecretRef, hub_namespace: &str) -> Key {
    Key::new(secret.namespace.as_deref().unwrap_or(hub_namespace), &secret.name)
}

/// Parses `name` or `namespace/name`.
fn secret_ref(reference: &str) -> SecretRef {
    let (namespace, name) = reference.split_once('/').map_or((None, reference), |(a, b)| (Some(a.to_owned()), b));
    SecretRef { namespace, name: name.to_owned(), key: None }
}

/// Whether the hub created the `WorkerCluster`, and nobody has added anything that they would miss.
fn is_unedited(cluster: &WorkerCluster) -> bool {
    const OURS: [&str; 3] = [labels::REGISTERED_BY, labels::COPIED_LABELS, labels::COPIED_NAMESPACES];
    let (copied, namespaces) =
        (annotation_list(cluster, labels::COPIED_LABELS), annotation_list(cluster, labels::COPIED_NAMESPACES));
    let written = cluster
        .annotations()
        .get(labels::REGISTERED_BY)
        .map(|secret| WorkerClusterSpec { namespaces, ..spec_for(secret) });
    written.as_ref() == Some(&cluster.spec)
        && cluster.labels().keys().all(|key| copied.contains(key))
        && cluster.annotations().keys().all(|key| OURS.contains(&key.as_str()))
}

fn spec_for(secret: &str) -> WorkerClusterSpec {
    WorkerClusterSpec { secret_ref: secret_ref(secret), ..WorkerClusterSpec::default() }
}

/// `cluster` with the Secret's labels in place of those that it last copied.
fn with_labels_of(mut cluster: WorkerCluster, secret: &Secret) -> WorkerCluster {
    let copied = annotation_list(&cluster, labels::COPIED_LABELS);
    let mut copies = secret.labels().clone();
    copies.remove(labels::CLUSTER);
    let keys = copies.keys().map(String::as_str).collect::<Vec<_>>().join(",");

    let mut all: BTreeMap<_, _> = cluster.metadata.labels.take().unwrap_or_default();
    all.retain(|key, _| !copied.contains(key));
    all.extend(copies);
    cluster.metadata.labels = Some(all).filter(|all| !all.is_empty());
    cluster.annotations_mut().insert(labels::COPIED_LABELS.to_owned(), keys);
    cluster
}

/// The list in one of the hub's annotations.
fn annotation_list(cluster: &WorkerCluster, annotation: &str) -> Vec<String> {
    let list = cluster.annotations().get(annotation);
    list.into_iter().flat_map(|list| list.split_terminator(',')).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn secret(name: &str, day: u8, mut labels: Value) -> Arc<Secret> {
        labels[labels::CLUSTER] = json!("eu");
        let metadata = json!({
            "namespace": "hub", "name": name, "labels": labels,
            "creationTimestamp": format!("2027-01-0{day}T00:00:00Z"),
        });
        Arc::new(serde_json::from_value(json!({"metadata": metadata})).unwrap())
    }

    fn registration<'a>(cluster: Option<&'a WorkerCluster>, secrets: &[&'a Arc<Secret>]) -> Registration<'a> {
        Registration { hub_namespace: "hub", name: "eu", cluster, secrets: secrets.to_vec(), has_runs_under_way: false }
    }

    /// The cluster after one write, which must be the last.
    fn settled(cluster: Option<&WorkerCluster>, secrets: &[&Arc<Secret>]) -> WorkerCluster {
        let Some(Write::Create(cluster) | Write::Replace(cluster)) = registration(cluster, secrets).needed_write()
        else {
            panic!("expected a write");
        };
        assert_eq!(registration(Some(&cluster), secrets).needed_write(), None);
        cluster
    }

    #[test]
    fn labels_follow_the_secret_and_keep_what_people_add() {
        let mut cluster = settled(None, &[&secret("a", 1, json!({"tier": "test", "zone": "1"}))]);
        cluster.labels_mut().insert("owner".into(), "sre".into());
        let cluster = settled(Some(&cluster), &[&secret("a", 1, json!({"tier": "prod"}))]);
        assert_eq!(json!(cluster.labels()), json!({"tier": "prod", "owner": "sre"}));
    }

    #[test]
    fn the_cluster_goes_with_its_secret_unless_edited_or_busy() {
        let cluster = settled(None, &[&secret("a", 1, json!({"tier": "test"}))]);
        assert_eq!(registration(Some(&cluster), &[]).needed_write(), Some(Write::Delete(cluster.clone())));
        assert_eq!(Registration { has_runs_under_way: true, ..registration(Some(&cluster), &[]) }.needed_write(), None);

        let edits: [fn(&mut WorkerCluster); _] = [
            |cluster| cluster.spec.context = Some("other".into()),
            |cluster| drop(cluster.labels_mut().insert("owner".into(), "sre".into())),
            |cluster| drop(cluster.annotations_mut().insert("note".into(), "keep".into())),
        ];
        for edit in edits {
            let mut edited = cluster.clone();
            edit(&mut edited);
            assert_eq!(registration(Some(&edited), &[]).needed_write(), None);
        }
    }

    #[test]
    fn a_restored_cluster_stays_until_its_secret_has_come_back() {
        let secret = secret("a", 1, json!({}));
        let registered = settled(None, &[&secret]);
        let mut restored = registered.clone();
        restored.annotations_mut().insert(labels::AWAITS_SECRET.into(), "snapshot".into());
        assert_eq!(registration(Some(&restored), &[]).needed_write(), None);
        assert_eq!(settled(Some(&restored), &[&secret]), registered);
    }

    #[test]
    fn a_second_secret_waits_until_the_first_goes() {
        let (first, second) = (secret("b", 2, json!({})), secret("a", 1, json!({})));
        let cluster = settled(None, &[&first]);
        let both = registration(Some(&cluster), &[&second, &first]);
        assert_eq!(both.needed_write(), None);
        assert!(
            matches!(&both.ignored_secrets()[..], [(ignored, why)] if **ignored == second && why.contains("Secret b"))
        );
        assert_eq!(settled(Some(&cluster), &[&second]).spec.secret_ref.name, "a");
    }

    fn discovered(namespace: &str, namespaces: &str) -> Arc<Secret> {
        let mut secret = (*secret("a", 1, json!({"argocd.argoproj.io/secret-type": "cluster"}))).clone();
        secret.metadata.namespace = Some(namespace.into());
        secret.data = Some([("namespaces".into(), k8s_openapi::ByteString(namespaces.into()))].into());
        Arc::new(secret)
    }

    #[test]
    fn a_name_never_passes_to_or_from_a_discovered_secret() {
        let (labelled, one, other) = (secret("a", 2, json!({})), discovered("one", ""), discovered("other", ""));
        assert_eq!(settled(None, &[&one, &labelled]).spec.secret_ref.namespace, None);
        for (first, second) in [(&labelled, &one), (&one, &labelled), (&one, &other)] {
            let cluster = settled(None, &[first]);
            for secrets in [vec![second, first], vec![second]] {
                let registration = registration(Some(&cluster), &secrets);
                assert_eq!(registration.needed_write(), None);
                assert!(matches!(&registration.ignored_secrets()[..], [(ignored, _)] if *ignored == second));
            }
        }
    }

    #[test]
    fn namespaces_follow_the_secret_and_a_mistake_widens_nothing() {
        let mut cluster = settled(None, &[&discovered("argocd", "b, a,b,\n")]);
        assert_eq!(cluster.spec.namespaces, ["a", "b"]);
        assert_eq!(registration(Some(&cluster), &[]).needed_write(), Some(Write::Delete(cluster.clone())));

        let mistaken = discovered("argocd", "a b");
        assert_eq!(registration(Some(&cluster), &[&mistaken]).needed_write(), None);
        assert!(registration(None, &[&mistaken]).ignored_secrets()[0].1.contains("`namespaces`"));

        cluster.spec.namespaces.pop();
        assert_eq!(registration(Some(&cluster), &[&discovered("argocd", "a,b")]).needed_write(), None);
        assert_eq!(settled(Some(&cluster), &[&discovered("argocd", "c")]).spec.namespaces, ["c"]);
    }

    #[test]
    fn a_cluster_written_by_hand_is_left_alone() {
        let cluster = WorkerCluster::new("eu", spec_for("theirs"));
        assert_eq!(registration(Some(&cluster), &[]).needed_write(), None);
        assert_eq!(registration(Some(&cluster), &[&secret("a", 1, json!({"tier": "test"}))]).needed_write(), None);
    }

    #[test]
    fn a_label_that_can_name_no_object_is_reported() {
        let secret = secret("a", 1, json!({}));
        let registration = Registration { name: "Prod_EU", ..registration(None, &[&secret]) };
        assert_eq!(registration.needed_write(), None);
        assert!(registration.ignored_secrets()[0].1.contains("Prod_EU cannot name a worker"));
    }
}
