{{- if eq .Values.mode "cluster" }}
{{- $it := list . "bookie" .Values.bookies }}
# One for all zones: Kubernetes would update one for each zone at the same time, and stop every copy at once.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "geminga.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.bookies.replicas }}
  {{- include "geminga.statefulSet" $it | nindent 2 }}
  template:
    metadata: {{- include "geminga.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "geminga.pod" . | nindent 6 }}
      {{- include "geminga.spread" $it | nindent 6 }}
      {{- include "geminga.volumes" $it | nindent 6 }}
      terminationGracePeriodSeconds: {{ int .Values.bookies.stopWaitSeconds }}
      containers:
        - name: bookie
          image: {{ quote .Values.image }}
          command:
            - sh
            - -c
            - |
              : "${GEMINGA_RACK:?the pod has no zone, which takes Kubernetes 1.35; set placement to nodes}"
              exec geminga bookie
          env:
            {{- include "geminga.serverEnv" . | nindent 12 }}
            {{- include "geminga.adminEnv" . | nindent 12 }}
            - {name: SERVICE, value: {{ include "geminga.host" . }}}
            - {name: GEMINGA_BOOKIE_ID, value: $(POD_NAME)}
            - {name: GEMINGA_ADVERTISED_ADDRESS, value: $(POD_NAME).{{ .Release.Name }}-bookie.{{ .Release.Namespace }}.svc}
            - name: GEMINGA_RACK
              {{- if eq .Values.placement "zones" }}
              # Kubernetes copies this label from the node.
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}}
              {{- else }}
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
              {{- end }}
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - | {{- print (.Files.Get "scripts/names.sh") (.Files.Get "scripts/before-stop.sh") | trim | nindent 20 }}
          ports:
            - {name: bookie, containerPort: 3181}
            - {name: http, containerPort: 3182}
          {{- include "geminga.probes" . | nindent 10 }}
          {{- include "geminga.mounts" $it | nindent 10 }}
          {{- include "geminga.container" .Values.bookies | nindent 10 }}
{{- end }}
