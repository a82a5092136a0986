# monitoring/adapter-values.yaml defines both metrics. The one that asks for more pods wins, and neither counts bulk work.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: headway
  labels: {app.kubernetes.io/name: headway}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: headway}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: headway_interactive_wait_seconds}
        target: {type: AverageValue, averageValue: "1"}
    # The wait is near 0 whenever there are enough pods, so alone it would then ask for the minimum.
    - type: Pods
      pods:
        metric: {name: headway_interactive_slots}
        target: {type: AverageValue, averageValue: "48"}
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 30
      policies:  # the wait stays high until the new pods have loaded, so give them time
        - {type: Percent, value: 50, periodSeconds: 180}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
