//! Which token a cloud's kubeconfig asks for, and where the config lets it go. No test here obtains one.

use serde_json::{Value, json};

use super::{read_argo, read_secret};
use crate::cloud::{AKS_SERVER_ID, Region, TokenRequest};
use crate::fleet::credentials::Credentials;
use crate::fleet::credentials::issuer::Issuer;
use crate::runtime::config::{Role, Workers};

const SERVER: &str = "https://0a1b.gr7.eu-west-1.eks.example.com";
const ROLE: &str = "arn:aws:iam::123456789012:role/deploy";
const ACCOUNT: &str = "deploy@shop.iam.gserviceaccount.com";
const GET_TOKEN: &str = "aws eks get-token --cluster-name eu";

fn config(value: Value) -> Workers {
    serde_json::from_value(value).unwrap()
}

fn all_listed() -> Workers {
    config(json!({
        "allowInsecureTls": true,
        "eks": {"servers": [SERVER], "roles": [ROLE]},
        "gke": {"servers": [SERVER], "serviceAccounts": [ACCOUNT]},
        "aks": {"servers": [SERVER]},
    }))
}

/// Reads a kubeconfig whose plugin is `line`, which may begin with variables as in a shell.
fn read(line: &str, mut cluster: Value, workers_config: &Workers) -> Result<Credentials, String> {
    let variables = line.split(' ').map_while(|word| word.split_once('='));
    let env: Vec<_> = variables.map(|(name, value)| json!({"name": name, "value": value})).collect();
    let words: Vec<_> = line.split(' ').skip(env.len()).collect();
    let exec = json!({"command": words[0], "args": words[1..], "env": env, "provideClusterInfo": true});
    cluster["server"] = json!(SERVER);
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"exec": exec}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
    });
    read_secret(&[("kubeconfig", &kubeconfig.to_string())], json!({"secretRef": {"name": "s"}}), workers_config)
        .map_err(|error| error.to_string())
}

fn eks(region: &str, role: &str) -> TokenRequest {
    TokenRequest::Eks { cluster: "eu".into(), region: Region::parse(region), role: Role::parse(role) }
}

fn gke(account: &str) -> TokenRequest {
    TokenRequest::Gke { service_account: account.to_owned().try_into().ok() }
}

#[test]
fn each_tools_command_is_read_as_the_token_that_it_would_print() {
    let kubelogin = |rest: &str| format!("kubelogin get-token --server-id {AKS_SERVER_ID} {rest}");
    let cases = [
        ("aws --region us-east-2 eks get-token --cluster-name eu --output json".into(), eks("us-east-2", "")),
        (
            format!("AWS_PROFILE=ann aws --region us-east-2 eks get-token --cluster-id eu --role {ROLE}"),
            eks("us-east-2", ROLE),
        ),
        (format!("C:\\bin\\aws.exe eks get-token --cluster-name=eu --role-arn={ROLE}"), eks("eu-west-1", ROLE)),
        ("AWS_DEFAULT_REGION=us-east-2 aws-iam-authenticator token -i eu".into(), eks("us-east-2", "")),
        ("argocd-k8s-auth aws --cluster-name eu".into(), eks("eu-west-1", "")),
        ("/opt/google-cloud-sdk/bin/gke-gcloud-auth-plugin".into(), gke("")),
        ("gke-gcloud-auth-plugin.exe --use_application_default_credentials".into(), gke("")),
        (format!("gke-gcloud-auth-plugin --impersonate_service_account={ACCOUNT}"), gke(ACCOUNT)),
        ("argocd-k8s-auth gcp".into(), gke("")),
        (kubelogin("--environment AzurePublicCloud --client-id c --tenant-id t --login devicecode"), TokenRequest::Aks),
        (format!("AZURE_CONFIG_DIR=/home/ann {}", kubelogin("--login azurecli")), TokenRequest::Aks),
        (kubelogin("--login msi --identity-resource-id /subscriptions/s"), TokenRequest::Aks),
        (
            kubelogin("-l workloadidentity --authority-host https://other.example --federated-token-file /a"),
            TokenRequest::Aks,
        ),
        ("AAD_LOGIN_METHOD=workloadidentity AZURE_CLIENT_ID=c argocd-k8s-auth azure".into(), TokenRequest::Aks),
    ];
    for (line, expected) in cases {
        let credentials = read(&line, json!({}), &all_listed()).unwrap();
        assert!(credentials.uses_cloud_identity() && credentials.issuer == Some(Issuer::Cloud(expected)), "{line}");
    }
}

#[test]
fn argo_cds_aws_auth_config_needs_no_program() {
    let aws = json!({"awsAuthConfig": {"clusterName": "eu", "roleARN": ROLE, "profile": "/argo/profile"}});
    let credentials = read_argo(SERVER, &aws.to_string(), &all_listed()).unwrap();
    assert!(credentials.issuer == Some(Issuer::Cloud(eks("eu-west-1", ROLE))));
}

#[test]
fn argo_cds_aws_auth_config_runs_the_program_that_lists_its_server() {
    let entry = |command: &str, args: &[&str], server: &str| json!({"command": command, "args": args, "flags": {"--cluster-name": null}, "servers": [server]});
    let plugins =
        [entry("argocd-k8s-auth", &["aws"], "https://other.example"), entry("aws", &["eks", "get-token"], SERVER)];
    let aws = json!({"awsAuthConfig": {"clusterName": "eu"}});
    let credentials = read_argo(SERVER, &aws.to_string(), &config(json!({"execPlugins": plugins}))).unwrap();
    assert!(matches!(credentials.issuer, Some(Issuer::Plugin(_))));
}

#[test]
fn a_command_that_asks_for_anything_else_is_refused_without_quoting_a_value() {
    let cases = [
        (format!("{GET_TOKEN} --endpoint-url https://s3cret.example"), "--endpoint-url"),
        (format!("{GET_TOKEN} --region s3cret.example/"), "a region such as"),
        (format!("{GET_TOKEN} --role s3cret"), "a role such as"),
        (format!("{GET_TOKEN} s3cret"), "an unknown argument"),
        (format!("AWS_SECRET_ACCESS_KEY=s3cret {GET_TOKEN}"), "AWS_SECRET_ACCESS_KEY"),
        ("aws eks get-token".into(), "the cluster's name"),
        ("aws eks get-token --cluster-name a\ns3cret".into(), "the cluster's name"),
        ("aws sts get-session-token".into(), "would run aws"),
        ("gke-gcloud-auth-plugin --impersonate_service_account=../s3cret@a".into(), "service account's address"),
        ("kubelogin get-token --server-id https://s3cret.example".into(), "AKS's own server id"),
        ("AAD_SERVER_APPLICATION_ID=s3cret argocd-k8s-auth azure".into(), "AKS's own server id"),
        (format!("kubelogin get-token --server-id {AKS_SERVER_ID} --client-secret s3cret"), "--client-secret"),
        ("kubelogin get-token --oidc-client-secret=s3cret".into(), "would run kubelogin"),
    ];
    for (line, expected) in cases {
        let message = read(&line, json!({}), &all_listed()).unwrap_err();
        assert!(message.contains(expected) && !message.contains("s3cret"), "{line}: {message}");
    }
}

#[test]
fn what_is_not_listed_is_refused_with_the_line_that_lists_it() {
    let cluster = json!({"proxy-url": "http://ann:s3cret@proxy", "tls-server-name": "eu"});
    let cases = [
        (format!("{GET_TOKEN} --role {ROLE}"), "eks", &["servers", "roles"][..]),
        (
            format!("gke-gcloud-auth-plugin --impersonate_service_account={ACCOUNT}"),
            "gke",
            &["servers", "serviceAccounts"],
        ),
        ("argocd-k8s-auth azure".to_owned(), "aks", &["servers"]),
    ];
    for (line, cloud, lists) in cases {
        let mut workers = json!({});
        for list in lists {
            let message = read(&line, cluster.clone(), &config(workers.clone())).unwrap_err();
            let (_, entry) = message.split_once(&format!("to workers.{cloud}.{list} in the hub's config: ")).unwrap();
            workers[cloud][list] = serde_saphyr::from_str(entry).unwrap();
            assert!(!message.contains("s3cret"), "{message}");
        }
        assert!(read(&line, cluster.clone(), &config(workers)).unwrap().uses_cloud_identity());
    }
}

#[test]
fn a_server_that_is_listed_for_one_cloud_gets_no_token_of_another() {
    let message =
        read("gke-gcloud-auth-plugin", json!({}), &config(json!({"eks": {"servers": [SERVER]}}))).unwrap_err();
    assert!(message.contains("workers.gke.servers"), "{message}");
}

#[test]
fn no_other_field_of_a_kubeconfig_can_divert_the_token_from_a_listed_server() {
    let mut workers = all_listed();
    workers.exec_plugins = serde_json::from_value(json!([{"command": "login", "servers": [SERVER]}])).unwrap();
    let cases = [
        (json!({"proxy-url": "socks5://other.example"}), "not listed"),
        (json!({"tls-server-name": "other.example"}), "not listed"),
        (json!({"certificate-authority-data": pem::encode(&pem::Pem::new("CERTIFICATE", "abc"))}), "not listed"),
        (json!({"insecure-skip-tls-verify": true}), "does not verify"),
    ];
    for line in [GET_TOKEN, "login"] {
        assert!(read(line, json!({}), &workers).is_ok());
        for (cluster, expected) in &cases {
            let message = read(line, cluster.clone(), &workers).unwrap_err();
            assert!(message.contains(expected), "{line}, {cluster}: {message}");
        }
    }
}

#[test]
fn a_listed_plugin_runs_only_for_the_servers_of_its_own_entry() {
    let entry = |servers: &[&str]| {
        let (args, flags) = (["eks", "get-token"], json!({"--cluster-name": null}));
        json!({"command": "aws", "args": args, "flags": flags, "servers": servers})
    };
    let uses_cloud = |workers| read(GET_TOKEN, json!({}), &config(workers)).map(|it| it.uses_cloud_identity());
    let eks = json!({"servers": [SERVER]});
    assert_eq!(uses_cloud(json!({"execPlugins": [entry(&[]), entry(&[SERVER])], "eks": eks})), Ok(false));
    assert_eq!(uses_cloud(json!({"execPlugins": [entry(&[])], "eks": eks})), Ok(true));

    let other = json!({"command": "login", "servers": [SERVER]});
    let message = uses_cloud(json!({"execPlugins": [entry(&[]), other]})).unwrap_err();
    assert!(
        message.ends_with(&format!("workers.execPlugins in the hub's config: - {{url: \"{SERVER}\"}}")),
        "{message}"
    );
}

#[test]
fn a_plugin_is_told_the_exec_extension_and_no_other() {
    let workers = config(json!({"execPlugins": [{"command": "login", "servers": [SERVER]}]}));
    let with = |extension: Value| {
        let ours = json!({"name": "client.authentication.k8s.io/exec", "extension": extension});
        read("login", json!({"extensions": [{"name": "other", "extension": {"a": 1}}, ours]}), &workers)
    };
    assert_eq!(with(json!({"audience": "eu"})).unwrap().endpoint.cluster_info()["config"], json!({"audience": "eu"}));
    assert!(with(json!("a".repeat(40_000))).unwrap_err().contains("32 KiB"));
    assert_eq!(read("login", json!({}), &workers).unwrap().endpoint.cluster_info().get("config"), None);
}
