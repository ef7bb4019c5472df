{{- if .Values.console.enabled }}
{{- $config := include "yardmaster.consoleConfig" . }}
{{- $selector := include "yardmaster.consoleSelector" . }}
{{- $host := (urlParse .Values.console.config.url).hostname }}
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
{{- if .Values.console.ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "yardmaster.consoleMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{- toYaml (.Values.console.ingress.annotations | default dict) | nindent 4 }}
spec:
  {{- with .Values.console.ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  tls:
    - hosts: [{{ $host | quote }}]
      {{- with .Values.console.ingress.tlsSecretName }}
      secretName: {{ . | quote }}
      {{- end }}
  rules:
    - host: {{ $host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: yardmaster-console, port: {name: http}}
{{- end }}
{{- if .Values.console.httpRoute.enabled }}
{{- if not .Values.console.httpRoute.parentRefs }}
{{- fail "console.httpRoute needs parentRefs: name a Gateway's HTTPS listener" }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "yardmaster.consoleMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  parentRefs: {{- toYaml .Values.console.httpRoute.parentRefs | nindent 4 }}
  hostnames: [{{ $host | quote }}]
  rules:
    - backendRefs:
        - {name: yardmaster-console, port: 80}
      # A halt waits up to 20 s for the hub, and some gateways give up after 15.
      timeouts: {request: 60s}
{{- end }}
{{- end }}
