{{- if .Values.tunnels.enabled }}
{{- $servesTls := not (empty .Values.tunnels.tlsSecretName) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "yardmaster.tunnelsMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{- toYaml (.Values.tunnels.service.annotations | default dict) | nindent 4 }}
spec:
  type: {{ .Values.tunnels.service.type }}
  # Leaders, standbys and shards all accept tunnels, and relay for each other.
  selector:
    app.kubernetes.io/name: yardmaster
  ports:
    {{- if $servesTls }}
    - {name: https, port: 443, targetPort: tunnels}
    {{- else }}
    - {name: http, port: 80, targetPort: tunnels}
    {{- end }}
{{- include "yardmaster.routes" (dict
  "root" . "key" "tunnels" "metadata" (include "yardmaster.tunnelsMetadata" .)
  "url" .Values.tunnels.url "path" "/agents" "servesTls" $servesTls
) }}
{{- end }}
