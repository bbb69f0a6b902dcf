{{- if eq .Values.mode "cluster" }}
{{- $it := list . "hook" (dict "cpu" "50m" "memory" "128Mi") }}
{{- $events := dict "before-change" "pre-upgrade,pre-rollback" "after-change" "post-install,post-upgrade,post-rollback" }}
{{- range $name, $when := $events }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "geminga.metadata" (list $ $name) | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $when }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- include "geminga.labels" (list $ $name) | nindent 8 }}
    spec:
      restartPolicy: Never
      # The shell ignores SIGTERM, and must not go on beside the next change's hook.
      terminationGracePeriodSeconds: 1
      {{- include "geminga.pod" $ | nindent 6 }}
      {{- include "geminga.volumes" $it | nindent 6 }}
      containers:
        - name: {{ $name }}
          image: {{ quote $.Values.image }}
          command:
            - sh
            - -c
            - |
              {{- range list "names" "bookies" $name }}
              {{- $.Files.Get (printf "scripts/%s.sh" .) | trim | nindent 14 }}
              {{- end }}
          env:
            {{- include "geminga.adminEnv" $ | nindent 12 }}
            - {name: NAMESPACE, value: {{ quote $.Release.Namespace }}}
            - {name: BOOKIES, value: {{ $.Release.Name }}-bookie}
            - {name: REPLICAS, value: {{ quote $.Values.bookies.replicas }}}
            - {name: PLACEMENT, value: {{ $.Values.placement }}}
          {{- include "geminga.mounts" $it | nindent 10 }}
          {{- include "geminga.container" (last $it) | nindent 10 }}
{{- end }}
{{- end }}
