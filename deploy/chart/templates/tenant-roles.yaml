{{- /* No role here may write a status: whoever can, can forge an approval. None may read
releaserevisions, which hold every tenant's templates. */}}
{{- define "yardmaster.role" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-{{ index . 1 }}
  labels: {{- include "yardmaster.labels" (first .) | nindent 4 }}
rules:
{{- end }}

{{- define "yardmaster.view" -}}
- apiGroups: [yardmaster.dev]
  resources:
    - deploymentrecords
    - pipelinerunreports
    - placementpolicies
    - releaseactions
    - releasecalendars
    - releaseevents
    - releasegroups
    - releaseschedules
    - reportsources
  verbs: [get, list, watch]
{{- end }}

{{- /* Takes the verbs on releases. The admission policy asks for the one named after the action. */}}
{{- define "yardmaster.act" -}}
{{ include "yardmaster.view" . }}
- apiGroups: [yardmaster.dev]
  resources: [releaseactions]
  verbs: [create]
- apiGroups: [yardmaster.dev]
  resources: [releaseevents]
  verbs: [{{ . }}]
{{- end }}

{{- if .Values.tenantRoles.enabled }}
{{ include "yardmaster.role" (list . "view") }}
  {{- include "yardmaster.view" . | nindent 2 }}
---
{{ include "yardmaster.role" (list . "release") }}
  {{- include "yardmaster.act" "create, update, patch, delete, cancel, retry" | nindent 2 }}
  # A schedule creates and cancels releases, so it takes no less.
  - apiGroups: [yardmaster.dev]
    resources: [releaseschedules]
    verbs: [create, update, patch, delete]
---
{{ include "yardmaster.role" (list . "approve") }}
  {{- include "yardmaster.act" "approve" | nindent 2 }}
---
{{ include "yardmaster.role" (list . "operate") }}
  {{- include "yardmaster.act" "cancel, retry, skip, rollback, goback, unpin, expedite, amend" | nindent 2 }}
---
{{ include "yardmaster.role" (list . "configure") }}
  {{- include "yardmaster.act" "amend" | nindent 2 }}
  - apiGroups: [yardmaster.dev]
    resources: [placementpolicies, releasecalendars, reportsources]
    verbs: [create, update, patch, delete]
---
{{- /* Logs may hold secrets, so no other role has runlogs. */}}
{{ include "yardmaster.role" (list . "logs") }}
  {{- include "yardmaster.view" . | nindent 2 }}
  - apiGroups: [yardmaster.dev]
    resources: [runlogs]
    verbs: [get, list, watch, create, delete]
---
{{- /* For a RoleBinding in the namespace that shares calendars. RBAC cannot select by label, so it shows all calendars
there, and a ClusterRoleBinding would show every team's. */}}
{{ include "yardmaster.role" (list . "shared-calendars") }}
  - apiGroups: [yardmaster.dev]
    resources: [releasecalendars]
    verbs: [get, list, watch]
---
{{ include "yardmaster.role" (list . "fleet-view") }}
  - apiGroups: [yardmaster.dev]
    resources: [backupbuckets, backupschedules, clusterplacementpolicies, releasefreezes, schedulingprofiles, workerclusters]
    verbs: [get, list, watch]
---
{{ include "yardmaster.role" (list . "freeze") }}
  - apiGroups: [yardmaster.dev]
    resources: [releasefreezes]
    verbs: [get, list, watch, create, update, patch, delete]
---
{{ include "yardmaster.role" (list . "fleet-admin") }}
  - apiGroups: [yardmaster.dev]
    resources: [clusterplacementpolicies, releasefreezes, schedulerwebhooks, schedulingprofiles, workerclusters]
    verbs: [get, list, watch, create, update, patch, delete]
---
{{- /* Whoever has this can send every object, and the workers' Secrets, to a bucket of their own. */}}
{{ include "yardmaster.role" (list . "backup-admin") }}
  - apiGroups: [yardmaster.dev]
    resources: [backupbuckets, backupschedules]
    verbs: [get, list, watch, create, update, patch, delete]
{{- end }}
