//! Checking the command that a Secret asks for against the hub's list.
//!
//! The command line is built anew from the entry, so the program sees nothing that was not understood.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::runtime::config::{ExecPlugin, Pattern};

const API_VERSIONS: [&str; 2] = ["client.authentication.k8s.io/v1beta1", "client.authentication.k8s.io/v1"];
const MAX_VALUE: usize = 2048;

/// What a Secret asks for.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Exec {
    pub api_version: Option<String>,
    pub command: String,
    pub args: Option<Vec<String>>,
    pub env: Option<Vec<Variable>>,
    pub provide_cluster_info: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Variable {
    pub name: String,
    pub value: String,
}

/// What the hub will run.
#[derive(PartialEq)]
pub struct Invocation {
    pub command: String,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub api_version: &'static str,
    pub provide_cluster_info: bool,
}

/// No value is quoted, since people put secrets in arguments and variables.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("it would run {0} on the hub; use a token or a client certificate, or list it in workers.execPlugins")]
    NotListed(String),
    #[error("workers.execPlugins requires the arguments `{0}`, and allows no others except the flags that it lists")]
    Arguments(String),
    #[error("workers.execPlugins does not let a Secret set {0}")]
    NotAllowed(String),
    #[error("workers.execPlugins does not allow the value of {0}")]
    Value(String),
    #[error("it sets {0} twice")]
    Repeated(String),
    #[error("its apiVersion must be client.authentication.k8s.io/v1 or v1beta1")]
    ApiVersion,
    #[error("the hub cannot make a token with {0} itself; remove that, or list the program in workers.execPlugins")]
    NeedsTheProgram(String),
    #[error("the hub cannot make a token without {0}; correct the arguments")]
    Needs(&'static str),
    #[error("it would send the hub's token to a server that it does not verify; give the server's CA certificate")]
    Unverified,
    #[error(
        "it would send the hub's token to a server that is not listed; if the server is yours, add this line to {list} \
         in the hub's config: - {entry}"
    )]
    UnlistedServer { list: &'static str, entry: String },
    #[error(
        "it would have the hub act as an identity that is not listed; to allow that, add this line to {list} in the \
         hub's config: - {entry}"
    )]
    UnlistedRole { list: &'static str, entry: String },
}

impl Refusal {
    /// Whether no entry of `workers.execPlugins` is meant for the command.
    pub fn is_for_lack_of_an_entry(&self) -> bool {
        matches!(self, Self::NotListed(_) | Self::Arguments(_))
    }
}

impl Exec {
    /// The invocation from the first of `plugins` that allows this command. Otherwise, the refusal from the one that
    /// comes closest.
    pub fn validate<'a>(&self, plugins: impl IntoIterator<Item = &'a ExecPlugin>) -> Result<Invocation, Refusal> {
        let program = file_name(&self.command);
        let entries = plugins.into_iter().filter(|plugin| file_name(&plugin.0.command) == program);
        let rank = |result: &Result<_, _>| (result.is_err(), matches!(result, Err(Refusal::Arguments(_))));
        let best = entries.map(|plugin| self.validate_against(plugin)).min_by_key(rank);
        best.unwrap_or_else(|| Err(Refusal::NotListed(name_if_safe_to_quote(program, "a program"))))
    }

    fn validate_against(&self, plugin: &ExecPlugin) -> Result<Invocation, Refusal> {
        let args = self.validate_arguments(plugin)?;
        let mut env = BTreeMap::new();
        for Variable { name, value } in self.env.iter().flatten() {
            let pattern =
                plugin.0.env.get(name).ok_or_else(|| Refusal::NotAllowed(name_if_safe_to_quote(name, "a variable")))?;
            env.insert(name.clone(), validate_value(name, value, pattern.as_ref())?);
        }
        let wanted = self.api_version.as_deref().filter(|version| !version.is_empty());
        let api_version = API_VERSIONS.into_iter().find(|known| wanted.is_none_or(|wanted| wanted == *known));
        Ok(Invocation {
            command: plugin.0.command.clone(),
            args,
            env,
            api_version: api_version.ok_or(Refusal::ApiVersion)?,
            provide_cluster_info: self.provide_cluster_info == Some(true),
        })
    }

    /// Flags may stand anywhere: `aws eks update-kubeconfig` puts `--region` first.
    fn validate_arguments(&self, ExecPlugin(plugin): &ExecPlugin) -> Result<Vec<String>, Refusal> {
        let wrong_arguments = || Refusal::Arguments(plugin.args.join(" "));
        let (mut given, mut required) = (self.args.iter().flatten(), plugin.args.iter().peekable());
        let mut flags = BTreeMap::new();
        while let Some(argument) = given.next() {
            if required.next_if_eq(&argument).is_some() {
                continue;
            }
            let (flag, attached) = argument.split_once('=').map_or((argument.as_str(), None), |(a, b)| (a, Some(b)));
            let value = match plugin.flags.get(flag) {
                Some(pattern) => {
                    let value = attached.or_else(|| given.next().map(String::as_str)).unwrap_or_default();
                    Some(validate_value(flag, value, pattern.as_ref())?)
                }
                None if plugin.switches.contains(argument) => None,
                None if flag.starts_with("--") => {
                    return Err(Refusal::NotAllowed(name_if_safe_to_quote(flag, "a flag")));
                }
                None => return Err(wrong_arguments()),
            };
            if flags.insert(flag.to_owned(), value).is_some() {
                return Err(Refusal::Repeated(flag.to_owned()));
            }
        }
        if required.next().is_some() {
            return Err(wrong_arguments());
        }
        let flags = flags.into_iter().flat_map(|(flag, value)| std::iter::once(flag).chain(value));
        Ok(plugin.args.iter().cloned().chain(flags).collect())
    }
}

/// Whatever the pattern says, a value cannot pass for a flag.
fn validate_value(name: &str, value: &str, pattern: Option<&Pattern>) -> Result<String, Refusal> {
    let is_inert =
        (1..=MAX_VALUE).contains(&value.len()) && !value.starts_with('-') && !value.contains(char::is_control);
    let is_allowed = is_inert && pattern.map_or_else(|| is_plain_word(value), |pattern| pattern.0.is_match(value));
    is_allowed.then(|| value.to_owned()).ok_or_else(|| Refusal::Value(name.to_owned()))
}

/// Whether this looks like a name or an ARN. Cloud tools read a file for a value such as `file://path` or `@path`.
fn is_plain_word(value: &str) -> bool {
    value.starts_with(|c: char| c.is_ascii_alphanumeric())
        && value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/@+=,".contains(c))
        && !value.contains(":/")
        && !value.contains("..")
}

/// A kubeconfig names the program as it was on the machine that wrote it.
pub fn file_name(command: &str) -> &str {
    command.trim().rsplit(['/', '\\']).next().unwrap_or_default().trim_end_matches(".exe")
}

pub fn name_if_safe_to_quote(name: &str, otherwise: &str) -> String {
    let is_name = (1..=48).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_name { name } else { otherwise }.to_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn validate(line: &str, env: Value) -> Result<String, String> {
        let plugins = json!([
            {"command": "/bin/aws", "args": ["sso"]},
            {
                "command": "/bin/aws",
                "args": ["eks", "get-token"],
                "flags": {"--cluster-name": null, "--region": ".*", "--output": "json"},
                "switches": ["--fips"],
                "env": {"AWS_PROFILE": null},
            },
        ]);
        let words: Vec<_> = line.split(' ').collect();
        let exec: Exec = serde_json::from_value(json!({"command": words[0], "args": words[1..], "env": env})).unwrap();
        let validated = exec.validate(&serde_json::from_value::<Vec<ExecPlugin>>(plugins).unwrap());
        validated.map(|run| format!("{} {}", run.command, run.args.join(" "))).map_err(|refusal| refusal.to_string())
    }

    #[test]
    fn the_command_line_is_built_from_the_entry() {
        for line in [
            "aws --region eu-1 eks get-token --cluster-name a --fips",
            "/tmp/aws eks get-token --fips --cluster-name=a --region=eu-1",
            "C:\\bin\\aws.exe eks --cluster-name a get-token --region eu-1 --fips",
        ] {
            let validated = validate(line, json!([{"name": "AWS_PROFILE", "value": "prod"}]));
            assert_eq!(validated.unwrap(), "/bin/aws eks get-token --cluster-name a --fips --region eu-1");
        }
    }

    #[test]
    fn anything_else_is_refused_without_quoting_a_value() {
        let cases = [
            ("sh -c s3cret", "would run sh"),
            ("aws eks", "requires the arguments"),
            ("aws eks get-token s3cret", "requires the arguments"),
            ("aws eks get-token -ps3cret", "requires the arguments"),
            ("aws eks get-token --password=s3cret", "set --password"),
            ("aws eks get-token --fips=s3cret", "set --fips"),
            ("aws eks get-token --cluster s3cret", "set --cluster"),
            ("aws eks get-token --region --s3cret", "value of --region"),
            ("aws eks get-token --region=-s3cret", "value of --region"),
            ("aws eks get-token --region", "value of --region"),
            ("aws eks get-token --output json-s3cret", "value of --output"),
            ("aws eks get-token --cluster-name file://s3cret", "value of --cluster-name"),
            ("aws eks get-token --cluster-name @s3cret", "value of --cluster-name"),
            ("aws eks get-token --cluster-name a\t--s3cret", "value of --cluster-name"),
            ("aws eks get-token --region a --region s3cret", "--region twice"),
        ];
        for (line, expected) in cases {
            let message = validate(line, Value::Null).unwrap_err();
            assert!(message.contains(expected) && !message.contains("s3cret"), "{line}: {message}");
        }
        for (name, expected) in [("LD_PRELOAD", "set LD_PRELOAD"), ("AWS_PROFILE", "value of AWS_PROFILE")] {
            let message = validate("aws eks get-token", json!([{"name": name, "value": "/s3cret"}])).unwrap_err();
            assert!(message.contains(expected) && !message.contains("s3cret"), "{message}");
        }
    }
}
