//! One case in each test, with the test playing the API servers.
//!
//! To write one, start at [`support`]. Each of the other files has the tests of one topic.

mod backlog;
mod bursts;
mod capacity;
mod checks;
mod conditions;
mod environment_changes;
mod environment_costs;
mod environment_gates;
mod environment_rollbacks;
mod environments;
mod finally;
mod going_back;
mod going_back_sources;
mod graphs;
mod imports;
mod looking_ahead;
mod missing_namespaces;
mod next_steps;
mod params;
mod pauses;
mod placement;
mod races;
mod restores;
mod retirement;
mod rollouts;
mod run_logs;
mod shared_calendars;
mod shared_records;
mod status_limits;
mod stopping;
mod support;
mod watches;
mod worker_errors;
