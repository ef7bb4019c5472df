//! Turns a template's output into a PromQL query in which every printed value is a string, or part of one.

use super::budget::Budget;
use super::error::{Result, fail};
use super::text;
use super::value::{Piece, PrintedValue, Value};

/// Enough for a list of 1,000 workers.
const MAX_QUERY_BYTES: usize = 128 << 10;

/// Where in the query the next character will stand.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Code,
    Comment,
    /// Inside a string that this quote began.
    Quoted(char),
    /// After a backslash in such a string.
    Escape(char),
}

#[derive(Clone, Copy)]
struct Scanner {
    place: Place,
    /// Whether the last code, apart from space, was the `~` of `=~` or `!~`. A string there is a regular expression.
    follows_tilde: bool,
}

impl Scanner {
    fn after(self, next: char) -> Self {
        let place = match (self.place, next) {
            (Place::Code, '"' | '\'' | '`') => Place::Quoted(next),
            (Place::Code, '#') => Place::Comment,
            (Place::Code, _) if !next.is_whitespace() => return Self { follows_tilde: next == '~', ..self },
            (Place::Comment, '\n' | '\r') => Place::Code,
            (Place::Quoted(quote), _) if next == quote => return Self { place: Place::Code, follows_tilde: false },
            (Place::Quoted(quote), '\\') if quote != '`' => Place::Escape(quote),
            (Place::Escape(quote), _) => Place::Quoted(quote),
            (place, _) => place,
        };
        Self { place, ..self }
    }
}

pub fn write(pieces: &[Piece], budget: &Budget) -> Result<String> {
    let (mut query, mut scanner) = (String::new(), Scanner { place: Place::Code, follows_tilde: false });
    for piece in pieces {
        let text = match piece {
            Piece::Syntax { text, .. } => text.to_string(),
            Piece::Value(value) => literal(value, scanner, budget)?,
        };
        scanner = text.chars().fold(scanner, Scanner::after);
        query += &text;
        if query.len() > MAX_QUERY_BYTES {
            return fail(format!("the query is larger than {} KiB", MAX_QUERY_BYTES >> 10));
        }
    }
    Ok(query)
}

/// The value as the query must spell it at the scanner's place.
fn literal(printed: &PrintedValue, scanner: Scanner, budget: &Budget) -> Result<String> {
    // The value, and not its text, since `quote` has added quotes to that.
    let value = &printed.value;
    let text =
        if scanner.follows_tilde { pattern_for(value, budget)? } else { text::display(value, budget)?.to_string() };
    match scanner.place {
        Place::Code => Ok(format!("\"{}\"", escaped(&text, '"'))),
        Place::Comment => Ok(String::new()),
        Place::Quoted('`') if text.contains('`') => fail("a value has a backtick: put it between double quotes"),
        Place::Quoted('`') => Ok(text),
        Place::Quoted(quote) => Ok(escaped(&text, quote)),
        Place::Escape(_) => fail("a value follows a backslash: remove the backslash, or double it"),
    }
}

/// A regular expression that matches just the value or, for a list, any of its items.
fn pattern_for(value: &Value, budget: &Budget) -> Result<String> {
    let Value::List(list) = value else { return Ok(regex::escape(&text::display(value, budget)?)) };
    // The pattern would otherwise match every series that lacks the label.
    if list.items.is_empty() {
        return fail("a list in a regular expression is empty");
    }
    let items = list.items.iter().map(|item| Ok(regex::escape(&text::display(item, budget)?)));
    Ok(format!("({})", items.collect::<Result<Vec<_>>>()?.join("|")))
}

fn escaped(text: &str, quote: char) -> String {
    let escape = |character: char| match character {
        _ if character == quote || character == '\\' => format!("\\{character}"),
        _ if character.is_control() || character == char::REPLACEMENT_CHARACTER => {
            format!("\\u{:04x}", u32::from(character))
        }
        _ => character.to_string(),
    };
    text.chars().map(escape).collect()
}
