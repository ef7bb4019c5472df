//! What the pod's cloud identity may be used for. Every list is empty by default, which turns its cloud off.

use serde::Deserialize;

use super::section::section;
use super::servers::Servers;

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Eks {
    #[serde(deserialize_with = "section")]
    pub servers: Servers,
    #[serde(deserialize_with = "section")]
    pub roles: Vec<RolePattern>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Gke {
    #[serde(deserialize_with = "section")]
    pub servers: Servers,
    #[serde(deserialize_with = "section")]
    pub service_accounts: Vec<ServiceAccount>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Aks {
    #[serde(deserialize_with = "section")]
    pub servers: Servers,
}

/// The ARN of an IAM role.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Role(String);

impl Role {
    pub fn parse(arn: &str) -> Option<Self> {
        let ["arn", partition, "iam", "", account, resource] = arn.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let is_valid = partition.starts_with("aws")
            && is_made_of(partition, "-")
            && account.len() == 12
            && account.bytes().all(|byte| byte.is_ascii_digit())
            && resource.strip_prefix("role/").is_some_and(|name| is_made_of(name, "_+=,.@-/"));
        is_valid.then(|| Self(arn.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// A role's ARN, or its beginning and `*`. The account is always given in full.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub struct RolePattern(String);

impl RolePattern {
    pub fn matches(&self, Role(arn): &Role) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == *arn, |start| arn.starts_with(start))
    }
}

impl TryFrom<String> for RolePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let example = text.strip_suffix('*').map_or_else(|| text.clone(), |start| format!("{start}x"));
        match Role::parse(&example) {
            Some(_) => Ok(Self(text)),
            None => Err(format!(
                "{text:?} is not a role: write it like arn:aws:iam::123456789012:role/deploy, with `*` only at the end"
            )),
        }
    }
}

/// The address of a Google service account.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd)]
#[serde(try_from = "String")]
pub struct ServiceAccount(String);

impl ServiceAccount {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for ServiceAccount {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.split_once('@') {
            Some((name, domain)) if is_made_of(name, "-_.") && is_made_of(domain, "-.") => Ok(Self(text)),
            _ => Err(format!("{text:?} is not a service account: write it like deploy@shop.iam.gserviceaccount.com")),
        }
    }
}

/// An S3 server's URL and a bucket's name. The server is part of it, since a `BackupBucket` may name any.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub struct BucketUrl(pub String);

impl TryFrom<String> for BucketUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let url = text.trim().trim_end_matches('/');
        let place = url.strip_prefix("https://").or(url.strip_prefix("http://"));
        if place.is_some_and(|place| place.contains('/') && !place.contains('*')) {
            Ok(Self(url.to_owned()))
        } else {
            Err(format!("{text:?} is not a bucket's URL: write it like https://s3.eu-west-1.amazonaws.com/backups"))
        }
    }
}

/// Whether `text` has 1 to 600 characters, all of them letters, digits or `signs`. An IAM path and name fit in that.
fn is_made_of(text: &str, signs: &str) -> bool {
    (1..=600).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || signs.contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_role_matches_its_own_arn_or_a_beginning_with_a_star() {
        let role = Role::parse("arn:aws:iam::123456789012:role/deploy-eu").unwrap();
        let cases = [
            ("123456789012:role/deploy-eu", true),
            ("123456789012:role/deploy-*", true),
            ("123456789012:role/*", true),
            ("123456789012:role/deploy", false),
            ("123456789013:role/*", false),
        ];
        for (pattern, expected) in cases {
            assert_eq!(RolePattern::try_from(format!("arn:aws:iam::{pattern}")).unwrap().matches(&role), expected);
        }
    }

    #[test]
    fn a_role_pattern_names_one_account() {
        for text in ["*", "arn:aws:iam::*", "arn:aws:iam::*:role/a", "arn:aws:iam::123456789012:role/*-eu", "deploy"] {
            assert!(RolePattern::try_from(text.to_owned()).is_err(), "{text}");
        }
    }
}
