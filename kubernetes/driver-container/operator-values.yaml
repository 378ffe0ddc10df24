# Helm values for the GPU Operator. The start-up taint stays until the layout is real, which takes a driver, so the
# pods that bring the driver must tolerate it. Helm replaces these lists: add any toleration that you already set.
migManager:
  enabled: false
daemonsets:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: startup-taint.cluster-autoscaler.kubernetes.io/mig, operator: Exists}
    # A change that a boot has cut short needs the driver too.
    - {key: nvidia.com/migd.draining, operator: Exists}
# The operator sends a driver only to nodes that Node Feature Discovery has labelled.
node-feature-discovery:
  worker:
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      - {key: startup-taint.cluster-autoscaler.kubernetes.io/mig, operator: Exists}
