//! The programs that a worker's Secret may have the hub run, to get credentials.

use std::collections::BTreeMap;

use regex::Regex;
use serde::Deserialize;

use super::section::section;
use super::servers::Servers;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "Fields")]
pub struct ExecPlugin(pub Fields);

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Fields {
    /// The program that the hub runs. Any directory in the Secret's own `command` is ignored.
    pub command: String,
    /// The arguments that a Secret must give, in this order.
    #[serde(default, deserialize_with = "section")]
    pub args: Vec<String>,
    /// The flags that a Secret may give with a value.
    #[serde(default, deserialize_with = "section")]
    pub flags: Patterns,
    /// The flags that a Secret may give without a value.
    #[serde(default, deserialize_with = "section")]
    pub switches: Vec<String>,
    #[serde(default, deserialize_with = "section")]
    pub env: Patterns,
    /// The servers that may receive what the program prints.
    #[serde(default, deserialize_with = "section")]
    pub servers: Servers,
}

/// What the value of each flag or variable must match. Without a pattern, it must be a plain word.
pub type Patterns = BTreeMap<String, Option<Pattern>>;

impl TryFrom<Fields> for ExecPlugin {
    type Error = String;

    fn try_from(fields: Fields) -> Result<Self, String> {
        if fields.command.is_empty() || !fields.command.starts_with('/') && fields.command.contains(' ') {
            return Err("an exec plugin's `command` is one program: put its arguments under `args`".to_owned());
        }
        let is_flag = |flag: &&String| flag.starts_with('-') && *flag != "--" && !flag.contains(['=', ' ']);
        if let Some(flag) = fields.flags.keys().chain(&fields.switches).find(|flag| !is_flag(flag)) {
            return Err(format!("{flag:?} is not a flag: write it like --region"));
        }
        // The program would take the argument after such a switch for its value, unchecked.
        if let Some(flag) = fields.switches.iter().find(|flag| fields.flags.contains_key(*flag)) {
            return Err(format!("{flag} is under both `flags` and `switches`: keep one"));
        }
        Ok(Self(fields))
    }
}

/// A regular expression that a whole value must match.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(pub Regex);

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // Compile it unanchored first, since a stray parenthesis could otherwise undo the anchors.
        let anchored = Regex::new(&text).and_then(|_| Regex::new(&format!("^(?:{text})$")));
        anchored.map(Self).map_err(|_| format!("{text:?} is not a regular expression: write it like prod-.+"))
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}
