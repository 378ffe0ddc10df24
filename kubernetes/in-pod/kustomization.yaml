# migd runs in the agent's pod, for nodes that have a driver but allow no package.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: daemonset.yaml
configMapGenerator:
  - name: migd-settings
    namespace: gpu-operator
    files:
      - config.toml
