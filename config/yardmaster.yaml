# The hub's config file, with every default. Pass it as `yardmaster run --config FILE`.
# A flag overrides a YARDMASTER_* variable, which overrides this file. An unknown key is an error.
# Durations are written like 10s. They may be from 1s to 4m, unless their comment says otherwise.

# The management cluster's kubeconfig. Default: $KUBECONFIG, else ~/.kube/config, else the pod's
# ServiceAccount.
# kubeconfig: /etc/yardmaster/kubeconfig

# The hub's namespace, which has the workers' Secrets, the hub's id and its Lease.
namespace: yardmaster-system

# The worker for a stage when no `_cluster` or `_placement` param chooses one.
# defaultCluster: build-eu

# Whose approvals an approvalPolicy counts: a regular expression that must match the whole user name.
# Default: any name that does not begin with `system:`. A ServiceAccount never counts.
# people: '.+@example\.com'

# The address at which people open the console, without a path. Notifications and `release describe`
# then link to each release's page.
# consoleUrl: https://console.example.com

# Where to serve /metrics, /healthz and /readyz.
listen: 0.0.0.0:8080

# Elect a leader through a Lease, so that only one replica works at a time, even in a rolling update.
leaderElect: true

# Run as a shard, for the workers and buckets that have this value in the label yardmaster.dev/shard.
# A shard only collects for ReportSources and works on buckets; see docs/running.md.
# shard: eu

# The hub asks API servers to end each watch after this long, and then renews the watch. If one is
# still open after 1.25 times this period, the hub takes it for silent, and replaces it.
watchPeriod: 20s

# Which Kubernetes Events to record. `warnings` saves about two requests for each stage. Statuses and
# the hub's log have the same information either way.
events: all # or warnings

# How long after its end a release that nothing needs leaves the hub's memory, up to 30d. It stays in
# the cluster; see docs/history.md.
retireAfter: 1h

log:
  format: text # or json
  level: info # error, warn, info, debug or trace

workers:
  # The timeout of each request to a worker.
  requestTimeout: 10s
  # How often the hub checks that each worker answers. It notices an outage within
  # probeInterval + requestTimeout. From 10s up, HTTP/2 pings and shorter watches replace most checks.
  probeInterval: 10s
  # How many requests to dispatch runs the hub sends to one worker at a time. It allows four more, so
  # that one namespace's backlog blocks no cancel, rollback or other namespace. After a halt, only
  # the requests that were already sent can start a run.
  maxConcurrentRequests: 16
  # How often the hub counts each worker's nodes and pods, for status.resources.
  surveyInterval: 1m
  # Accept kubeconfigs with insecure-skip-tls-verify. Anyone on the network path can then steal their tokens.
  allowInsecureTls: false
  # The workers that may get a token from the cloud identity of the hub's pod; see docs/clouds.md.
  # A cloud with no servers is off. The status of a worker that is not listed gives the line to add.
  eks:
    servers:
    # - url: https://0A1B2C.gr7.eu-west-1.eks.amazonaws.com
    #   ca: "9f86d0…" # the SHA-256 of the kubeconfig's CA, or `any`; default: the public authorities
    #   proxy: http://proxy.example.com:3128 # if the kubeconfig has a proxy-url
    #   tlsServerName: eu.example.com # if it has a tls-server-name
    # The roles that a kubeconfig may have the hub assume. An ARN may end in `*`.
    roles:
    # - arn:aws:iam::123456789012:role/yardmaster-*
  gke:
    servers:
    # The service accounts that a kubeconfig may have the hub impersonate.
    serviceAccounts:
    # - deploy@shop.iam.gserviceaccount.com
  aks:
    servers:
  # The programs that the hub may run when a kubeconfig asks for an exec plugin; see docs/clouds.md.
  execPlugins:
  # - command: corp-login
  #   servers: [] # the workers that may get its token, as for eks
  #   args: [get-token] # required, in this order
  #   flags: # allowed, each with a regular expression for its value, or ~ for any plain word
  #     --cluster: ~
  #     --output: json
  #   switches: [] # allowed flags that take no value
  #   env: {CORP_PROFILE: ~} # allowed variables, with values as for flags
  # The hub kills an exec plugin that takes longer than this.
  execTimeout: 20s

# Register the clusters that Argo CD or Cluster API has Secrets for in these namespaces. The hub needs
# list and watch on the Secrets there. Whoever can write a Secret there can register a worker.
discovery:
  argoCd:
    namespaces: []
  clusterApi:
    namespaces: []

# For workers that dial home; see docs/agents.md. Without `url`, the hub opens neither port.
tunnels:
  # The address that agents dial. It must lead to `listen` on any replica.
  # url: https://agents.example.com
  # The certificates that agents trust at that address. Default: the public authorities.
  # ca: |
  #   -----BEGIN CERTIFICATE-----
  # The image that `yardmaster cluster invite` gives agents.
  # agentImage: registry.example.com/yardmaster:0.1.0
  listen: 0.0.0.0:8443
  # A folder with tls.crt and tls.key, which the hub reads again when they change. Without it, `listen`
  # speaks plain HTTP, for an ingress that ends TLS.
  # tlsFolder: /etc/yardmaster-tunnels
  # Where this replica relays for the others, with mutual TLS.
  relayListen: 0.0.0.0:8444
  # The address at which the others reach it, if relayListen names none. The chart sets it as POD_IP.
  podIp: 127.0.0.1

collector:
  # How often the hub compares each worker's runs with their reports, and corrects the reports.
  interval: 10s

backup:
  # The BackupBucket for a BackupSchedule that names none.
  # defaultBucket: offsite
  # How long the hub keeps a ReleaseRevision that is no longer used, up to 30d. Keep it longer than
  # a snapshot takes.
  revisionGracePeriod: 1h
  # The buckets for which a BackupBucket without a secretRef may use the AWS identity of the hub's pod.
  awsIdentityBuckets:
  # - https://s3.eu-west-1.amazonaws.com/backups

runLogs:
  # How long the hub keeps the logs of a failed attempt, up to 30d; see docs/reference/runlog.md.
  retention: 72h

notifications:
  # How long a release may be stuck before the hub sends the notification `Stalled`, up to 30d.
  stuckAfter: 5m
  # How long the hub keeps trying to deliver a notification, up to 30d. For the notification `Failed`,
  # it tries three times as long.
  expiry: 24h
  # The destinations that a calendar's `notify` may name; see docs/notifications.md.
  sinks:
  #   shop-chat:
  #     type: slack # or cloudevents
  #     secretName: shop-chat # in the hub's namespace, with any of the keys url, token and ca.crt
  #     url: https://events.example.com # if the Secret has none
  #     namespaces: [shop] # whose calendars may use it; default: all

# The servers with Prometheus's query API that a check's `provider` may name; see docs/checks.md.
metricProviders:
#   prod:
#     url: http://prometheus.monitoring:9090 # without /api/v1
#     secretName: prod-metrics # in the hub's namespace, with any of the keys url, token, username, password and ca.crt
#     headers: {X-Scope-OrgID: shop}
#     namespaces: [shop] # whose releases may use it; default: all
