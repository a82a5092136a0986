# kubectl apply -k docker/kubernetes. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - autoscaler.yaml
# Its name gets a hash of the file, so a changed setting replaces the pods.
configMapGenerator:
  - name: headway
    files: [headway.yaml]
