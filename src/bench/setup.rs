//! The options that every benchmark takes.

use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone)]
pub struct Setup {
    /// The `yardmaster` program to measure.
    pub hub: PathBuf,
    /// Another build, to measure in the same way for comparison.
    pub beside: Option<PathBuf>,
    /// Keys for the hub's config file, in addition to those that the benchmark sets.
    pub config: serde_json::Value,
    /// The size to run at, as a percentage of the full size.
    pub percent: u8,
    /// Called with a line of text as each step begins.
    pub progress: fn(&str),
}

impl Setup {
    /// The setup that measures the other build.
    pub(super) fn other(&self) -> Option<Self> {
        Some(Self { hub: self.beside.clone()?, beside: None, ..self.clone() })
    }

    pub(super) fn is_full_size(&self) -> bool {
        self.percent == 100
    }

    /// Scales a count of the full size to this size. It rounds up, so that no count becomes zero.
    pub(super) fn scaled(&self, full: usize) -> usize {
        (full * usize::from(self.percent)).div_ceil(100)
    }

    pub(super) fn scaled_duration(&self, full: Duration) -> Duration {
        full * u32::from(self.percent) / 100
    }
}
