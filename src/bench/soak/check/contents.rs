//! Whether runs had what was approved, and rollbacks what their workers had before.

use super::{Approved, History, Ran, Story};

impl History<'_> {
    /// For the calendar `changing`. Only an Amend changes a sealed release, and each sets a version of its own.
    pub fn unapproved_contents(&self) -> Vec<String> {
        let mut found = Vec::new();
        for story in self.stories.iter().filter(|story| story.entry.calendar == "changing") {
            for run in self.of(story) {
                if !story.approvals.iter().any(|approval| approval.covers(run)) {
                    found.push(format!("it is not what was approved, {:?}: {run:?}", story.approvals));
                }
                let version = |run: &Ran| run.input.split(' ').next().map(str::to_owned);
                let first = self.of(story).find(|first| version(first) == version(run));
                let unlike = first.filter(|first| first.input != run.input);
                found.extend(unlike.map(|first| format!("it has another revision than {first:?}: {run:?}")));
            }
        }
        found
    }

    pub fn wrong_rollbacks(&self) -> Vec<String> {
        let mut found = Vec::new();
        for story in self.stories {
            for rollback in self.of(story).filter(|run| run.is_rollback) {
                let expected = self.deployed_before(story, rollback).map_or("nothing", |run| &run.owner);
                found.extend((rollback.input != expected).then(|| format!("its worker had {expected}: {rollback:?}")));
            }
        }
        found
    }

    /// The last run of the stage on that worker, by another release of the name, that succeeded and was not undone.
    fn deployed_before(&self, story: &Story, rollback: &Ran) -> Option<&Ran> {
        let line = self.stories.iter().filter(|it| it.entry.line == story.entry.line);
        let others: Vec<_> = line.map(|it| &it.entry.name).filter(|name| **name != rollback.owner).collect();
        let mut undone = Vec::new();
        let there = self.runs.iter().filter(|run| (&run.stage, &run.worker) == (&rollback.stage, &rollback.worker));
        there.rev().filter(|run| run.succeeded_by(rollback.began) && others.contains(&&run.owner)).find(|run| {
            undone.extend(run.is_rollback.then_some(&run.owner));
            !undone.contains(&&run.owner)
        })
    }
}

impl Approved {
    fn covers(&self, run: &Ran) -> bool {
        let mut words = run.input.split(' ');
        self.sent <= run.began
            && words.next() == Some(&self.version)
            && words.all(|edition| edition.parse().is_ok_and(|edition: u32| edition <= self.last_edition))
    }
}
