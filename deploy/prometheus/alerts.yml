# The gauges describe the database, so every replica reports the same ones: take the max.
groups:
  - name: outbox-relay
    rules:
      - alert: OutboxNoRelay
        expr: absent(webhook_backlog)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No relay is up and reaching the database.
      - alert: OutboxFallingBehind
        expr: max(webhook_oldest_due_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A delivery has been due for over five minutes. See `outbox-relay status`.
      - alert: OutboxDeadLetters
        expr: max(webhook_dlq_size) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: There are dead letters. See `outbox-relay dlq list`.
      - alert: OutboxSubscriptionStopped
        expr: max(webhook_disabled_subscriptions + webhook_faulty_subscriptions) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A subscription is disabled, or its secrets will not open.
      - alert: OutboxCircuitOpen
        expr: max(webhook_open_circuits) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An endpoint has been down for fifteen minutes.
      - alert: OutboxListenerDown
        expr: min(webhook_listener_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A relay is polling. See `outbox-relay doctor`.
      - alert: OutboxMtlsFailures
        expr: sum(increase(webhook_mtls_failure_total[10m])) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Handshakes or pins are failing.
