//! The regular expressions in a calendar's `inputs` and `when`, with bounds on what compiling and searching cost.

use regex::{Regex, RegexBuilder};

const MAX_CHARACTERS: usize = 1024;

/// Size limits for a compiled pattern, tried from the smallest. The first that fits sets the cost of a search.
const SIZE_CLASSES: [usize; 5] = [2 << 10, 8 << 10, 32 << 10, 128 << 10, 512 << 10];

/// Even a tiny pattern takes about as long to compile as one of this size.
const LEAST_CHARGE: usize = 8 << 10;

/// At worst, a search visits each state of the compiled pattern for each byte of text.
const BYTES_PER_STATE: usize = 32;

/// Each `\p` class is built before any size limit applies.
const MAX_UNICODE_CLASSES: usize = 4;

#[derive(Debug)]
pub struct Pattern {
    regex: Regex,
    size: usize,
}

impl Pattern {
    /// Takes the compiled size out of `bytes_left`, which several patterns share. An error is a clause that follows
    /// "the pattern".
    pub fn compile(source: &str, bytes_left: &mut usize) -> Result<Self, String> {
        check_cheap_to_read(source)?;
        let mut builder = RegexBuilder::new(&with_ascii_classes(source));
        for size in SIZE_CLASSES {
            let Some(left) = bytes_left.checked_sub(size.max(LEAST_CHARGE)) else { break };
            match builder.size_limit(size).dfa_size_limit(64 << 10).build() {
                Ok(regex) => {
                    *bytes_left = left;
                    return Ok(Self { regex, size });
                }
                Err(regex::Error::CompiledTooBig(_)) => {}
                Err(error) => return Err(format!("is not a valid regular expression: {}", syntax_problem(&error))),
            }
        }
        Err("is too complex: use smaller repeat counts, or fewer patterns".to_owned())
    }

    /// The most steps, of a few nanoseconds each, that searching `text` can take.
    pub fn search_cost(&self, text: &str) -> usize {
        (text.len() + 1).saturating_mul(self.size / BYTES_PER_STATE)
    }

    /// Whether the pattern matches anywhere in `text`.
    pub fn is_match(&self, text: &str) -> bool {
        self.regex.is_match(text)
    }
}

/// Refuses what is slow before the size limit applies. Ignoring case visits each character of a class, which takes
/// milliseconds for one that spans Unicode.
fn check_cheap_to_read(source: &str) -> Result<(), String> {
    let has_flag = |flag| {
        let mut groups = source.split("(?").skip(1);
        groups.any(|group| group.chars().take_while(|c| c.is_ascii_alphabetic() || *c == '-').any(|c| c == flag))
    };
    let unicode_classes = source.matches(r"\p").count() + source.matches(r"\P").count();
    let wide_parts = ["[^", "[:^", r"\D", r"\S", r"\W", r"\x", r"\u", r"\U"];
    let may_have_wide_class =
        source.contains('[') && (!source.is_ascii() || wide_parts.iter().any(|part| source.contains(part)));
    if source.chars().count() > MAX_CHARACTERS {
        Err(format!("is longer than {MAX_CHARACTERS} characters: shorten it"))
    } else if has_flag('x') {
        Err("has the flag x, which is not supported: remove it, and the spaces".to_owned())
    } else if unicode_classes > MAX_UNICODE_CLASSES {
        Err(format!(r"has more than {MAX_UNICODE_CLASSES} \p classes: use fewer"))
    } else if has_flag('i') && (unicode_classes > 0 || may_have_wide_class) {
        Err("has the flag i and a negated or non-ASCII class: remove the flag, and list both cases".to_owned())
    } else {
        Ok(())
    }
}

/// What is wrong with a pattern. The error's earlier lines are left out, since they quote the pattern.
pub fn syntax_problem(error: &regex::Error) -> String {
    error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
}

/// In Go, `\d`, `\w`, `\s` and `\b` know only ASCII. That also keeps them small when compiled.
pub fn with_ascii_classes(source: &str) -> String {
    let mut out = String::new();
    let mut chars = source.chars();
    while let Some(c) = chars.next() {
        if c != '\\' {
            out.push(c);
            continue;
        }
        match chars.next() {
            Some('d') => out.push_str("[0-9]"),
            Some('D') => out.push_str("[^0-9]"),
            Some('w') => out.push_str("[0-9A-Za-z_]"),
            Some('W') => out.push_str("[^0-9A-Za-z_]"),
            Some('s') => out.push_str(r"[\t\n\f\r ]"),
            Some('S') => out.push_str(r"[^\t\n\f\r ]"),
            Some('b') => out.push_str(r"(?-u:\b)"),
            Some('B') => out.push_str(r"(?-u:\B)"),
            Some(literal @ ('<' | '>')) => out.push(literal),
            escaped => out.extend([c].into_iter().chain(escaped)),
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compile(source: &str) -> Result<Pattern, String> {
        Pattern::compile(source, &mut (1 << 20))
    }

    #[test]
    fn everyday_patterns_match_as_in_go() {
        for (source, text, expected) in [
            (r"^\d+\.\d+$", "1.20", true),
            (r"^\d+$", "١٢", false),
            (r"^\d+$", "12\n", false),
            (r"^[\w.-]+$", "a_b.c-d", true),
            (r"rc", "1.0-rc1", true),
            (r"(?i)^[a-z]+-\d+$", "Ops-12", true),
            (r"^sha256:[0-9a-f]{64}$", "sha256:abc", false),
            (r"^.{1,253}$", "é", true),
            (r"^\p{L}+$", "Zoë", true),
        ] {
            assert_eq!(compile(source).unwrap().is_match(text), expected, "{source} on {text}");
        }
    }

    #[test]
    fn a_bad_or_costly_pattern_is_refused_with_the_reason() {
        for (source, reason) in [
            ("(", "unclosed group"),
            ("(?=a)", "look-around"),
            ("(a{999}){999}", "too complex"),
            (r"(?i)[\s\S]", "flag i"),
            ("(?i)[a[^b]]", "flag i"),
            ("(?x)( ?i)[[ ^a]]", "flag x"),
            (r"[\pL\pL\pL\pL\pL]", "more than 4"),
            (&"a".repeat(1025), "longer than 1024"),
        ] {
            let error = compile(source).unwrap_err();
            assert!(error.contains(reason), "{source}: {error}");
        }
    }

    #[test]
    fn patterns_share_one_budget() {
        let mut bytes_left = 2 * LEAST_CHARGE;
        assert_eq!([(); 3].map(|()| Pattern::compile("a", &mut bytes_left).is_ok()), [true, true, false]);
    }
}
