{{- if .Values.serviceMonitor.enabled }}
{{- range $role := include "geminga.roles" . | fromJsonArray }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "geminga.metadata" (list $ $role) | nindent 2 }}
    {{- range $key, $value := $.Values.serviceMonitor.labels }}
    {{ $key }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "geminga.labels" (list $ $role) | nindent 6 }}
  endpoints:
    - port: http
      {{- if ne $role "etcd" }}
      # The alert rules look for jobs whose names begin with geminga.
      relabelings:
        - {action: replace, targetLabel: job, replacement: geminga-{{ $role }}}
      {{- if $.Values.authentication }}
      authorization:
        credentials: {name: {{ $.Release.Name }}-tokens, key: metrics}
      {{- end }}
      {{- end }}
      {{- if has $role (list "broker" "standalone") }}
      scheme: https
      tlsConfig:
        serverName: {{ include "geminga.host" $ }}
        ca:
          secret: {name: {{ include "geminga.tlsSecret" $ }}, key: ca.crt}
      {{- end }}
{{- end }}
{{- end }}
