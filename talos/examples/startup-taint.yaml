# Keeps pods off a new node until mig-node-agent has seen the layout verified.
# Not machine.nodeTaints: Talos would put that taint back.
machine:
  kubelet:
    extraConfig:
      registerWithTaints:
        - key: startup-taint.cluster-autoscaler.kubernetes.io/mig
          effect: NoSchedule
