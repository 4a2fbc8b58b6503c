apiVersion: 1
providers:
  - name: stepsight
    type: file
    options:
      path: /etc/grafana/dashboards
