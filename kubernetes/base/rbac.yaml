# Written by kubernetes/render from chart/templates/rbac.yaml. Edit that.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mig-node-agent
  namespace: gpu-operator
  labels: {app.kubernetes.io/part-of: migd}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mig-node-agent
  labels: {app.kubernetes.io/part-of: migd}
rules:
  # RBAC cannot say "its own Node". The admission policy does.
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
  # To restart the validators and a device plugin outside the operator. The admission policy allows no other pod.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  # To tell a pod's claim on a GPU from one on another device.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mig-node-agent
  labels: {app.kubernetes.io/part-of: migd}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: mig-node-agent}
subjects:
  - {kind: ServiceAccount, name: mig-node-agent, namespace: gpu-operator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mig-node-agent
  namespace: gpu-operator
  labels: {app.kubernetes.io/part-of: migd}
rules:
  # To see a new layout before kubelet has updated the volume.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
  # The rollout's slots and failures. The admission policy allows no other Lease.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, create, patch, delete]
  # OpenShift admits a pod with host paths only under this constraint.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
# Events about a Node live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mig-node-agent-events
  namespace: default
  labels: {app.kubernetes.io/part-of: migd}
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mig-node-agent
  namespace: gpu-operator
  labels: {app.kubernetes.io/part-of: migd}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mig-node-agent}
subjects:
  - {kind: ServiceAccount, name: mig-node-agent, namespace: gpu-operator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mig-node-agent-events
  namespace: default
  labels: {app.kubernetes.io/part-of: migd}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mig-node-agent-events}
subjects:
  - {kind: ServiceAccount, name: mig-node-agent, namespace: gpu-operator}
