//! The fields of a query or of a submitted form.

use std::str::FromStr;

/// A field that is missing counts as empty, so no address is malformed.
#[derive(Clone, Default)]
pub struct Fields(Vec<(String, String)>);

impl Fields {
    pub fn parse(encoded: &[u8]) -> Self {
        let fields = form_urlencoded::parse(encoded);
        Self(fields.map(|(name, value)| (name.into_owned(), with_plain_line_ends(&value))).collect())
    }

    /// The value without the spaces around it, which a phone's keyboard adds.
    pub fn get(&self, name: &str) -> &str {
        self.as_typed(name).unwrap_or_default().trim()
    }

    pub fn as_typed(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(its, _)| its == name).map(|(_, value)| value.as_str())
    }

    pub fn optional(&self, name: &str) -> Option<String> {
        Some(self.get(name)).filter(|value| !value.is_empty()).map(str::to_owned)
    }

    pub fn all(&self, name: &str) -> Vec<String> {
        self.0.iter().filter(|(its, _)| its == name).map(|(_, value)| value.clone()).collect()
    }

    pub fn is_set(&self, name: &str) -> bool {
        !self.get(name).is_empty()
    }

    /// Zero if the value is no such number.
    pub fn number<T: Default + FromStr>(&self, name: &str) -> T {
        self.get(name).parse().unwrap_or_default()
    }

    /// A field with one `NAME=VALUE` on each line.
    pub fn assignments(&self, name: &str) -> Result<Vec<(String, String)>, String> {
        let parse = |line: &str| match line.split_once('=').filter(|(name, _)| !name.trim().is_empty()) {
            Some((name, value)) => Ok((name.trim().to_owned(), value.trim().to_owned())),
            None => Err(format!("write each param as NAME=VALUE on a line of its own, and not as {line:?}")),
        };
        self.get(name).lines().filter(|line| !line.trim().is_empty()).map(parse).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &(String, String)> {
        self.0.iter()
    }
}

/// A browser sends every line end as CRLF, whatever the text had.
pub fn with_plain_line_ends(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn params_typed_on_a_phone_are_the_same_as_clean_ones() {
        let params = |text: &str| Fields::parse(format!("params={text}").as_bytes()).assignments("params");
        let clean = params("a=1%0Ab=x=y").unwrap();
        assert_eq!(clean, [("a".to_owned(), "1".to_owned()), ("b".to_owned(), "x=y".to_owned())]);
        assert_eq!(params("+a+=+1+%0D%0A%0D%0Ab=x=y%0D%0A").unwrap(), clean);
        for wrong in ["a:+1", "=1"] {
            assert!(params(wrong).unwrap_err().contains("NAME=VALUE"), "{wrong}");
        }
    }
}
