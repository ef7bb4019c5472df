# promtool test rules deploy/alerts-test.yaml
rule_files: [chart/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a shard or the hub is down only when all its replicas are
    interval: 1m
    input_series:
      - series: up{job="yardmaster", instance="a"}
        values: '0x20'
      - series: up{job="yardmaster", instance="b"}
        values: '1x20'
      - series: up{job="yardmaster", instance="c", shard="eu"}
        values: '0x20'
    alert_rule_test:
      - {alertname: YardmasterDown, eval_time: 4m, exp_alerts: []}
      - alertname: YardmasterDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, shard: eu}
            exp_annotations: {summary: No replica of shard eu answers.}

  - name: a shard does not hide that the hub has no pods
    interval: 1m
    input_series:
      - series: up{job="yardmaster", shard="eu"}
        values: '1x20'
    alert_rule_test:
      - alertname: YardmasterDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica of the hub answers.}

  - name: a takeover is quiet, and a shard's leader does not stand in for the hub's
    interval: 1m
    input_series:
      - series: yardmaster_leader{instance="a"}
        values: '1 0x20'
      - series: yardmaster_leader{instance="b"}
        values: '0 0 1 1 1 0x20'
      - series: yardmaster_leader{instance="c", shard="eu"}
        values: '1x20'
    alert_rule_test:
      - {alertname: YardmasterNoLeader, eval_time: 3m, exp_alerts: []}
      - alertname: YardmasterNoLeader
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica of the hub leads.}

  - name: a watch that keeps failing alerts, by its own series or by the releases that wait for it
    interval: 1m
    input_series:
      - series: yardmaster_hub_watch_failing{resource="releasefreezes"}
        values: '0 1 0 0 1 1 1 1 0x20'
      - series: yardmaster_releases_waiting{namespace="shop", calendar="daily", reason="WatchFailing"}
        values: '0x14 3x10'
    alert_rule_test:
      - {alertname: YardmasterHubWatchFailing, eval_time: 3m, exp_alerts: []}
      - alertname: YardmasterHubWatchFailing
        eval_time: 7m
        exp_alerts: &watch-failing
          - exp_labels: {severity: critical}
            exp_annotations: {summary: A watch of the hub on the management cluster is failing.}
      - {alertname: YardmasterHubWatchFailing, eval_time: 12m, exp_alerts: []}
      - {alertname: YardmasterHubWatchFailing, eval_time: 20m, exp_alerts: *watch-failing}

  - name: a forbidden namespace alerts unless its worker is down anyway
    interval: 1m
    input_series:
      - series: yardmaster_cluster_forbidden_namespaces{cluster="eu"}
        values: '1x10'
      - series: yardmaster_cluster_up{cluster="eu"}
        values: '1x10'
      - series: yardmaster_cluster_forbidden_namespaces{cluster="us"}
        values: '2x10'
      - series: yardmaster_cluster_up{cluster="us"}
        values: '0x10'
    alert_rule_test:
      - {alertname: YardmasterNamespaceForbidden, eval_time: 4m, exp_alerts: []}
      - alertname: YardmasterNamespaceForbidden
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: eu}
            exp_annotations: {summary: The hub may not use some of its namespaces on worker eu.}

  - name: conflicts are not failures
    interval: 1m
    input_series:
      - series: yardmaster_hub_request_duration_seconds_count{code="200"}
        values: '0+60x50'
      - series: yardmaster_hub_request_duration_seconds_count{code="409"}
        values: '0+60x50'
      - series: yardmaster_hub_request_duration_seconds_count{code="403"}
        values: '0x20 40+40x30'
    alert_rule_test:
      - {alertname: YardmasterHubRequestsFailing, eval_time: 20m, exp_alerts: []}
      - alertname: YardmasterHubRequestsFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 25% of requests to the management cluster fail.}

  - name: a burst is no backlog
    interval: 1m
    input_series:
      - series: yardmaster_queue_depth{controller="release"}
        values: '500x20'
      - series: yardmaster_queue_depth{controller="collector"}
        values: '500x5 0x15'
    alert_rule_test:
      - {alertname: YardmasterBacklog, eval_time: 14m, exp_alerts: []}
      - alertname: YardmasterBacklog
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, controller: release}
            exp_annotations: {summary: 500 objects wait for the release controller.}

  - name: a sharded worker that is down gives one alert, and a short outage none
    interval: 1m
    input_series:
      - series: yardmaster_cluster_up{cluster="eu"}
        values: '0x10'
      - series: yardmaster_cluster_up{cluster="eu", shard="eu"}
        values: '0x10'
      - series: yardmaster_cluster_up{cluster="us"}
        values: '0 0 0 1x7'
    alert_rule_test:
      - {alertname: YardmasterWorkerDown, eval_time: 4m, exp_alerts: []}
      - alertname: YardmasterWorkerDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: eu}
            exp_annotations: {summary: Worker eu is not Ready.}

  - name: watches count only on a worker that is Ready
    interval: 1m
    input_series:
      - series: yardmaster_cluster_watch_restarts_total{cluster="eu"}
        values: '0+2x40'
      - series: yardmaster_cluster_up{cluster="eu"}
        values: '1x40'
      - series: yardmaster_cluster_watch_restarts_total{cluster="us"}
        values: '0+2x40'
      - series: yardmaster_cluster_up{cluster="us"}
        values: '0x40'
    alert_rule_test:
      - {alertname: YardmasterWatchesRestarting, eval_time: 15m, exp_alerts: []}
      - alertname: YardmasterWatchesRestarting
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: eu}
            exp_annotations: {summary: Watches on worker eu keep breaking.}

  - name: passes count only on a worker that is Ready
    interval: 1m
    input_series:
      - series: yardmaster_cluster_last_sync_timestamp_seconds{cluster="eu"}
        values: '60x20'
      - series: yardmaster_cluster_up{cluster="eu"}
        values: '1x20'
      - series: yardmaster_cluster_last_sync_timestamp_seconds{cluster="us"}
        values: '60x20'
      - series: yardmaster_cluster_up{cluster="us"}
        values: '0x20'
      - series: yardmaster_cluster_last_sync_timestamp_seconds{cluster="asia"}
        values: '0+60x20'
      - series: yardmaster_cluster_up{cluster="asia"}
        values: '1x20'
    alert_rule_test:
      - {alertname: YardmasterCollectionStale, eval_time: 10m, exp_alerts: []}
      - alertname: YardmasterCollectionStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: eu}
            exp_annotations: {summary: Reports from worker eu may be out of date.}

  - name: one failed dispatch is quiet
    interval: 1m
    input_series:
      - series: yardmaster_cluster_dispatches_total{cluster="eu", result="error"}
        values: '0+6x20'
      - series: yardmaster_cluster_dispatches_total{cluster="us", result="error"}
        values: '0 1x20'
      - series: yardmaster_cluster_dispatches_total{cluster="us", result="success"}
        values: '0+6x20'
    alert_rule_test:
      - {alertname: YardmasterDispatchFailing, eval_time: 10m, exp_alerts: []}
      - alertname: YardmasterDispatchFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: eu}
            exp_annotations: {summary: Runs cannot be started on worker eu.}

  - name: a queue that empties is quiet
    interval: 1m
    input_series:
      - series: yardmaster_cluster_queued_runs{cluster="eu"}
        values: '3x70'
      - series: yardmaster_cluster_queued_runs{cluster="us"}
        values: '3x30 0 3x40'
    alert_rule_test:
      - {alertname: YardmasterRunsQueued, eval_time: 59m, exp_alerts: []}
      - alertname: YardmasterRunsQueued
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: info, cluster: eu}
            exp_annotations: {summary: Worker eu has had a queue for an hour.}

  - name: credentials that are rotated, or last long, are quiet
    interval: 1m
    input_series:
      - series: yardmaster_cluster_credential_expiry_timestamp_seconds{cluster="eu"}
        values: '259200x70'
      - series: yardmaster_cluster_credential_expiry_timestamp_seconds{cluster="us"}
        values: '2592000x70'
      - series: yardmaster_cluster_credential_expiry_timestamp_seconds{cluster="asia"}
        values: '900+60x70'
    alert_rule_test:
      - {alertname: YardmasterCredentialsExpiring, eval_time: 30m, exp_alerts: []}
      - alertname: YardmasterCredentialsExpiring
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: eu}
            exp_annotations: {summary: The credentials for worker eu have less than a week left.}

  - name: waiting for a person or a time is no stall
    interval: 1m
    input_series:
      - series: yardmaster_releases_waiting{namespace="team", calendar="shop", reason="TemplateNotFound"}
        values: '1x20'
      - series: yardmaster_releases_waiting{namespace="team", calendar="shop", reason="Approval"}
        values: '1x20'
      - series: yardmaster_releases_waiting{namespace="team", calendar="shop", reason="CalendarClosed"}
        values: '1x20'
    alert_rule_test:
      - {alertname: YardmasterReleaseStalled, eval_time: 14m, exp_alerts: []}
      - alertname: YardmasterReleaseStalled
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: team, calendar: shop, reason: TemplateNotFound}
            exp_annotations: {summary: Releases of shop in team wait with TemplateNotFound.}

  - name: a release that cannot be sealed or approved is stalled, and a deleted one whose run goes on is not
    interval: 1m
    input_series:
      - series: yardmaster_releases_waiting{namespace="team", calendar="shop", reason="AdmissionPolicyMissing"}
        values: '1x20'
      - series: yardmaster_releases_waiting{namespace="team", calendar="shop", reason="NoAuthor"}
        values: '1x20'
      - series: yardmaster_releases_waiting{namespace="team", calendar="shop", reason="RevisionNotFound"}
        values: '1x20'
      - series: yardmaster_releases_waiting{namespace="team", calendar="shop", reason="Sealing"}
        values: '1x20'
      - series: yardmaster_releases_waiting{namespace="team", calendar="shop", reason="Deleting"}
        values: '1x20'
    alert_rule_test:
      - alertname: YardmasterReleaseStalled
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: team, calendar: shop, reason: AdmissionPolicyMissing}
            exp_annotations: {summary: Releases of shop in team wait with AdmissionPolicyMissing.}
          - exp_labels: {severity: warning, namespace: team, calendar: shop, reason: NoAuthor}
            exp_annotations: {summary: Releases of shop in team wait with NoAuthor.}
          - exp_labels: {severity: warning, namespace: team, calendar: shop, reason: RevisionNotFound}
            exp_annotations: {summary: Releases of shop in team wait with RevisionNotFound.}
          - exp_labels: {severity: warning, namespace: team, calendar: shop, reason: Sealing}
            exp_annotations: {summary: Releases of shop in team wait with Sealing.}

  - name: unreadable holidays and a broken condition stall a release, and a closed window or a finally stage does not
    interval: 1m
    input_series:
      - series: yardmaster_releases_waiting{namespace="team", calendar="platform/golden", reason="ConditionError"}
        values: '1x20'
      - series: yardmaster_releases_waiting{namespace="team", calendar="platform/golden", reason="HolidaysUnreadable"}
        values: '1x20'
      - series: yardmaster_releases_waiting{namespace="team", calendar="platform/golden", reason="WindowClosed"}
        values: '1x20'
      - series: yardmaster_releases_waiting{namespace="team", calendar="platform/golden", reason="Finally"}
        values: '1x20'
    alert_rule_test:
      - alertname: YardmasterReleaseStalled
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: team, calendar: platform/golden, reason: ConditionError}
            exp_annotations: {summary: Releases of platform/golden in team wait with ConditionError.}
          - exp_labels: {severity: warning, namespace: team, calendar: platform/golden, reason: HolidaysUnreadable}
            exp_annotations: {summary: Releases of platform/golden in team wait with HolidaysUnreadable.}

  - name: a run that cannot be stopped counts after a minute, and a refused cancel for half an hour
    interval: 1m
    input_series:
      - series: yardmaster_releases_waiting{namespace="team", calendar="shop", reason="CannotStop"}
        values: '0 1x5 0x40'
      - series: yardmaster_releases_waiting{namespace="team", calendar="edge", reason="StoppingTasks"}
        values: '1x45'
      - series: yardmaster_cluster_refused_cancels_total{cluster="eu"}
        values: '0 0 3x45'
    alert_rule_test:
      - {alertname: YardmasterRunCannotStop, eval_time: 1m, exp_alerts: []}
      - alertname: YardmasterRunCannotStop
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: team, calendar: shop}
            exp_annotations: {summary: A run of shop in team goes on although it should have stopped.}
      - alertname: YardmasterCancelRefused
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: eu}
            exp_annotations: {summary: Tekton's webhook on eu has refused to cancel a run.}
      - {alertname: YardmasterCancelRefused, eval_time: 40m, exp_alerts: []}

  - name: the first failed rollback counts as well as a later one, and each for half an hour
    interval: 1m
    input_series:
      - series: yardmaster_rollbacks_total{namespace="team", calendar="shop", stage="deploy", outcome="Failed"}
        values: '_x5 1x55 2x20'
      - series: yardmaster_rollbacks_total{namespace="team", calendar="shop", stage="edge", outcome="Completed"}
        values: '0+1x80'
    alert_rule_test:
      - alertname: YardmasterRollbackFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: team, calendar: shop, stage: deploy}
            exp_annotations: {summary: The rollback of stage deploy failed for shop in team.}
      - {alertname: YardmasterRollbackFailed, eval_time: 50m, exp_alerts: []}
      - alertname: YardmasterRollbackFailed
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: team, calendar: shop, stage: deploy}
            exp_annotations: {summary: The rollback of stage deploy failed for shop in team.}

  - name: a missed slot counts for an hour, and a slot that is held up after a quarter
    interval: 1m
    input_series:
      - series: yardmaster_schedule_last_missed_timestamp_seconds{namespace="team", schedule="nightly"}
        values: '_x10 600x70'
      - series: yardmaster_schedule_next_timestamp_seconds{namespace="team", schedule="nightly"}
        values: '600x80'
      - series: yardmaster_schedule_next_timestamp_seconds{namespace="team", schedule="minutely"}
        values: '60+60x80'
    alert_rule_test:
      - alertname: YardmasterScheduleMissed
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: team, schedule: nightly}
            exp_annotations: {summary: Schedule team/nightly has missed a slot.}
      - {alertname: YardmasterScheduleMissed, eval_time: 71m, exp_alerts: []}
      - {alertname: YardmasterScheduleOverdue, eval_time: 24m, exp_alerts: []}
      - alertname: YardmasterScheduleOverdue
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: team, schedule: nightly}
            exp_annotations: {summary: Schedule team/nightly does not fire.}

  - name: one lost notification or unreadable log alerts for an hour, and pruned pods do not
    interval: 1m
    input_series:
      - series: yardmaster_notifications_lost_total{sink="chat"}
        values: '0x9 1x80'
      - series: yardmaster_run_logs_total{result="Forbidden"}
        values: '0x9 1x80'
      - series: yardmaster_run_logs_total{result="PodsNotFound"}
        values: '0+1x90'
    alert_rule_test:
      - {alertname: YardmasterNotificationsLost, eval_time: 9m, exp_alerts: []}
      - alertname: YardmasterNotificationsLost
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, sink: chat}
            exp_annotations: {summary: Notifications for sink chat were given up.}
      - {alertname: YardmasterNotificationsLost, eval_time: 75m, exp_alerts: []}
      - alertname: YardmasterRunLogsFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: info, result: Forbidden}
            exp_annotations: {summary: "The hub could not read a run's logs, as Forbidden."}
      - {alertname: YardmasterRunLogsFailing, eval_time: 75m, exp_alerts: []}

  - name: a bucket that stays down makes the backup stale, and a weekly job is not late before its day
    interval: 1m
    input_series:
      - series: yardmaster_bucket_ready{bucket="offsite"}
        values: '0x80'
      - series: yardmaster_backup_next_timestamp_seconds{schedule="hub", task="backup"}
        values: '600x80'
      - series: yardmaster_backup_next_timestamp_seconds{schedule="hub", task="check"}
        values: '604800x80'
      - series: yardmaster_backup_failed{schedule="hub", task="check"}
        values: '1x80'
      - series: yardmaster_notifications_total{sink="chat", result="error"}
        values: '0+1x80'
      - series: yardmaster_notifications_total{sink="chat", result="success"}
        values: '0x30 1+1x50'
    alert_rule_test:
      - alertname: YardmasterNotificationsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, sink: chat}
            exp_annotations: {summary: Sink chat accepts no notifications.}
      - {alertname: YardmasterNotificationsFailing, eval_time: 40m, exp_alerts: []}
      - alertname: YardmasterBucketNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, bucket: offsite}
            exp_annotations: {summary: Bucket offsite cannot be used.}
      - {alertname: YardmasterBackupStale, eval_time: 70m, exp_alerts: []}
      - alertname: YardmasterBackupStale
        eval_time: 77m
        exp_alerts:
          - exp_labels: {severity: critical, schedule: hub, task: backup}
            exp_annotations: {summary: The backup of schedule hub is over an hour late.}
      - alertname: YardmasterBackupFailed
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, schedule: hub, task: check}
            exp_annotations: {summary: The last check of schedule hub failed.}

  - name: history that grows past a quarter of etcd's quota names the setting that limits it
    interval: 1h
    input_series:
      - series: yardmaster_history_bytes
        values: '536870912 1073741824'
    alert_rule_test:
      - {alertname: YardmasterHistoryLarge, eval_time: 1m, exp_alerts: []}
      - alertname: YardmasterHistoryLarge
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Releases take 1GiB of etcd. Set spec.history in the calendars that have none.}
