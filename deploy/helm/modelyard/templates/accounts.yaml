{{- $models := include "modelyard.modelsNamespace" . }}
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
  {{- range $resource, $verbs := $service.rights }}
  - apiGroups: [{{ ternary "serving.kserve.io" "" (eq $resource "inferenceservices") | quote }}]
    resources: [{{ $resource }}]
    verbs: {{ toJson $verbs }}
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
# The pods of the InferenceServices. KServe gives their downloader the keys in its Secret.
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
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
