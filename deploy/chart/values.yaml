# A management cluster can run only one hub, so the chart's objects have fixed names, whatever you call
# the Helm release.

image:
  # Where you pushed the image that the Dockerfile builds.
  repository: yardmaster
  # Default: the chart's appVersion. A digest, such as sha256:…, overrides the tag.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# How many pods the hub has, and each shard too. One is the leader, and the others are standbys.
replicas: 2

# The hub's config file; config/yardmaster.yaml explains every key. A change rolls the pods. The chart
# itself sets kubeconfig, namespace, listen, leaderElect, shard and tunnels.
config:
  log:
    format: json
  # defaultCluster: build-eu
  # The chart lets the hub read every Secret in these namespaces.
  # discovery:
  #   argoCd: {namespaces: [argocd]}
  #   clusterApi: {namespaces: [capi]}

# For each KEY in this list, the chart adds a shard: a Deployment that collects reports from the workers,
# and works on the buckets, that have the label yardmaster.dev/shard: KEY. See docs/running.md.
shards: []

# Other namespaces whose Secrets the hub may read: for a WorkerCluster's secretRef, templates or followers.
secretNamespaces: []

crds:
  # Install the CRDs. Helm upgrades them with the chart, and keeps them when you uninstall it.
  install: true

# Render the hub's Namespace too, for `helm template`. With `helm install`, use --create-namespace instead.
createNamespace: false

admissionPolicy:
  # Install the ValidatingAdmissionPolicies. Without them, anyone who may create a ReleaseAction may take any
  # action, anyone may put another person's name on a release or an action, and no stage with an approvalPolicy starts.
  enabled: true

# RBAC subjects, such as backup tools, that may create releases and schedules in other people's names, and change a
# release's annotation yardmaster.dev/sealed and its finalizers. A cluster-admin need not be listed.
restorers: []
# - {kind: ServiceAccount, namespace: velero, name: velero}

# The pages, for people who sign in with OpenID Connect. See docs/console.md.
console:
  enabled: false
  replicas: 2
  # The console's config file; config/console.yaml explains every key. The hub links to its `url`. The chart itself sets
  # kubeconfig, namespace, listen and secretsFolder.
  config:
    log:
      format: json
    # url: https://yardmaster.example.com
    # oidc: {issuerUrl: https://login.example.com, clientId: yardmaster, usernameClaim: email, groupsClaim: groups}
  # A Secret that you create, with the keys cookie-key, client-secret and, for a private CA, ca.crt.
  secretName: yardmaster-console
  # Both take their host from `url`.
  ingress:
    enabled: false
    className: ""
    # Default: the ingress controller's own certificate.
    tlsSecretName: ""
    annotations:
      # The cookies of a person in many groups exceed nginx's default of 4k for a response's headers.
      nginx.ingress.kubernetes.io/proxy-buffer-size: 16k
  httpRoute:
    enabled: false
    parentRefs: []
  resources:
    requests:
      cpu: 50m
      memory: 64Mi
    limits:
      memory: 1Gi
  podLabels: {}
  podAnnotations: {}
  # Such as HTTPS_PROXY, to reach the provider.
  extraEnv: []

# For workers that the hub cannot dial, whose agents dial the hub. See docs/agents.md.
tunnels:
  enabled: false
  # Where agents dial, such as https://agents.example.com. It must lead to the Service yardmaster-tunnels.
  url: ""
  # The PEM certificates that agents trust at `url`. Default: the public authorities.
  ca: ""
  # The image that workers pull. Default: the hub's.
  agentImage: ""
  # A Secret with tls.crt and tls.key, with which the hub itself serves TLS. Without it, the hub serves plain HTTP, and
  # an Ingress or a Gateway must end TLS.
  tlsSecretName: ""
  # Its port is 443 with tlsSecretName, and otherwise 80.
  service:
    # LoadBalancer and NodePort need tlsSecretName.
    type: ClusterIP
    annotations: {}
  # Both take their host from `url`.
  ingress:
    enabled: false
    className: ""
    # Default: the ingress controller's own certificate.
    tlsSecretName: ""
    annotations: {}
  httpRoute:
    enabled: false
    parentRefs: []

networkPolicy:
  # Close every port of the pods but those below. The port that relays tunnels is open only to the hub and its shards.
  enabled: true
  # Who may connect, each as the `from` of a NetworkPolicy's rule. An empty list admits anyone.
  metricsFrom: []
  # - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  consoleFrom: []
  tunnelsFrom: []
  # Further ingress rules for all pods, such as for the ports of a service mesh.
  extraIngress: []
  # Egress rules. With none, the pods may connect to anything. With any, they may connect only to what the rules allow,
  # to DNS and to the relay, so list the management cluster's API server too.
  hubEgress: []
  consoleEgress: []

tenantRoles:
  # Create the ClusterRoles for people. The chart binds them to nobody. See docs/security.md.
  enabled: true

serviceAccount:
  # For example, to give the hub a cloud identity. See docs/clouds.md.
  annotations: {}

# serviceMonitor and prometheusRule need the Prometheus Operator. Set `labels` to those that your Prometheus selects.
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

# OpenShift assigns each pod's user and groups, and refuses a pod that asks for others. With `auto`, the chart asks the
# cluster whether it is OpenShift. `helm template` cannot ask, so give it `true`.
openShift: auto

# Except on OpenShift, runAsUser, runAsGroup and fsGroup are 65532 unless you set them here.
podSecurityContext:
  runAsNonRoot: true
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
# Where possible, the replicas run on nodes that differ in each of these labels.
spreadOver: [kubernetes.io/hostname, topology.kubernetes.io/zone]

# Use these to add an exec plugin, with its settings and a folder that it may write to, or to mount the folder of a
# BackupBucket of type filesystem.
initContainers: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
