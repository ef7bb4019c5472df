//! Standard output, standard error, and questions on the terminal.

use std::io::{ErrorKind, IsTerminal, Write};

use super::error::Error;
use super::output::escape_controls;

/// Prints to standard output. A reader such as `head` may stop reading, and that is no error.
pub fn print(text: &str) -> std::io::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Prints a line to standard error, apart from the output that programs read. Control characters are escaped.
pub fn print_stderr(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", text.lines().map(escape_controls).collect::<Vec<_>>().join("\n"));
}

/// Asks a yes-or-no question. Without a terminal it fails, and suggests `flags`, which skip the question.
pub fn confirm(question: &str, flags: &str) -> Result<bool, Error> {
    if !std::io::stdin().is_terminal() {
        return Err(format!("cannot ask for confirmation without a terminal: pass {flags}").into());
    }
    let _ = write!(std::io::stderr(), "{question} [y/N] ");
    let mut reply = String::new();
    std::io::stdin().read_line(&mut reply)?;
    Ok(["y", "yes"].contains(&reply.trim().to_lowercase().as_str()))
}
