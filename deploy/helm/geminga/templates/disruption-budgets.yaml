{{- /* A standalone has none, since it would block every drain of its node. */}}
{{- range $role := without (include "geminga.roles" . | fromJsonArray) "standalone" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "geminga.metadata" (list $ $role) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "geminga.labels" (list $ $role) | nindent 6 }}
{{- end }}
