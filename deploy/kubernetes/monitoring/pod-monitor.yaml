apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: bandit-worker
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: bandit-worker}
  podMetricsEndpoints:
    - {port: metrics, path: /metrics, interval: 15s}
