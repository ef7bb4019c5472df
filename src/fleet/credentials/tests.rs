mod clouds;

use std::collections::BTreeMap;

use serde_json::json;

use super::*;

const TOKEN: &str = "s3cret-token";

fn kubeconfig(cluster: &str, user: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Config\ncurrent-context: eu\n\
         contexts:\n- name: eu\n  context: {{cluster: c, user: u}}\n\
         clusters:\n- name: c\n  cluster:\n    server: https://eu.example.com/k8s/c-1\n    {cluster}\n\
         users:\n- name: u\n  user:\n    token: {TOKEN}\n    {user}\n"
    )
}

fn read_secret(data: &[(&str, &str)], spec: serde_json::Value, workers_config: &Workers) -> Result<Credentials, Error> {
    let data: BTreeMap<_, _> = data.iter().map(|(key, text)| (key, BASE64.encode(text))).collect();
    let secret = serde_json::from_value(json!({"data": data})).unwrap();
    Credentials::read(&secret, &serde_json::from_value(spec).unwrap(), workers_config)
}

fn read(text: &str) -> Result<Credentials, Error> {
    read_secret(&[("kubeconfig", text)], json!({"secretRef": {"name": "s"}}), &Workers::default())
}

#[test]
fn a_kubeconfig_means_the_same_however_it_was_saved() {
    let clean = kubeconfig("", "");
    let as_json = serde_saphyr::from_str::<serde_json::Value>(&clean).unwrap().to_string();
    let forms = [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        format!("# exported on Monday\n---\n{clean}---\n"),
        format!("{clean}preferences: {{}}\nfuture: field\n"),
        clean.replace("current-context: eu", "current-context: ''"),
        clean.replace(TOKEN, &format!("|\n      {TOKEN}")),
        clean.replace(": eu\n", ": 1.10\n"),
        clean.replace("users:", "---\nusers:"),
        kubeconfig("insecure-skip-tls-verify: false", "exec: null"),
        format!("{clean}- name: unused\n  user: {{exec: {{command: aws}}}}\n"),
        as_json,
    ];
    let expected = read(&clean).unwrap();
    assert_eq!(expected.endpoint.server, "https://eu.example.com/k8s/c-1");
    assert_eq!(expected.login.token.as_deref(), Some(TOKEN));
    for form in forms {
        assert_eq!(read(&form).as_ref(), Ok(&expected), "{form}");
    }
}

#[test]
fn a_field_that_would_run_a_program_read_a_file_or_weaken_tls_is_refused_by_name() {
    let cases = [
        ("exec", kubeconfig("", "exec: {command: touch}")),
        ("auth-provider", kubeconfig("", "auth-provider: {name: gcp}")),
        ("tokenFile", kubeconfig("", "tokenFile: /var/run/token")),
        ("client-certificate", kubeconfig("", "client-certificate: /a.crt")),
        ("client-key", kubeconfig("", "client-key: /a.key")),
        ("certificate-authority", kubeconfig("certificate-authority: /ca.crt", "")),
        ("insecure-skip-tls-verify", kubeconfig("insecure-skip-tls-verify: true", "")),
        ("server", kubeconfig("", "").replace("https", "HTTP")),
    ];
    for (expected, text) in cases {
        assert!(
            matches!(read(&text), Err(Error::Unsafe { field, .. } | Error::Exec { field, .. }) if field == expected),
            "{expected}"
        );
    }
}

#[test]
fn the_hubs_config_can_allow_insecure_tls() {
    let text = kubeconfig("insecure-skip-tls-verify: true", "");
    let credentials = read_secret(
        &[("kubeconfig", &text)],
        json!({"secretRef": {"name": "s"}}),
        &Workers { allow_insecure_tls: true, ..Workers::default() },
    );
    assert!(credentials.unwrap().endpoint.to_config().accept_invalid_certs);
}

#[test]
fn a_broken_kubeconfig_gives_its_cause_and_never_its_token() {
    let clean = kubeconfig("", "");
    let two_contexts = clean.replace("current-context: eu\ncontexts:", "contexts:\n- {name: us, context: {}}");
    let cases = [
        (BASE64.encode(&clean), "encoded twice"),
        (String::new(), "no context"),
        (TOKEN.to_owned(), "is no kubeconfig"),
        (clean.replace("token: ", "token: \""), "at line"),
        (clean.replace("user:\n    token:", "user:"), "at line"),
        (format!("```yaml\n{clean}```\n"), "Markdown fence"),
        (clean.replacen(": ", ":\u{a0}", 1), "no-break spaces"),
        (clean.replace("    ", "\t"), "not tabs"),
        ("// eu\n{\"clusters\": [],\n\"users\": []}".to_owned(), "// comments"),
        (two_contexts, "one of: us, eu"),
        (clean.replace("name: u\n", "name: v\n"), "no user named \"u\"; it has: v"),
        (clean.replace("https://", &format!("https://me:{TOKEN}@")), "`server` must be"),
        (clean.replace(TOKEN, &format!("Bearer {TOKEN}")), "`token` must be"),
        (kubeconfig(&format!("proxy-url: ftp://me:{TOKEN}@proxy"), ""), "`proxy-url` must be"),
        (kubeconfig(&format!("proxy-url: http://me:1/{TOKEN}@proxy"), ""), "percent-encoded"),
        (kubeconfig("tls-server-name: https://eu", ""), "`tls-server-name` must be"),
        (clean.replace(".com", ".com:port"), "`server` must be"),
        (clean.replace("c-1", &"c".repeat(65_000)), "`server` must be"),
        (clean.replace(TOKEN, "REDACTED"), "--raw"),
        (kubeconfig("certificate-authority-data: aGVsbG8=", ""), "PEM certificates"),
        (kubeconfig("certificate-authority-data: DATA+OMITTED", ""), "--flatten"),
        (kubeconfig("", "client-key-data: aGVsbG8="), "together with"),
    ];
    for (text, expected) in cases {
        let message = read(&text).unwrap_err().to_string();
        assert!(message.contains(expected) && !message.contains(TOKEN), "{expected}: {message}");
    }
}

#[test]
fn the_key_and_the_context_can_be_left_out_or_named() {
    let clean = kubeconfig("", "");
    let read = |data: &[(&str, &str)], spec| read_secret(data, spec, &Workers::default()).map(drop);
    let unnamed = || json!({"secretRef": {"name": "s"}});
    assert_eq!(read(&[("config", "junk"), ("value", &clean)], unnamed()), Ok(()));
    assert_eq!(read(&[("eu.yaml", &clean)], unnamed()), Ok(()));
    assert_eq!(read(&[("kubeconfig", "junk"), ("b", &clean)], json!({"secretRef": {"name": "s", "key": "b"}})), Ok(()));

    let error = read(&[("a", &clean), ("b", &clean)], unnamed()).unwrap_err();
    assert!(error.to_string().ends_with("its keys are: a, b"), "{error}");
    let error = read(&[("a", &clean)], json!({"secretRef": {"name": "s"}, "context": "us"})).unwrap_err();
    assert!(error.to_string().ends_with("no context named \"us\"; it has: eu"), "{error}");
}

#[test]
fn an_address_ignores_spelling_and_logins_but_not_the_path_or_the_proxy() {
    let address = |server: &str, proxy: &str| {
        let text = kubeconfig(&format!("proxy-url: '{proxy}'"), "").replace("eu.example.com/k8s/c-1", server);
        read(&text).unwrap().address()
    };
    assert_eq!(address("a.example/c", "socks5://p"), address("A.example.:443/c/", "socks5h://me:pw@P:1080"));
    for other in [address("a.example/d", ""), address("a.example:6443/c", ""), address("a.example/c", "http://p")] {
        assert_ne!(address("a.example/c", ""), other);
    }
}

fn read_argo(server: &str, config: &str, workers_config: &Workers) -> Result<Credentials, Error> {
    let data = json!({"server": BASE64.encode(server), "config": BASE64.encode(config)});
    let secret = json!({"metadata": {"labels": {argo::TYPE_LABEL: "cluster"}}, "data": data});
    Credentials::read(&serde_json::from_value(secret).unwrap(), &WorkerClusterSpec::default(), workers_config)
}

#[test]
fn an_argo_cd_secret_means_what_the_same_kubeconfig_does() {
    let tls = json!({"serverName": "eu", "certData": "YQ==", "keyData": "Yg==", "insecure": false});
    let config = json!({"bearerToken": TOKEN, "proxyUrl": "http://p:1", "tlsClientConfig": tls, "future": 1});
    let same = kubeconfig(
        "proxy-url: http://p:1\n    tls-server-name: eu",
        "client-certificate-data: YQ==\n    client-key-data: Yg==",
    );
    for text in [config.to_string(), format!("\u{feff}{config:#}\n").replace('\n', "\r\n").replace("  ", "\t")] {
        assert_eq!(read_argo("https://eu.example.com/k8s/c-1\n", &text, &Workers::default()), Ok(read(&same).unwrap()));
    }
}

#[test]
fn a_broken_argo_cd_secret_is_explained_in_its_own_words() {
    let cases = [
        (
            "https://eu",
            json!({"tlsClientConfig": {"insecure": true}}).to_string(),
            "`tlsClientConfig.insecure` is refused",
        ),
        ("https://eu", json!({"awsAuthConfig": {"clusterName": "a"}}).to_string(), "workers.eks.servers"),
        ("https://eu", json!({"tlsClientConfig": TOKEN}).to_string(), "is no Argo CD config, at line 1"),
        ("https://eu", BASE64.encode(json!({"bearerToken": TOKEN}).to_string()), "encoded twice"),
        ("https://kubernetes.default.svc", "{}".to_owned(), "Argo CD's own account"),
        ("", "{}".to_owned(), "no key server; its keys are: config"),
    ];
    for (server, config, expected) in cases {
        let message = read_argo(server, &config, &Workers::default()).unwrap_err().to_string();
        assert!(message.contains(expected) && !message.contains(TOKEN), "{expected}: {message}");
    }
}

#[test]
fn aws_auth_config_runs_whichever_tool_is_listed() {
    for (command, args) in [("argocd-k8s-auth", "aws"), ("aws", "eks, get-token")] {
        let workers_config = format!(
            "execPlugins: [{{command: {command}, args: [{args}], flags: {{--cluster-name: ~, --role-arn: ~}}, \
             servers: ['https://eu']}}]"
        );
        let workers_config = serde_saphyr::from_str(&workers_config).unwrap();
        let aws = json!({"awsAuthConfig": {"clusterName": "a", "roleARN": "arn:aws:iam::1:role/b"}});
        let exec = format!(
            "{{execProviderConfig: {{command: {command}, args: [{args}, --cluster-name, a, --role-arn, \
             'arn:aws:iam::1:role/b']}}}}"
        );
        assert_eq!(
            read_argo("https://eu", &aws.to_string(), &workers_config).unwrap(),
            read_argo("https://eu", &exec, &workers_config).unwrap()
        );
    }
}
