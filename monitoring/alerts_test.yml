# For `promtool test rules`. Each test has series that must fire beside some that must not.
rule_files: [alerts.yml]
tests:
  - name: nodes
    interval: 1m
    input_series:
      - {series: 'up{job="geminga", instance="dead"}', values: 0x10}
      - {series: 'up{job="geminga", instance="restarted"}', values: 1 1 1 1 0 0 1x5}
      - {series: 'up{job="other", instance="foreign"}', values: 0x10}
      - {series: 'geminga_ready{instance="cut-off"}', values: 0x10}
      - {series: 'geminga_ready{instance="well"}', values: 1x10}
      - {series: 'geminga_clock_doubtful{instance="jumped"}', values: 1x10}
      - {series: 'geminga_clock_doubtful{instance="well"}', values: 0x10}
      - {series: 'geminga_deletion_barred{instance="restored"}', values: 1x10}
      - {series: 'geminga_deletion_barred{instance="well"}', values: 0x10}
    alert_rule_test:
      - alertname: GemingaNodeDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: geminga, instance: dead}
            exp_annotations: {summary: dead does not answer}
      - alertname: GemingaNodeNotReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: cut-off}
            exp_annotations: {summary: cut-off is not ready; its /ready says why}
      - alertname: GemingaClockDoubtful
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: jumped}
            exp_annotations:
              summary: jumped doubts its clock, and deletes nothing by time
              description: Set the clock right. If it is right, run `geminga cluster confirm-clock`.
      - alertname: GemingaDeletionBarred
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: restored}
            exp_annotations:
              summary: restored deletes nothing, since its metadata is restored or unconfirmed
              description: "`geminga cluster status` says what ends this."

  - name: disks
    interval: 1m
    input_series:
      - {series: 'geminga_bookie_writable_bytes{instance="low"}', values: 100x60}
      - {series: 'geminga_bookie_writable_bytes{instance="sinking"}', values: 520-2x60}
      - {series: 'geminga_bookie_writable_bytes{instance="steady"}', values: 300x60}
      - {series: 'geminga_bookie_writable_bytes{instance="new"}', values: 950-5x60}
      - {series: 'geminga_bookie_capacity_bytes{instance="low"}', values: 1000x60}
      - {series: 'geminga_bookie_capacity_bytes{instance="sinking"}', values: 1000x60}
      - {series: 'geminga_bookie_capacity_bytes{instance="steady"}', values: 1000x60}
      - {series: 'geminga_bookie_capacity_bytes{instance="new"}', values: 1000x60}
      - {series: 'geminga_bookie_read_only{instance="full"}', values: 1x60}
      - {series: 'geminga_bookie_read_only{instance="low"}', values: 0x60}
      - {series: 'geminga_metadata_free_bytes{instance="m"}', values: 500x20 50x40}
      - {series: 'geminga_metadata_capacity_bytes{instance="m"}', values: 1000x60}
      - {series: 'geminga_bookie_damage_found_total{instance="rotting"}', values: 0x30 1x30}
      - {series: 'geminga_bookie_damage_found_total{instance="mended"}', values: 3x60}
    alert_rule_test:
      - alertname: GemingaDiskFilling
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, instance: low}
            exp_annotations: {summary: Appends may take only 10% more of the disk of low}
          - exp_labels: {severity: warning, instance: sinking}
            exp_annotations: {summary: Appends may take only 40% more of the disk of sinking}
      - alertname: GemingaBookieReadOnly
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: full}
            exp_annotations: {summary: The disk of full is full or has failed}
      - {alertname: GemingaMetadataDiskFilling, eval_time: 20m}
      - alertname: GemingaMetadataDiskFilling
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, instance: m}
            exp_annotations: {summary: The metadata disk of m has 5% free}
      - alertname: GemingaDamageFound
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, instance: rotting}
            exp_annotations: {summary: rotting has found damaged data on its disk}

  - name: quotas, of a topic that changes brokers and of those that have no series of their own
    interval: 1m
    input_series:
      - series: geminga_backlog_quota_used_ratio{cluster="c", namespace="a/b", topic="t", instance="one"}
        values: 0.9x3 stale
      - series: geminga_backlog_quota_used_ratio{cluster="c", namespace="a/b", topic="t", instance="two"}
        values: _x4 0.9x6
      - {series: 'geminga_backlog_quota_used_ratio{cluster="c", namespace="a/b", topic="calm"}', values: 0.7x10}
      - {series: 'geminga_backlog_quota_used_ratio{cluster="c", namespace="a/many"}', values: 1x10}
    alert_rule_test:
      - alertname: GemingaQuotaNear
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: c, namespace: a/b, topic: t}
            exp_annotations: {summary: The backlog of t is at 90% of its quota}
          - exp_labels: {severity: warning, cluster: c, namespace: a/many}
            exp_annotations: {summary: The backlog of a/many is at 100% of its quota}

  - name: segments
    interval: 1m
    input_series:
      - {series: 'geminga_under_replicated_segments{cluster="stuck"}', values: 4x20}
      - {series: 'geminga_under_replicated_segments{cluster="repaired"}', values: 4x10 0x10}
      - {series: 'geminga_endangered_segments{cluster="stuck"}', values: 2x20}
      - {series: 'geminga_endangered_segments{cluster="repaired"}', values: 0x20}
      - {series: 'geminga_overdue_reclaim_segments{cluster="stuck"}', values: 3x20}
      - {series: 'geminga_overdue_reclaim_segments{cluster="repaired"}', values: 3x10 0x10}
      - {series: 'geminga_deletion_paused{cluster="stuck"}', values: 1x300}
    alert_rule_test:
      - {alertname: GemingaUnderReplicated, eval_time: 10m}
      - alertname: GemingaUnderReplicated
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: stuck}
            exp_annotations: {summary: 4 segments of stuck lack a copy}
      - alertname: GemingaSegmentsEndangered
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: stuck}
            exp_annotations: {summary: 2 segments of stuck have no copy to count on}
      - alertname: GemingaReclaimOverdue
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: stuck}
            exp_annotations: {summary: 3 deleted segments of stuck are still on a disk}
      - {alertname: GemingaDeletionPaused, eval_time: 3h}
      - alertname: GemingaDeletionPaused
        eval_time: 5h
        exp_alerts:
          - exp_labels: {severity: warning, cluster: stuck}
            exp_annotations: {summary: Deletion is still paused in stuck}

  - name: gaps
    interval: 1m
    input_series:
      - {series: 'geminga_gaps_total{job="geminga", cause="size_quota", cursor="subscription"}', values: 0x5 1x30}
      - {series: 'geminga_gaps_total{job="geminga", cause="operator", cursor="subscription"}', values: 0+1x35}
      - {series: 'geminga_gaps_total{job="geminga", cause="ttl", cursor="subscription"}', values: 0+1x35}
      - {series: 'geminga_segments_with_loss_total{instance="b"}', values: 0x5 1x30}
      - {series: 'geminga_broken_invariants_total{instance="b"}', values: 0x5 1x30}
    alert_rule_test:
      - {alertname: GemingaBrokenInvariant, eval_time: 5m}
      - alertname: GemingaBrokenInvariant
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: {summary: b has closed a topic because of a fault in Geminga}
      - alertname: GemingaMessagesSkipped
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: geminga, cause: size_quota, cursor: subscription}
            exp_annotations: {summary: A subscription was moved past messages that it never got (size_quota)}
      - {alertname: GemingaMessagesSkipped, eval_time: 30m}
      - {alertname: GemingaMessagesLost, eval_time: 5m}
      - alertname: GemingaMessagesLost
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: {summary: b has written off entries that no bookie has}

  - name: the offload store and other clusters, with which a has only a moment's trouble
    interval: 1m
    input_series:
      - {series: 'geminga_offload_errors_total{instance="a"}', values: 0x10 3x20}
      - {series: 'geminga_offload_errors_total{instance="b"}', values: 0+2x30}
      - {series: 'geminga_stalled_replicators{instance="a"}', values: 0x17 1x13}
      - {series: 'geminga_stalled_replicators{instance="b"}', values: 4x30}
      - {series: 'pulsar_replication_delay_in_seconds{cluster="east", remote_cluster="north", topic="t"}', values: 5x30}
      - {series: 'pulsar_replication_delay_in_seconds{cluster="east", remote_cluster="west", topic="t"}', values: 500+60x30}
      - {series: 'geminga_replication_subscriptions_delay_seconds{cluster="east", remote_cluster="north", topic="t"}', values: 700+60x30}
    alert_rule_test:
      - alertname: GemingaOffloadFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: The offload store keeps failing b}
      - alertname: GemingaReplicationStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: 4 replicators of b cannot send}
      - alertname: GemingaReplicationBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: east, remote_cluster: west}
            exp_annotations: {summary: west is more than 10 minutes behind east}
      - alertname: GemingaSubscriptionsBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: east, remote_cluster: north}
            exp_annotations: {summary: A failover to north would repeat what east has acknowledged}

  - name: certificates, which expire after 1, 10 and 100 days
    interval: 1m
    input_series:
      - {series: 'geminga_certificate_expiry_timestamp_seconds{instance="b", certificate="broker"}', values: 86400x5}
      - {series: 'geminga_certificate_expiry_timestamp_seconds{instance="b", certificate="node"}', values: 864000x5}
      - {series: 'geminga_certificate_expiry_timestamp_seconds{instance="b", certificate="ca"}', values: 8640000x5}
    alert_rule_test:
      - alertname: GemingaCertificateExpiring
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b, certificate: broker}
            exp_annotations: {summary: The broker certificate of b has under 21 days left}
          - exp_labels: {severity: warning, instance: b, certificate: node}
            exp_annotations: {summary: The node certificate of b has under 21 days left}
      - alertname: GemingaCertificateAboutToExpire
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: b, certificate: broker}
            exp_annotations: {summary: The broker certificate of b has under 3 days left}

  - name: memory, which a has enough of
    interval: 1m
    input_series:
      - {series: 'geminga_memory_limit_bytes{instance="a"}', values: 100x20}
      - {series: 'process_resident_memory_bytes{instance="a"}', values: 99x20}
      - {series: 'geminga_limit_refusals_total{instance="a", limit="name_size"}', values: 0+1x20}
      - {series: 'geminga_memory_limit_bytes{instance="b"}', values: 100x20}
      - {series: 'process_resident_memory_bytes{instance="b"}', values: 101x20}
      - {series: 'geminga_limit_refusals_total{instance="c", limit="connections"}', values: 0+1x20}
    alert_rule_test:
      - alertname: GemingaShortOfMemory
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: "b is over its memory limit, or turns clients away"}
          - exp_labels: {severity: warning, instance: c}
            exp_annotations: {summary: "c is over its memory limit, or turns clients away"}

  - name: budgets, of which full frees space after 10 minutes
    interval: 1m
    input_series:
      - {series: 'geminga_tenant_budget_bytes{instance="a", cluster="east", tenant="roomy"}', values: 100x20}
      - {series: 'geminga_tenant_stored_bytes{instance="a", cluster="east", tenant="roomy"}', values: 79x20}
      - {series: 'geminga_tenant_budget_bytes{instance="a", cluster="east", tenant="near"}', values: 100x20}
      - {series: 'geminga_tenant_stored_bytes{instance="a", cluster="east", tenant="near"}', values: 85x20}
      - {series: 'geminga_tenant_budget_bytes{instance="b", cluster="east", tenant="near"}', values: 100x20}
      - {series: 'geminga_tenant_stored_bytes{instance="b", cluster="east", tenant="near"}', values: 85x20}
      - {series: 'geminga_tenant_budget_bytes{instance="a", cluster="east", tenant="full"}', values: 100x20}
      - {series: 'geminga_tenant_stored_bytes{instance="a", cluster="east", tenant="full"}', values: 104x10 50x9}
    alert_rule_test:
      - alertname: GemingaTenantBudgetReached
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: east, tenant: full}
            exp_annotations: {summary: "The tenant full is at its storage budget, so its producers are refused"}
      - {alertname: GemingaTenantBudgetReached, eval_time: 15m, exp_alerts: []}
      - alertname: GemingaTenantBudgetNear
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: east, tenant: near}
            exp_annotations: {summary: The tenant near stores 85% of its budget}

  - name: backups, of which west's is older but has a longer interval
    interval: 1m
    input_series:
      - {series: 'geminga_backup_age_seconds{instance="a", cluster="east"}', values: 7200+60x20}
      - {series: 'geminga_backup_interval_seconds{instance="a", cluster="east"}', values: 3600x20}
      - {series: 'geminga_backup_age_seconds{instance="b", cluster="east"}', values: 7200+60x20}
      - {series: 'geminga_backup_interval_seconds{instance="b", cluster="east"}', values: 3600x20}
      - {series: 'geminga_backup_age_seconds{instance="c", cluster="west"}', values: 90000+60x20}
      - {series: 'geminga_backup_interval_seconds{instance="c", cluster="west"}', values: 86400x20}
    alert_rule_test:
      - {alertname: GemingaBackupTooOld, eval_time: 4m, exp_alerts: []}
      - alertname: GemingaBackupTooOld
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: east}
            exp_annotations: {summary: east has had no backup for 2h 10m 0s}

  - name: an issuer that a cannot reach, and that b fails to reach now and then
    interval: 1m
    input_series:
      - {series: 'geminga_oidc_key_fetches_total{instance="a", issuer="id", outcome="ok"}', values: 7x20}
      - {series: 'geminga_oidc_key_fetches_total{instance="a", issuer="id", outcome="failed"}', values: 0+3x20}
      - {series: 'geminga_oidc_key_fetches_total{instance="b", issuer="id", outcome="ok"}', values: 0+1x20}
      - {series: 'geminga_oidc_key_fetches_total{instance="b", issuer="id", outcome="failed"}', values: 0+1x20}
    alert_rule_test:
      - alertname: GemingaIssuerUnreachable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, issuer: id}
            exp_annotations: {summary: a cannot fetch the keys of id}

  - name: erasures, of which west's ends
    interval: 1m
    input_series:
      - {series: 'geminga_erasure_age_seconds{instance="a", cluster="east"}', values: 86100+60x20}
      - {series: 'geminga_erasure_age_seconds{instance="c", cluster="west"}', values: 86100+60x8 0x11}
    alert_rule_test:
      - alertname: GemingaErasureOverdue
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: east}
            exp_annotations: {summary: An erasure in east has not ended after 1d 0h 7m 0s}

  - name: audit logs, of which west's catches up
    interval: 1m
    input_series:
      - {series: 'geminga_audit_lag_seconds{instance="a", cluster="east"}', values: 0+60x20}
      - {series: 'geminga_audit_lag_seconds{instance="c", cluster="west"}', values: 0+60x8 0x11}
    alert_rule_test:
      - alertname: GemingaAuditLogLagging
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: east}
            exp_annotations: {summary: The audit log of east is 12m 0s behind}

  - name: open transactions, of which west's end with a checkpoint every 20 minutes
    interval: 1m
    input_series:
      - {series: 'geminga_oldest_transaction_age_seconds{job="east", instance="a"}', values: 0+60x45 0x5}
      - {series: 'geminga_oldest_transaction_age_seconds{job="east", instance="b"}', values: 0+60x45 0x5}
      - {series: 'geminga_oldest_transaction_age_seconds{job="west", instance="c"}', values: 0+60x20 0+60x20 0+60x8}
    alert_rule_test:
      - {alertname: GemingaTransactionTooOld, eval_time: 32m, exp_alerts: []}
      - alertname: GemingaTransactionTooOld
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: east}
            exp_annotations:
              summary: A transaction in east has been open for 40m 0s
              description: Nobody can read past its messages. `geminga transactions list` names it.
      - {alertname: GemingaTransactionTooOld, eval_time: 47m, exp_alerts: []}

  - name: transactions in doubt, of which west's are decided at once
    interval: 1m
    input_series:
      - {series: 'geminga_transactions_in_doubt{job="east", instance="a"}', values: 2x10}
      - {series: 'geminga_transactions_in_doubt{job="east", instance="b"}', values: 2x10}
      - {series: 'geminga_transactions_in_doubt{job="west", instance="c"}', values: 0x3 1 1 0x4}
    alert_rule_test:
      - alertname: GemingaTransactionsInDoubt
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: east}
            exp_annotations:
              summary: 2 transactions in east hold their topics back until an operator decides them
              description: "`geminga transactions list` names them. Commit or abort each."
