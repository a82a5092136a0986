# kubectl apply -k docker/kubernetes-batches: the base manifests, and the Batch API on PostgreSQL. See docs/kubernetes.md.
# It lies beside the base, because kustomize refuses an overlay that is inside it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes
patches:
  - path: deployment.yaml
  - path: autoscaler.yaml
    target: {kind: HorizontalPodAutoscaler, name: headway}
