{{- if .Values.console.enabled }}
{{- $config := include "yardmaster.consoleConfig" . }}
{{- $selector := include "yardmaster.consoleSelector" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "yardmaster.consoleMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
data:
  console.yaml: |
    {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "yardmaster.consoleMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: {{ .Values.console.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (fromYaml $selector) (.Values.console.podLabels | default dict) | toYaml | nindent 8 }}
      {{- $annotations := dict "checksum/config" (sha256sum $config) }}
      annotations: {{- merge $annotations (.Values.console.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: yardmaster-console
      enableServiceLinks: false
      {{- include "yardmaster.podPlacement" (list . $selector) | nindent 6 }}
      containers:
        - name: console
          image: {{ include "yardmaster.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [console, --config=/etc/yardmaster/console.yaml]
          {{- with .Values.console.extraEnv }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .Values.console.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/yardmaster, readOnly: true}
            - {name: secrets, mountPath: /etc/yardmaster-secrets, readOnly: true}
      volumes:
        - name: config
          configMap: {name: yardmaster-console}
        - name: secrets
          secret: {secretName: {{ .Values.console.secretName | quote }} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "yardmaster.consoleMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "yardmaster.consoleMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
{{- /* A halt waits up to 20 s for the hub, and some gateways give up after 15. */}}
{{- include "yardmaster.routes" (dict
  "root" . "key" "console" "metadata" (include "yardmaster.consoleMetadata" .)
  "url" .Values.console.config.url "path" "/" "timeout" "60s"
) }}
{{- end }}
