# The admission policy asks for this verb. The right to create what is restored comes from elsewhere.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yardmaster-restore
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
rules:
  - apiGroups: [yardmaster.dev]
    resources: [releaseevents]
    verbs: [restore]
{{- with .Values.restorers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: yardmaster-restore
  labels: {{- include "yardmaster.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: yardmaster-restore}
subjects: {{- toYaml . | nindent 2 }}
{{- end }}
