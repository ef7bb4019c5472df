{{/*
The Ingress and the HTTPRoute for the Service yardmaster-KEY, as the values under KEY ask. Takes a dict of `root`, `key`,
`metadata`, `url` and `path`, and optionally a request's `timeout`, and `servesTls` if the Service's port is 443.
*/}}
{{- define "yardmaster.routes" }}
{{- $values := get .root.Values .key }}
{{- $host := (urlParse .url).hostname }}
{{- if $values.ingress.enabled }}
{{- $annotations := deepCopy ($values.ingress.annotations | default dict) }}
{{- if .servesTls }}
{{- $annotations = merge $annotations (dict "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS") }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- .metadata | nindent 2 }}
  namespace: {{ .root.Release.Namespace | quote }}
  annotations: {{- toYaml $annotations | nindent 4 }}
spec:
  {{- with $values.ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  tls:
    - hosts: [{{ $host | quote }}]
      {{- with $values.ingress.tlsSecretName }}
      secretName: {{ . | quote }}
      {{- end }}
  rules:
    - host: {{ $host | quote }}
      http:
        paths:
          - path: {{ .path }}
            pathType: Prefix
            backend:
              service: {name: yardmaster-{{ .key }}, port: {name: {{ if .servesTls }}https{{ else }}http{{ end }}}}
{{- end }}
{{- if $values.httpRoute.enabled }}
{{- if not $values.httpRoute.parentRefs }}
{{- fail (printf "%s.httpRoute needs parentRefs: name a Gateway's HTTPS listener" .key) }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- .metadata | nindent 2 }}
  namespace: {{ .root.Release.Namespace | quote }}
spec:
  parentRefs: {{- toYaml $values.httpRoute.parentRefs | nindent 4 }}
  hostnames: [{{ $host | quote }}]
  rules:
    - matches:
        - path: {type: PathPrefix, value: {{ .path }} }
      backendRefs:
        - {name: yardmaster-{{ .key }}, port: {{ if .servesTls }}443{{ else }}80{{ end }}}
      {{- with .timeout }}
      timeouts: {request: {{ . }} }
      {{- end }}
{{- end }}
{{- end }}
