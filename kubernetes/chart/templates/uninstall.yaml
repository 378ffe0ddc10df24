{{- define "migd.hook" -}}
annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
{{- define "migd.hookPod" -}}
      restartPolicy: Never
      {{- include "migd.pullSecrets" .root }}
      # Every node may be closed.
      tolerations:
        - {key: node.kubernetes.io/unschedulable, operator: Exists}
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: nvidia.com/migd.draining, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: startup-taint.cluster-autoscaler.kubernetes.io/mig, operator: Exists}
      containers:
        - name: uninstall
          image: {{ include "migd.image" .root }}
          command: {{ prepend .arguments "/usr/bin/mig-node-agent" | toJson }}
          resources:
            requests: {cpu: 5m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- end }}
# Runs first, so that an image that cannot start ends the uninstall early. Helm's error shows only this name.
apiVersion: batch/v1
kind: Job
metadata:
  name: migd-image-must-start-or-pass-no-hooks
  namespace: {{ .Release.Namespace }}
  {{ include "migd.hook" . }}
    helm.sh/hook-weight: "-1"
spec:
  activeDeadlineSeconds: 60
  template:
    spec:
      automountServiceAccountToken: false
      {{ include "migd.hookPod" (dict "root" . "arguments" (list "--version")) }}
---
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
      {{ include "migd.hookPod" (dict "root" . "arguments" (list "uninstall" "--namespace" .Release.Namespace)) }}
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
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [mig-node-agent], verbs: [delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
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
