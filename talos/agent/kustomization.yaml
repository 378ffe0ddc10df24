# mig-node-agent for Talos nodes that have the extension.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../kubernetes/base
patches:
  - path: daemonset.yaml
