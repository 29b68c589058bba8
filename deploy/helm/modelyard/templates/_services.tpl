{{/* What each service is and needs. It follows from the code, so it is no value. */}}
{{- define "modelyard.traits" -}}
manager:
  rights:
    inferenceservices: [list]
quantizer:
  torch: true
  s3: true
  consumers: [submission_created_quantize, submission_redeploy_quantize]
deployer:
  rights:
    inferenceservices: [list, watch, create, patch]
    pods: [list]
    pods/log: [get]
checker:
  s3: true
  consumers: [service_ready_check, profiler_ready_profile]
scorer:
  torch: true
  s3: true
  consumers: [submission_deployed_score, stage_retry_score, comparison_requested]
deleter:
  s3: true
  rights:
    inferenceservices: [list, watch, delete]
    pods: [list, watch]
gateway:
  s3: true
{{- end -}}

{{/* Every service by name: the defaults, its own values over them, and its traits. */}}
{{- define "modelyard.services" -}}
{{- $traits := include "modelyard.traits" . | fromYaml -}}
{{- $services := dict -}}
{{- range $name, $own := .Values.services -}}
  {{- if not (hasKey $traits $name) -}}
    {{- fail (printf "services.%s is no service. Choose from %s." $name (keys $traits | sortAlpha | join ", ")) -}}
  {{- end -}}
{{- end -}}
{{- range $name, $fixed := $traits -}}
  {{- $own := get $.Values.services $name | default dict -}}
  {{- $_ := set $services $name (mergeOverwrite (deepCopy $.Values.defaults) (deepCopy $own) $fixed) -}}
{{- end -}}
{{- toYaml $services -}}
{{- end -}}

{{/* One service's settings, from (list ROOT NAME SERVICE). */}}
{{- define "modelyard.settings" -}}
{{- $root := first . -}}
{{- $service := last . -}}
{{- $values := $root.Values -}}
{{- $settings := dict
  "serving" "kserve"
  "home" "/data/modelyard"
  "metrics_host" "0.0.0.0"
  "metrics_port" 9090
  "stop_grace_seconds" $service.graceSeconds
  "nats_url" ($values.nats.url | default (printf "nats://%s:4222" (include "modelyard.natsHost" $root)))
  "nats_replicas" $values.nats.replicas
  "s3_bucket" (required "s3.bucket must name a bucket." $values.s3.bucket)
  "s3_prefix" ($values.s3.prefix | default "/")
  "s3_endpoint" $values.s3.endpoint
  "s3_region" $values.s3.region
  "kube_namespace" (include "modelyard.modelsNamespace" $root)
  "service_account" (printf "%s-models" (include "modelyard.name" $root))
  "endpoint_url" (printf "http://%s-endpoints.%s.svc:8081" (include "modelyard.name" $root) $root.Release.Namespace)
-}}
{{- if $service.rights -}}
  {{- $_ := set $settings "kube_account_folder" "/etc/modelyard/kubernetes" -}}
{{- end -}}
{{- if eq (index . 1) "gateway" -}}
  {{- $_ := merge $settings (dict "gateway_host" "0.0.0.0" "gateway_port" 8080 "endpoint_port" 8081) -}}
{{- end -}}
{{- if $values.nats.credentialsSecretName -}}
  {{- $_ := set $settings "nats_credentials" "/etc/modelyard/nats-credentials/user.creds" -}}
{{- end -}}
{{- if $values.nats.tlsSecretName -}}
  {{- $_ := set $settings "nats_ca" "/etc/modelyard/nats-tls/ca.crt" -}}
  {{- if $values.nats.clientCertificate -}}
    {{- $_ := set $settings "nats_certificate" "/etc/modelyard/nats-tls/tls.crt" -}}
    {{- $_ := set $settings "nats_key" "/etc/modelyard/nats-tls/tls.key" -}}
  {{- end -}}
{{- end -}}
{{- $settings = mergeOverwrite $settings (deepCopy $values.settings) (deepCopy $service.settings) -}}
{{- if eq (index . 1) "deployer" -}}
  {{- $overrides := $settings.predictor_overrides | default dict -}}
  {{- $loader := include "modelyard.adapterLoader" $root | fromYaml -}}
  {{- $_ := set $overrides "containers" (prepend ($overrides.containers | default list) $loader) -}}
  {{- $_ := set $settings "predictor_overrides" $overrides -}}
{{- end -}}
{{- toYaml $settings -}}
{{- end -}}

{{/* What only the chart knows about the sidecar of a model's pod that takes adapters. */}}
{{- define "modelyard.adapterLoader" -}}
name: adapter-loader
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- with $keys := .Values.models.s3SecretName | default .Values.s3.secretName }}
env:
  {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
  - name: {{ . }}
    valueFrom:
      secretKeyRef: {name: {{ $keys }}, key: {{ . }}}
  {{- end }}
{{- end }}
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
