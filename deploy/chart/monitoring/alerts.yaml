# docs/monitoring.md says what to do about each alert, and deploy/alerts-test.yaml tests them.
# A sharded worker has series from two instances, so rules on workers aggregate by cluster.
groups:
  - name: yardmaster-hub
    rules:
      - alert: YardmasterDown
        expr: max by (shard) (up{job="yardmaster"}) == 0 or max(absent(up{job="yardmaster", shard=""}))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ with $labels.shard }}shard {{ . }}{{ else }}the hub{{ end }} answers.
      - alert: YardmasterNoLeader
        expr: max by (shard) (yardmaster_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ with $labels.shard }}shard {{ . }}{{ else }}the hub{{ end }} leads.
      # A watch that only some stages read has no series, so their waits stand in for it.
      - alert: YardmasterHubWatchFailing
        expr: >-
          max by (shard) (yardmaster_hub_watch_failing == 1 or yardmaster_releases_waiting{reason="WatchFailing"} > 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A watch of {{ with $labels.shard }}shard {{ . }}{{ else }}the hub{{ end }} on the management cluster is failing.
      - alert: YardmasterHubRequestsFailing
        expr: >-
          sum(rate(yardmaster_hub_request_duration_seconds_count{code=~"error|401|403|429|5.."}[5m]))
          / sum(rate(yardmaster_hub_request_duration_seconds_count[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to the management cluster fail."
      - alert: YardmasterBacklog
        expr: max by (controller) (yardmaster_queue_depth) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} objects wait for the {{ $labels.controller }} controller."

  - name: yardmaster-workers
    rules:
      - alert: YardmasterWorkerDown
        expr: min by (cluster) (yardmaster_cluster_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.cluster }} is not Ready.
      - alert: YardmasterNamespaceForbidden
        expr: max by (cluster) (yardmaster_cluster_forbidden_namespaces and yardmaster_cluster_up == 1) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The hub may not use some of its namespaces on worker {{ $labels.cluster }}.
      - alert: YardmasterWatchesRestarting
        expr: >-
          max by (cluster) (increase(yardmaster_cluster_watch_restarts_total[15m]) and yardmaster_cluster_up == 1) > 10
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Watches on worker {{ $labels.cluster }} keep breaking.
      - alert: YardmasterCollectionStale
        expr: >-
          max by (cluster) (time() - yardmaster_cluster_last_sync_timestamp_seconds and yardmaster_cluster_up == 1) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Reports from worker {{ $labels.cluster }} may be out of date.
      - alert: YardmasterDispatchFailing
        expr: sum by (cluster) (rate(yardmaster_cluster_dispatches_total{result="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Runs cannot be started on worker {{ $labels.cluster }}.
      - alert: YardmasterRunsQueued
        expr: max by (cluster) (yardmaster_cluster_queued_runs) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Worker {{ $labels.cluster }} has had a queue for an hour.
      # Credentials that were replaced in the last day are short-lived ones that something rotates.
      - alert: YardmasterCredentialsExpiring
        expr: >-
          min by (cluster) (
            yardmaster_cluster_credential_expiry_timestamp_seconds - time()
            and changes(yardmaster_cluster_credential_expiry_timestamp_seconds[1d]) == 0
          ) < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The credentials for worker {{ $labels.cluster }} have less than a week left.

  - name: yardmaster-releases
    rules:
      - alert: YardmasterReleaseStalled
        expr: >-
          sum by (namespace, calendar, reason) (
            yardmaster_releases_waiting{reason=~"Cycle|(Calendar|Template|Cluster|Namespace|Group|Policy|Revision)NotFound|Unschedulable|Webhook|NamespaceNotAllowed|NamespaceForbidden|Invalid.+|NeverOpens|TemplateError|ConditionError|HolidaysUnreadable|NoCluster|ResultTooLarge|TooManyRuns|RunConflict|Followers|ManagedByKueue|TaskStuck|AwaitingTekton|Held|Sealing|NoAuthor|AdmissionPolicyMissing"}
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Releases of {{ $labels.calendar }} in {{ $labels.namespace }} wait with {{ $labels.reason }}.
      - alert: YardmasterRunCannotStop
        expr: sum by (namespace, calendar) (yardmaster_releases_waiting{reason="CannotStop"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A run of {{ $labels.calendar }} in {{ $labels.namespace }} goes on although it should have stopped.
      - alert: YardmasterCancelRefused
        expr: sum by (cluster) (increase(yardmaster_cluster_refused_cancels_total[30m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Tekton's webhook on {{ $labels.cluster }} has refused to cancel a run.
      # The series appears with its first failure, which `increase` cannot see.
      - alert: YardmasterRollbackFailed
        expr: >-
          sum by (namespace, calendar, stage) (
            increase(yardmaster_rollbacks_total{outcome="Failed"}[30m]) > 0
            or yardmaster_rollbacks_total{outcome="Failed"}
            unless last_over_time(yardmaster_rollbacks_total{outcome="Failed"}[1d] offset 30m)
          )
        labels: {severity: critical}
        annotations:
          summary: The rollback of stage {{ $labels.stage }} failed for {{ $labels.calendar }} in {{ $labels.namespace }}.

  - name: yardmaster-upkeep
    rules:
      - alert: YardmasterScheduleMissed
        expr: time() - max by (namespace, schedule) (yardmaster_schedule_last_missed_timestamp_seconds) < 3600
        labels: {severity: warning}
        annotations:
          summary: Schedule {{ $labels.namespace }}/{{ $labels.schedule }} has missed a slot.
      - alert: YardmasterScheduleOverdue
        expr: time() > max by (namespace, schedule) (yardmaster_schedule_next_timestamp_seconds)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Schedule {{ $labels.namespace }}/{{ $labels.schedule }} does not fire.
      - alert: YardmasterNotificationsFailing
        expr: >-
          sum by (sink) (increase(yardmaster_notifications_total{result="error"}[10m])) > 0
          unless sum by (sink) (increase(yardmaster_notifications_total{result="success"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Sink {{ $labels.sink }} accepts no notifications.
      - alert: YardmasterNotificationsLost
        expr: sum by (sink) (increase(yardmaster_notifications_lost_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Notifications for sink {{ $labels.sink }} were given up.
      - alert: YardmasterRunLogsFailing
        expr: sum by (result) (increase(yardmaster_run_logs_total{result=~"Forbidden|Unreachable"}[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: The hub could not read a run's logs, as {{ $labels.result }}.
      # A quarter of etcd's default quota. A full etcd refuses every write in the cluster.
      - alert: YardmasterHistoryLarge
        expr: max(yardmaster_history_bytes) > 512 * 1024 * 1024
        labels: {severity: warning}
        annotations:
          summary: Releases take {{ $value | humanize1024 }}B of etcd. Set spec.history in the calendars that have none.
      - alert: YardmasterBucketNotReady
        expr: max by (bucket) (yardmaster_bucket_ready) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Bucket {{ $labels.bucket }} cannot be used.
      # A slot stays the next until its job has been done, so this fits a schedule of any period.
      - alert: YardmasterBackupStale
        expr: time() - max by (schedule, task) (yardmaster_backup_next_timestamp_seconds) > 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.task }} of schedule {{ $labels.schedule }} is over an hour late.
      - alert: YardmasterBackupFailed
        expr: max by (schedule, task) (yardmaster_backup_failed) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The last {{ $labels.task }} of schedule {{ $labels.schedule }} failed.
