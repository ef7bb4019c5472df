//! Any bytes as a kubeconfig, an Argo CD config or a certificate: what is accepted goes over verified
//! TLS and uses none of the hub's own powers, and no refusal quotes the token.

use std::sync::LazyLock;

use base64::Engine;
use serde_json::json;

use super::{BASE64, Credentials, ExpiringLogin, Login, argo};
use crate::api::WorkerClusterSpec;
use crate::runtime::config::Workers;

const TOKEN: &str = "s3cret-token";

/// The smallest X.509 version 1 certificate that parses, in DER. It expires in 2030.
const CERTIFICATE: &[u8] = b"\x30\x48\x30\x3b\x02\x01\x01\x30\x05\x06\x03\x2b\x65\x70\x30\x00\
    \x30\x1e\x17\x0d200101000000Z\x17\x0d300101000000Z\
    \x30\x00\x30\x0b\x30\x05\x06\x03\x2b\x65\x70\x03\x02\x00\x00\x30\x05\x06\x03\x2b\x65\x70\x03\x02\x00\x00";

static POLICY: LazyLock<Workers> = LazyLock::new(|| {
    let servers = json!(["https://eu.example", {"url": "https://eu.example:6443/k8s", "tlsServerName": "eu.example"}]);
    let plugin =
        json!({"command": "aws", "args": ["eks", "get-token"], "flags": {"--cluster-name": null}, "servers": servers});
    let cloud = json!({"servers": servers});
    serde_json::from_value(json!({"execPlugins": [plugin], "eks": cloud, "gke": cloud, "aks": cloud}))
        .unwrap_or_default()
});

pub fn seeds() -> Vec<Vec<u8>> {
    let kubeconfig = |cluster: &str, user: &str| {
        format!(
            "current-context: a\ncontexts: [{{name: a, context: {{cluster: c, user: u}}}}]\n\
             clusters:\n- name: c\n  cluster:\n    server: https://eu.example:6443/k8s\n    {cluster}\n\
             users:\n- name: u\n  user:\n    {user}\n"
        )
    };
    let exec = "exec: {apiVersion: client.authentication.k8s.io/v1, command: aws, env: [{name: A, value: b}], \
                args: [eks, get-token, --cluster-name, eu]}";
    let texts = [
        kubeconfig("proxy-url: socks5://a:b%40@[::1]:1080", "token: e30.eyJleHAiOjF9.c2ln"),
        kubeconfig("tls-server-name: eu.example", exec),
        kubeconfig("tls-server-name: eu.example", "exec: {command: kubelogin, args: [get-token, --server-id=a]}"),
        kubeconfig("certificate-authority-data: YQ==", "client-key-data: YQ==\n    as: someone"),
        kubeconfig("insecure-skip-tls-verify: true", "tokenFile: /token"),
        r#"{"bearerToken": "t", "awsAuthConfig": {"clusterName": "eu"}, "tlsClientConfig": {"insecure": false}}"#
            .into(),
    ];
    texts.into_iter().map(String::into_bytes).chain([CERTIFICATE.to_vec()]).collect()
}

pub fn check(input: &[u8]) {
    let with_a_token = [input, format!("\n    token: {TOKEN}\n").as_bytes()].concat();
    let (plain, server) = (BASE64.encode(input), BASE64.encode("https://eu.example"));
    let secrets = [
        json!({"data": {"kubeconfig": plain}}),
        json!({"data": {"kubeconfig": BASE64.encode(with_a_token)}}),
        json!({"metadata": {"labels": {argo::TYPE_LABEL: "cluster"}}, "data": {"server": server, "config": plain}}),
    ];
    for secret in secrets.into_iter().flat_map(serde_json::from_value) {
        match Credentials::read(&secret, &WorkerClusterSpec::default(), &POLICY) {
            Ok(credentials) => assert_harmless(&credentials),
            Err(error) => {
                let is_quoted = |text: &str| text.contains(TOKEN);
                assert!(!is_quoted(&error.to_string()) || is_quoted(&String::from_utf8_lossy(input)), "{error}");
            }
        }
    }
    let pem = pem::encode(&pem::Pem::new("CERTIFICATE", input));
    let expiry = Login { token: None, certificate: Some(pem.into()), key: None }.expiry();
    assert!(expiry.is_some() || input != CERTIFICATE);
}

fn assert_harmless(credentials: &Credentials) {
    std::hint::black_box((credentials.address(), credentials.expiry()));
    let config = credentials.to_config(&ExpiringLogin { login: credentials.login.clone(), expires_at: None });
    assert!(config.cluster_url.scheme_str() == Some("https") && !config.accept_invalid_certs);
    let login = &config.auth_info;
    assert!(login.exec.is_none() && login.auth_provider.is_none());
    assert!([&login.token_file, &login.client_certificate, &login.client_key].iter().all(|path| path.is_none()));
}
