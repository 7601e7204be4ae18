# The status page, from any worker.
apiVersion: v1
kind: Service
metadata:
  name: bandit-worker
spec:
  selector: {app.kubernetes.io/name: bandit-worker}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
