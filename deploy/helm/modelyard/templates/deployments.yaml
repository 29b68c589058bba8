{{- if contains "@" .Values.nats.url }}
{{- fail "nats.url must carry no credentials. Put them into the Secret that secretName names." }}
{{- end }}
{{- range $name, $service := include "modelyard.services" . | fromYaml }}
{{- $settings := include "modelyard.settings" (list $ $name $service) | fromYaml }}
{{- range $secret := list "admin_key" "nats_token" "nats_password" "judge_api_key" }}
{{- if hasKey $settings $secret }}
{{- fail (printf "%s is a secret. Give it through secretName or a service's env." $secret) }}
{{- end }}
{{- end }}
{{- if and (eq $name "quantizer") (eq (toString $settings.quantize_device) "cuda") (not (hasKey ($.Values.services.quantizer | default dict) "gpus")) }}
{{- $_ := set $service "gpus" ($service.gpus | default 1) }}
{{- end }}
{{- $resources := $service.resources }}
{{- if $service.gpus }}
{{- $gpu := $settings.gpu_resource | default "nvidia.com/gpu" }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict $gpu $service.gpus)) }}
{{- $taint := dict "key" $gpu "operator" "Exists" "effect" "NoSchedule" }}
{{- $_ := set $service "tolerations" (concat ($service.tolerations | default list) (list $taint) | uniq) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "modelyard.metadata" (list $ $name) | nindent 2 }}
  namespace: {{ $.Release.Namespace }}
spec:
  {{- if not (and $.Values.keda.enabled $service.consumers $service.maxReplicas) }}
  replicas: {{ $service.replicas }}
  {{- end }}
  {{- if $service.gpus }}
  # A second pod might find no free GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels:
      {{- include "modelyard.selector" (list $ $name) | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "modelyard.selector" (list $ $name) | nindent 8 }}
      annotations:
        {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString $settings.metrics_port) }}
        {{- toYaml (mergeOverwrite $scrape $service.podAnnotations) | nindent 8 }}
    spec:
      serviceAccountName: {{ include "modelyard.name" $ }}-{{ $name }}
      automountServiceAccountToken: false
      # The links of a Service named modelyard-gateway would set MODELYARD_GATEWAY_PORT.
      enableServiceLinks: false
      # Jobs that outlast the grace need a few seconds more to be handed back.
      terminationGracePeriodSeconds: {{ add (int $settings.stop_grace_seconds) 15 }}
      securityContext:
        {{- include "modelyard.podSecurity" $ | nindent 8 }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . }}
        {{- end }}
      {{- end }}
      {{- range $field := list "nodeSelector" "tolerations" "affinity" }}
      {{- with get $service $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: {{ $name }}
          image: "{{ $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}{{ if $service.torch }}-torch{{ end }}"
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [modelyard, service, {{ $name }}]
          env:
            {{- range $key, $value := $settings }}
            {{- if not (or (kindIs "invalid" $value) (eq (toString $value) "")) }}
            - name: MODELYARD_{{ $key | upper | replace "-" "_" }}
              value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
            {{- end }}
            {{- end }}
            {{- include "modelyard.secretVariable" (list $ "MODELYARD_NATS_TOKEN" "nats-token" (not (empty $.Values.nats.url))) | nindent 12 }}
            {{- if $.Values.nats.url }}
            {{- include "modelyard.secretVariable" (list $ "MODELYARD_NATS_USER" "nats-user" true) | nindent 12 }}
            {{- include "modelyard.secretVariable" (list $ "MODELYARD_NATS_PASSWORD" "nats-password" true) | nindent 12 }}
            {{- end }}
            {{- if eq $name "gateway" }}
            {{- include "modelyard.secretVariable" (list $ "MODELYARD_ADMIN_KEY" "admin-key" false) | nindent 12 }}
            {{- end }}
            {{- if $service.torch }}
            {{- include "modelyard.secretVariable" (list $ "HF_TOKEN" "hf-token" true) | nindent 12 }}
            {{- end }}
            {{- $keys := $service.s3SecretName | default $.Values.s3.secretName }}
            {{- if and $service.s3 $keys }}
            {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: {name: {{ $keys }}, key: {{ . }}}
            {{- end }}
            {{- end }}
            {{- with $service.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ $settings.metrics_port }}}
            {{- if eq $name "gateway" }}
            - {name: http, containerPort: {{ $settings.gateway_port }}}
            - {name: endpoints, containerPort: {{ $settings.endpoint_port }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $resources }}
          securityContext:
            {{- include "modelyard.containerSecurity" $ | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if $service.rights }}
            - {name: kubernetes, mountPath: /etc/modelyard/kubernetes, readOnly: true}
            {{- end }}
            {{- if $.Values.nats.credentialsSecretName }}
            - {name: nats-credentials, mountPath: /etc/modelyard/nats-credentials, readOnly: true}
            {{- end }}
            {{- if $.Values.nats.tlsSecretName }}
            - {name: nats-tls, mountPath: /etc/modelyard/nats-tls, readOnly: true}
            {{- end }}
      volumes:
        - name: data
          emptyDir: {sizeLimit: {{ $service.disk }}}
        - name: tmp
          emptyDir: {}
        {{- if $service.rights }}
        - name: kubernetes
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 3600}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
        {{- with $.Values.nats.credentialsSecretName }}
        - name: nats-credentials
          secret: {secretName: {{ . }}}
        {{- end }}
        {{- with $.Values.nats.tlsSecretName }}
        - name: nats-tls
          secret: {secretName: {{ . }}}
        {{- end }}
{{- end }}
