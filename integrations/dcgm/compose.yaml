# Run `docker compose up -d` in this folder, then open http://localhost:3000. Every port is on loopback only.
name: stepsight

services:
  dcgm-exporter:
    image: nvcr.io/nvidia/k8s/dcgm-exporter:4.6.0-4.8.3-distroless
    command: [-f, /etc/dcgm-exporter/stepsight-counters.csv]
    environment:
      DCGM_EXPORTER_INTERVAL: "1000" # In ms. The default of 30 s is too coarse to tie figures to a job's steps.
    cap_add: [SYS_ADMIN] # Without it the profiling fields are absent.
    uts: host # Label the figures with the machine's name, not the container's.
    ports: ["127.0.0.1:9400:9400"]
    volumes:
      - ./counters.csv:/etc/dcgm-exporter/stepsight-counters.csv:ro
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host # A job's endpoint is on the host's loopback, which no bridged container can reach.
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.1
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SERVER_HTTP_PORT: "3000"
      # Anyone on this machine may look, and nobody can log in, so there is no default password to change.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/stepsight.json
    volumes:
      - ../grafana/provisioning/datasources.yml:/etc/grafana/provisioning/datasources/stepsight.yml:ro
      - ../grafana/provisioning/dashboards.yml:/etc/grafana/provisioning/dashboards/stepsight.yml:ro
      - ../grafana/stepsight.json:/etc/grafana/dashboards/stepsight.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  prometheus:
