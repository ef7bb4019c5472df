//! Tests of filtering, scoring and selecting, on small fleets.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::api::{SchedulerWebhook, SchedulingProfile};

fn from<T: DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).unwrap()
}

fn worker(name: &str, labels: Value, mut spec: Value, free: Option<(u32, u32)>) -> Worker {
    spec["secretRef"] = json!({"name": "s"});
    let amounts = |(cpu, memory): (u32, u32)| json!({"cpu": cpu.to_string(), "memory": format!("{memory}Gi")});
    let resources = free.map(|free| json!({"allocatable": amounts((100, 100)), "free": amounts(free)}));
    Worker::new(
        from(json!({"metadata": {"name": name, "labels": labels}, "spec": spec, "status": {"resources": resources}})),
        true,
    )
}

fn taint(key: &str, effect: &str) -> Value {
    json!({"taints": [{"key": key, "value": "yes", "effect": effect}]})
}

fn idle(worker: &Worker) -> Candidate<'_> {
    let reserved = ComputeResources::default();
    Candidate {
        worker,
        is_ready: true,
        is_frozen: false,
        is_paused: worker.is_paused,
        is_evicted: false,
        load: 0,
        free_slots: None,
        reserved,
        assigned: 0,
    }
}

fn try_policy(mut spec: Value, plugins: Value, on_failure: &str) -> Result<Policy, String> {
    spec["schedulingProfile"] = json!("p");
    let profile: Arc<SchedulingProfile> = from(json!({"metadata": {}, "spec": {"plugins": plugins}}));
    let hook =
        json!({"urlPrefix": "https://hook.test", "filterPath": "f", "selectPath": "s", "failurePolicy": on_failure});
    let hook: Arc<SchedulerWebhook> = from(json!({"metadata": {"name": "hook"}, "spec": hook}));
    Policy::new("it".into(), &from(spec), |_| Some(&profile), |name| (name == "hook").then_some(&hook))
}

fn policy(spec: Value) -> Policy {
    try_policy(spec, json!({}), "Fail").unwrap()
}

fn with_unit<T>(policy: &Policy, seed: u64, work: impl FnOnce(&SchedulingUnit) -> T) -> T {
    let (mode, previous) = (policy.spec.scheduling_mode, &["last".to_owned()]);
    work(&SchedulingUnit {
        policy,
        mode,
        namespace: "team",
        tekton_version: "v1",
        previous,
        seed,
        describe: &|| json!({}),
    })
}

/// The chosen names, and the summary.
fn choose(policy: &Policy, candidates: &[Candidate], seed: u64) -> (String, String) {
    let cache = WebhookCache::default();
    let ranking =
        with_unit(policy, seed, |unit| pick_workers(unit, candidates, &mut WebhookLookup::new(&cache, Timestamp::MIN)))
            .unwrap();
    (ranking.selected.iter().map(|chosen| chosen.worker.name.as_str()).collect(), ranking.summary)
}

#[test]
fn labels_and_taints_decide_which_workers_a_duplicate_goes_to() {
    let workers = [
        worker("a", json!({"tier": "prod", "zone": "1"}), json!({}), None),
        worker("b", json!({"tier": "prod", "zone": "10"}), json!({}), None),
        worker("c", json!({"zone": "west"}), json!({}), None),
        worker("d", json!({}), taint("gpu", "NoSchedule"), None),
        worker("e", json!({}), taint("drain", "NoExecute"), None),
        worker("f", json!({}), json!({"namespaces": ["other"]}), None),
    ];
    let term = |key, operator, values: &[&str]| {
        json!({
            "matchExpressions": [{"key": key, "operator": operator, "values": values}],
        })
    };
    let cases = [
        (json!({}), "abc"),
        (json!({"clusterSelector": {"tier": "prod"}}), "ab"),
        (json!({"clusterAffinity": [term("zone", "In", &["1", "west"])]}), "ac"),
        (json!({"clusterAffinity": [term("tier", "NotIn", &["prod"])]}), "c"),
        (json!({"clusterAffinity": [term("tier", "Exists", &[])]}), "ab"),
        (json!({"clusterAffinity": [term("zone", "Gt", &["2"])]}), "b"),
        (json!({"clusterAffinity": [term("zone", "Lt", &["2"]), term("tier", "DoesNotExist", &[])]}), "ac"),
        (json!({"tolerations": [{"key": "gpu", "value": "yes"}]}), "abcd"),
        (
            json!({
                "tolerations": [
                    {"key": "gpu", "value": "no"}, {"key": "drain", "operator": "Exists", "effect": "NoSchedule"},
                ],
            }),
            "abc",
        ),
        (json!({"tolerations": [{"operator": "Exists"}]}), "abcde"),
        (json!({"placement": [{"cluster": "b"}, {"cluster": "d"}]}), "b"),
    ];
    for (mut spec, expected) in cases {
        spec["schedulingMode"] = json!("Duplicate");
        let down: Vec<_> =
            workers.iter().map(|worker| Candidate { is_ready: false, free_slots: Some(0), ..idle(worker) }).collect();
        let mut chosen: Vec<_> = choose(&policy(spec.clone()), &down, 0).0.chars().collect();
        chosen.sort();
        assert_eq!(String::from_iter(chosen), expected, "{spec}");
    }
}

#[test]
fn when_nothing_fits_each_worker_is_counted_under_one_reason() {
    let (plain, drained) =
        (worker("a", json!({}), json!({}), Some((1, 1))), worker("b", json!({}), taint("drain", "NoSchedule"), None));
    let mut candidates = vec![idle(&drained); 3];
    candidates.extend(vec![Candidate { is_ready: false, ..idle(&plain) }; 2]);
    assert_eq!(
        choose(&policy(json!({})), &candidates, 0).1,
        "0/5 clusters are available: 3 had taint drain, 2 not ready"
    );

    let needs_one = policy(json!({"resourceRequest": {"cpu": 1}}));
    assert_eq!(choose(&needs_one, &[idle(&plain)], 0).0, "a");
    let reserved_for_others = Candidate { reserved: ComputeResources { cpu: 1, memory: 0 }, ..idle(&plain) };
    assert_eq!(
        choose(&needs_one, &[reserved_for_others], 0).1,
        "0/1 clusters are available: 1 lacked free CPU or memory"
    );
}

#[test]
fn no_profile_can_choose_a_worker_that_is_down_paused_full_or_closed() {
    let none = json!({"disabled": [{"name": "*"}]});
    let policy = try_policy(json!({}), json!({"filter": none, "score": none, "select": none}), "Fail").unwrap();
    let specs = [json!({}), json!({"paused": true}), json!({"namespaces": ["other"]}), taint("drain", "NoSchedule")];
    let [plain, paused, closed, tainted] = specs.map(|spec| worker("w", json!({}), spec, None));
    let (down, full) =
        (Candidate { is_ready: false, ..idle(&plain) }, Candidate { free_slots: Some(0), ..idle(&plain) });
    assert_eq!(choose(&policy, &[down, full, idle(&paused), idle(&closed)], 0).0, "");
    assert_eq!(choose(&policy, &[idle(&tainted), idle(&tainted)], 0).0, "w");
}

#[test]
fn each_scorer_and_the_priority_can_decide_the_choice() {
    let none = || json!({});
    let most = json!({"score": {"enabled": [{"name": "MostAllocated"}], "disabled": [{"name": "*"}]}});
    let prefer =
        json!({"preferredAffinity": [{"weight": 1, "matchExpressions": [{"key": "ssd", "operator": "Exists"}]}]});
    let ranked = json!({"placement": [{"cluster": "win", "preferences": {"priority": 1}}, {"cluster": "last"}]});
    let plain = |name, free| worker(name, none(), none(), free);
    // The policy, the profile, the winner and its load, and the loser, whose load is 1.
    let cases = [
        (none(), none(), plain("win", None), 0, plain("lose", None)),
        (none(), none(), plain("win", Some((80, 80))), 1, plain("lose", Some((20, 20)))),
        (none(), none(), plain("win", Some((50, 50))), 1, plain("lose", Some((90, 10)))),
        (none(), most, plain("win", Some((20, 20))), 1, plain("lose", Some((80, 80)))),
        (prefer, none(), worker("win", json!({"ssd": ""}), none(), None), 9, plain("lose", None)),
        (none(), none(), plain("win", None), 9, worker("lose", none(), taint("old", "PreferNoSchedule"), None)),
        (none(), none(), plain("last", None), 9, plain("lose", None)),
        (json!({"sticky": false}), none(), plain("win", None), 0, plain("last", None)),
        (ranked, none(), plain("win", None), 9, plain("last", None)),
    ];
    for (spec, plugins, winner, load, loser) in cases {
        let policy = try_policy(spec.clone(), plugins, "Fail").unwrap();
        for seed in 0..8 {
            let candidates = [Candidate { load: 1, ..idle(&loser) }, Candidate { load, ..idle(&winner) }];
            assert_eq!(choose(&policy, &candidates, seed).0, winner.name, "{spec}");
        }
    }
}

#[test]
fn equal_workers_share_the_releases_and_each_release_always_gets_the_same() {
    let workers: Vec<_> = (0..10).map(|number| worker(&number.to_string(), json!({}), json!({}), None)).collect();
    let (policy, mut candidates) = (policy(json!({})), workers.iter().map(idle).collect::<Vec<_>>());
    let mut counts = BTreeMap::<_, u32>::new();
    for seed in 0..2000 {
        let chosen = choose(&policy, &candidates, seed).0;
        candidates.rotate_left(3);
        assert_eq!(choose(&policy, &candidates, seed).0, chosen);
        *counts.entry(chosen).or_default() += 1;
    }
    assert!(counts.len() == 10 && counts.values().all(|count| (140..260).contains(count)), "{counts:?}");
}

#[test]
fn replicas_are_divided_by_free_capacity_and_never_exceed_it() {
    let [a, b] = [("a", 30), ("b", 10)].map(|(name, cpu)| worker(name, json!({}), json!({}), Some((cpu, 50))));
    let bounds = json!([
        {"cluster": "a", "preferences": {"maxReplicas": 3}}, {"cluster": "b", "preferences": {"minReplicas": 4}},
    ]);
    let cases = [
        (json!({}), [None, None], 0, [15, 5]),
        (json!({}), [Some(2), Some(6)], 0, [2, 6]),
        (json!({"resourceRequest": {"cpu": "5"}}), [None, None], 0, [6, 2]),
        (json!({"placement": bounds}), [None, Some(0)], 1, [2, 3]),
    ];
    for (mut spec, slots, assigned, expected) in cases {
        spec["schedulingMode"] = json!("Divide");
        let candidates = [(&a, slots[0]), (&b, slots[1])].map(|(worker, free_slots)| Candidate {
            free_slots,
            assigned,
            ..idle(worker)
        });
        assert_eq!(
            with_unit(&policy(spec.clone()), 0, |unit| divide_replicas(unit, &candidates.each_ref(), 20)),
            expected,
            "{spec}"
        );
    }
}

#[test]
fn the_workers_in_use_count_towards_max_clusters() {
    let [a, b, c] = ["a", "b", "c"].map(|name| worker(name, json!({}), json!({}), None));
    let policy = policy(json!({"schedulingMode": "Divide", "maxClusters": 2}));
    let (best, next, used) =
        (idle(&a), Candidate { load: 1, ..idle(&b) }, Candidate { load: 2, assigned: 1, ..idle(&c) });
    assert_eq!(choose(&policy, &[best.clone(), next.clone(), used.clone()], 0).0, "ac");
    assert_eq!(choose(&policy, &[best, next, Candidate { is_ready: false, ..used }], 0).0, "a");
}

#[test]
fn a_profile_that_cannot_work_says_why() {
    let cases = [
        (json!({"score": {"enabled": [{"name": "Fewest"}]}}), "FewestRuns"),
        (json!({"filter": {"disabled": [{"name": "Taints"}]}}), "no filter plugin Taints"),
        (
            json!({"filter": {"enabled": [{"name": "other", "type": "Webhook"}]}}),
            "SchedulerWebhook other does not exist",
        ),
        (json!({"score": {"enabled": [{"name": "hook", "type": "Webhook"}]}}), "set its scorePath"),
    ];
    for (plugins, expected) in cases {
        let error = try_policy(json!({}), plugins, "Fail").unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_webhook_that_fails_is_never_read_as_a_refusal() {
    let (only, now) = (worker("a", json!({}), json!({}), None), Timestamp::UNIX_EPOCH);
    let cases = [
        ("Fail", Ok(WebhookReply::Selected(true)), Ok("1/1 clusters are available")),
        ("Fail", Ok(WebhookReply::Selected(false)), Ok("0/1 clusters are available: 1 refused by webhook hook")),
        ("Fail", Err("timed out".to_owned()), Err(WebhookWait::Failed("webhook hook cannot filter: timed out".into()))),
        (
            "Ignore",
            Err("timed out".to_owned()),
            Ok("1/1 clusters are available; webhook hook failed, and was left out"),
        ),
    ];
    for (on_failure, answer, expected) in cases {
        let policy =
            try_policy(json!({}), json!({"filter": {"enabled": [{"name": "hook", "type": "Webhook"}]}}), on_failure)
                .unwrap();
        let attempt = |cache: &WebhookCache| {
            let mut lookup = WebhookLookup::new(cache, now);
            let summary = with_unit(&policy, 0, |unit| {
                pick_workers(unit, &[idle(&only)], &mut lookup).map(|ranking| ranking.summary)
            });
            (summary, lookup.requests)
        };
        let mut cache = WebhookCache::default();
        let (summary, requests) = attempt(&cache);
        assert_eq!((summary, requests.len()), (Err(WebhookWait::Pending("hook".into(), now)), 1));
        cache.record_reply(requests[0].id, answer, now);
        let (summary, requests) = attempt(&cache);
        assert_eq!((summary, requests.len()), (expected.map(str::to_owned), 0));
    }
}

#[test]
fn each_change_places_runs_again_only_as_the_policy_allows() {
    let inputs = |policy: &str, clusters: &str, labels: &str| {
        from(json!({"policy": policy, "clusters": clusters, "labels": labels}))
    };
    let changes = [inputs("", "", ""), inputs("x", "", ""), inputs("", "x", "x"), inputs("", "", "x")];
    let cases = [
        (json!(null), [false, true, true, true]),
        (json!({"disableRescheduling": true}), [false; 4]),
        (json!({"rescheduleWhen": {"policyContentChanged": true}}), [false, true, false, false]),
        (json!({"rescheduleWhen": {"clusterJoined": true}}), [false, false, true, false]),
        (json!({"rescheduleWhen": {"clusterLabelsChanged": true}}), [false, false, false, true]),
    ];
    for (rules, expected) in cases {
        let policy = policy(json!({"reschedulePolicy": rules}));
        assert_eq!(changes.each_ref().map(|now| policy.reschedules(&changes[0], now)), expected, "{rules}");
    }
}

#[test]
fn a_no_execute_taint_evicts_a_run_at_once_or_when_its_toleration_ends() {
    let (tainted, start) = (worker("a", json!({}), taint("drain", "NoExecute"), None), Timestamp::UNIX_EPOCH);
    let cases = [
        (json!([]), Some(Timestamp::MIN)),
        (json!([{"operator": "Exists"}]), None),
        (json!([{"operator": "Exists", "tolerationSeconds": 60}]), Timestamp::from_second(60).ok()),
    ];
    for (tolerations, expected) in cases {
        assert_eq!(
            policy(json!({"tolerations": tolerations})).taint_eviction(&tainted, start).map(|(time, _)| time),
            expected
        );
    }
}
