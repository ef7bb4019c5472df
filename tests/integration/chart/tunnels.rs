//! The way from an agent to the hub's listener.

use serde_json::{Value, json};

use super::{DEPLOYMENTS, has_labels, pod_template, port_number, values_with};
use crate::support::deploy::{MANIFEST, documents, find, render_chart, render_chart_in};
use crate::support::tls::loopback_acceptor;
use crate::support::*;

const NAME: &str = "yardmaster-tunnels";

fn tunnels_config(objects: &[Value]) -> Value {
    documents(text(&find(objects, "ConfigMap", "yardmaster-config")["data"]["config.yaml"]))[0]["tunnels"].take()
}

fn may_update_secrets(objects: &[Value]) -> bool {
    let grants = |rule: &Value| rule["resources"][0] == "secrets" && items(&rule["verbs"]).contains(&json!("update"));
    items(&find(objects, "Role", "yardmaster")["rules"]).iter().any(grants)
}

#[test]
fn by_default_the_hub_has_no_listener_for_agents_and_no_rights_for_them() {
    let objects = documents(MANIFEST);
    assert_eq!((tunnels_config(&objects), may_update_secrets(&objects)), (Value::Null, false));
    assert!(!MANIFEST.contains("tunnels") && !MANIFEST.contains("8443"));
}

#[tokio::test]
async fn each_route_leads_to_the_listener_of_the_hub_and_its_shards() {
    let env = TestEnv::new().await;
    for (secret, port, protocol) in [("", 80, Value::Null), ("agents-tls", 443, json!("HTTPS"))] {
        let values = values_with(json!({
            "serviceMonitor": {"enabled": true},
            "extraEnv": [{"name": "HOME", "value": "/plugins"}],
            "tunnels": {
                "url": "https://agents.test:9443/",
                "tlsSecretName": secret,
                "ingress": {"enabled": true},
                "httpRoute": {"enabled": true, "parentRefs": [{"name": "edge"}]},
            },
        }));
        let objects = render_chart_in(&env.namespace, values).await.unwrap();
        let [service, ingress, route] = ["Service", "Ingress", "HTTPRoute"].map(|kind| find(&objects, kind, NAME));
        let (service_port, config) = (&service["spec"]["ports"][0], tunnels_config(&objects));
        assert_eq!((&service_port["port"], &config["url"]), (&json!(port), &json!("https://agents.test:9443")));

        let (rule, route) = (&ingress["spec"]["rules"][0], &route["spec"]);
        let (path, backend) = (&rule["http"]["paths"][0], &route["rules"][0]["backendRefs"][0]);
        assert_eq!([&rule["host"], &route["hostnames"][0]], ["agents.test"; 2]);
        assert_eq!([&path["path"], &route["rules"][0]["matches"][0]["path"]["value"]], ["/agents"; 2]);
        assert_eq!(path["backend"]["service"], json!({"name": NAME, "port": {"name": service_port["name"]}}));
        assert_eq!(*backend, json!({"name": NAME, "port": port}));
        assert_eq!(ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/backend-protocol"], protocol);

        let pods = DEPLOYMENTS.map(|name| pod_template(&objects, name));
        assert_eq!(pods.map(|pod| has_labels(pod, &service["spec"]["selector"])), [true, true, false]);
        for pod in &pods[..2] {
            assert_eq!(config["listen"], format!("0.0.0.0:{}", port_number(pod, text(&service_port["targetPort"]))));
            assert_eq!(config["relayListen"], format!("0.0.0.0:{}", port_number(pod, "relay")));
            let container = &pod["spec"]["containers"][0];
            assert_eq!([&container["env"][0]["name"], &container["env"][1]["name"]], ["POD_IP", "HOME"]);
            assert_eq!(container["volumeMounts"][1]["mountPath"], config["tlsFolder"]);
            assert_eq!(text(&pod["spec"]["volumes"][1]["secret"]["secretName"]), secret);
        }
        assert!(may_update_secrets(&objects));
        let scraped = &find(&objects, "ServiceMonitor", "yardmaster")["spec"]["selector"]["matchLabels"];
        assert!(!has_labels(service, scraped), "Prometheus would scrape the agents' port");

        for object in [service, ingress, find(&objects, "Deployment", "yardmaster")] {
            env.hub_cluster().apply(&object.to_string()).await.unwrap();
        }
    }
}

#[tokio::test]
async fn agents_get_the_hubs_image_unless_the_values_name_another_and_get_the_authority_as_it_is() {
    let (image, authority) = (json!({"repository": "team/yardmaster", "tag": "edge"}), loopback_acceptor().1);
    let config = tunnels_config(&render_chart(values_with(json!({"image": image}))).await.unwrap());
    assert_eq!((text(&config["agentImage"]), config.get("ca")), ("team/yardmaster:edge", None));

    for ca in [authority.replace('\n', "\r\n"), authority] {
        let values = values_with(json!({"tunnels": {"agentImage": "mirror/yardmaster:1", "ca": ca}}));
        let config = tunnels_config(&render_chart(values).await.unwrap());
        assert_eq!([&config["agentImage"], &config["ca"]], ["mirror/yardmaster:1", &ca]);
    }
}

#[tokio::test]
async fn values_that_would_expose_plain_http_or_reach_no_hub_are_refused() {
    let with_key = loopback_acceptor().1 + &rcgen::KeyPair::generate().unwrap().serialize_pem();
    for (tunnels, expected) in [
        (json!({"service": {"type": "LoadBalancer"}}), "a LoadBalancer would expose the tunnels without TLS"),
        (json!({"service": {"type": "NodePort"}}), "a NodePort would expose the tunnels without TLS"),
        (json!({"url": ""}), "set tunnels.url"),
        (json!({"url": "http://agents.test"}), "with https://"),
        (json!({"url": "https://agents.test/hub"}), "no path"),
        (json!({"ca": "ca.crt"}), "--set-file"),
        (json!({"ca": with_key}), "and no key"),
        (json!({"httpRoute": {"enabled": true}}), "tunnels.httpRoute needs parentRefs"),
    ] {
        assert_contains(&render_chart(values_with(json!({"tunnels": tunnels}))).await.unwrap_err(), expected);
    }
    let misplaced = json!({"config": {"tunnels": {"url": "https://agents.test"}}});
    assert_contains(&render_chart(misplaced).await.unwrap_err(), "move its keys to tunnels");

    let secured = json!({"tunnels": {"tlsSecretName": "tls", "service": {"type": "LoadBalancer"}}});
    let objects = render_chart(values_with(secured)).await.unwrap();
    assert_eq!(find(&objects, "Service", NAME)["spec"]["type"], "LoadBalancer");
}
