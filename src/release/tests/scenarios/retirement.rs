//! Which finished releases leave the hub's caches, and what still works for them.

use serde_json::json;

use super::going_back::{calendar, stage};
use super::support::hub::TestHub;
use crate::api::Phase;
use crate::release::controller::input::Input;
use crate::runtime::config::Config;
use crate::runtime::watch::Change;

/// It retires a release an hour after its end.
fn retiring_hub() -> TestHub {
    let mut hub = TestHub::with_calendar(calendar(json!({"approval": null})));
    hub.controller = hub.controller.with_config(&Config::default());
    hub
}

fn ship(hub: &mut TestHub, name: &str) {
    stage(hub, name);
    hub.complete(name, "migrate deploy");
}

fn retired_an_hour_later(hub: &mut TestHub) -> String {
    hub.second += 3600;
    hub.settle();
    hub.retired()
}

#[test]
fn a_release_is_retired_an_hour_after_its_end_unless_it_is_one_of_the_last_two() {
    let mut hub = retiring_hub();
    ["v1", "v2", "v3", "v4"].into_iter().for_each(|name| ship(&mut hub, name));
    assert_eq!(hub.retired(), "");
    assert_eq!(retired_an_hour_later(&mut hub), "v1 v2");

    ship(&mut hub, "v5");
    assert_eq!(hub.status("v5")["sequence"], 5);
    assert_eq!(hub.retired(), "v1 v2 v3");
}

#[test]
fn the_last_release_that_was_deployed_and_the_failures_after_it_stay_until_another_is_deployed() {
    let mut hub = retiring_hub();
    hub.edit_calendar(json!({"pipelines": [{"name": "deploy"}]}));
    for name in ["v1", "v2", "v3", "v4", "v5", "v6"] {
        hub.merge(name, &[]);
        if name <= "v2" { hub.complete(name, "deploy") } else { hub.fail(name, "deploy") }
    }
    // Otherwise the failed runs would keep their finalizers, and so their releases.
    hub.prune_runs("deploy");
    assert_eq!(retired_an_hour_later(&mut hub), "v1");

    for name in ["v7", "v8"] {
        hub.merge(name, &[]);
        hub.complete(name, "deploy");
    }
    assert_eq!(retired_an_hour_later(&mut hub), "v1 v2 v3 v4 v5 v6");
}

#[test]
fn no_release_repeats_the_sequence_of_a_retired_one_even_if_the_newer_ones_are_deleted() {
    let mut hub = retiring_hub();
    ["v1", "v2", "v3", "v4"].into_iter().for_each(|name| ship(&mut hub, name));
    assert_eq!(retired_an_hour_later(&mut hub), "v1 v2");
    ["v3", "v4"].into_iter().for_each(|name| hub.remove_release(name));

    hub.merge("v5", &[]);
    assert_eq!(hub.status("v5")["sequence"], 3);
}

#[test]
fn going_back_to_a_retired_release_runs_what_it_ran() {
    let mut hub = retiring_hub();
    ["v1", "v2", "v3"].into_iter().for_each(|name| ship(&mut hub, name));
    assert_eq!(retired_an_hour_later(&mut hub), "v1");

    let back = hub.go_back("v1", json!({})).unwrap();
    assert_eq!(hub.last_run_of(&back, "deploy"), hub.last_run_of("v1", "deploy"));
    hub.complete(&back, "deploy");
    assert_eq!(hub.phase(&back), Phase::Completed);
}

#[test]
fn nothing_is_written_to_a_retired_release_that_the_watch_has_yet_to_drop() {
    let mut hub = retiring_hub();
    ["v1", "v2", "v3"].into_iter().for_each(|name| ship(&mut hub, name));
    assert_eq!(retired_an_hour_later(&mut hub), "v1");
    let (retired, writes) = (hub.store(json!(hub.release("v1"))), hub.writes);

    hub.observe(Input::Releases(Change::Applied(retired)));
    hub.submit_action("v1", "Retry", &[]);
    hub.settle();

    assert_eq!(hub.writes, writes);
}
