//! Which finished releases leave the hub's caches, and what still works for them.

use serde_json::json;

use super::going_back::{calendar, ship, stage};
use super::support::hub::TestHub;
use crate::api::Phase;
use crate::runtime::config::Config;

/// It retires a release an hour after its end.
fn retiring_hub() -> TestHub {
    let mut hub = TestHub::with_calendar(calendar(json!({})));
    hub.controller = hub.controller.with_config(&Config::default());
    hub
}

fn retired_an_hour_later(hub: &mut TestHub) -> String {
    hub.second += 3600;
    hub.settle();
    hub.retired()
}

#[test]
fn a_release_is_retired_an_hour_after_its_end_unless_it_is_one_of_the_last_two_that_were_deployed() {
    let mut hub = retiring_hub();
    ["v1", "v2", "v3", "v4"].into_iter().for_each(|name| ship(&mut hub, name));
    assert_eq!(hub.retired(), "");
    assert_eq!(retired_an_hour_later(&mut hub), "v1 v2");

    ship(&mut hub, "v5");
    assert_eq!(hub.status("v5")["sequence"], 5);
    assert_eq!(hub.retired(), "v1 v2 v3");
}

#[test]
fn the_last_release_that_was_deployed_stays_however_many_fail_after_it() {
    let mut hub = retiring_hub();
    ["v1", "v2"].into_iter().for_each(|name| ship(&mut hub, name));
    for name in ["v3", "v4", "v5", "v6"] {
        hub.merge(name, &[]);
        hub.fail(name, "build");
    }
    stage(&mut hub, "v7");
    let retired = retired_an_hour_later(&mut hub);
    assert!(retired.contains("v3") && !retired.contains("v2"), "{retired}");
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
