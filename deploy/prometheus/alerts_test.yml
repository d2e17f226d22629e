# promtool test rules alerts_test.yml
# All is well for half an hour, but for a short outage of one endpoint. Then everything fails.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: webhook_backlog, values: 0x30 stale}
      - {series: webhook_oldest_due_seconds, values: 1x30 400x30}
      - {series: webhook_dlq_size, values: 0x30 2x30}
      - {series: webhook_disabled_subscriptions, values: 0x61}
      - {series: webhook_faulty_subscriptions, values: 0x30 1x30}
      - {series: webhook_open_circuits, values: 0x5 1x5 0x18 1x30}
      - {series: webhook_listener_up, values: 1x30 0x30}
      - {series: webhook_mtls_failure_total, values: 3x30 4+1x30}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 55m
        exp_samples:
          - {labels: '{alertname="OutboxNoRelay"}', value: 1}
          - {labels: '{alertname="OutboxFallingBehind"}', value: 1}
          - {labels: '{alertname="OutboxDeadLetters"}', value: 1}
          - {labels: '{alertname="OutboxSubscriptionStopped"}', value: 1}
          - {labels: '{alertname="OutboxCircuitOpen"}', value: 1}
          - {labels: '{alertname="OutboxListenerDown"}', value: 1}
          - {labels: '{alertname="OutboxMtlsFailures"}', value: 1}
