# Keeps pods off a new node until mig-node-agent has seen the layout verified.
# For a machine config that has machine.kubelet, as those generated before Talos 1.14 do.
# Do not use machine.nodeTaints: Talos would put that taint back.
machine:
  kubelet:
    extraConfig:
      registerWithTaints:
        - key: startup-taint.cluster-autoscaler.kubernetes.io/mig
          effect: NoSchedule
