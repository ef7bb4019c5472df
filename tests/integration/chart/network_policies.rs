//! Who may reach which port. The sandbox has no network plugin, so these tests evaluate the rules themselves.

use serde_json::{Value, json};

use super::{DEPLOYMENTS, has_labels, pod_template, port_number, values_with};
use crate::support::deploy::{find, render_chart};
use crate::support::*;

/// The other end of a connection.
#[derive(Clone, Copy)]
enum Peer<'a> {
    /// The pods of one of the chart's Deployments.
    Deployment(&'a str),
    /// Any pod in another namespace.
    Namespace(&'a str),
    /// An address outside the cluster, as a block of one.
    Address(&'a str),
}

const STRANGER: Peer = Peer::Address("203.0.113.9/32");

impl Peer<'_> {
    fn is_matched_by(self, selector: &Value, objects: &[Value]) -> bool {
        match self {
            Self::Deployment(name) => {
                let labels = &selector["podSelector"]["matchLabels"];
                labels.is_object() && has_labels(pod_template(objects, name), labels)
            }
            Self::Namespace(name) => *selector == namespace(name),
            Self::Address(block) => selector["ipBlock"]["cidr"] == block,
        }
    }
}

fn namespace(name: &str) -> Value {
    json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}})
}

/// `direction` is `Ingress` or `Egress`. A pod that no policy selects is open, and an empty list matches everything.
fn allows(objects: &[Value], deployment: &str, direction: &str, peer: Peer, port: &Value) -> bool {
    let applies = |spec: &&Value| {
        items(&spec["policyTypes"]).contains(&json!(direction))
            && has_labels(pod_template(objects, deployment), &spec["podSelector"]["matchLabels"])
    };
    let policies = Vec::from_iter(objects.iter().map(|object| &object["spec"]).filter(applies));
    let (rules, peers) = if direction == "Ingress" { ("ingress", "from") } else { ("egress", "to") };
    let matches = |rule: &Value| {
        let (ports, peers) = (items(&rule["ports"]), items(&rule[peers]));
        (ports.is_empty() || ports.iter().any(|it| it["port"] == *port))
            && (peers.is_empty() || peers.iter().any(|selector| peer.is_matched_by(selector, objects)))
    };
    policies.is_empty() || policies.iter().flat_map(|spec| items(&spec[rules])).any(matches)
}

/// The names of the ports of `deployment` that `peer` may connect to.
fn open_ports<'a>(objects: &'a [Value], deployment: &str, peer: Peer) -> Vec<&'a str> {
    let ports = items(&pod_template(objects, deployment)["spec"]["containers"][0]["ports"]).iter();
    let open = ports.filter(|port| allows(objects, deployment, "Ingress", peer, &port["containerPort"]));
    open.map(|port| text(&port["name"])).collect()
}

#[tokio::test]
async fn by_default_only_the_relay_and_undeclared_ports_are_closed() {
    let objects = render_chart(values_with(json!({}))).await.unwrap();
    let [hub, shard, console] = DEPLOYMENTS;
    for name in [hub, shard] {
        for peer in [STRANGER, Peer::Namespace("monitoring"), Peer::Deployment(console)] {
            assert_eq!(open_ports(&objects, name, peer), ["http", "tunnels"]);
        }
        for peer in [hub, shard].map(Peer::Deployment) {
            assert_eq!(open_ports(&objects, name, peer), ["http", "tunnels", "relay"]);
        }
    }
    assert_eq!(open_ports(&objects, console, STRANGER), ["http"]);
    for name in DEPLOYMENTS {
        assert!(!allows(&objects, name, "Ingress", STRANGER, &json!(22)), "{name}");
        assert!(allows(&objects, name, "Egress", STRANGER, &json!(6443)), "{name}");
    }

    let without = render_chart(values_with(json!({"networkPolicy": {"enabled": false}}))).await.unwrap();
    assert!(without.iter().all(|object| object["kind"] != "NetworkPolicy"));
}

#[tokio::test]
async fn each_value_narrows_its_own_port_and_the_relay_and_dns_still_work() {
    let (worker, provider) = ("198.51.100.1/32", "198.51.100.2/32");
    let policy = json!({
        "metricsFrom": [namespace("monitoring")],
        "consoleFrom": [namespace("ingress")],
        "tunnelsFrom": [{"ipBlock": {"cidr": worker}}],
        "extraIngress": [{"ports": [{"port": 15008}]}],
        "hubEgress": [{"to": [{"ipBlock": {"cidr": worker}}]}],
        "consoleEgress": [{"to": [{"ipBlock": {"cidr": provider}}]}],
    });
    let env = TestEnv::new().await;
    let objects = deploy::render_chart_in(&env.namespace, values_with(json!({"networkPolicy": policy}))).await.unwrap();
    let [hub, shard, console] = DEPLOYMENTS;
    let cases: [(_, &[&str], &[&str]); _] = [
        (STRANGER, &[], &[]),
        (Peer::Namespace("monitoring"), &["http"], &[]),
        (Peer::Namespace("ingress"), &[], &["http"]),
        (Peer::Address(worker), &["tunnels"], &[]),
        (Peer::Deployment(shard), &["relay"], &[]),
    ];
    for (peer, of_hub, of_console) in cases {
        assert_eq!(DEPLOYMENTS.map(|name| open_ports(&objects, name, peer)), [of_hub, of_hub, of_console]);
    }
    let who_may = |direction, peer, port: &Value| DEPLOYMENTS.map(|name| allows(&objects, name, direction, peer, port));
    assert_eq!(who_may("Ingress", STRANGER, &json!(15008)), [true; 3]);
    assert_eq!(who_may("Egress", STRANGER, &json!(443)), [false; 3]);
    assert_eq!(who_may("Egress", Peer::Namespace("kube-system"), &json!(53)), [true; 3]);
    assert_eq!(who_may("Egress", Peer::Address(worker), &json!(443)), [true, true, false]);
    assert_eq!(who_may("Egress", Peer::Address(provider), &json!(443)), [false, false, true]);
    let relay = port_number(pod_template(&objects, hub), "relay");
    assert_eq!(who_may("Egress", Peer::Deployment(hub), relay), [true, true, false]);

    for name in [hub, console] {
        env.hub_cluster().apply(&find(&objects, "NetworkPolicy", name).to_string()).await.unwrap();
    }
}

#[tokio::test]
async fn a_misspelled_rule_is_refused_since_it_would_admit_everyone() {
    for (policy, expected) in [
        (json!({"metricsFrom": [{"namespaceSelector": {"name": "monitoring"}}]}), "namespaceSelector"),
        (json!({"tunnelsFrom": [{"cidr": "198.51.100.0/24"}]}), "cidr"),
        (json!({"hubEgress": [{"from": [namespace("monitoring")]}]}), "hubEgress"),
        (json!({"extraIngress": [{"port": 15008}]}), "extraIngress"),
    ] {
        assert_contains(&render_chart(json!({"networkPolicy": policy})).await.unwrap_err(), expected);
    }
}
