# Where migd runs:
#   host              on the node, from the migd package
#   in-pod            in the agent's pod, with the node's driver
#   driver-container  in the agent's pod, with the GPU Operator's driver container
#   talos             on the node, from the Talos extension
variant: host

image:
  repository: migd
  # Empty for the chart's version.
  tag: ""
  pullSecrets: []

# The text of a layout file, as from --set-file. Generated layouts, such as all-1g.10gb, need no entry.
layouts: ""
# A ConfigMap with the key config.yaml, such as the MIG manager's, to use in place of `layouts`.
layoutsConfigMap: ""
# The text of migd's settings, for the variants that run it in the pod. Empty for the variant's own.
settings: ""

# The namespace of the GPU Operator's pods. Empty for the release's.
operatorNamespace: ""
# The pod labels of a device plugin outside the operator, as key=value,... Empty for NVIDIA's chart and manifest.
pluginSelector: ""
# kubelet's --root-dir.
kubeletDir: /var/lib/kubelet

# What to do about pods that block a change: none, wait or evict.
drain: none
withReboot: false

rollout:
  # How many nodes may change at once; 0 for no limit.
  maxChanging: 1
  # How many nodes may fail at one layout before a limited rollout halts; 0 for never.
  maxFailures: 3

# More of the agent's variables, such as MIGD_DRAIN_TIMEOUT: 2h.
env: {}
# Labels that a node must also have.
nodeSelector: {}
podAnnotations: {}
resources:
  requests: {cpu: 5m, memory: 32Mi}
  limits: {memory: 128Mi}
