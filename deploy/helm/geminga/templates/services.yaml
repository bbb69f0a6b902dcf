{{- $front := ternary "broker" "standalone" (eq .Values.mode "cluster") }}
apiVersion: v1
kind: Service
metadata:
  name: {{ quote .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "geminga.labels" (list . "clients") | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "geminga.labels" (list . $front) | nindent 4 }}
  ports:
    - {name: pulsar, port: 6650}
    - {name: pulsar-ssl, port: 6651}
    - {name: admin, port: 8080}
{{- range $role := include "geminga.roles" . | fromJsonArray }}
---
apiVersion: v1
kind: Service
metadata: {{- include "geminga.metadata" (list $ $role) | nindent 2 }}
spec:
  clusterIP: None
  # Nodes must find each other to become ready, and a bookie with a full disk still serves reads.
  publishNotReadyAddresses: true
  selector: {{- include "geminga.labels" (list $ $role) | nindent 4 }}
  ports:
    - {name: http, port: {{ get (dict "bookie" 3182 "etcd" 2381) $role | default 8080 }}}
{{- end }}
