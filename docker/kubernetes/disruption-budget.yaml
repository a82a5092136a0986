apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headway
  labels: {app.kubernetes.io/name: headway}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: headway}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # a pod that is stuck loading shouldn't hold up its node's upgrade
