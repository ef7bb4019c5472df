//! Compiling and searching regular expressions. Each search is charged for the most that it could cost.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use regex::{Captures, Regex, RegexBuilder};

use crate::api::pattern::{syntax_problem, with_ascii_classes};
use crate::template::budget::Budget;
use crate::template::error::{Result, fail};

const MAX_PATTERN_BYTES: usize = 1024;

/// Size limits for a compiled pattern, tried from the smallest. The first that fits sets the cost of a search.
const SIZE_CLASSES: [usize; 4] = [2 << 10, 8 << 10, 32 << 10, 128 << 10];

/// At worst, a search visits the whole compiled pattern for each byte of text. Visiting this much
/// of it is about one byte's worth of other work.
const PATTERN_BYTES_PER_COST: usize = 32;

/// The cost of compiling even a small pattern, and the memory that its searches may then cache.
const COMPILE_COST: usize = 64 << 10;

/// Ignoring case in a class can mean folding all of Unicode, before any size limit applies.
const FOLDING_COST: usize = 2 << 20;

/// The patterns that one render has compiled, so that a loop is charged for each only once.
#[derive(Default)]
pub struct RegexCache(RefCell<HashMap<Rc<str>, Rc<Pattern>>>);

impl RegexCache {
    pub fn get_or_compile(&self, source: Rc<str>, budget: &Budget) -> Result<Rc<Pattern>> {
        let mut compiled = self.0.borrow_mut();
        if let Some(pattern) = compiled.get(&source) {
            return Ok(pattern.clone());
        }
        let pattern = Rc::new(Pattern::compile(&source, budget)?);
        compiled.insert(source, pattern.clone());
        Ok(pattern)
    }
}

pub struct Pattern {
    pub regex: Regex,
    cost_per_byte: usize,
}

impl Pattern {
    fn compile(source: &str, budget: &Budget) -> Result<Pattern> {
        if source.len() > MAX_PATTERN_BYTES {
            return fail(format!("the pattern is longer than {MAX_PATTERN_BYTES} bytes"));
        }
        let mut builder = RegexBuilder::new(&with_ascii_classes(source));
        for size in SIZE_CLASSES {
            budget.spend_bytes(size + COMPILE_COST + class_cost(source))?;
            match builder.size_limit(size).dfa_size_limit(COMPILE_COST).build() {
                Ok(regex) => {
                    let cost_per_byte = size / PATTERN_BYTES_PER_COST;
                    return Ok(Pattern { regex, cost_per_byte });
                }
                Err(regex::Error::CompiledTooBig(_)) => {}
                Err(error) => return fail(format!("the pattern is not valid: {}", syntax_problem(&error))),
            }
        }
        fail("the pattern is too complex; use smaller repeat counts")
    }

    pub fn charge_for_search(&self, bytes: usize, budget: &Budget) -> Result<()> {
        let groups = self.regex.captures_len().div_ceil(8);
        budget.spend_bytes((bytes + 1).saturating_mul(self.cost_per_byte * groups))
    }

    /// Up to `limit` matches. Each search of `.*x|a` reads to the end of the text before it settles for a short match,
    /// so a pattern that might do so is charged for the rest of the text at every match.
    pub fn matches<'t>(&self, text: &'t str, limit: usize, budget: &Budget) -> Result<Vec<Captures<'t>>> {
        let source = self.regex.as_str();
        let repeats_inside = (source.strip_suffix(['*', '+']).unwrap_or(source)).contains(['*', '+', '{']);
        let overshoot = if repeats_inside { usize::MAX } else { source.len() };
        self.charge_for_search(text.len(), budget)?;
        let mut all = Vec::new();
        for found in self.regex.captures_iter(text).take(limit) {
            self.charge_for_search(overshoot.min(text.len() - found.get_match().end()), budget)?;
            budget.spend_items(found.len())?;
            all.push(found);
        }
        Ok(all)
    }
}

/// What building the pattern's character classes may cost.
fn class_cost(source: &str) -> usize {
    let unicode = source.matches("\\p").count() + source.matches("\\P").count();
    let mut flags = source.split("(?").skip(1).filter_map(|group| group.split([':', ')', '<']).next());
    if !flags.any(|flags| flags.contains('i')) {
        return unicode * COMPILE_COST;
    }
    let wide = !source.is_ascii() || source.contains('\\') || source.matches('^').count() > 1;
    let folded = if wide || source.contains("[^") { source.matches('[').count() } else { 0 };
    (unicode + folded) * FOLDING_COST
}
