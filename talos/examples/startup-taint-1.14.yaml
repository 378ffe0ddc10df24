# Keeps pods off a new node until mig-node-agent has seen the layout verified.
# For a machine config that has a KubeletConfig document, as those generated for Talos 1.14 and later do.
# Do not use Talos's own node taints: Talos would put that taint back.
apiVersion: v1alpha1
kind: KubeletConfig
config:
  registerWithTaints:
    - key: startup-taint.cluster-autoscaler.kubernetes.io/mig
      effect: NoSchedule
