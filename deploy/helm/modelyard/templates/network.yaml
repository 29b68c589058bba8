{{- if (.Values.networkPolicy).enabled }}
{{- $given := .Values.networkPolicy }}
{{- $namespace := dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace) }}
{{- $release := dict "matchLabels" (include "modelyard.release" . | fromYaml) }}
{{- $ours := list (dict "namespaceSelector" $namespace "podSelector" $release) }}
{{- $callers := concat $ours ($given.endpointClients | default list) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "modelyard.metadata" (list . "services") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  podSelector: {{ toJson $release }}
  policyTypes: [Ingress]
  ingress:
    # A named port applies only to the pods that have it. This is the gateway's, which asks for a key.
    - ports: [{port: http}]
    - ports: [{port: endpoints}]
      from: {{ toJson $callers }}
    - ports: [{port: nats}]
      from: {{ concat $ours ($given.natsClients | default list) | toJson }}
    - ports: [{port: metrics}, {port: monitoring}]
      from: {{ concat $ours ($given.monitoring | default list) | toJson }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "modelyard.metadata" (list . "models") | nindent 2 }}
  namespace: {{ include "modelyard.modelsNamespace" . }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/managed-by: modelyard}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson $callers }}
{{- end }}
