//! Colouring text by its [`Tone`], if standard output is a terminal and the environment allows it.

use std::io::IsTerminal;
use std::sync::LazyLock;

use anstyle::{AnsiColor, Style};

pub use crate::release::{Cell, Tone};

static IS_COLOUR_ENABLED: LazyLock<bool> = LazyLock::new(|| {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let supports_colour = std::io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    !is_set("NO_COLOR") && (supports_colour || is_set("CLICOLOR_FORCE"))
});

impl Tone {
    /// The caller must have escaped any control characters in `text`.
    pub fn paint(self, text: &str) -> String {
        let colour = match self {
            Self::Good => AnsiColor::Green,
            Self::Busy => AnsiColor::Cyan,
            Self::Attention => AnsiColor::Yellow,
            Self::Bad => AnsiColor::Red,
            Self::Plain => return text.to_owned(),
        };
        let style = if *IS_COLOUR_ENABLED { colour.on_default() } else { Style::new() };
        format!("{style}{text}{style:#}")
    }
}
