# For the Prometheus Operator, which ignores the pods' annotations.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: headway
  labels: {app.kubernetes.io/name: headway}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: headway}
  jobLabel: app.kubernetes.io/name  # the alerts look for job="headway"
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: 15s}
