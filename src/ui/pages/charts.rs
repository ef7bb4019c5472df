//! Small charts: a check's samples against its bounds, and the four delivery figures by week.

use jiff::Timestamp;
use maud::{Markup, html};

use crate::api::CheckStatus;
use crate::delivery::{Figures, Trend};
use crate::release::overview::format_elapsed;

pub const WEEKS: usize = 12;

/// Where values lie on a chart, in percent from its top.
struct Scale {
    low: f64,
    high: f64,
}

impl Scale {
    fn spanning(values: impl Iterator<Item = f64> + Clone) -> Self {
        let finite = values.filter(|value| value.is_finite());
        Self { low: finite.clone().fold(f64::INFINITY, f64::min), high: finite.fold(f64::NEG_INFINITY, f64::max) }
    }

    /// An infinite value lies at the edge.
    fn y(&self, value: f64) -> String {
        let share = ((value - self.low) / (self.high - self.low)).clamp(-0.1, 1.1);
        format!("{:.1}%", if share.is_nan() { 50.0 } else { 85.0 - 70.0 * share })
    }
}

pub fn sample_chart(check: &CheckStatus) -> Markup {
    let samples = Vec::from_iter(check.recent.iter().filter_map(|text| Some((text.parse::<f64>().ok()?, text))));
    let bounds = check.min.into_iter().chain(check.max);
    let scale = Scale::spanning(samples.iter().map(|(value, _)| *value).chain(bounds.clone()));
    let is_good = |value: f64| check.min.is_none_or(|min| min <= value) && check.max.is_none_or(|max| value <= max);
    html! {
        @if !samples.is_empty() {
            svg.samples role="img" aria-label={"Samples " (check.recent.join(", ")) ", against " (check.bounds)} {
                @for bound in bounds { line.bound x2="100%" y1=(scale.y(bound)) y2=(scale.y(bound)) {} }
                @for (index, (value, text)) in samples.iter().enumerate() {
                    @let x = format!("{:.1}%", 100.0 * (index as f64 + 0.5) / samples.len() as f64);
                    circle class=(if is_good(*value) { "good" } else { "bad" }) cx=(x) cy=(scale.y(*value)) r="3" { title { (text) } }
                }
            }
        }
    }
}

/// A figure's title, its value if the period has one, and that value in words.
type Figure = (&'static str, fn(&Figures) -> Option<f64>, fn(f64) -> String);

const FIGURES: [Figure; 4] = [
    ("Deployments a week", |it| Some(it.deployments_per_week), |count| format!("{count:.1}")),
    ("Lead time", |it| Some(it.lead_time_seconds? as f64), duration_text),
    ("Change failure rate", |it| Some(it.change_failure_rate), |rate| format!("{:.0}%", 100.0 * rate)),
    ("Time to restore", |it| Some(it.time_to_restore_seconds? as f64), duration_text),
];

fn duration_text(seconds: f64) -> String {
    format_elapsed(Timestamp::UNIX_EPOCH, Timestamp::from_second(seconds as i64).unwrap_or_default())
}

pub fn delivery_charts(trend: &Trend) -> Markup {
    html! { div.figures { @for figure in FIGURES { (delivery_chart(trend, figure)) } } }
}

fn delivery_chart(trend: &Trend, (title, value_of, in_words): Figure) -> Markup {
    let values = Vec::from_iter(trend.weeks.iter().map(|week| week.as_ref().and_then(value_of)));
    let highest = values.iter().flatten().copied().fold(f64::MIN_POSITIVE, f64::max);
    let words = Vec::from_iter(values.iter().map(|value| value.map_or("none".to_owned(), in_words)));
    let width = 100.0 / values.len() as f64;
    html! {
        figure.card {
            figcaption { span.faint { (title) } strong { (trend.whole.as_ref().and_then(value_of).map_or("–".to_owned(), in_words)) } }
            svg role="img" aria-label={"By week, oldest first: " (words.join(", "))} {
                @for (index, (value, words)) in values.iter().zip(&words).enumerate() {
                    // A week without a value, or with zero, still has its mark.
                    @let height = (100.0 * value.unwrap_or_default() / highest).max(4.0);
                    rect class=(if value.is_some() { "busy" } else { "wait" })
                        x=(format!("{:.1}%", width * index as f64)) width=(format!("{:.1}%", width * 0.8))
                        y=(format!("{:.1}%", 100.0 - height)) height=(format!("{height:.1}%")) { title { (words) } }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_lie_on_their_side_of_the_bound_even_if_they_are_infinite_or_all_alike() {
        let chart = |recent: &[&str]| {
            let recent = recent.iter().map(ToString::to_string).collect();
            sample_chart(&CheckStatus { max: Some(1.0), recent, ..CheckStatus::default() }).into_string()
        };
        let mixed = chart(&["0", "2", "+Inf"]);
        for part in
            [r#"y1="50.0%""#, r#""good" cx="16.7%" cy="85.0%""#, r#""bad" cx="50.0%" cy="15.0%""#, r#"cy="8.0%""#]
        {
            assert!(mixed.contains(part), "{part} in {mixed}");
        }
        assert!(chart(&["1"]).contains(r#""good" cx="50.0%" cy="50.0%""#));
        assert_eq!(chart(&[]), "");
    }
}
