{{- define "yardmaster.labels" -}}
app.kubernetes.io/name: yardmaster
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* The next two take a shard's key, or "" for the hub itself. */}}
{{- define "yardmaster.name" -}}
yardmaster{{ with . }}-{{ . }}{{ end }}
{{- end }}

{{- define "yardmaster.selector" -}}
app.kubernetes.io/name: yardmaster
app.kubernetes.io/component: {{ if . }}shard-{{ . }}{{ else }}hub{{ end }}
{{- end }}

{{- define "yardmaster.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: yardmaster
    namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{/* The admission policies know the console by this name, since a verb would be every cluster-admin's too. */}}
{{- define "yardmaster.consoleUser" -}}
system:serviceaccount:{{ .Release.Namespace }}:yardmaster-console
{{- end }}

{{/* The hub's Service and ServiceMonitor select by the name yardmaster, so the console has another. */}}
{{- define "yardmaster.consoleSelector" -}}
app.kubernetes.io/name: yardmaster-console
app.kubernetes.io/component: console
{{- end }}

{{- define "yardmaster.consoleMetadata" -}}
name: yardmaster-console
labels:
  {{- include "yardmaster.consoleSelector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "yardmaster.consoleConfig" -}}
{{- $config := .Values.console.config | default dict }}
{{- range list "kubeconfig" "namespace" "listen" "secretsFolder" }}
{{- if hasKey $config . }}
{{- fail (printf "console.config.%s is set by the chart: remove it from your values" .) }}
{{- end }}
{{- end }}
{{- if not (and $config.url ($config.oidc).issuerUrl ($config.oidc).clientId) }}
{{- fail "the console needs its address and a provider: set console.config.url, console.config.oidc.issuerUrl and console.config.oidc.clientId" }}
{{- end }}
{{- if not .Values.admissionPolicy.enabled }}
{{- fail "the console needs the admission policies, which limit what its account may do: set admissionPolicy.enabled" }}
{{- end }}
{{- toYaml (merge (dict "namespace" .Release.Namespace) $config) }}
{{- end }}

{{/* Takes the root and a pod's selector. */}}
{{- define "yardmaster.podPlacement" -}}
{{- $values := (first .).Values -}}
securityContext: {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" }}
{{- with get $values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- with $values.spreadOver }}
topologySpreadConstraints:
  {{- range . }}
  - topologyKey: {{ . | quote }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    matchLabelKeys: [pod-template-hash]
    labelSelector:
      matchLabels: {{- last $ | nindent 8 }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "yardmaster.image" -}}
{{ .Values.image.repository }}
{{- with .Values.image.digest }}@{{ . }}{{ else }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ end }}
{{- end }}

{{/* The probes, the roles and safe rolling updates depend on the keys that this refuses. */}}
{{- define "yardmaster.config" -}}
{{- $config := .Values.config | default dict }}
{{- range list "kubeconfig" "namespace" "listen" "leaderElect" "shard" }}
{{- if hasKey $config . }}
{{- fail (printf "config.%s is set by the chart: remove it from your values" .) }}
{{- end }}
{{- end }}
{{- $links := dict }}
{{- if .Values.console.enabled }}{{ $links = dict "consoleUrl" (.Values.console.config).url }}{{ end }}
{{- toYaml (merge (dict "namespace" .Release.Namespace "listen" "0.0.0.0:8080" "leaderElect" true) $config $links) }}
{{- end }}
