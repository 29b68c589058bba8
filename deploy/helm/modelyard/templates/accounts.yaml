{{- $models := include "modelyard.modelsNamespace" . }}
{{- $groups := dict "inferenceservices" "serving.kserve.io" "deployments" "apps" "poddisruptionbudgets" "policy" }}
{{- range $name, $service := include "modelyard.services" . | fromYaml }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "modelyard.metadata" (list $ $name) | nindent 2 }}
  namespace: {{ $.Release.Namespace }}
  annotations: {{ toJson $service.serviceAccountAnnotations }}
automountServiceAccountToken: false
{{- if $service.rights }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "modelyard.metadata" (list $ $name) | nindent 2 }}
  namespace: {{ $models }}
rules:
  {{- range $right := $service.rights }}
  {{- range $resource, $verbs := $right }}
  - apiGroups: [{{ get $groups $resource | quote }}]
    resources: [{{ $resource }}]
    verbs: {{ toJson $verbs }}
    {{- if eq $resource "configmaps" }}
    resourceNames: [{{ include "modelyard.name" $ }}-models]
    {{- end }}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "modelyard.metadata" (list $ $name) | nindent 2 }}
  namespace: {{ $models }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "modelyard.name" $ }}-{{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "modelyard.name" $ }}-{{ $name }}
    namespace: {{ $.Release.Namespace }}
{{- end }}
{{- end }}
---
# It owns the models' Deployments and InferenceServices, so that they go with the release.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "modelyard.metadata" (list . "models") | nindent 2 }}
  namespace: {{ $models }}
---
# Of the models' pods. KServe's own downloader takes its keys from this Secret.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "modelyard.metadata" (list . "models") | nindent 2 }}
  namespace: {{ $models }}
  annotations: {{ toJson .Values.models.serviceAccountAnnotations }}
automountServiceAccountToken: false
{{- with .Values.models.s3SecretName | default .Values.s3.secretName }}
secrets:
  - name: {{ . }}
{{- end }}
{{ include "modelyard.pullSecrets" . }}
