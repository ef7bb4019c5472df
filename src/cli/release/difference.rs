//! What an amendment changes, or how two releases differ, laid out like a diff.

use crate::api::Difference;
use crate::cli::output::escape_controls;
use crate::release::overview::changed_lines;
use crate::release::versions::Comparison;

pub fn format_differences(changes: &[Difference]) -> String {
    let format_one = |change: &Difference| {
        let lines = changed_lines(change).map(|(sign, line)| format!("    {sign} {}\n", escape_controls(line)));
        format!("  {}\n{}", escape_controls(&change.field), lines.collect::<String>())
    };
    changes.iter().map(format_one).collect()
}

pub fn comparison_text(Comparison { differences, notes }: &Comparison) -> String {
    let same = if differences.is_empty() { "  Nothing differs.\n" } else { "" };
    let notes = String::from_iter(notes.iter().map(|note| format!("  note: {}\n", escape_controls(note))));
    format!("{same}{}{notes}", format_differences(differences))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_can_neither_imitate_another_change_nor_control_the_terminal() {
        let changes = [("param a", None, Some("1\n  param b\u{1b}")), ("param c", Some(""), None)];
        let changes = changes.map(|(field, from, to)| Difference::between(field.into(), from, to).unwrap());
        assert_eq!(format_differences(&changes), "  param a\n    + 1\n    +   param b\\u{1b}\n  param c\n    - \"\"\n");
    }
}
