//! Checking a deployment by its metrics.
//!
//! Start at [`verdict`], which adds one sample to a round of checks under its [`rules`]. The [`client`] asks a provider
//! for each sample, and [`reading`] makes sense of the answer. Only the client does I/O.

mod client;
mod reading;
mod rules;
mod verdict;

pub use client::ProviderClients;
pub use reading::Reading;
pub use rules::{Rules, check_query, check_verify};
pub use verdict::{add_sample, begin, describe_failure, describe_values, drop_excess_values};
