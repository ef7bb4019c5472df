{{- if .Values.console.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "yardmaster.consoleMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
---
# The console uses each of these only for a person who has it too. It reads no Secret, and impersonates nobody.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "yardmaster.consoleMetadata" . | nindent 2 }}
rules:
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [yardmaster.dev]
    resources: [deploymentrecords, releasecalendars, releasegroups, workerclusters]
    verbs: [get, list, watch]
  # The admission policy limits a patch to pausing and resuming.
  - apiGroups: [yardmaster.dev]
    resources: [releaseevents]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [yardmaster.dev]
    resources: [releaseactions, releasefreezes, runlogs]
    verbs: [get, list, watch, create]
  - apiGroups: [yardmaster.dev]
    resources: [releasefreezes]
    resourceNames: [halt]
    verbs: [patch, delete]
  - apiGroups: [yardmaster.dev]
    resources: [runlogs]
    verbs: [delete]
  # Namespaces' labels, for a freeze's namespaceSelector.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "yardmaster.consoleMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: yardmaster-console}
subjects:
  - {kind: ServiceAccount, name: yardmaster-console, namespace: {{ .Release.Namespace | quote }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "yardmaster.consoleMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
rules:
  # To notice that the hub has stopped.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [yardmaster]
    verbs: [list, watch]
  # To show an approver how the templates differ.
  - apiGroups: [yardmaster.dev]
    resources: [releaserevisions]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "yardmaster.consoleMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: yardmaster-console}
subjects:
  - {kind: ServiceAccount, name: yardmaster-console, namespace: {{ .Release.Namespace | quote }} }
{{- end }}
