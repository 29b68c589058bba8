apiVersion: v1
kind: Service
metadata:
  {{- include "modelyard.metadata" (list . "gateway") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson .Values.gateway.annotations }}
spec:
  type: {{ .Values.gateway.type }}
  selector:
    {{- include "modelyard.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.gateway.port }}, targetPort: http}
---
# Records' endpoints ask for no key, so this stays inside the cluster whatever gateway.type is.
apiVersion: v1
kind: Service
metadata:
  {{- include "modelyard.metadata" (list . "endpoints") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  type: ClusterIP
  selector:
    {{- include "modelyard.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: endpoints, port: 8081, targetPort: endpoints}
