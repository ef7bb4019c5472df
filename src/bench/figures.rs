//! The table that a benchmark prints: its figures, and whether each meets its target.

use std::time::Duration;

pub struct Table {
    pub heading: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

/// A figure's target.
#[derive(Clone, Copy)]
pub struct AtMost(pub f64);

impl Table {
    pub(super) fn new(columns: impl IntoIterator<Item = String>) -> Self {
        let heading = ["FIGURE".to_owned()].into_iter().chain(columns).chain(["TARGET".to_owned()]).collect();
        Self { heading, rows: Vec::new() }
    }

    /// Adds a row with one value for each column. `target` applies to the first column only.
    pub(super) fn add(&mut self, figure: &str, values: impl IntoIterator<Item = Option<f64>>, target: Option<AtMost>) {
        self.add_with_target_for(0, figure, values, target);
    }

    /// Like [`Self::add`], but `target` applies to the value at `column`. Unless that is 0, the verdict names it.
    pub(super) fn add_with_target_for(
        &mut self,
        column: usize,
        figure: &str,
        values: impl IntoIterator<Item = Option<f64>>,
        target: Option<AtMost>,
    ) {
        let values: Vec<_> = values.into_iter().collect();
        let heading = self.heading.get(column + 1).filter(|_| column > 0);
        let prefix = heading.map(|heading| format!("for {heading}, ")).unwrap_or_default();
        let judged = target.zip(values.get(column).copied().flatten());
        let verdict = judged.map(|(target, value)| format!("{prefix}{}", target.verdict(value)));
        let cells = values.into_iter().map(|value| value.map_or_else(|| "-".to_owned(), rounded));
        self.rows.push([figure.to_owned()].into_iter().chain(cells).chain(verdict).collect());
    }
}

impl AtMost {
    fn verdict(self, value: f64) -> String {
        let Self(bound) = self;
        format!("at most {}: {}", rounded(bound), if value <= bound { "met" } else { "MISSED" })
    }
}

/// Formats `value` with about three significant digits, and no decimals if it is a whole number.
fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|limit| value < **limit && value.fract() != 0.0).count();
    format!("{value:.decimals$}")
}

/// The smallest of `times` that is at least as long as `percent` percent of them. Zero if there are none.
pub fn percentile(times: impl IntoIterator<Item = Duration>, percent: usize) -> Duration {
    let mut times: Vec<_> = times.into_iter().collect();
    times.sort();
    times.get((times.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or_default()
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_one_of_the_times() {
        for (count, percent, expected) in [(100, 99, 99), (100, 50, 50), (3, 50, 2), (10, 99, 10), (0, 50, 0)] {
            assert_eq!(percentile((1..=count).rev().map(Duration::from_secs), percent).as_secs(), expected);
        }
    }

    #[test]
    fn a_target_judges_the_first_value_before_it_is_rounded() {
        let mut table = Table::new([]);
        table.add("a", [Some(6.004), None, Some(12.34)], Some(AtMost(6.0)));
        table.add("b", [Some(440.5)], Some(AtMost(440.5)));
        assert_eq!(table.rows[0], ["a", "6.00", "-", "12.3", "at most 6: MISSED"]);
        assert_eq!(table.rows[1], ["b", "440", "at most 440: met"]);
    }

    #[test]
    fn a_target_for_a_later_column_names_that_column() {
        let mut table = Table::new(["1000", "200"].map(String::from));
        table.add_with_target_for(1, "a", [Some(3.0), Some(0.153)], Some(AtMost(0.15)));
        assert_eq!(table.rows[0], ["a", "3", "0.153", "for 200, at most 0.150: MISSED"]);
    }
}
