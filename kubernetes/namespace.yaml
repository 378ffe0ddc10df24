# For a cluster without the GPU Operator: apply this first. No kustomization lists it, because `kubectl delete -k`
# would then delete the operator along with the agent.
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-operator
  labels:
    # The agent mounts host paths.
    pod-security.kubernetes.io/enforce: privileged
