//! The runs that sources have seen and the reports that they have stored, indexed and weighed.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::tap::{Sighting, TapKey};
use crate::api::{PipelineRunReport, results_size};
use crate::runtime::cache::Delta;
use crate::runtime::index::Index;
use crate::runtime::object::{Key, Object};

/// A source, and the name of a worker.
pub type Pair = (Key, String);

/// About what a report takes besides its results and its message.
const REPORT_WEIGHT: usize = 1536;

#[derive(Debug)]
pub struct Seen {
    pub tap: TapKey,
    pub run: Arc<Sighting>,
    /// It ended and went before its report said so. This outlasts its tap, since nothing else knows.
    pub is_gone: bool,
}

#[derive(Default)]
pub struct Sightings {
    by_report: BTreeMap<Key, Seen>,
    pub by_pair: Index<Pair, Key>,
    pub weights: Weights,
}

#[derive(Default)]
pub struct Stored {
    pub by_pair: Index<Pair, Key>,
    pub workers_by_source: Index<Key, String>,
    pub sources_by_worker: Index<String, Key>,
    pub weights: Weights,
}

/// By namespace.
#[derive(Default)]
pub struct Weights(BTreeMap<String, usize>);

impl Sightings {
    pub fn get(&self, report: &Key) -> Option<&Seen> {
        self.by_report.get(report)
    }

    pub fn put(&mut self, report: Key, seen: Seen) {
        self.forget(&report);
        self.by_pair.update(&report, [], [seen.tap.pair()]);
        self.weights.shift(&report.namespace, 0, seen.run.weight());
        self.by_report.insert(report, seen);
    }

    pub fn forget(&mut self, report: &Key) {
        if let Some(seen) = self.by_report.remove(report) {
            self.by_pair.update(report, [seen.tap.pair()], []);
            self.weights.shift(&report.namespace, seen.run.weight(), 0);
        }
    }
}

impl Stored {
    /// Returns the sources whose counts have changed.
    pub fn follow(&mut self, delta: &Delta<PipelineRunReport>) -> Vec<Key> {
        let pair = |report: &PipelineRunReport| {
            Some((delta.key.sibling(report.spec.source.as_ref()?), report.spec.cluster.clone()))
        };
        let [before, after] = [&delta.old, &delta.new].map(|report| report.as_deref().map_or(0, weight));
        self.weights.shift(&delta.key.namespace, before, after);
        self.by_pair.follow(delta, |report| pair(report).zip(Some(delta.key.clone())));
        let recount = |pair: Pair| {
            let (has_any, (source, cluster)) = (self.by_pair.contains(&pair), pair);
            self.workers_by_source.update(&cluster, [source.clone()], has_any.then(|| source.clone()));
            self.sources_by_worker.update(&source, [cluster.clone()], has_any.then_some(cluster));
            source
        };
        delta.sides().filter_map(pair).filter(|_| delta.changes(pair)).map(recount).collect()
    }
}

impl Weights {
    pub fn of(&self, namespace: &str) -> usize {
        self.0.get(namespace).copied().unwrap_or(0)
    }

    fn shift(&mut self, namespace: &str, less: usize, more: usize) {
        match (self.of(namespace) + more).saturating_sub(less) {
            0 => self.0.remove(namespace),
            weight => self.0.insert(namespace.to_owned(), weight),
        };
    }
}

fn weight(report: &PipelineRunReport) -> usize {
    let status = report.status.as_ref().filter(|_| report.spec.source.is_some());
    status.map_or(0, |status| {
        REPORT_WEIGHT + results_size(status.results.iter()) + status.message.as_ref().map_or(0, String::len)
    })
}
