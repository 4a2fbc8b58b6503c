global:
  scrape_interval: 5s
  evaluation_interval: 30s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: dcgm-exporter
    static_configs:
      - targets: [127.0.0.1:9400]

  # Each process of a job takes the first free port from 9464 upward. Ports with no process show as down.
  - job_name: stepsight
    honor_labels: true # Keep the job's own `job` label.
    static_configs:
      - targets:
          - 127.0.0.1:9464
          - 127.0.0.1:9465
          - 127.0.0.1:9466
          - 127.0.0.1:9467
          - 127.0.0.1:9468
          - 127.0.0.1:9469
          - 127.0.0.1:9470
          - 127.0.0.1:9471
