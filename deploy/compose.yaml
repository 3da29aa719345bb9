# One machine, with Jaeger and Prometheus. Ports open on loopback only. See docs/operations.md.
name: warmlane

services:
  warmlane:
    image: warmlane:0.1.0
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        CPU_TARGET: ${CPU_TARGET:-portable}
    command: [up, --config=/etc/warmlane/warmlane.toml, --listen=0.0.0.0:50051, --http=0.0.0.0:8080]
    environment:
      WARMLANE_API_KEY: ${WARMLANE_API_KEY:?set it to a key of your choice}
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4318/v1/traces
      OTEL_METRICS_EXPORTER: prometheus
      OTEL_EXPORTER_PROMETHEUS_HOST: 0.0.0.0
      OTEL_EXPORTER_PROMETHEUS_PORT: "9464"
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8080:8080"]
    volumes:
      # The folder, since a mount of one file would miss an editor's rename.
      - ./compose:/etc/warmlane:ro
      - models:/var/cache/warmlane
      - state:/var/lib/warmlane
    tmpfs: [/tmp]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 11m # The config's drain_timeout, and the warmer's last save.

  jaeger:
    image: jaegertracing/jaeger:2.15.0
    ports: ["127.0.0.1:16686:16686"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.2.1
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring:/etc/monitoring:ro
      - metrics:/prometheus
    restart: unless-stopped

volumes:
  metrics:
  models:
  state:
