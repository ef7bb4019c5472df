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

{{/* Elsewhere than on OpenShift, the ids are spelled out, since init containers and volumes need them too. */}}
{{- define "yardmaster.podSecurityContext" -}}
{{- $context := deepCopy (.Values.podSecurityContext | default dict) }}
{{- $isOpenShift := .Values.openShift }}
{{- if not (kindIs "bool" $isOpenShift) }}
{{- $isOpenShift = .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- end }}
{{- range list "runAsUser" "runAsGroup" "fsGroup" }}
{{- if not (or $isOpenShift (hasKey $context .)) }}{{ $_ := set $context . 65532 }}{{ end }}
{{- end }}
{{- toYaml $context }}
{{- end }}

{{/* Takes the root and a pod's selector. */}}
{{- define "yardmaster.podPlacement" -}}
{{- $values := (first .).Values -}}
securityContext: {{- include "yardmaster.podSecurityContext" (first .) | nindent 2 }}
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
{{- if hasKey $config "tunnels" }}
{{- fail "config.tunnels is set by the chart: move its keys to tunnels, and set tunnels.enabled" }}
{{- end }}
{{- $derived := dict }}
{{- if .Values.console.enabled }}{{ $_ := set $derived "consoleUrl" (.Values.console.config).url }}{{ end }}
{{- if .Values.tunnels.enabled }}{{ $_ := set $derived "tunnels" (include "yardmaster.tunnelsConfig" . | fromYaml) }}{{ end }}
{{- toYaml (merge (dict "namespace" .Release.Namespace "listen" "0.0.0.0:8080" "leaderElect" true) $config $derived) }}
{{- end }}

{{- define "yardmaster.tunnelsConfig" -}}
{{- $tunnels := .Values.tunnels }}
{{- if not (regexMatch "^https://[^/?#@\\s]+/?$" ($tunnels.url | default "")) }}
{{- fail "set tunnels.url to the address that agents dial, with https:// and no path, such as https://agents.example.com" }}
{{- end }}
{{- if and (ne $tunnels.service.type "ClusterIP") (not $tunnels.tlsSecretName) }}
{{- fail (printf "a %s would expose the tunnels without TLS: set tunnels.tlsSecretName, or use a ClusterIP behind tunnels.ingress or tunnels.httpRoute" $tunnels.service.type) }}
{{- end }}
url: {{ trimSuffix "/" $tunnels.url | quote }}
agentImage: {{ $tunnels.agentImage | default (include "yardmaster.image" .) | quote }}
listen: 0.0.0.0:8443
relayListen: 0.0.0.0:8444
{{- with $tunnels.ca }}
{{- if or (contains "PRIVATE KEY" .) (not (contains "-----BEGIN CERTIFICATE-----" .)) }}
{{- fail "tunnels.ca must hold PEM certificates and no key: pass it as --set-file tunnels.ca=ca.crt" }}
{{- end }}
ca: {{ toJson . }}
{{- end }}
{{- if $tunnels.tlsSecretName }}
tlsFolder: /etc/yardmaster-tunnels
{{- end }}
{{- end }}

{{/* The ServiceMonitor would scrape a Service that is labelled with the name yardmaster. */}}
{{- define "yardmaster.tunnelsMetadata" -}}
name: yardmaster-tunnels
labels:
  app.kubernetes.io/name: yardmaster-tunnels
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}
