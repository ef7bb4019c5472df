apiVersion: v1
kind: ServiceAccount
metadata:
  name: yardmaster
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
rules:
  - apiGroups: [yardmaster.dev]
    resources: [backupschedules, releasecalendars, releasefreezes, releaseschedules, reportsources]
    verbs: [get, list, watch]
  # Schedules create releases and, with Replace, cancel them. A calendar's history deletes them.
  # The hub patches in a sealed release's mark and finalizers. As it has `seal` and not `update`, the
  # admission policy keeps it from changing a spec.
  - apiGroups: [yardmaster.dev]
    resources: [releaseevents]
    verbs: [get, list, watch, create, patch, delete, cancel, seal]
  - apiGroups: [yardmaster.dev]
    resources: [deploymentrecords]
    verbs: [get, list, watch, create, update]
  - apiGroups: [yardmaster.dev]
    resources: [releaseactions]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [yardmaster.dev]
    resources: [backupbuckets]
    verbs: [list, watch, update]
  - apiGroups: [yardmaster.dev]
    resources: [clusterplacementpolicies, placementpolicies, releaserevisions, schedulerwebhooks, schedulingprofiles]
    verbs: [list, watch]
  - apiGroups: [yardmaster.dev]
    resources: [workerclusters]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [yardmaster.dev]
    resources: [pipelinerunreports]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [yardmaster.dev]
    resources: [runlogs]
    verbs: [list, watch, create, delete]
  - apiGroups: [yardmaster.dev]
    resources: [releasegroups]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [yardmaster.dev]
    resources:
      - backupbuckets/status
      - backupschedules/status
      - releaseactions/status
      - releasecalendars/status
      - releaseevents/status
      - releasefreezes/status
      - releasegroups/status
      - releaseschedules/status
      - reportsources/status
      - runlogs/status
      - workerclusters/status
    verbs: [update]
  # Namespaces' labels, for a freeze's namespaceSelector, templates, and followers.
  - apiGroups: [""]
    resources: [namespaces, configmaps]
    verbs: [list, watch]
  # Followers. The cluster need not have these kinds.
  - apiGroups: [tekton.dev]
    resources: [pipelines, tasks, stepactions]
    verbs: [list, watch]
  # A gate with an approvalPolicy is shut unless the admission policies are installed.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: yardmaster
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: yardmaster}
{{ include "yardmaster.subjects" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: yardmaster
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
rules:
  # The hub's id.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create]
  # Where it has copied followers to.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yardmaster-followers]
    verbs: [patch]
  # What sealed releases run.
  - apiGroups: [yardmaster.dev]
    resources: [releaserevisions]
    verbs: [create, delete]
  # The templates of those that come from a Secret, and the finalizer on a bucket's Secret.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, patch, delete]
  {{- if .Values.tunnels.enabled }}
  # The digests of the agents' credentials.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, update]
  {{- end }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: yardmaster
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: yardmaster}
{{ include "yardmaster.subjects" . }}
---
# Bound one namespace at a time, never across the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-secrets
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch]
{{- $namespaces := prepend (.Values.secretNamespaces | default list) .Release.Namespace }}
{{- range (.Values.config).discovery }}
{{- $namespaces = concat $namespaces ((. | default dict).namespaces | default list) }}
{{- end }}
{{- range uniq $namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: yardmaster-secrets
  namespace: {{ . | quote }}
  labels: {{- include "yardmaster.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: yardmaster-secrets}
{{ include "yardmaster.subjects" $ }}
{{- end }}
