global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: outbox-relay
    dns_sd_configs:
      - {names: [relay], type: A, port: 9464}
