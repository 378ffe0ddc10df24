apiVersion: v1
kind: ServiceAccount
metadata:
  name: mig-node-agent
  namespace: gpu-operator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mig-node-agent
rules:
  # RBAC cannot say "its own Node". admission-policy.yaml does.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # To name a blocking pod, and to wait for paused ones, in any namespace.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mig-node-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: mig-node-agent}
subjects:
  - {kind: ServiceAccount, name: mig-node-agent, namespace: gpu-operator}
---
# Deleting the operator's validator pods reruns the validation.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mig-node-agent
  namespace: gpu-operator
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mig-node-agent
  namespace: gpu-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mig-node-agent}
subjects:
  - {kind: ServiceAccount, name: mig-node-agent, namespace: gpu-operator}
---
# Events about a Node live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mig-node-agent-events
  namespace: default
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mig-node-agent-events
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mig-node-agent-events}
subjects:
  - {kind: ServiceAccount, name: mig-node-agent, namespace: gpu-operator}
