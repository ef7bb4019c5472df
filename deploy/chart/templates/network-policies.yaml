{{/* Takes a port and its peers. Ports are numbers, since not every network plugin resolves their names. */}}
{{- define "yardmaster.ingressRule" -}}
- ports: [{port: {{ first . }} }]
  {{- with last . }}
  from: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* A policy sees the port of the DNS server's pod, which is 5353 on OpenShift. */}}
{{- define "yardmaster.dnsRule" -}}
- ports:
    {{- range list 53 5353 }}
    - {protocol: UDP, port: {{ . }} }
    - {protocol: TCP, port: {{ . }} }
    {{- end }}
{{- end }}

{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $hubAndShards := dict "matchLabels" (dict "app.kubernetes.io/name" "yardmaster") }}
{{- $replicas := list (dict "podSelector" $hubAndShards) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: yardmaster
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
spec:
  podSelector: {{- toYaml $hubAndShards | nindent 4 }}
  policyTypes: [Ingress{{ if $policy.hubEgress }}, Egress{{ end }}]
  ingress:
    {{- include "yardmaster.ingressRule" (list 8080 $policy.metricsFrom) | nindent 4 }}
    {{- if .Values.tunnels.enabled }}
    {{- include "yardmaster.ingressRule" (list 8443 $policy.tunnelsFrom) | nindent 4 }}
    {{- include "yardmaster.ingressRule" (list 8444 $replicas) | nindent 4 }}
    {{- end }}
    {{- with $policy.extraIngress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with $policy.hubEgress }}
  egress:
    {{- include "yardmaster.dnsRule" . | nindent 4 }}
    {{- if $.Values.tunnels.enabled }}
    - ports: [{port: 8444}]
      to: {{- toYaml $replicas | nindent 8 }}
    {{- end }}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- if .Values.console.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "yardmaster.consoleMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels: {{- include "yardmaster.consoleSelector" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.consoleEgress }}, Egress{{ end }}]
  ingress:
    {{- include "yardmaster.ingressRule" (list 8080 $policy.consoleFrom) | nindent 4 }}
    {{- with $policy.extraIngress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with $policy.consoleEgress }}
  egress:
    {{- include "yardmaster.dnsRule" . | nindent 4 }}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
