# A Prometheus configuration for `geminga standalone`. For a cluster, list every broker, bookie and metadata service.
global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: geminga
    # With authentication on, a token of a --metrics-role:
    # authorization: {credentials_file: geminga.token}
    static_configs:
      - targets: ["127.0.0.1:8080"]
