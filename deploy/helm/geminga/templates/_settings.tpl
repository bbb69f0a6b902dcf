{{/* The address of the Service. */}}
{{- define "geminga.host" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "geminga.tlsSecret" -}}
{{ .Values.tlsSecret | default (print .Release.Name "-tls") }}
{{- end }}

{{/* Empty if etcd is reached without TLS. */}}
{{- define "geminga.etcdSecret" -}}
{{ ternary (print .Release.Name "-etcd-client") .Values.etcd.external.secret (empty .Values.etcd.external.url) }}
{{- end }}

{{/* The host of one member of the chart's etcd. It takes (list $ ORDINAL). */}}
{{- define "geminga.etcdHost" -}}
{{- $release := (first .).Release -}}
{{ $release.Name }}-etcd-{{ last . }}.{{ $release.Name }}-etcd.{{ $release.Namespace }}.svc
{{- end }}

{{/* A server's configuration file. It takes (list $ ROLE SIZES). */}}
{{- define "geminga.settings" -}}
{{- $ := first . }}{{ $role := index . 1 }}{{ $memory := (last .).memory }}
{{- $mebibytes := mul (regexFind "[0-9]+" $memory | atoi) (ternary 1024 1 (hasSuffix "Gi" $memory)) }}
{{- /* The other half is for the kernel's buffers, which a container counts. */}}
{{- $all := dict "bind" "0.0.0.0" "cluster-name" $.Release.Name "memory-limit" (printf "%dM" (div $mebibytes 2)) }}
{{- if ne $.Values.service.type "ClusterIP" }}
  {{- $_ := set $all "tls-only" true }}
{{- end }}
{{- range $key, $value := $.Values.settings }}
  {{- $_ := set $all $key $value }}
{{- end }}

{{- if $.Values.authentication }}
  {{- $_ := set $all "token-public-key" "/etc/geminga/tokens/public.key" }}
  {{- $_ := set $all "superuser" (append ($all.superuser | default list) "geminga-chart") }}
  {{- $_ := set $all "metrics-role" (append (get $all "metrics-role" | default list) "geminga-metrics") }}
{{- else }}
  {{- $all = set (omit $all "superuser") "allow-unauthenticated" true }}
{{- end }}

{{- if ne $role "broker" }}
  {{- /* Below the volume's root, whose owner and mode are the kubelet's. */}}
  {{- $_ := set $all "data-dir" "/var/lib/geminga/data" }}
{{- end }}
{{- if eq $role "bookie" }}
  {{- $_ := set $all "http-port" 3182 }}
{{- else }}
  {{- $all = merge $all (dict "tls-port" 6651 "tls-cert" "/etc/geminga/tls/tls.crt" "tls-key" "/etc/geminga/tls/tls.key") }}
  {{- if $.Values.singleAddress }}
    {{- $_ := set $all "single-address" true }}
  {{- end }}
{{- end }}

{{- if eq $role "standalone" }}
  {{- $_ := set $all "advertised-address" (include "geminga.host" $) }}
{{- else }}
  {{- $members := list }}
  {{- range until 3 }}
    {{- $members = append $members (include "geminga.etcdHost" (list $ .)) }}
  {{- end }}
  {{- $_ := set $all "metadata" ($.Values.etcd.external.url | default (print "etcd://" (join "," $members))) }}
  {{- $_ := set $all "certs" "/etc/geminga/nodes" }}
  {{- if include "geminga.etcdSecret" $ }}
    {{- range $key, $file := dict "etcd-ca" "ca.crt" "etcd-cert" "tls.crt" "etcd-key" "tls.key" }}
      {{- $_ := set $all $key (print "/etc/geminga/etcd/" $file) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- /* TOML reads these values as JSON writes them, while toToml would turn 24 into 24.0. */}}
{{- range $key, $value := $all }}
  {{- printf "%s = %s\n" $key (toJson $value) }}
{{- end }}
{{- end }}
