# The agent alone, for nodes that have the migd package. See in-pod/ and driver-container/ for those that do not.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base
