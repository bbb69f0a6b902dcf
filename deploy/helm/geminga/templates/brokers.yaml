{{- if eq .Values.mode "cluster" }}
{{- $it := list . "broker" .Values.brokers }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "geminga.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.brokers.replicas }}
  {{- include "geminga.statefulSet" $it | nindent 2 }}
  template:
    metadata: {{- include "geminga.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "geminga.pod" . | nindent 6 }}
      {{- include "geminga.spread" $it | nindent 6 }}
      {{- include "geminga.volumes" $it | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: broker
          image: {{ quote .Values.image }}
          command: [geminga, broker]
          env:
            {{- include "geminga.serverEnv" . | nindent 12 }}
            - name: GEMINGA_ADVERTISED_ADDRESS
              {{- if .Values.singleAddress }}
              # A new broker takes topics at once, while DNS may still give its last pod's address.
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
              {{- else }}
              value: $(POD_NAME).{{ .Release.Name }}-broker.{{ .Release.Namespace }}.svc
              {{- end }}
          lifecycle:
            # Until the Service has stopped sending it new connections.
            preStop: {sleep: {seconds: 5}}
          {{- include "geminga.clientPorts" . | nindent 10 }}
          {{- include "geminga.probes" . | nindent 10 }}
          {{- include "geminga.mounts" $it | nindent 10 }}
          {{- include "geminga.container" .Values.brokers | nindent 10 }}
{{- end }}
