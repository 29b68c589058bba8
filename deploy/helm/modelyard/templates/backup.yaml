{{- $backup := .Values.backup | default dict }}
{{- $restore := .Values.restore | default dict }}
{{- if or $backup.enabled $restore.from }}
{{- $service := include "modelyard.service" (list . $backup (dict "s3" true)) | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "modelyard.metadata" (list . "backup") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson $service.serviceAccountAnnotations }}
automountServiceAccountToken: false
---
{{- if $restore.from }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "modelyard.metadata" (list . "restore") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
  # As a hook it does not run again at a rollback, and Helm fails if it does.
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  ttlSecondsAfterFinished: 86400
  {{- $command := list "restore" $restore.from ($restore.replace | default false | ternary "--replace" "") }}
  {{- include "modelyard.job" (list . $service (compact $command)) | nindent 2 }}
{{- else }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "modelyard.metadata" (list . "backup") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  schedule: {{ required "backup.schedule must say when, as for cron." $backup.schedule | quote }}
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      # One that hangs would keep all later ones from starting.
      activeDeadlineSeconds: 3600
      {{- $command := list "backup" (include "modelyard.backupUrl" .) }}
      {{- with $backup.keep }}{{ $command = append $command (printf "--keep=%d" (int .)) }}{{ end }}
      {{- include "modelyard.job" (list . $service $command) | nindent 6 }}
{{- end }}
{{- end }}

{{- define "modelyard.job" -}}
{{- $backup := list (first .) "backup" (index . 1) -}}
backoffLimit: 4
template:
  metadata:
    labels:
      {{- include "modelyard.selector" (list (first .) "backup") | nindent 6 }}
    annotations: {{ toJson (index . 1).podAnnotations }}
  spec:
    {{- include "modelyard.pod" $backup | nindent 4 }}
    restartPolicy: Never
    containers:
      - command: {{ prepend (last .) "modelyard" | toJson }}
        {{- include "modelyard.container" $backup | nindent 8 }}
{{- end }}
