{{/* What each service is and needs. It follows from the code, so it is no value. */}}
{{- define "modelyard.traits" -}}
manager:
  rights:
    - inferenceservices: [list]
    - deployments: [list]
    - services: [list]
quantizer:
  torch: true
  s3: true
  consumers: [submission_created_quantize, submission_redeploy_quantize, model_damaged_remake,
    stage_due_quantize, stage_due_remake]
deployer:
  rights:
    - inferenceservices: [list, watch, create, patch]
    - pods: [list]
    - pods/log: [get]
    - deployments: [list, watch, create, patch]
    - services: [list, create, patch]
    - poddisruptionbudgets: [create, patch]
    - configmaps: [list]
checker:
  s3: true
  consumers: [service_ready_check, profiler_ready_profile, stage_due_check, stage_due_profile]
scorer:
  torch: true
  s3: true
  consumers: [submission_deployed_score, stage_retry_score, comparison_requested, stage_due_score]
deleter:
  s3: true
  rights:
    - inferenceservices: [list, watch, delete]
    - pods: [list, watch]
    - deployments: [list, watch, delete]
    - services: [list, delete]
    - poddisruptionbudgets: [list, delete]
gateway:
  s3: true
{{- end -}}

{{/* Every service by name: the defaults, its own values over them, and its traits. */}}
{{- define "modelyard.services" -}}
{{- $services := dict -}}
{{- range $name, $traits := include "modelyard.traits" . | fromYaml -}}
  {{- $own := get $.Values.services $name | default dict -}}
  {{- $_ := set $services $name (include "modelyard.service" (list $ $own $traits) | fromYaml) -}}
{{- end -}}
{{- toYaml $services -}}
{{- end -}}

{{/* From (list ROOT OWN TRAITS). */}}
{{- define "modelyard.service" -}}
{{- $defaults := (first .).Values.defaults -}}
{{- $own := index . 1 -}}
{{- $service := mergeOverwrite (deepCopy $defaults) (deepCopy $own) (last .) -}}
{{- $_ := set $service "env" (include "modelyard.byName" (list $defaults.env $own.env) | fromJsonArray) -}}
{{- $_ := set $service "settings" (include "modelyard.layered" (list $defaults.settings $own.settings) | fromYaml) -}}
{{- toYaml $service -}}
{{- end -}}

{{/* Two lists of named things as one, in which the second wins. */}}
{{- define "modelyard.byName" -}}
{{- $theirs := last . | default list -}}
{{- $names := list -}}
{{- range $theirs }}{{ $names = append $names .name }}{{ end -}}
{{- $kept := list -}}
{{- range first . }}{{ if not (has .name $names) }}{{ $kept = append $kept . }}{{ end }}{{ end -}}
{{- concat $kept $theirs | default list | toJson -}}
{{- end -}}

{{/* Maps of settings as one, in which the last wins. MAX-SERVICES is max_services, and wins over it. */}}
{{- define "modelyard.layered" -}}
{{- $all := dict -}}
{{- range $layer := . -}}
  {{- range $key := keys ($layer | default dict) | sortAlpha | reverse -}}
    {{- $_ := mergeOverwrite $all (deepCopy (dict ($key | lower | replace "-" "_") (index $layer $key))) -}}
  {{- end -}}
{{- end -}}
{{- toYaml $all -}}
{{- end -}}

{{/* One service's settings, from (list ROOT NAME SERVICE). */}}
{{- define "modelyard.settings" -}}
{{- $root := first . -}}
{{- $service := last . -}}
{{- $values := $root.Values -}}
{{- $settings := dict
  "serving" ($values.serving | default "kserve")
  "own_service" (index . 1)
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
{{- if not $values.nats.url -}}
  {{- $_ := set $settings "nats_monitor_url" (printf "http://%s:8222" (include "modelyard.natsHost" $root)) -}}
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
{{- if eq (index . 1) "manager" -}}
  {{- $_ := set $settings "repair_seconds" 5 -}}
{{- end -}}
{{- if eq (index . 1) "deployer" -}}
  {{- $_ := merge $settings (dict
    "slim_image" (include "modelyard.image" (list $root false))
    "torch_image" (include "modelyard.image" (list $root true))
    "image_pull_policy" $values.image.pullPolicy
    "pod_s3_secret" ($values.models.s3SecretName | default $values.s3.secretName)
    "models_owner" (printf "%s-models" (include "modelyard.name" $root))
  ) -}}
{{- end -}}
{{- $settings = include "modelyard.layered" (list $settings $values.settings $service.settings) | fromYaml -}}
{{- range $secret := list "admin_key" "nats_token" "nats_password" "judge_api_key" -}}
  {{- if hasKey $settings $secret -}}
    {{- fail (printf "%s is a secret. Give it through secretName or a service's env." $secret) -}}
  {{- end -}}
{{- end -}}
{{- toYaml $settings -}}
{{- end -}}
