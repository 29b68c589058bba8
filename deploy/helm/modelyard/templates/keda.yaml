{{- if and .Values.keda.enabled (not (.Values.restore).from) }}
{{- $endpoint := .Values.keda.monitoringEndpoint }}
{{- if not .Values.nats.url }}
{{- $endpoint = $endpoint | default (printf "%s:8222" (include "modelyard.natsHost" .)) }}
{{- end }}
{{- range $name, $service := include "modelyard.services" . | fromYaml }}
{{- if and $service.consumers $service.maxReplicas }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "modelyard.metadata" (list $ $name) | nindent 2 }}
  namespace: {{ $.Release.Namespace }}
spec:
  scaleTargetRef:
    name: {{ include "modelyard.name" $ }}-{{ $name }}
  minReplicaCount: {{ $service.replicas }}
  maxReplicaCount: {{ $service.maxReplicas }}
  triggers:
    {{- range $service.consumers }}
    - type: nats-jetstream
      metadata:
        natsServerMonitoringEndpoint: {{ required "With your own NATS, KEDA needs keda.monitoringEndpoint: HOST:PORT of its monitoring. For a NATS cluster, HOST must be its headless Service, as in nats-headless.nats.svc:8222." $endpoint | quote }}
        account: {{ $.Values.keda.account | quote }}
        stream: modelyard_events
        consumer: {{ $name }}_{{ . }}
        lagThreshold: {{ $service.eventsPerReplica | default 1 | quote }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
