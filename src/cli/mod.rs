//! The `yardmaster` command line.
//!
//! Start at [`main`]. Each subcommand has a file or folder of its name, with its flags in `Args` and its work in
//! `Args::run`. The doc comments on those types are the `--help` text. What the pages do too is in
//! [`crate::operations`]. The other files serve several commands:
//!
//! - [`cluster_access`] and [`bucket_access`] connect, and [`names`] and [`archive`] read.
//! - [`output`] and [`colour`] format text, and [`terminal`] prints it.
//! - [`error`] has the exit codes, and [`flag_values`] and [`text_file`] read what the user passes.

mod agent;
mod archive;
mod audit;
mod backup;
#[cfg(feature = "sandbox")]
mod bench;
mod bucket_access;
mod check;
mod cluster;
mod cluster_access;
mod colour;
mod console;
mod crds;
#[cfg(feature = "sandbox")]
mod demo;
mod error;
mod flag_values;
mod halt;
mod history_args;
mod names;
mod output;
mod plan;
mod release;
mod report;
mod run;
mod status;
mod terminal;
mod text_file;
mod ui;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::error::{Error, closing_message, exit_code};
use self::terminal::{print, print_stderr};

/// A hub that runs multi-stage releases across a fleet of Tekton clusters.
#[derive(Parser)]
#[command(name = "yardmaster", version, after_help = "Example:\n  yardmaster release list -A")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// An agent's memory is mostly the pages of the program that it has touched, so it does not build the other commands.
#[derive(Parser)]
#[command(name = "yardmaster")]
enum AgentCli {
    Agent(agent::Args),
}

#[derive(Subcommand)]
enum Command {
    Status(status::Args),
    #[command(alias = "releases")]
    Release(release::Args),
    #[command(aliases = ["clusters", "worker", "workers"])]
    Cluster(cluster::Args),
    Plan(plan::Args),
    Ui(ui::Args),
    Console(console::Args),
    Halt(halt::HaltArgs),
    Resume(halt::ResumeArgs),
    Check(check::Args),
    Audit(audit::Args),
    Report(report::Args),
    Backup(backup::Args),
    Run(run::Args),
    Agent(agent::Args),
    Crds(crds::Args),
    /// Print a shell completion script.
    #[command(after_help = "Example:\n  source <(yardmaster completion bash)")]
    Completion {
        /// The shell to print it for
        shell: clap_complete::Shell,
    },
    #[cfg(feature = "sandbox")]
    Demo(demo::Args),
    #[cfg(feature = "sandbox")]
    Bench(bench::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let arguments = move_command_first(std::env::args_os().collect());
    let result = match arguments.get(1).is_some_and(|command| command == "agent") {
        true => run_agent(arguments),
        false => run_any_command(arguments),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    if tracing::dispatcher::has_been_set() {
        tracing::error!("{error}");
    } else {
        print_stderr(&closing_message(&error));
    }
    ExitCode::from(exit_code(&error))
}

fn run_agent(arguments: Vec<OsString>) -> Result<(), Error> {
    let AgentCli::Agent(args) = AgentCli::parse_from(arguments);
    block_on(args.run())
}

// Inlined, its large stack frame would be the agent's too.
#[inline(never)]
fn run_any_command(arguments: Vec<OsString>) -> Result<(), Error> {
    match Cli::parse_from(arguments).command {
        Command::Status(args) => block_on(args.run()),
        Command::Release(args) => block_on(args.run()),
        Command::Cluster(args) => block_on(args.run()),
        Command::Plan(args) => args.run(),
        Command::Ui(args) => block_on(args.run()),
        Command::Console(args) => block_on(args.run()),
        Command::Halt(args) => block_on(args.run()),
        Command::Resume(args) => block_on(args.run()),
        Command::Check(args) => block_on(args.run()),
        Command::Audit(args) => block_on(args.run()),
        Command::Report(args) => block_on(args.run()),
        Command::Backup(args) => block_on(args.run()),
        Command::Run(args) => block_on(args.run()),
        Command::Agent(args) => block_on(args.run()),
        Command::Crds(args) => args.run(),
        Command::Completion { shell } => print_completion_script(shell),
        #[cfg(feature = "sandbox")]
        Command::Demo(args) => block_on(args.run()),
        #[cfg(feature = "sandbox")]
        Command::Bench(args) => block_on(args.run()),
    }
}

/// Moves the subcommand in front of `--context` and the like, which kubectl users may write before it.
fn move_command_first(mut arguments: Vec<OsString>) -> Vec<OsString> {
    const FLAGS: [&str; 4] = ["--kubeconfig", "--context", "--namespace", "-n"];
    let mut command = 1;
    while let Some(argument) = arguments.get(command).and_then(|argument| argument.to_str()) {
        match argument.split_once('=') {
            Some((flag, _)) if FLAGS.contains(&flag) => command += 1,
            None if FLAGS.contains(&argument) => command += 2,
            _ => break,
        }
    }
    arguments.get_mut(1..=command).into_iter().for_each(|leading| leading.rotate_right(1));
    arguments
}

fn print_completion_script(shell: clap_complete::Shell) -> Result<(), Error> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "yardmaster", &mut script);
    Ok(print(&String::from_utf8(script)?)?)
}

fn block_on(command: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(command);
    // A DNS lookup for a dead worker cannot be cancelled, and must not delay the exit.
    runtime.shutdown_background();
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_that_it_accepts() {
        fn check(command: &clap::Command) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let example =
                help.split_once("yardmaster ").map(|(_, rest)| rest.split(['\n', '>', '|', ')', '"']).next().unwrap());
            let words = example.unwrap_or_else(|| panic!("{} has no example", command.get_name())).split_whitespace();
            let parsed = Cli::try_parse_from(["yardmaster"].into_iter().chain(words)).err();
            // An example that ends in a quoted value is cut off before that value.
            assert!(
                parsed.as_ref().is_none_or(|error| error.to_string().contains("a value is required")),
                "{parsed:?}"
            );
            command.get_subcommands().for_each(check);
        }
        Cli::command().debug_assert();
        check(&Cli::command());
    }

    #[test]
    fn kubectls_flags_may_come_before_the_command() {
        let cases = [
            ("y -n shop --context=hub release list", "y release -n shop --context=hub list"),
            ("y release -n shop list", "y release -n shop list"),
            ("y -n", "y -n"),
            ("y", "y"),
        ];
        for (given, expected) in cases {
            assert_eq!(move_command_first(given.split(' ').map(Into::into).collect()).join(" ".as_ref()), expected);
        }
    }
}
