# Add to any variant, under `components:`, to let the agent evict the pods that block a change.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rbac.yaml
patches:
  - path: daemonset.yaml
