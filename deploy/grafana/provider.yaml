apiVersion: 1
providers:
  - name: bandit-worker
    type: file
    options:
      path: /etc/grafana/dashboards
