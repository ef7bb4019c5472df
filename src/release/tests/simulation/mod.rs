//! A deterministic fault simulator around the real release controller and executor. `docs/simulation.md` says how to
//! run it.
//!
//! Start at [`engine::run`], which runs one history on a [`state::Simulation`].
//!
//! | Part | Files |
//! |---|---|
//! | The tests | [`random_histories`], [`scripted_histories`] |
//! | The product | [`hub_process`] wraps it in [`clients`], [`hubs`] starts and feeds it, and [`deployed`] asks it |
//! | The clusters | [`api_server`], [`tekton`], and beside them [`other_servers`] |
//! | What goes wrong | [`network`], [`watches`], [`faults`] |
//! | What users do | [`users`], with [`generate`], [`generate_graphs`], [`generate_checks`] and [`templates`] |
//! | What must hold | [`check`], which reads the servers' writes and none of the hub's own state |

mod api_server;
mod check;
mod clients;
mod coverage;
mod deployed;
mod engine;
mod event;
mod faults;
mod generate;
mod generate_checks;
mod generate_graphs;
mod hub_process;
mod hubs;
mod json;
mod names;
mod network;
mod other_servers;
mod probabilities;
mod random;
mod random_histories;
mod scripted_histories;
mod selection;
mod state;
mod tekton;
mod templates;
mod users;
mod watch_stream;
mod watches;
