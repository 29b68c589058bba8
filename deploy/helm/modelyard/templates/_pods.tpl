{{/* From (list ROOT TORCH). YAML reads a tag of digits as a number, which Go would print as 1e+06. */}}
{{- define "modelyard.image" -}}
{{- $image := (first .).Values.image -}}
{{- $tag := kindIs "invalid" $image.tag | ternary "" (toJson $image.tag | trimAll `"`) -}}
{{- $image.repository }}:{{ $tag | default (first .).Chart.AppVersion }}{{ if last . }}-torch{{ end }}
{{- with ternary $image.torchDigest $image.digest (not (empty (last .))) }}@{{ . }}{{ end -}}
{{- end -}}

{{- define "modelyard.pullSecrets" -}}
{{- with .Values.image.pullSecrets -}}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end -}}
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

{{/* A variable from the release's Secret, from (list ROOT VARIABLE KEY OPTIONAL). */}}
{{- define "modelyard.secretVariable" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ (first .).Values.secretName }}
      key: {{ index . 2 }}
      optional: {{ last . }}
{{- end -}}

{{/* The rest take (list ROOT NAME SERVICE). This is a pod's spec, less its containers. */}}
{{- define "modelyard.pod" -}}
{{- $root := first . -}}
{{- $service := last . -}}
serviceAccountName: {{ include "modelyard.name" $root }}-{{ index . 1 }}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  {{- include "modelyard.podSecurity" $root | nindent 2 }}
{{ include "modelyard.pullSecrets" $root }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" }}
{{- with get $service $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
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
  {{- with $root.Values.nats.credentialsSecretName }}
  - name: nats-credentials
    secret: {secretName: {{ . }}}
  {{- end }}
  {{- with $root.Values.nats.tlsSecretName }}
  - name: nats-tls
    secret: {secretName: {{ . }}}
  {{- end }}
{{- end -}}

{{/* Its container, less the command, ports and probes. */}}
{{- define "modelyard.container" -}}
{{- $root := first . -}}
{{- $service := last . -}}
{{- $ours := include "modelyard.variables" . | fromYamlArray -}}
name: {{ index . 1 }}
image: {{ include "modelyard.image" (list $root $service.torch) | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
env:
  {{- include "modelyard.byName" (list $ours $service.env) | fromJsonArray | toYaml | nindent 2 }}
resources: {{ toJson $service.resources }}
securityContext:
  {{- include "modelyard.containerSecurity" $root | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: data, mountPath: /data}
  - {name: tmp, mountPath: /tmp}
  {{- if $service.rights }}
  - {name: kubernetes, mountPath: /etc/modelyard/kubernetes, readOnly: true}
  {{- end }}
  {{- if $root.Values.nats.credentialsSecretName }}
  - {name: nats-credentials, mountPath: /etc/modelyard/nats-credentials, readOnly: true}
  {{- end }}
  {{- if $root.Values.nats.tlsSecretName }}
  - {name: nats-tls, mountPath: /etc/modelyard/nats-tls, readOnly: true}
  {{- end }}
{{- end -}}

{{- define "modelyard.variables" -}}
{{- $root := first . -}}
{{- $name := index . 1 -}}
{{- $service := last . -}}
{{- range $key, $value := include "modelyard.settings" . | fromYaml }}
{{- if not (or (kindIs "invalid" $value) (eq (toString $value) "")) }}
- name: MODELYARD_{{ upper $key }}
  value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
{{- end }}
{{- end }}
{{ include "modelyard.secretVariable" (list $root "MODELYARD_NATS_TOKEN" "nats-token" (not (empty $root.Values.nats.url))) }}
{{- if $root.Values.nats.url }}
{{ include "modelyard.secretVariable" (list $root "MODELYARD_NATS_USER" "nats-user" true) }}
{{ include "modelyard.secretVariable" (list $root "MODELYARD_NATS_PASSWORD" "nats-password" true) }}
{{- end }}
{{- if eq $name "gateway" }}
{{ include "modelyard.secretVariable" (list $root "MODELYARD_ADMIN_KEY" "admin-key" false) }}
{{- end }}
{{- if $service.torch }}
{{ include "modelyard.secretVariable" (list $root "HF_TOKEN" "hf-token" true) }}
{{- end }}
{{- $keys := $service.s3SecretName | default $root.Values.s3.secretName }}
{{- if and $service.s3 $keys }}
{{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
- name: {{ . }}
  valueFrom:
    secretKeyRef: {name: {{ $keys }}, key: {{ . }}}
{{- end }}
{{- end }}
{{- end -}}
