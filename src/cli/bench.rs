//! `yardmaster bench`.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use super::error::Error;
use super::output;
use super::terminal::{print, print_stderr};
use super::text_file::read_text;
use crate::bench::{self, Peer, Setup, Table, percentile};
use crate::release::{Timing, time_placements};
use crate::runtime::config::Config;

const PLACEMENT_DECISIONS: usize = 300;

/// Measure the hub on this machine. Use a release build.
///
/// All but `placement` need Linux, and run the hub as a process of its own against real API servers.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster bench releases")]
pub struct Args {
    /// The benchmark to run
    what: Benchmark,
    /// Run at this percentage of the full size
    #[arg(long, default_value = "100", value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(1..=100))]
    size: u8,
    /// The yardmaster program to measure [default: this one]
    #[arg(long, value_name = "FILE")]
    hub: Option<PathBuf>,
    /// For `releases`, `fleet`, `history` and `growth`: another build to measure in the same run
    #[arg(long, value_name = "FILE")]
    beside: Option<PathBuf>,
    /// A config file for the hub [default: its defaults]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// For `releases`: a peer to compare with, which is the calendar controller of eBay's releaser
    #[arg(long, value_name = "FILE", requires = "peer_crds")]
    peer: Option<PathBuf>,
    /// The folder with the peer's CRDs
    #[arg(long, value_name = "DIR", requires = "peer")]
    peer_crds: Option<PathBuf>,
    /// For `releases`: leave out the trials with unrelated runs, which take the longest
    #[arg(long)]
    quick: bool,
    /// For `soak`: the seed from which the releases and the faults are generated
    #[arg(long, default_value = "1")]
    seed: u64,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Benchmark {
    /// Time between stages, a burst of releases, CPU, requests and memory, compared with a bare client and with --peer
    Releases,
    /// 1,000 workers, a tenth of them hanging, and 100 releases at once
    Fleet,
    /// 20,000 finished releases: memory, a restart and a failover
    History,
    /// The CPU time for ten times the work, and the requests of releases that wait
    Growth,
    /// The console with 2,000 releases and 50 open pages
    Console,
    /// Time between stages on workers that dial home, and the memory of their agents
    Tunnel,
    /// 1,000 releases under faults; it fails if a guarantee is broken
    Soak,
    /// One placement decision, over more and more workers
    Placement,
}

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        if cfg!(debug_assertions) {
            print_stderr("This is a debug build, so its figures mean little. Use `cargo run --release`.");
        }
        let (setup, peer) = (self.setup()?, self.peer.zip(self.peer_crds));
        let peer = peer.map(|(program, crds)| Peer::find(program, crds)).transpose()?;
        match self.what {
            Benchmark::Releases => print_table(&bench::releases::run(&setup, peer.as_ref(), !self.quick).await?),
            Benchmark::Fleet => print_table(&bench::fleet::run(&setup).await?),
            Benchmark::History => print_table(&bench::history::run(&setup).await?),
            Benchmark::Growth => print_table(&bench::growth::run(&setup).await?),
            Benchmark::Console => print_table(&bench::console::run(&setup).await?),
            Benchmark::Tunnel => print_table(&bench::tunnel::run(&setup).await?),
            Benchmark::Soak => {
                let (table, verdict) = bench::soak::run(&setup, self.seed).await?;
                print_table(&table).and(verdict)
            }
            Benchmark::Placement => run_placement_benchmark(),
        }
    }

    fn setup(&self) -> Result<Setup, Error> {
        let find =
            |path: &PathBuf| path.canonicalize().map_err(|error| format!("cannot find {}: {error}", path.display()));
        let hub = match &self.hub {
            Some(path) => find(path)?,
            None => std::env::current_exe()?,
        };
        let beside = self.beside.as_ref().map(find).transpose()?;
        let config: Value = match &self.config {
            Some(path) if Config::load(path)? != Config::default() => serde_saphyr::from_str(&read_text(path)?)?,
            _ => json!({}),
        };
        Ok(Setup { hub, beside, config, percent: self.size, progress: print_stderr })
    }
}

fn print_table(Table { heading, rows }: &Table) -> Result<(), Error> {
    Ok(print(&output::table(&heading.iter().map(String::as_str).collect::<Vec<_>>(), rows.clone()))?)
}

fn run_placement_benchmark() -> Result<(), Error> {
    print(" workers   decision       99th  per worker  all plans\n")?;
    for workers in [100_u32, 1000, 2000, 5000, 10_000] {
        let timings = time_placements(workers as usize, PLACEMENT_DECISIONS)?;
        let percentile_of = |percent, part: fn(&Timing) -> Duration| percentile(timings.iter().map(part), percent);
        let [median, slow] = [50, 99].map(|percent| percentile_of(percent, |timing| timing.decision));
        let all = percentile_of(50, |timing| timing.all_plans);
        print(&format!("{workers:>8} {median:>10.2?} {slow:>10.2?} {:>11.0?} {all:>10.2?}\n", median / workers))?;
    }
    Ok(())
}
