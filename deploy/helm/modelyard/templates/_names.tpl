{{/* The start of every object's name. */}}
{{- define "modelyard.name" -}}
{{- $name := ternary .Release.Name (printf "%s-modelyard" .Release.Name) (contains "modelyard" .Release.Name) -}}
{{- $name | trunc 45 | trimSuffix "-" -}}
{{- end -}}

{{- define "modelyard.modelsNamespace" -}}
{{- .Values.models.namespace | default .Release.Namespace -}}
{{- end -}}

{{- define "modelyard.natsHost" -}}
{{- include "modelyard.name" . }}-nats.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "modelyard.backupUrl" -}}
{{- $usual := list .Values.s3.bucket (.Values.s3.prefix | default "" | toString | trimAll "/") "backups" -}}
{{- (.Values.backup).url | default (printf "s3://%s" (compact $usual | join "/")) -}}
{{- end -}}

{{/* Every pod that the release itself runs. */}}
{{- define "modelyard.release" -}}
app.kubernetes.io/name: modelyard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* These two take (list ROOT COMPONENT). */}}
{{- define "modelyard.selector" -}}
{{ include "modelyard.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "modelyard.metadata" -}}
name: {{ include "modelyard.name" (first .) }}-{{ last . }}
labels:
  {{- include "modelyard.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}
