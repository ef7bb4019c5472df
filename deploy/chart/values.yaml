# A management cluster has one hub, so objects have fixed names, whatever the Helm release is called.

image:
  # Where you pushed the image that the Dockerfile builds.
  repository: yardmaster
  # The chart's appVersion if empty. A digest, such as sha256:…, beats the tag.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Of the hub, and of each shard. One leads, and the others stand by.
replicas: 2

# The hub's config file; config/yardmaster.yaml explains every key. A change rolls the pods. The chart
# itself sets kubeconfig, namespace, listen, leaderElect and shard.
config:
  log:
    format: json
  # defaultCluster: build-eu
  # The hub is allowed to read every Secret in the namespaces named here.
  # discovery:
  #   argoCd: {namespaces: [argocd]}
  #   clusterApi: {namespaces: [capi]}

# One more Deployment for each key. It collects from the workers labelled yardmaster.dev/shard: KEY.
shards: []

# Further namespaces whose Secrets the hub may read: for a WorkerCluster's secretRef, templates or followers.
secretNamespaces: []

crds:
  # They are upgraded with the chart, and kept when it is uninstalled.
  install: true

# Render the Namespace too. For `helm template`; `helm install` has --create-namespace.
createNamespace: false

admissionPolicy:
  # Without these two, anyone who may create a ReleaseAction may take any action, releases and actions may carry
  # anyone's name, and a gate with an approvalPolicy stays shut.
  enabled: true

# RBAC subjects that may create releases and schedules in other people's names, and change a release's mark and
# finalizers. A cluster-admin may already.
restorers: []
# - {kind: ServiceAccount, namespace: velero, name: velero}

tenantRoles:
  # ClusterRoles for people, bound to nobody. See docs/security.md.
  enabled: true

serviceAccount:
  # For a cloud identity, say.
  annotations: {}

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s
prometheusRule:
  enabled: false
  labels: {}
  # Names of alerts to leave out.
  disabledAlerts: []

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 1Gi

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Replicas prefer to differ in each of these node labels.
spreadOver: [kubernetes.io/hostname, topology.kubernetes.io/zone]

# For exec plugins (the program, its settings, and a place to write), and for a BackupBucket of type filesystem.
initContainers: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
