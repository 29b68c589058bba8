{{- if not .Values.nats.url }}
{{- if or (gt (int .Values.nats.replicas) 1) .Values.nats.tlsSecretName .Values.nats.credentialsSecretName }}
{{- fail "The trial NATS is one server with a token. For replicas, TLS or a .creds file, set nats.url." }}
{{- end }}
{{- $trial := .Values.nats.trial }}
{{- $config := .Files.Get "files/nats.conf" }}
{{- if regexMatch `:v?2\.9\b` $trial.image }}
{{- $config = regexReplaceAll `(?m)^ *sync_interval.*\n` $config "" }}{{/* which 2.9 refuses */}}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "modelyard.metadata" (list . "nats") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
data:
  nats.conf: {{ quote $config }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "modelyard.metadata" (list . "nats") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    {{- include "modelyard.selector" (list . "nats") | nindent 4 }}
  ports:
    - {name: nats, port: 4222}
    - {name: monitoring, port: 8222}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "modelyard.metadata" (list . "nats") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  serviceName: {{ include "modelyard.name" . }}-nats
  replicas: 1
  selector:
    matchLabels:
      {{- include "modelyard.selector" (list . "nats") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "modelyard.selector" (list . "nats") | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
    spec:
      {{- include "modelyard.pullSecrets" . | nindent 6 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {{- include "modelyard.podSecurity" . | nindent 8 }}
      containers:
        - name: nats
          image: {{ quote $trial.image }}
          command: [nats-server, --config, /etc/nats/nats.conf, --addr, 0.0.0.0]
          env:
            {{- include "modelyard.secretVariable" (list . "BARE_TOKEN" "nats-token" false) | nindent 12 }}
            - {name: NATS_TOKEN, value: '"$(BARE_TOKEN)"'}
          ports:
            - {name: nats, containerPort: 4222}
            - {name: monitoring, containerPort: 8222}
          readinessProbe:
            httpGet: {path: /healthz, port: monitoring}
            periodSeconds: 5
          livenessProbe:
            tcpSocket: {port: monitoring}
            failureThreshold: 6
          resources: {{ toJson $trial.resources }}
          securityContext:
            {{- include "modelyard.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/nats, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ include "modelyard.name" . }}-nats}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $trial.storageClassName }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ $trial.storage }}}
{{- end }}
