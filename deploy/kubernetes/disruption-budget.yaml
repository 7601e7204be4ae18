apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: bandit-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # or an outage of Kafka would block the draining of nodes
  selector:
    matchLabels: {app.kubernetes.io/name: bandit-worker}
