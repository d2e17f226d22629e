# A whole system to look at: docker compose -f deploy/compose.yaml up --build
# Jaeger is at localhost:16686 and Prometheus at localhost:9090. The passwords and keys are public.
name: outbox-relay

x-image: &image
  build: {context: .., dockerfile: deploy/Dockerfile}
  read_only: true
  tmpfs: [/tmp]

x-environment: &environment
  OUTBOX_DATABASE_URL: postgresql://postgres:sample@postgres:5432/postgres
  OUTBOX_ENCRYPTION_KEY: 5a3b5a3b5a3b5a3b5a3b5a3b5a3b5a3b5a3b5a3b5a3b5a3b5a3b5a3b5a3b5a3b
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318

x-service: &service
  <<: *image
  restart: on-failure
  depends_on:
    migrate: {condition: service_completed_successfully}

x-sample: &sample
  <<: *service
  volumes: ["./sample:/sample:ro"]
  environment:
    <<: *environment
    RECEIVER_URL: http://receiver:8000/webhooks
    WEBHOOK_SECRET: whsec_c2FtcGxlIHNlY3JldCwgbm90IGZvciB1c2U=

services:
  postgres:
    image: postgres:17
    environment: {POSTGRES_PASSWORD: sample}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 1s
      retries: 60

  migrate:
    <<: *image
    command: [outbox-relay, migrate]
    environment: *environment
    depends_on:
      postgres: {condition: service_healthy}

  relay:
    <<: *service
    command: [outbox-relay, run]
    deploy: {replicas: 2}
    stop_grace_period: 30s
    environment:
      <<: *environment
      OUTBOX_ALLOW_NETWORKS: 172.28.14.0/24
      OUTBOX_METRICS_ADDRESS: 0.0.0.0:9464

  producer:
    <<: *sample
    command: [python, /sample/producer.py]

  receiver:
    <<: *sample
    command: [python, /sample/receiver.py, 0.0.0.0]

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]

networks:
  default:
    ipam:
      config: [{subnet: 172.28.14.0/24}]
