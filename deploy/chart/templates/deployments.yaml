{{- $tlsSecret := and .Values.tunnels.enabled .Values.tunnels.tlsSecretName }}
{{- range $shard := prepend (.Values.shards | default list) "" }}
{{- with $ }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "yardmaster.name" $shard }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  # A standby is ready without having led, so give each new pod a moment to fail.
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "yardmaster.selector" $shard | nindent 6 }}
  template:
    metadata:
      {{- $labels := include "yardmaster.selector" $shard | fromYaml }}
      {{- if $shard }}{{ $_ := set $labels "yardmaster.dev/shard" $shard }}{{ end }}
      labels: {{- merge $labels (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- $annotations := dict "checksum/config" (include "yardmaster.config" . | sha256sum) }}
      annotations: {{- merge $annotations (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: yardmaster
      # The pause container is then the first process, and reaps what a killed exec plugin leaves behind.
      shareProcessNamespace: true
      # A Service called yardmaster would otherwise set YARDMASTER_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      {{- include "yardmaster.podPlacement" (list . (include "yardmaster.selector" $shard)) | nindent 6 }}
      {{- range $key := list "affinity" "initContainers" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: yardmaster
          image: {{ include "yardmaster.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --config=/etc/yardmaster/config.yaml
            {{- with $shard }}
            - --shard={{ . }}
            {{- end }}
          {{- if or .Values.tunnels.enabled .Values.extraEnv }}
          env:
            {{- if .Values.tunnels.enabled }}
            # Where the other replicas reach the tunnels that this one holds.
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            {{- if .Values.tunnels.enabled }}
            - {name: tunnels, containerPort: 8443}
            - {name: relay, containerPort: 8444}
            {{- end }}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Shows a mistake in the config file in the pod's status.
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/yardmaster, readOnly: true}
            {{- if $tlsSecret }}
            - {name: tunnels-tls, mountPath: /etc/yardmaster-tunnels, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: yardmaster-config}
        {{- with $tlsSecret }}
        - name: tunnels-tls
          secret: {secretName: {{ . | quote }} }
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "yardmaster.name" $shard }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "yardmaster.labels" . | nindent 4 }}
spec:
  # Neither a single replica nor a broken one may block a node's drain.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "yardmaster.selector" $shard | nindent 6 }}
{{- end }}
{{- end }}
