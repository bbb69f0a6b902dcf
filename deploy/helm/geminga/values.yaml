# docs/kubernetes.md explains these values.

# `standalone` or `cluster`. It has no default, so that an upgrade that forgets your values is refused.
mode: ""
# Your own build of the Dockerfile, with its tag or digest.
image: ""
imagePullSecrets: []

# Without it, whoever connects may do everything.
authentication: true
# Clients need to reach only the Service. Without it, they dial each broker's pod.
singleAddress: true
# A Secret with tls.crt, tls.key and ca.crt for clients to see, instead of RELEASE-tls.
# The certificate must name RELEASE.NAMESPACE.svc.
tlsSecret: ""

# Keys of the configuration file, for every broker and bookie.
settings:
  superuser: [admin]
  default-copies: 3
# Variables of every broker and bookie, as in a pod's spec.
env: []
# The names of Secrets to mount at /etc/geminga/extra/NAME.
extraSecrets: []
serviceAccountName: ""

service:
  type: ClusterIP
  annotations: {}
serviceMonitor:
  enabled: false
  labels: {}

# What a cluster's copies are spread over: `zones`, `nodes` or `anywhere`.
placement: zones
nodeSelector: {}
tolerations: []

standalone:
  cpu: 500m
  memory: 2Gi
  storage: 20Gi
  storageClass: ""

brokers:
  replicas: 3
  cpu: 500m
  memory: 2Gi

bookies:
  replicas: 3
  cpu: 500m
  memory: 2Gi
  storage: 100Gi
  storageClass: ""
  # How long a bookie waits for the cluster to be able to do without it, before it stops anyway.
  stopWaitSeconds: 3600

etcd:
  image: registry.k8s.io/etcd:3.6.5-0
  cpu: 200m
  memory: 1Gi
  storage: 8Gi
  storageClass: ""
  # `existing` lets a member with an empty volume join again.
  initialState: new
  external:
    # etcd://HOST[:PORT],…[/PREFIX]. With it, the chart runs no etcd.
    url: ""
    # A Secret with ca.crt, tls.crt and tls.key. Without it, there is no TLS.
    secret: ""
