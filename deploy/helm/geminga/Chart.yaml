apiVersion: v2
name: geminga
description: A Pulsar-compatible message broker, as one pod or as brokers, bookies and etcd across zones
version: 0.1.0
appVersion: 0.1.0
# For the `sleep` action before a broker stops.
kubeVersion: ">=1.30.0-0"
