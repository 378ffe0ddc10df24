# migd in the agent's pod, where the GPU Operator installs the driver. Give the operator operator-values.yaml too.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../in-pod
configMapGenerator:
  - name: migd-settings
    namespace: gpu-operator
    behavior: replace
    files:
      - config.toml
