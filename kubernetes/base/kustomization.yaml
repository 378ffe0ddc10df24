apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
  - admission-policy.yaml
  - daemonset.yaml
configMapGenerator:
  - name: migd-layouts
    namespace: gpu-operator
    files:
      - config.yaml=layouts.yaml
    options:
      # The agent notices an edit by itself. A new name would restart it on every node.
      disableNameSuffixHash: true
labels:
  - pairs:
      app.kubernetes.io/part-of: migd
