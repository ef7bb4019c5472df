//! Recognising the commands in the kubeconfigs that the clouds' tools write, so that the hub can make the token itself.
//!
//! A command says only which token it wants. Its settings for the machine that wrote it, such as a profile, a way of
//! logging in or a token's file, are ignored: the hub always starts from its pod's identity.

use std::collections::BTreeMap;

use super::exec::{Exec, Refusal, file_name, name_if_safe_to_quote};
use crate::cloud::{AKS_SERVER_ID, Region, TokenRequest};
use crate::runtime::config::{Role, ServiceAccount};

#[derive(Clone, Copy)]
enum Cloud {
    Aws,
    Google,
    Azure,
}

/// What a flag or a variable sets.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Setting {
    Cluster,
    Region,
    /// The role or the service account to act as.
    ActAs,
    Audience,
    Ignored,
}

/// In each list of names, spaces separate the names.
struct Tool {
    cloud: Cloud,
    program: &'static str,
    /// The arguments that choose the subcommand.
    words: &'static [&'static str],
    flags: &'static [(&'static str, Setting)],
    /// The flags without a value. All are ignored.
    switches: &'static str,
}

const TOOLS: [Tool; 7] = [
    Tool {
        cloud: Cloud::Aws,
        program: "aws",
        words: &["eks", "get-token"],
        flags: &[
            ("--cluster-name --cluster-id", Setting::Cluster),
            ("--region", Setting::Region),
            ("--role --role-arn", Setting::ActAs),
            ("--output --profile", Setting::Ignored),
        ],
        switches: "",
    },
    Tool {
        cloud: Cloud::Aws,
        program: "aws-iam-authenticator",
        words: &["token"],
        flags: &[("-i --cluster-id", Setting::Cluster), ("--region", Setting::Region), ("-r --role", Setting::ActAs)],
        switches: "--cache",
    },
    Tool {
        cloud: Cloud::Aws,
        program: "argocd-k8s-auth",
        words: &["aws"],
        flags: &[("--cluster-name", Setting::Cluster), ("--role-arn", Setting::ActAs), ("--profile", Setting::Ignored)],
        switches: "",
    },
    Tool {
        cloud: Cloud::Google,
        program: "gke-gcloud-auth-plugin",
        words: &[],
        flags: &[("--impersonate_service_account", Setting::ActAs), ("--account --project", Setting::Ignored)],
        switches: "--use_application_default_credentials",
    },
    Tool { cloud: Cloud::Google, program: "argocd-k8s-auth", words: &["gcp"], flags: &[], switches: "" },
    Tool {
        cloud: Cloud::Azure,
        program: "kubelogin",
        words: &["get-token"],
        flags: &[
            ("--server-id", Setting::Audience),
            (
                "-l --login -e --environment -t --tenant-id --client-id --identity-resource-id --authority-host \
                 --federated-token-file --cache-dir --token-cache-dir --redirect-url --login-hint --timeout",
                Setting::Ignored,
            ),
        ],
        switches: "--disable-environment-override",
    },
    Tool { cloud: Cloud::Azure, program: "argocd-k8s-auth", words: &["azure"], flags: &[], switches: "" },
];

const VARIABLES: [(&str, Setting); 3] = [
    ("AWS_REGION AWS_DEFAULT_REGION", Setting::Region),
    ("AAD_SERVER_APPLICATION_ID", Setting::Audience),
    (
        "AWS_PROFILE AWS_STS_REGIONAL_ENDPOINTS CLOUDSDK_CONFIG AAD_LOGIN_METHOD AAD_ENVIRONMENT_NAME AZURE_CLIENT_ID \
         AZURE_TENANT_ID AZURE_AUTHORITY_HOST AZURE_FEDERATED_TOKEN_FILE AZURE_CONFIG_DIR",
        Setting::Ignored,
    ),
];

type Settings<'a> = BTreeMap<Setting, &'a str>;

/// The token that `exec` would print for the server at `host`. `None` if it is no cloud's tool.
pub fn recognise(exec: &Exec, host: &str) -> Option<Result<TokenRequest, Refusal>> {
    let tool = TOOLS.iter().find(|tool| tool.is_called_by(exec))?;
    Some(tool.read_settings(exec).and_then(|settings| match tool.cloud {
        Cloud::Aws => eks_request(&settings, host),
        Cloud::Google => gke_request(&settings),
        Cloud::Azure => aks_request(&settings),
    }))
}

impl Tool {
    fn is_called_by(&self, exec: &Exec) -> bool {
        let mut given = exec.args.iter().flatten();
        // A plugin for OpenID Connect is also called `kubelogin get-token`, and takes no `--server-id`.
        let is_namesake = self.program == "kubelogin" && !given.clone().any(|it| it.starts_with("--server-id"));
        file_name(&exec.command) == self.program
            && self.words.iter().all(|word| given.any(|argument| argument == word))
            && !is_namesake
    }

    /// As in the tools themselves, a flag overrides a variable and any earlier flag.
    fn read_settings<'a>(&self, exec: &'a Exec) -> Result<Settings<'a>, Refusal> {
        let unknown = |name, otherwise| Refusal::NeedsTheProgram(name_if_safe_to_quote(name, otherwise));
        let mut settings = Settings::new();
        for variable in exec.env.iter().flatten() {
            let setting = find(&VARIABLES, &variable.name).ok_or_else(|| unknown(&variable.name, "a variable"))?;
            settings.insert(setting, &variable.value);
        }
        let (mut given, mut words) = (exec.args.iter().flatten().map(String::as_str), self.words.iter().peekable());
        while let Some(argument) = given.next() {
            let (flag, attached) = argument.split_once('=').map_or((argument, None), |(a, b)| (a, Some(b)));
            if words.next_if(|word| **word == argument).is_some() || is_among(self.switches, flag) {
                continue;
            }
            // Anything but a long flag may be a secret.
            let quotable = if flag.starts_with("--") { flag } else { "" };
            let setting = find(self.flags, flag).ok_or_else(|| unknown(quotable, "an unknown argument"))?;
            settings.insert(setting, attached.or_else(|| given.next()).unwrap_or_default());
        }
        Ok(settings)
    }
}

fn find(table: &[(&str, Setting)], name: &str) -> Option<Setting> {
    table.iter().find(|(names, _)| is_among(names, name)).map(|(_, setting)| *setting)
}

fn is_among(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|known| known == name)
}

/// The setting, if it is given. `expected` says what it must be, for the refusal.
fn parse<T>(
    settings: &Settings,
    setting: Setting,
    expected: &'static str,
    parser: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>, Refusal> {
    let value = settings.get(&setting).map(|value| value.trim()).filter(|value| !value.is_empty());
    value.map(|value| parser(value).ok_or(Refusal::Needs(expected))).transpose()
}

fn eks_request(settings: &Settings, host: &str) -> Result<TokenRequest, Refusal> {
    const NAME: &str = "the cluster's name, of up to 255 letters, digits and `-_.`";
    let is_name =
        |name: &str| name.len() <= 255 && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let cluster = parse(settings, Setting::Cluster, NAME, |name| is_name(name).then(|| name.to_owned()))?;
    let region = parse(settings, Setting::Region, "a region such as eu-west-1", Region::parse)?;
    Ok(TokenRequest::Eks {
        cluster: cluster.ok_or(Refusal::Needs(NAME))?,
        region: region.or_else(|| Region::of_host(host)),
        role: parse(settings, Setting::ActAs, "a role such as arn:aws:iam::123456789012:role/deploy", Role::parse)?,
    })
}

fn gke_request(settings: &Settings) -> Result<TokenRequest, Refusal> {
    let account = |address: &str| ServiceAccount::try_from(address.to_owned()).ok();
    Ok(TokenRequest::Gke {
        service_account: parse(settings, Setting::ActAs, "one service account's address", account)?,
    })
}

/// With another audience, a kubeconfig could get the hub's token for Azure's own API.
fn aks_request(settings: &Settings) -> Result<TokenRequest, Refusal> {
    let expected = "AKS's own server id, which `az aks get-credentials` writes";
    parse(settings, Setting::Audience, expected, |id| id.eq_ignore_ascii_case(AKS_SERVER_ID).then_some(()))?;
    Ok(TokenRequest::Aks)
}
