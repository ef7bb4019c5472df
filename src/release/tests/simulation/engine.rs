//! Runs one history: its phases, the virtual clock, and the dispatch of events.

use jiff::{SignedDuration, Timestamp};

use super::api_server::history::StoredWrite;
use super::api_server::objects::Kind;
use super::check::query::waits;
use super::check::result::CheckResult;
use super::check::rules::at_rest;
use super::check::writes;
use super::event::Event;
use super::hub_process::HubProcess;
use super::json::Json;
use super::probabilities::FaultRates;
use super::state::Simulation;
use super::users::{actions, going_back, releases, setup, steps};
use super::{deployed, faults, hubs, network, other_servers, tekton, watches};
use crate::release::controller::execute::CLEANUPS_PER_WORKER;
use crate::release::controller::throttle::{DEFAULT_LIMIT, EXTRA_REQUESTS};

/// Many times the steps that the longest correct history takes.
const MAX_STEPS: usize = 30_000;

/// A hub with nothing due for this long is at rest. It is longer than any backoff.
const IDLE_PERIOD: SignedDuration = SignedDuration::from_mins(2);

/// An `Unschedulable` wait does not say when an eviction ends. After this long, every eviction has ended.
const LONGEST_EVICTION: SignedDuration = SignedDuration::from_mins(11);

/// Two stages of a release may wait for approvals at windows that are never open together. One of them then always
/// waits for its window, so the history goes on after this many openings.
const MAX_RESTS_WITHOUT_PROGRESS: usize = 12;

/// Runs a whole history: first with faults, then without, and at last with a new hub.
pub fn run(simulation: &mut Simulation) -> CheckResult {
    setup::create_initial_objects(simulation);
    publish_writes(simulation)?;
    hubs::start_hub(simulation);
    if simulation.features.recovery.is_some() {
        release_for_a_while(simulation)?;
    }
    run_with_faults(simulation)?;
    simulation.fault_rates = FaultRates::default();
    simulation.trace(|| "the faults stop".to_owned());
    settle(simulation)?;
    if simulation.features.placement > 0 {
        run_until(simulation, simulation.now + LONGEST_EVICTION, i64::MAX)?;
        settle(simulation)?;
    }
    for _ in 0..simulation.random.within(0..=5) {
        steps::unblock_releases(simulation);
        publish_writes(simulation)?;
        settle(simulation)?;
    }
    check_new_hub_writes_nothing(simulation)
}

/// Gives users something to go back to.
fn release_for_a_while(simulation: &mut Simulation) -> CheckResult {
    for _ in 0..simulation.random.within(1..=3) {
        run_until(simulation, simulation.now + IDLE_PERIOD, i64::MAX)?;
        actions::approve_all(simulation);
        publish_writes(simulation)?;
    }
    going_back::release_again(simulation);
    publish_writes(simulation)
}

/// Makes between 3 and 16 changes, each a fault or a user's step. They are timed by the hub's requests as well as
/// by the clock, so that most fall in the middle of the hub's work.
fn run_with_faults(simulation: &mut Simulation) -> CheckResult {
    // A graph has more stages, and faults should reach its last ones too.
    let most_requests = if simulation.features.graph.is_some() { 24 } else { 12 };
    for _ in 0..simulation.random.within(3..=16) {
        let longest_pause = simulation.random.pick_weighted(&[(2, 1), (6, 20), (2, 4000), (1, 200_000)]);
        let (deadline, requests) = (
            simulation.now + simulation.random.seconds(0..=longest_pause),
            simulation.random.within(1..=most_requests),
        );
        run_until(simulation, deadline, simulation.requests_sent + requests)?;
        let deadline = simulation.now + simulation.random.millis(0..=40);
        run_until(simulation, deadline, i64::MAX)?;
        if simulation.random.chance(40) {
            faults::inject_fault(simulation)
        } else {
            steps::take_random_step(simulation)
        }
        steps::maybe_force_a_move(simulation);
        going_back::maybe_take_a_step(simulation);
        releases::restore_exports(simulation);
        publish_writes(simulation)?;
    }
    Ok(())
}

/// Runs until the deadline, or until the hubs have sent this many requests in all.
pub fn run_until(simulation: &mut Simulation, deadline: Timestamp, requests: i64) -> CheckResult {
    while simulation.requests_sent < requests {
        if next_time(simulation).is_none_or(|time| time > deadline) {
            simulation.now = deadline;
            break;
        }
        step(simulation)?;
    }
    Ok(())
}

/// Runs until no wait is left that ends by itself, and checks the objects each time that the hub is at rest.
pub fn settle(simulation: &mut Simulation) -> CheckResult {
    let mut rests_without_progress = 0;
    loop {
        let writes_before = simulation.store.history.len();
        while !simulation.events.is_empty()
            || next_time(simulation).is_some_and(|time| time < simulation.now + IDLE_PERIOD)
        {
            step(simulation)?;
        }
        simulation.trace(|| "at rest".to_owned());
        at_rest::check_at_rest(&simulation.facts, simulation.now, &mut simulation.coverage)?;
        deployed::check_what_is_deployed(simulation)?;
        let ends = simulation.store.objects.owners().flat_map(waits::all).filter_map(|(_, wait)| wait.time("until"));
        let Some(until) = ends.min() else { return Ok(()) };
        let is_progress = |write: &StoredWrite| {
            write.kind != Kind::Calendar && !at_rest::only_reports_closed_calendar_or_freeze(write)
        };
        let has_progressed = simulation.store.history[writes_before..].iter().any(is_progress);
        rests_without_progress = if has_progressed { 0 } else { rests_without_progress + 1 };
        if rests_without_progress > MAX_RESTS_WITHOUT_PROGRESS {
            return Ok(());
        }
        if next_time(simulation).is_none_or(|time| time > until + SignedDuration::from_secs(1)) {
            return Err(format!("a wait ends at {until}, and the hub will not wake for it"));
        }
        step(simulation)?;
    }
}

/// A new hub plans everything afresh, so it finds any change that failed to wake the old one.
fn check_new_hub_writes_nothing(simulation: &mut Simulation) -> CheckResult {
    let writes_before = simulation.store.history.len();
    hubs::restart_hub(simulation);
    run_until(simulation, simulation.now + IDLE_PERIOD / 2, i64::MAX)?;
    match simulation.store.history[writes_before..]
        .iter()
        .find(|write| !at_rest::only_reports_closed_calendar_or_freeze(write))
    {
        Some(write) => Err(format!("all was at rest, yet a new hub had this to write: {write}")),
        None if simulation.events.is_empty() => Ok(()),
        None => Err("a new hub does not go quiet".to_owned()),
    }
}

fn next_event(simulation: &Simulation) -> Option<Timestamp> {
    simulation.events.first_key_value().map(|((time, _), _)| *time)
}

fn next_decision(simulation: &Simulation) -> Option<(Timestamp, usize)> {
    simulation.hubs.iter().filter_map(|(id, hub)| Some((hub.next_due()?.max(simulation.now), *id))).min()
}

fn next_time(simulation: &Simulation) -> Option<Timestamp> {
    next_decision(simulation).map(|(time, _)| time).into_iter().chain(next_event(simulation)).min()
}

/// Lets a hub make one decision, or handles one event, whichever is due first.
pub fn step(simulation: &mut Simulation) -> CheckResult {
    // Two leaders whose caches differ may overwrite each other for as long as both run.
    simulation.steps += usize::from(simulation.hubs.len() == 1);
    if simulation.steps > MAX_STEPS {
        return Err("the hub never goes quiet".to_owned());
    }
    let decision = next_decision(simulation).filter(|(due, _)| next_event(simulation).is_none_or(|time| *due < time));
    if let Some((time, id)) = decision {
        simulation.now = time;
        simulation.hubs.get_mut(&id).unwrap().decide(time);
        hubs::forward_requests(simulation, id);
    } else if let Some(((time, _), event)) = simulation.events.pop_first() {
        simulation.now = time;
        handle(simulation, event);
    }
    check_requests_in_flight(simulation)?;
    publish_writes(simulation)
}

/// A worker's client sends only so many requests at once. One more would wait in the client, and be sent after its
/// gates may have closed.
fn check_requests_in_flight(simulation: &mut Simulation) -> CheckResult {
    let most = simulation.hubs.values().map(HubProcess::most_requests_in_flight).max().unwrap_or(0);
    let limit = simulation.features.request_limit.unwrap_or(DEFAULT_LIMIT);
    simulation.coverage.record_if(simulation.features.request_limit.is_some() && most > limit, "Backlog");
    let is_within = most <= limit + EXTRA_REQUESTS + 2 * CLEANUPS_PER_WORKER;
    is_within.then_some(()).ok_or_else(|| format!("a hub has {most} requests under way to one worker"))
}

fn handle(simulation: &mut Simulation, event: Event) {
    match event {
        Event::RequestArrives(in_flight, reply_sender) => network::serve_request(simulation, &in_flight, reply_sender),
        Event::ReplyArrives { hub, reply_sender, response, reveals } => {
            hubs::deliver_reply(simulation, hub, reply_sender, response, reveals)
        }
        Event::DelayedRequestsArrive => network::serve_delayed_requests(simulation),
        Event::WatchEventArrives { hub, kind, watch, event } => {
            hubs::deliver_watch_event(simulation, hub, kind, watch, &event)
        }
        Event::Relist(hub, kind) => watches::list(simulation, hub, kind),
        Event::WatchRecovers(hub, kind) => watches::recover(simulation, hub, kind),
        Event::ProbeWorker(worker) => {
            simulation.hub_ids().into_iter().for_each(|hub| watches::connect(simulation, hub, worker));
            hubs::write_ready_condition(simulation, worker);
        }
        Event::StopHub(hub) => drop(simulation.hubs.remove(&hub)),
        Event::TektonReconciles(worker, name) => tekton::reconcile(simulation, worker, &name),
        Event::TaskFindsANode(worker, name) => tekton::schedule_pod(simulation, worker, &name),
        Event::TaskEnds(worker, name) => tekton::finish_task(simulation, worker, &name),
        Event::RunFailsEarly(worker, name) => tekton::fail_early(simulation, worker, &name),
        Event::PruneRun(worker, name) => tekton::prune(simulation, worker, &name),
    }
}

/// Gives each new write to the checker, to the hubs' watches and to Tekton.
pub fn publish_writes(simulation: &mut Simulation) -> CheckResult {
    while let Some(write) = simulation.store.history.get(simulation.published).cloned() {
        simulation.published += 1;
        simulation.trace(|| write.to_string());
        writes::check_write(&mut simulation.facts, &write, &mut simulation.coverage)?;
        watches::broadcast(simulation, &write);
        tekton::react_to_write(simulation, &write);
        other_servers::react_to_write(simulation, &write);
    }
    Ok(())
}
