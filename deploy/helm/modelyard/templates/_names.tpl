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

{{/* These two take (list ROOT COMPONENT). */}}
{{- define "modelyard.selector" -}}
app.kubernetes.io/name: modelyard
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "modelyard.metadata" -}}
name: {{ include "modelyard.name" (first .) }}-{{ last . }}
labels:
  {{- include "modelyard.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "modelyard.podSecurity" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
fsGroup: 10001
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{- define "modelyard.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}
