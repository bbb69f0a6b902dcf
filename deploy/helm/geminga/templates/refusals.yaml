{{- /* What the schema cannot say, or cannot say clearly. */}}
{{- $_ := required "set mode to standalone or cluster; an upgrade needs all your values again" .Values.mode }}
{{- $_ = required "set image to your own build of the Dockerfile" .Values.image }}

{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$" .Release.Name) }}
  {{- fail "the release's name must begin with a letter, and have up to 40 letters, digits and dashes" }}
{{- end }}

{{- $fixed := list "advertised-address" "advertised-http-port" "advertised-port" "advertised-tls-port"
  "allow-unauthenticated" "bind" "bookie-id" "certs" "config" "data-dir" "etcd-ca" "etcd-cert" "etcd-key" "http-port"
  "metadata" "port" "rack" "single-address" "tls-cert" "tls-key" "tls-port" "token-audience" "token-public-key" }}
{{- range $fixed }}
  {{- if hasKey $.Values.settings . }}
    {{- fail (printf "settings.%s is the chart's to decide; leave it out" .) }}
  {{- end }}
{{- end }}

{{- $copies := int (get .Values.settings "default-copies") }}
{{- if and (eq .Values.mode "cluster") (lt (int .Values.bookies.replicas) $copies) }}
  {{- fail (printf "%d copies (settings.default-copies) need as many bookies (bookies.replicas)" $copies) }}
{{- end }}

{{- if and (eq .Values.mode "cluster") (ne .Values.service.type "ClusterIP") (not .Values.singleAddress) }}
  {{- fail "clients outside Kubernetes cannot dial the brokers' pods; turn singleAddress on" }}
{{- end }}

{{- /* `helm template` finds nothing here. The volumes are safe either way. */}}
{{- $claim := printf "data-%s-%s-0" .Release.Name (ternary "standalone" "bookie" (eq .Values.mode "cluster")) }}
{{- if lookup "v1" "PersistentVolumeClaim" .Release.Namespace $claim }}
  {{- fail (printf "the volume %s has this release's data, which mode %s would not see; use another release" $claim .Values.mode) }}
{{- end }}
