{{- if eq .Values.mode "standalone" }}
{{- $it := list . "standalone" .Values.standalone }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "geminga.metadata" $it | nindent 2 }}
spec:
  replicas: 1
  {{- include "geminga.statefulSet" $it | nindent 2 }}
  template:
    metadata: {{- include "geminga.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "geminga.pod" . | nindent 6 }}
      {{- include "geminga.volumes" $it | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: standalone
          image: {{ quote .Values.image }}
          command: [geminga, standalone]
          env: {{- include "geminga.serverEnv" . | nindent 12 }}
          {{- include "geminga.clientPorts" . | nindent 10 }}
          {{- include "geminga.probes" . | nindent 10 }}
          {{- include "geminga.mounts" $it | nindent 10 }}
          {{- include "geminga.container" .Values.standalone | nindent 10 }}
{{- end }}
