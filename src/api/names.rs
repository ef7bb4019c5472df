//! Making names, labels and messages that fit Kubernetes' limits, from text of any length.

use ring::digest::{Context, SHA256};

/// The longest label value, and the longest name that Tekton accepts for a run.
pub const MAX_LABEL: usize = 63;

/// How many hex digits of a digest end a name. At 48 bits, two names with the same readable part do not collide in
/// practice.
const SUFFIX_LENGTH: usize = 12;

/// A digest of a sequence of strings. It must be the same in every version of the hub, since stored names are made from
/// it.
pub struct Digest(Context);

impl Digest {
    pub fn new() -> Self {
        Self(Context::new(&SHA256))
    }

    pub fn of(parts: &[&str]) -> String {
        let mut digest = Self::new();
        for part in parts {
            digest.add(part);
        }
        digest.finish()
    }

    /// Adds a part with its length, so that `ab`, `c` and `a`, `bc` give different digests.
    pub fn add(&mut self, part: &str) {
        self.0.update(&(part.len() as u64).to_be_bytes());
        self.0.update(part.as_bytes());
    }

    pub fn finish(self) -> String {
        hex(self.0.finish().as_ref())
    }
}

/// The first 64 bits of the [`Digest`] of `parts`.
pub fn fingerprint(parts: &[&str]) -> u64 {
    let digest = Digest::of(parts);
    digest.get(..16).and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or_default()
}

pub fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

/// A DNS label that reads like `readable` and is unique to `identity`.
pub fn unique_name(readable: &str, identity: &[&str]) -> String {
    let mut suffix = Digest::of(identity);
    suffix.truncate(SUFFIX_LENGTH);
    match slug(readable, MAX_LABEL - SUFFIX_LENGTH - 1) {
        stem if stem.is_empty() => suffix,
        stem => format!("{stem}-{suffix}"),
    }
}

/// The letters and digits of `text`, in lower case and joined by dashes, in at most `max` bytes.
pub fn slug(text: &str, max: usize) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut slug = words.collect::<Vec<_>>().join("-").to_ascii_lowercase();
    slug.truncate(max);
    slug.trim_end_matches('-').to_owned()
}

/// An object's name as a label value. A name that is too long is cut, and ends in a digest.
pub fn label_value(name: &str) -> String {
    if name.len() <= MAX_LABEL { name.to_owned() } else { unique_name(name, &[name]) }
}

/// Whether `name` is safe as one segment of a request's URL path: it cannot add a segment or a query.
pub fn is_safe_in_a_path(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
}

/// Whether `name` is valid both as an object's name and as a label value.
pub fn is_short_object_name(name: &str) -> bool {
    let is_label = |part: &str| {
        !part.is_empty()
            && !part.starts_with('-')
            && !part.ends_with('-')
            && part.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
    };
    name.len() <= MAX_LABEL && name.split('.').all(is_label)
}

/// `text` in at most `max` bytes, ending in an ellipsis if any of it was cut.
pub fn abridge(text: &str, max: usize) -> String {
    if text.len() <= max {
        return text.to_owned();
    }
    let end = text.floor_char_boundary(max.saturating_sub('…'.len_utf8()));
    format!("{}…", text.get(..end).unwrap_or_default())
}

/// `; did you mean …?`, to end a message about an unknown name. Empty if no known name is close.
pub fn suggestion(name: &str, known: impl IntoIterator<Item: AsRef<str>>) -> String {
    nearest(name, known).map(|other| format!("; did you mean {}?", other.as_ref())).unwrap_or_default()
}

/// Like [`suggestion`], but gives `otherwise` if no known name is close.
pub fn suggestion_or(name: &str, known: impl IntoIterator<Item: AsRef<str>>, otherwise: &str) -> String {
    Some(suggestion(name, known)).filter(|hint| !hint.is_empty()).unwrap_or_else(|| otherwise.to_owned())
}

/// The known name that `name` is most likely a typo for. Of equally close names, the first is taken.
pub fn nearest<T: AsRef<str>>(name: &str, known: impl IntoIterator<Item = T>) -> Option<T> {
    let name = name.to_lowercase();
    let distance = |other: &str| match other.to_lowercase() {
        other if other.starts_with(&format!("{name}-")) => 2,
        // The comparison takes memory for the product of the lengths, and could not find these close.
        other if other.len().abs_diff(name.len()) > 16 || name.len() > 512 => usize::MAX,
        other => strsim::damerau_levenshtein(&name, &other),
    };
    let near = known.into_iter().filter(|other| distance(other.as_ref()) <= (name.len() / 3).clamp(2, 4));
    near.min_by_key(|other| distance(other.as_ref()))
}

/// A version as statuses keep it. The limit leaves room for an image's digest.
pub fn short_version(version: &str) -> String {
    abridge(version, 128)
}

/// Where a release's page is, below the console's root.
pub fn release_path(namespace: &str, name: &str) -> String {
    format!("releases/{namespace}/{name}")
}

/// The address of a release's page. `console_url` has no `/` at its end.
pub fn release_url(console_url: &str, namespace: &str, name: &str) -> String {
    format!("{console_url}/{}", release_path(namespace, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_never_change_between_versions() {
        assert_eq!(unique_name("Checkout/Deploy_Prod", &["a", "b"]), "checkout-deploy-prod-3c9d591045bc");
    }

    #[test]
    fn a_digest_depends_on_where_each_part_ends() {
        assert_ne!(Digest::of(&["ab", "c"]), Digest::of(&["a", "bc"]));
    }

    #[test]
    fn any_text_gives_a_valid_name() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet = ['a', 'Z', '0', '-', '_', '.', ' ', 'é', '/'];
        for _ in 0..2000 {
            let text: String = (0..random.usize(..300)).filter_map(|_| random.choice(alphabet)).collect();
            let name = unique_name(&text, &[&text]);
            assert!(is_short_object_name(&name), "{text:?} gave {name:?}");
        }
    }

    #[test]
    fn long_names_that_differ_at_the_end_give_different_labels() {
        let long = "a".repeat(252);
        assert_ne!(label_value(&format!("{long}x")), label_value(&format!("{long}y")));
        assert_eq!(label_value("short.name"), "short.name");
    }

    #[test]
    fn only_a_similar_name_is_suggested() {
        let known = ["checkout-hbx6b", "checkout-older", "build-eu", "timeZone"];
        let cases =
            [("checkout", "checkout-hbx6b"), ("biuld-eu", "build-eu"), ("timezone", "timeZone"), ("search", "")];
        for (name, expected) in cases {
            assert_eq!(suggestion(name, known).trim_start_matches("; did you mean ").trim_end_matches('?'), expected);
        }
    }

    #[test]
    fn abridging_keeps_characters_whole() {
        for (text, max, expected) in [("abc", 3, "abc"), ("abcdef", 5, "ab…"), ("ééééé", 6, "é…")] {
            assert_eq!(abridge(text, max), expected);
        }
    }
}
