{{- if (.Values.ingress).enabled }}
{{- $ingress := .Values.ingress }}
{{- $host := required "ingress.host must name the gateway's host, as in modelyard.example.com." $ingress.host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "modelyard.metadata" (list . "gateway") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson $ingress.annotations }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if ne (toString $ingress.tls) "false" }}
  tls:
    - hosts: [{{ quote $host }}]
      secretName: {{ $ingress.tlsSecretName | default (printf "%s-tls" (include "modelyard.name" .)) | quote }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "modelyard.name" . }}-gateway
                port: {name: http}
{{- end }}
