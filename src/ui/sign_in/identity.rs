//! Making a user name and groups from an ID token's claims, as an API server does.

use serde_json::{Map, Value};

use super::config::Oidc;
use crate::ui::person::Person;

pub type Claims = Map<String, Value>;

/// The longest name that an action's `spec.by` takes.
const MAX_NAME: usize = 253;

/// Kubernetes gives such users and groups their rights by default, and `system:masters` has all.
const RESERVED_PREFIX: &str = "system:";

/// The error says why the claims name nobody who may sign in.
pub fn person_of(claims: &Claims, oidc: &Oidc) -> Result<Person, String> {
    let text = |claim: &str| claims.get(claim).and_then(Value::as_str);
    if let Some((claim, value)) = oidc.required_claims.iter().find(|(claim, value)| text(claim) != Some(value)) {
        return Err(format!("the console admits only accounts whose claim {claim} is {value}"));
    }
    let claim = oidc.username_claim.as_str();
    let name = text(claim).filter(|name| !name.trim().is_empty()).ok_or_else(|| {
        format!("the provider's ID token has no claim {claim}: check oidc.usernameClaim and oidc.scopes")
    })?;
    if claim == "email" && claims.get("email_verified").is_some_and(|verified| *verified != Value::Bool(true)) {
        return Err(format!("the provider has not verified your address {name}: verify it there"));
    }
    let name = match oidc.username_prefix.as_deref().unwrap_or_default() {
        "" if claim != "email" => format!("{}#{name}", oidc.issuer_url),
        "" | "-" => name.to_owned(),
        prefix => format!("{prefix}{name}"),
    };
    let person = Person { name, groups: groups_of(claims, oidc)? };
    if let Some(reserved) = [&person.name].into_iter().chain(&person.groups).find(|it| it.starts_with(RESERVED_PREFIX))
    {
        return Err(format!(
            "{reserved} is a name that Kubernetes reserves: set a prefix, or rename it at the provider"
        ));
    } else if person.name.len() > MAX_NAME || person.name.contains(char::is_control) {
        return Err(format!("your user name has control characters or over {MAX_NAME} bytes: use another claim"));
    }
    Ok(person)
}

fn groups_of(claims: &Claims, oidc: &Oidc) -> Result<Vec<String>, String> {
    let Some(claim) = oidc.groups_claim.as_deref().filter(|claim| !claim.is_empty()) else { return Ok(Vec::new()) };
    let values = match claims.get(claim) {
        None if claims.get("_claim_names").is_some_and(|elsewhere| elsewhere.get(claim).is_some()) => {
            return Err("the provider has left your groups out of the ID token, as some do beyond 200: have it send \
                        only the groups that are assigned to the console"
                .to_owned());
        }
        None | Some(Value::Null) => &[],
        Some(Value::Array(values)) => values.as_slice(),
        Some(value) => std::slice::from_ref(value),
    };
    let names: Option<Vec<_>> = values.iter().map(Value::as_str).collect();
    let names = names.ok_or_else(|| format!("the claim {claim} is not a list of names: check oidc.groupsClaim"))?;
    let prefix = oidc.groups_prefix.as_deref().unwrap_or_default();
    Ok(names.into_iter().filter(|name| !name.is_empty()).map(|name| format!("{prefix}{name}")).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_person_gets_the_name_that_an_api_server_gives_or_is_refused() {
        let email = || json!({"usernameClaim": "email", "groupsClaim": "groups"});
        let cases = [
            (json!({}), json!({"sub": "7", "groups": ["a"]}), Ok("https://id.test#7")),
            (json!({"usernamePrefix": "-"}), json!({"sub": "7"}), Ok("7")),
            (json!({"usernameClaim": "email", "usernamePrefix": "o:"}), json!({"email": "a@x"}), Ok("o:a@x")),
            (email(), json!({"email": "a@x", "email_verified": true, "groups": ["a", "", "b"]}), Ok("a@x a b")),
            (email(), json!({"email": "a@x", "groups": "a"}), Ok("a@x a")),
            (
                json!({"usernamePrefix": "-", "groupsClaim": "g", "groupsPrefix": "o:"}),
                json!({"sub": "7", "g": ["system:masters"]}),
                Ok("7 o:system:masters"),
            ),
            (json!({"requiredClaims": {"hd": "x"}}), json!({"sub": "7", "hd": "x"}), Ok("https://id.test#7")),
            (json!({"requiredClaims": {"hd": "x"}}), json!({"sub": "7"}), Err("claim hd is x")),
            (json!({}), json!({"sub": ""}), Err("no claim sub")),
            (json!({}), json!({"sub": 7}), Err("no claim sub")),
            (email(), json!({"sub": "7", "email": " "}), Err("no claim email")),
            (email(), json!({"email": "a@x", "email_verified": false}), Err("not verified")),
            (email(), json!({"email": "a@x", "email_verified": "true"}), Err("not verified")),
            (email(), json!({"email": "system:admin"}), Err("reserves")),
            (json!({"usernamePrefix": "sys"}), json!({"sub": "tem:admin"}), Err("reserves")),
            (email(), json!({"email": "a@x", "groups": ["system:masters"]}), Err("reserves")),
            (email(), json!({"email": "a@x", "groups": [1]}), Err("not a list")),
            (email(), json!({"email": "a@x", "_claim_names": {"groups": "s"}}), Err("left your groups out")),
            (email(), json!({"email": "a\nb"}), Err("control characters")),
        ];
        for (oidc, claims, expected) in cases {
            let oidc = Oidc { issuer_url: "https://id.test".into(), ..serde_json::from_value(oidc).unwrap() };
            match (person_of(claims.as_object().unwrap(), &oidc), expected) {
                (Ok(it), Ok(expected)) => assert_eq!([vec![it.name], it.groups].concat().join(" "), expected),
                (Err(why), Err(expected)) => assert!(why.contains(expected), "{claims}: {why}"),
                (found, _) => panic!("{claims}: {found:?}"),
            }
        }
    }
}
