{{- if and (eq .Values.mode "cluster") (not .Values.etcd.external.url) }}
{{- $it := list . "etcd" .Values.etcd }}
{{- $host := printf "$(POD_NAME).%s-etcd.%s.svc" .Release.Name .Release.Namespace }}
{{- $members := list }}
{{- range until 3 }}
  {{- $members = append $members (printf "%s-etcd-%d=https://%s:2380" $.Release.Name . (include "geminga.etcdHost" (list $ .))) }}
{{- end }}
# Outside the pods' template, so that changing it restarts no member while another is missing.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "geminga.metadata" $it | nindent 2 }}
data:
  initial-state: {{ .Values.etcd.initialState }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "geminga.metadata" $it | nindent 2 }}
spec:
  # No value changes this: etcd's members cannot be changed by adding or removing pods.
  replicas: 3
  # The other members may take a moment to find a new pod's address.
  minReadySeconds: 5
  {{- include "geminga.statefulSet" $it | nindent 2 }}
  template:
    metadata:
      labels: {{- include "geminga.labels" $it | nindent 8 }}
    spec:
      {{- include "geminga.pod" . | nindent 6 }}
      {{- include "geminga.spread" $it | nindent 6 }}
      volumes:
        - name: tls
          secret: {secretName: {{ .Release.Name }}-etcd-member, defaultMode: 0440}
      containers:
        - name: etcd
          image: {{ quote .Values.etcd.image }}
          command:
            - etcd
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/etcd/data
            - --initial-cluster={{ join "," $members }}
            - --initial-cluster-state=$(INITIAL_STATE)
            - --initial-advertise-peer-urls=https://{{ $host }}:2380
            - --advertise-client-urls=https://{{ $host }}:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --pre-vote
            {{- range list "" "peer-" }}
            - --{{ . }}client-cert-auth
            - --{{ . }}trusted-ca-file=/etc/etcd/ca.crt
            - --{{ . }}cert-file=/etc/etcd/tls.crt
            - --{{ . }}key-file=/etc/etcd/tls.key
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: INITIAL_STATE
              valueFrom: {configMapKeyRef: {name: {{ .Release.Name }}-etcd, key: initial-state}}
            # For `kubectl exec POD -- etcdctl`.
            - {name: ETCDCTL_ENDPOINTS, value: "https://localhost:2379"}
            - {name: ETCDCTL_CACERT, value: /etc/etcd/ca.crt}
            - {name: ETCDCTL_CERT, value: /etc/etcd/tls.crt}
            - {name: ETCDCTL_KEY, value: /etc/etcd/tls.key}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: http, containerPort: 2381}
          # No liveness probe: /health also fails without a majority, and a restart would not bring that back.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
          volumeMounts:
            - {name: tls, mountPath: /etc/etcd, readOnly: true}
            - {name: data, mountPath: /var/lib/etcd}
          {{- include "geminga.container" .Values.etcd | nindent 10 }}
{{- end }}
