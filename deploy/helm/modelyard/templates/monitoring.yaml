{{- $monitoring := .Values.monitoring | default dict }}
{{- $name := include "modelyard.name" . }}
{{- $metadata := include "modelyard.metadata" (list . "monitoring") | fromYaml }}
{{- $_ := mergeOverwrite $metadata (dict "namespace" .Release.Namespace "labels" ($monitoring.labels | default dict)) }}
{{- /* The Prometheus Operator calls a PodMonitor's job so. */}}
{{- $job := printf `job="%s/%s"` .Release.Namespace $metadata.name }}
{{- if not $monitoring.podMonitor }}
{{- $job = printf `namespace="%s"` .Release.Namespace }}
{{- end }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels:
      {{- include "modelyard.release" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
{{- if $monitoring.alerts }}
{{- $cronJob := printf `namespace="%s",cronjob="%s-backup"` .Release.Namespace $name }}
{{- $absent := list }}
{{- range $each, $service := include "modelyard.services" . | fromYaml }}
{{- if int $service.replicas }}
{{- $absent = append $absent (printf `absent(modelyard_ready{%s,service_name="%s"})` $job $each) }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "$RELEASE" $job | replace "$CRONJOB" $cronJob | replace "$ABSENT" (join " or " $absent | default "vector(0) > 0") | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
{{- $source := dict "type" "prometheus" "uid" "${source}" }}
{{- $panels := list }}
{{- range $at, $panel := .Files.Get "files/panels.yaml" | replace "$RELEASE" $job | fromYamlArray }}
{{- $targets := list }}
{{- range $legend, $query := $panel.lines }}
{{- $targets = append $targets (dict "refId" (printf "Q%d" (len $targets)) "expr" $query "legendFormat" $legend) }}
{{- end }}
{{- $panels = append $panels (dict
  "id" (add1 $at) "type" "timeseries" "title" $panel.title "datasource" $source "targets" $targets
  "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0))
  "gridPos" (dict "w" 12 "h" 8 "x" (mul 12 (mod $at 2)) "y" (mul 8 (div $at 2)))
) }}
{{- end }}
{{- $models := printf "label_values(modelyard_model_requests_total{%s}, model)" $job }}
{{- $variables := list
  (dict "name" "source" "type" "datasource" "query" "prometheus")
  (dict "name" "model" "type" "query" "datasource" $source "query" $models "refresh" 2 "multi" true "includeAll" true "allValue" ".*" "current" (dict "text" "All" "value" "$__all"))
}}
{{- $title := printf "%s in %s" $name .Release.Namespace }}
{{- $dashboard := dict
  "title" $title "uid" (sha256sum $title | trunc 16) "schemaVersion" 39 "refresh" "1m"
  "time" (dict "from" "now-6h" "to" "now") "templating" (dict "list" $variables) "panels" $panels
}}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ merge $metadata (dict "labels" (dict "grafana_dashboard" "1")) | toJson }}
data:
  {{ .Release.Namespace }}-{{ $name }}.json: {{ toJson $dashboard | quote }}
{{- end }}
