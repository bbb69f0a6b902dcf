# Prometheus alerting rules for Geminga. docs/monitoring.md says what to do about each.
groups:
  - name: geminga-nodes
    rules:
      - alert: GemingaNodeDown
        expr: up{job=~"geminga.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
      - alert: GemingaNodeNotReady
        expr: geminga_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready; its /ready says why"
      - alert: GemingaClockDoubtful
        expr: geminga_clock_doubtful == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} doubts its clock, and deletes nothing by time"
          description: Set the clock right. If it is right, run `geminga cluster confirm-clock`.
      - alert: GemingaDeletionBarred
        expr: geminga_deletion_barred == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} deletes nothing, since its metadata is restored or unconfirmed"
          description: "`geminga cluster status` says what ends this."
      - alert: GemingaShortOfMemory
        expr: |
          process_resident_memory_bytes > geminga_memory_limit_bytes
          or sum without (limit) (increase(geminga_limit_refusals_total{limit=~"memory|connections"}[10m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is over its memory limit, or turns clients away"

  - name: geminga-disks
    rules:
      - alert: GemingaDiskFilling
        # The trend counts only on a disk that is half full, since retention fills an empty one quickly and then stops.
        expr: |
          geminga_bookie_writable_bytes / geminga_bookie_capacity_bytes < 0.15
          or (
            geminga_bookie_writable_bytes / geminga_bookie_capacity_bytes < 0.5
            and predict_linear(geminga_bookie_writable_bytes[1h], 4 * 3600) < 0
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Appends may take only {{ $value | humanizePercentage }} more of the disk of {{ $labels.instance }}"
      - alert: GemingaBookieReadOnly
        expr: geminga_bookie_read_only == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} is full or has failed"
      - alert: GemingaMetadataDiskFilling
        expr: geminga_metadata_free_bytes / geminga_metadata_capacity_bytes < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The metadata disk of {{ $labels.instance }} has {{ $value | humanizePercentage }} free"
      - alert: GemingaDamageFound
        expr: increase(geminga_bookie_damage_found_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has found damaged data on its disk"

  - name: geminga-data
    rules:
      - alert: GemingaQuotaNear
        # Without the instance, so that it goes on when the topic changes brokers.
        expr: max by (cluster, namespace, topic) (geminga_backlog_quota_used_ratio) >= 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The backlog of {{ or $labels.topic $labels.namespace $labels.cluster }} is at
            {{ $value | humanizePercentage }} of its quota
      - alert: GemingaUnderReplicated
        expr: max by (cluster) (geminga_under_replicated_segments) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} segments of {{ $labels.cluster }} lack a copy"
      - alert: GemingaSegmentsEndangered
        expr: max by (cluster) (geminga_endangered_segments) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} segments of {{ $labels.cluster }} have no copy to count on"
      - alert: GemingaReclaimOverdue
        expr: max by (cluster) (geminga_overdue_reclaim_segments) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} deleted segments of {{ $labels.cluster }} are still on a disk"
      - alert: GemingaDeletionPaused
        expr: max by (cluster) (geminga_deletion_paused) == 1
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: "Deletion is still paused in {{ $labels.cluster }}"
      - alert: GemingaMessagesSkipped
        # Not those that an operator has skipped, nor a TTL, whose purpose it is.
        expr: |
          sum by (job, cause, cursor) (
            increase(geminga_gaps_total{cause!~"operator|trim|subscription_deleted|topic_deleted|ttl"}[15m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.cursor }} was moved past messages that it never got ({{ $labels.cause }})"
      - alert: GemingaMessagesLost
        expr: increase(geminga_segments_with_loss_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has written off entries that no bookie has"
      - alert: GemingaBrokenInvariant
        expr: increase(geminga_broken_invariants_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has closed a topic because of a fault in Geminga"

  - name: geminga-safeguards
    # Every broker reports the same, so each alert fires once for the cluster.
    rules:
      - alert: GemingaTenantBudgetNear
        expr: max by (cluster, tenant) (geminga_tenant_stored_bytes / geminga_tenant_budget_bytes) >= 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The tenant {{ $labels.tenant }} stores {{ $value | humanizePercentage }} of its budget"
      - alert: GemingaTenantBudgetReached
        expr: max by (cluster, tenant) (geminga_tenant_stored_bytes / geminga_tenant_budget_bytes) >= 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The tenant {{ $labels.tenant }} is at its storage budget, so its producers are refused"
      - alert: GemingaBackupTooOld
        expr: max by (cluster) (geminga_backup_age_seconds > 2 * geminga_backup_interval_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cluster }} has had no backup for {{ $value | humanizeDuration }}"
      - alert: GemingaIssuerUnreachable
        expr: |
          sum by (instance, issuer) (increase(geminga_oidc_key_fetches_total{outcome="failed"}[15m])) > 0
            unless sum by (instance, issuer) (increase(geminga_oidc_key_fetches_total{outcome="ok"}[15m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot fetch the keys of {{ $labels.issuer }}"
      - alert: GemingaErasureOverdue
        expr: max by (cluster) (geminga_erasure_age_seconds) > 86400
        labels: {severity: warning}
        annotations:
          summary: "An erasure in {{ $labels.cluster }} has not ended after {{ $value | humanizeDuration }}"
      - alert: GemingaAuditLogLagging
        expr: max by (cluster) (geminga_audit_lag_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The audit log of {{ $labels.cluster }} is {{ $value | humanizeDuration }} behind"

  - name: geminga-transactions
    # Every broker reports the same, so each alert fires once for the job.
    rules:
      - alert: GemingaTransactionTooOld
        # Flink keeps one open from checkpoint to checkpoint, so this must be well above the time between those.
        expr: max by (job) (geminga_oldest_transaction_age_seconds) > 1800
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A transaction in {{ $labels.job }} has been open for {{ $value | humanizeDuration }}"
          description: "Nobody can read past its messages. `geminga transactions list` names it."
      - alert: GemingaTransactionsInDoubt
        expr: max by (job) (geminga_transactions_in_doubt) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} transactions in {{ $labels.job }} hold their topics back until an operator decides them"
          description: "`geminga transactions list` names them. Commit or abort each."

  - name: geminga-beyond-the-cluster
    rules:
      - alert: GemingaOffloadFailing
        expr: increase(geminga_offload_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The offload store keeps failing {{ $labels.instance }}"
      - alert: GemingaReplicationStalled
        expr: geminga_stalled_replicators > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replicators of {{ $labels.instance }} cannot send"
      - alert: GemingaReplicationBehind
        expr: max by (cluster, remote_cluster) (pulsar_replication_delay_in_seconds) > 600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.remote_cluster }} is more than 10 minutes behind {{ $labels.cluster }}"
      - alert: GemingaSubscriptionsBehind
        expr: max by (cluster, remote_cluster) (geminga_replication_subscriptions_delay_seconds) > 600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A failover to {{ $labels.remote_cluster }} would repeat what {{ $labels.cluster }} has acknowledged"

  - name: geminga-certificates
    rules:
      - alert: GemingaCertificateExpiring
        expr: geminga_certificate_expiry_timestamp_seconds - time() < 21 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.instance }} has under 21 days left"
      - alert: GemingaCertificateAboutToExpire
        expr: geminga_certificate_expiry_timestamp_seconds - time() < 3 * 86400
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.instance }} has under 3 days left"
