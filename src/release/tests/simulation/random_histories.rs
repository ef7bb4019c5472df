//! The tests that run random histories, one for each seed, on all cores.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::check::result::CheckResult;
use super::coverage::Coverage;
use super::engine;
use super::state::Simulation;

/// How many histories a plain `cargo test` runs.
const QUICK_SET_SIZE: u64 = 250;

/// Any change to the planner gives the seeds other histories, which may leave a rare feature unreached. The test then
/// runs more seeds, this many at a time, up to `MAX_FOR_COVERAGE`.
const MORE_FOR_COVERAGE: u64 = 50;

const MAX_FOR_COVERAGE: u64 = 2000;

/// A run of this many histories must reach the rare features too.
const LONG_RUN: u64 = 5000;

/// A long run prints its progress after every so many seeds.
const PROGRESS_EVERY: u64 = 5000;

/// The test stops early once it has this many failures to report.
const MAX_FAILURES: usize = 100;

/// A history that takes this long is stuck in a loop that the engine's limit on steps does not catch. The longest
/// correct ones take several seconds in a debug build, and many times that on a busy machine.
const HANG_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Default)]
struct Report {
    coverage: Coverage,
    failures: Vec<(u64, String)>,
    /// The seeds being run, and since when.
    running: BTreeMap<u64, Instant>,
}

#[test]
fn every_history_keeps_the_guarantees() {
    if let Some(seed) = number_from_env("SIMULATION_SEED") {
        let (lines, result) = replay(seed);
        println!("{}", lines.join("\n"));
        return result.unwrap_or_else(|violation| panic!("{violation}"));
    }
    let (first, mut count) = (
        number_from_env("SIMULATION_FIRST").unwrap_or(0),
        number_from_env("SIMULATION_COUNT").unwrap_or(QUICK_SET_SIZE),
    );
    let began = Instant::now();
    let Report { mut coverage, mut failures, .. } = run_seeds(first..first + count);
    while (QUICK_SET_SIZE..MAX_FOR_COVERAGE).contains(&count) && failures.is_empty() && !coverage.missing().is_empty() {
        let more = run_seeds(first + count..first + count + MORE_FOR_COVERAGE);
        coverage.add(more.coverage);
        (failures, count) = (more.failures, count + MORE_FOR_COVERAGE);
    }
    failures.sort();
    if let Some((seed, violation)) = failures.first() {
        panic!(
            "seed {seed} fails: {violation}. Replay it with\n  SIMULATION_SEED={seed} cargo test --lib every_history -- --nocapture"
        );
    }
    println!("{coverage}{count} histories passed in {:.0?}", began.elapsed());
    if count >= QUICK_SET_SIZE {
        assert_eq!(coverage.missing(), [""; 0], "no history reached these");
    }
    if count >= LONG_RUN {
        assert_eq!(coverage.missing_rare(), [""; 0], "no history reached these");
    }
}

#[test]
fn a_seed_always_gives_the_same_history() {
    for seed in 0..5 {
        assert_eq!(replay(seed), replay(seed));
    }
}

fn number_from_env(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a whole number, not {text:?}")))
}

fn run_seeds(seeds: Range<u64>) -> Report {
    let (seeds, report) = (Arc::new(Mutex::new(seeds)), Arc::new(Mutex::new(Report::default())));
    let spawn = |_| {
        let (seeds, report) = (seeds.clone(), report.clone());
        thread::spawn(move || std::iter::from_fn(|| seeds.lock().next()).all(|seed| run_seed(seed, &report)))
    };
    let threads: Vec<_> = (0..thread::available_parallelism().map_or(1, usize::from)).map(spawn).collect();
    while !threads.iter().all(thread::JoinHandle::is_finished) {
        thread::sleep(Duration::from_millis(100));
        let mut report = report.lock();
        if let Some((&seed, _)) = report.running.iter().find(|(_, since)| since.elapsed() > HANG_TIMEOUT) {
            report.failures.push((seed, "it hangs".to_owned()));
            break;
        }
    }
    *seeds.lock() = 0..0;
    std::mem::take(&mut report.lock())
}

/// Returns whether to run another seed.
fn run_seed(seed: u64, report: &Mutex<Report>) -> bool {
    report.lock().running.insert(seed, Instant::now());
    let mut simulation = Simulation::new(seed);
    let result = run_catching_panics(&mut simulation);
    let mut report = report.lock();
    report.running.remove(&seed);
    report.coverage.add(simulation.coverage);
    if let Err(violation) = result {
        println!("seed {seed}: {violation}");
        report.failures.push((seed, violation));
    }
    if (seed + 1).is_multiple_of(PROGRESS_EVERY) {
        println!("at seed {seed}");
    }
    report.failures.len() < MAX_FAILURES
}

fn replay(seed: u64) -> (Vec<String>, CheckResult) {
    let mut simulation = Simulation::new(seed);
    simulation.trace_lines = Some(Vec::new());
    let result = run_catching_panics(&mut simulation);
    (simulation.trace_lines.unwrap_or_default(), result)
}

/// Turns a panic into a failure, so that its seed is reported like any other.
fn run_catching_panics(simulation: &mut Simulation) -> CheckResult {
    catch_unwind(AssertUnwindSafe(|| engine::run(simulation))).unwrap_or_else(|_| Err("it panicked".to_owned()))
}
