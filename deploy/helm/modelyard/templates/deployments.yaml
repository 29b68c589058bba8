{{- if contains "@" .Values.nats.url }}
{{- fail "nats.url must carry no credentials. Put them into the Secret that secretName names." }}
{{- end }}
{{- if not (.Values.restore).from }}
{{- range $name, $service := include "modelyard.services" . | fromYaml }}
{{- $settings := include "modelyard.settings" (list $ $name $service) | fromYaml }}
{{- if and (eq $name "quantizer") (eq (toString $settings.quantize_device) "cuda") (not (hasKey ($.Values.services.quantizer | default dict) "gpus")) }}
{{- $_ := set $service "gpus" ($service.gpus | default 1) }}
{{- end }}
{{- if $service.gpus }}
{{- $gpu := $settings.gpu_resource | default "nvidia.com/gpu" }}
{{- $_ := mergeOverwrite $service (dict "resources" (dict "limits" (dict $gpu $service.gpus))) }}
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
  {{- else if eq $name "gateway" }}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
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
      {{- include "modelyard.pod" (list $ $name $service) | nindent 6 }}
      # Jobs that outlast the grace need a few seconds more to be handed back.
      terminationGracePeriodSeconds: {{ add (int $settings.stop_grace_seconds) 15 }}
      containers:
        - command: [modelyard, service, {{ $name }}]
          {{- include "modelyard.container" (list $ $name $service) | nindent 10 }}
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
{{- if $.Values.disruptionBudgets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "modelyard.metadata" (list $ $name) | nindent 2 }}
  namespace: {{ $.Release.Namespace }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "modelyard.selector" (list $ $name) | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
