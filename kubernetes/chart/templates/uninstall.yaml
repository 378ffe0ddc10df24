{{- define "migd.hook" -}}
annotations: {helm.sh/hook: pre-delete, helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded"}
{{- end }}
# Before Helm removes the agents' permissions, this lets them finish, and clears the Nodes of any that cannot.
apiVersion: batch/v1
kind: Job
metadata:
  name: migd-uninstall
  namespace: {{ .Release.Namespace }}
  {{ include "migd.hook" . }}
spec:
  backoffLimit: 2
  template:
    spec:
      serviceAccountName: migd-uninstall
      restartPolicy: Never
      {{- include "migd.pullSecrets" . }}
      # Every node may be cordoned.
      tolerations:
        - {key: node.kubernetes.io/unschedulable, operator: Exists}
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: startup-taint.cluster-autoscaler.kubernetes.io/mig, operator: Exists}
      containers:
        - name: uninstall
          image: {{ include "migd.image" . }}
          command: [/usr/bin/mig-node-agent, uninstall, --namespace, {{ quote .Release.Namespace }}]
          resources:
            requests: {cpu: 5m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: migd-uninstall
  namespace: {{ .Release.Namespace }}
  {{ include "migd.hook" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: migd-uninstall
  {{ include "migd.hook" . }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: migd-uninstall
  {{ include "migd.hook" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: migd-uninstall}
subjects:
  - {kind: ServiceAccount, name: migd-uninstall, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: migd-uninstall
  namespace: {{ .Release.Namespace }}
  {{ include "migd.hook" . }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [mig-node-agent], verbs: [get, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [deletecollection]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: migd-uninstall
  namespace: {{ .Release.Namespace }}
  {{ include "migd.hook" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: migd-uninstall}
subjects:
  - {kind: ServiceAccount, name: migd-uninstall, namespace: {{ .Release.Namespace }}}
