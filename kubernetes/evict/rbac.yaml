# Written by kubernetes/render from chart/templates/evict.yaml. Edit that.
# An Eviction does not name the pod's node, so no admission policy can confine this to the agent's own.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mig-node-agent-evict
  labels: {app.kubernetes.io/part-of: migd}
rules:
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mig-node-agent-evict
  labels: {app.kubernetes.io/part-of: migd}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: mig-node-agent-evict}
subjects:
  - {kind: ServiceAccount, name: mig-node-agent, namespace: gpu-operator}
