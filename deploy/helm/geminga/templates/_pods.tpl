{{/* What the pods have in common. Unless it says otherwise, each template takes (list $ ROLE SIZES). */}}

{{/* They have no version, since selectors and volume claims can never change. It takes (list $ ROLE). */}}
{{- define "geminga.labels" -}}
app.kubernetes.io/name: geminga
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "geminga.metadata" -}}
name: {{ (first .).Release.Name }}-{{ index . 1 }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "geminga.labels" . | nindent 2 }}
{{- end }}

{{- define "geminga.statefulSet" -}}
{{- $sizes := last . -}}
serviceName: {{ (first .).Release.Name }}-{{ index . 1 }}
# A pod in a failed zone must not keep the others from starting. Updates still go one pod at a time.
podManagementPolicy: Parallel
selector:
  matchLabels: {{- include "geminga.labels" . | nindent 4 }}
{{- if $sizes.storage }}
persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
volumeClaimTemplates:
  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: data}
    spec:
      accessModes: [ReadWriteOnce]
      resources:
        requests: {storage: {{ $sizes.storage }}}
      {{- with $sizes.storageClass }}
      storageClassName: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}

{{/* It takes $. */}}
{{- define "geminga.pod" -}}
automountServiceAccountToken: false
# A Service called geminga would set variables such as GEMINGA_PORT.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Otherwise every start would walk the volume, and open its files to the group.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* It takes SIZES. */}}
{{- define "geminga.container" -}}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
resources:
  requests: {cpu: {{ quote .cpu }}, memory: {{ .memory }}}
  limits: {memory: {{ .memory }}}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "geminga.spread" -}}
{{- $placement := (first .).Values.placement }}
{{- $keys := dict "zones" "topology.kubernetes.io/zone" "nodes" "kubernetes.io/hostname" -}}
topologySpreadConstraints:
  {{- range $kind, $key := $keys }}
  - topologyKey: {{ $key }}
    maxSkew: 1
    # A volume stays where its pod first ran, so a pod that has one waits for the right place.
    whenUnsatisfiable: {{ ternary "DoNotSchedule" "ScheduleAnyway" (and (eq $kind $placement) (hasKey (last $) "storage")) }}
    # A zone that is down does not count.
    nodeTaintsPolicy: Honor
    labelSelector:
      matchLabels: {{- include "geminga.labels" $ | nindent 8 }}
  {{- end }}
{{- end }}

{{- define "geminga.podMetadata" -}}
labels: {{- include "geminga.labels" . | nindent 2 }}
annotations:
  # Here, unlike in a ConfigMap, a change reaches one pod at a time, and a bad one stops at the first.
  geminga.toml: | {{- include "geminga.settings" . | trim | nindent 4 }}
{{- end }}

{{/* The Secrets that a role reads, as JSON: the directory under /etc/geminga, and the volume's source. */}}
{{- define "geminga.secrets" -}}
{{- $ := first . }}{{ $role := index . 1 }}{{ $all := dict }}
{{- $_ := set $all "tls" (dict "secretName" (include "geminga.tlsSecret" $)) }}
{{- if has $role (list "bookie" "hook") }}
  {{- $_ := set $all.tls "items" (list (dict "key" "ca.crt" "path" "ca.crt")) }}
{{- end }}
{{- if $.Values.authentication }}
  {{- $items := list }}
  {{- range get (dict "bookie" (list "public.key" "chart") "hook" (list "chart")) $role | default (list "public.key") }}
    {{- $items = append $items (dict "key" . "path" .) }}
  {{- end }}
  {{- $_ := set $all "tokens" (dict "secretName" (print $.Release.Name "-tokens") "items" $items) }}
{{- end }}
{{- if has $role (list "bookie" "broker") }}
  {{- $_ := set $all "nodes" (dict "secretName" (print $.Release.Name "-nodes")) }}
  {{- with include "geminga.etcdSecret" $ }}
    {{- $_ := set $all "etcd" (dict "secretName" .) }}
  {{- end }}
{{- end }}
{{- if ne $role "hook" }}
  {{- range $.Values.extraSecrets }}
    {{- $_ := set $all (print "extra/" .) (dict "secretName" .) }}
  {{- end }}
{{- end }}
{{- toJson $all }}
{{- end }}

{{- define "geminga.volumes" -}}
volumes:
  {{- range $directory, $source := include "geminga.secrets" . | fromJson }}
  - name: {{ regexReplaceAll "[/.]" $directory "-" }}
    secret: {{ set $source "defaultMode" 0440 | toJson }}
  {{- end }}
  {{- if ne (index . 1) "hook" }}
  - name: settings
    downwardAPI:
      items:
        - path: geminga.toml
          fieldRef: {apiVersion: v1, fieldPath: "metadata.annotations['geminga.toml']"}
  {{- end }}
{{- end }}

{{- define "geminga.mounts" -}}
volumeMounts:
  {{- range $directory, $_ := include "geminga.secrets" . | fromJson }}
  - {name: {{ regexReplaceAll "[/.]" $directory "-" }}, mountPath: /etc/geminga/{{ $directory }}, readOnly: true}
  {{- end }}
  {{- if ne (index . 1) "hook" }}
  - {name: settings, mountPath: /etc/geminga/settings, readOnly: true}
  {{- end }}
  {{- if (last .).storage }}
  - {name: data, mountPath: /var/lib/geminga}
  {{- end }}
{{- end }}

{{/* The variables with which the chart's scripts call the brokers. It takes $. */}}
{{- define "geminga.adminEnv" -}}
- {name: GEMINGA_ADMIN_URL, value: "https://{{ include "geminga.host" . }}:8080"}
- {name: GEMINGA_TLS_CA, value: /etc/geminga/tls/ca.crt}
{{- if .Values.authentication }}
- {name: GEMINGA_TOKEN_FILE, value: /etc/geminga/tokens/chart}
{{- end }}
{{- end }}

{{/* It takes $. */}}
{{- define "geminga.serverEnv" -}}
- {name: GEMINGA_CONFIG, value: /etc/geminga/settings/geminga.toml}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "geminga.clientPorts" -}}
ports:
  - {name: pulsar, containerPort: 6650}
  - {name: pulsar-ssl, containerPort: 6651}
  - {name: http, containerPort: 8080}
{{- end }}

{{- define "geminga.probes" -}}
# Half an hour, since a long journal has to be replayed first.
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 1
  failureThreshold: 1800
  terminationGracePeriodSeconds: 60
livenessProbe:
  httpGet: {path: /health, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
  terminationGracePeriodSeconds: 60
readinessProbe:
  httpGet: {path: /ready, port: http}
  periodSeconds: 2
  timeoutSeconds: 3
{{- end }}

{{/* The roles that have a StatefulSet, as JSON. It takes $. */}}
{{- define "geminga.roles" -}}
{{- if eq .Values.mode "standalone" }}["standalone"]
{{- else if .Values.etcd.external.url }}["broker", "bookie"]
{{- else }}["broker", "bookie", "etcd"]
{{- end }}
{{- end }}
