# Confines each agent to the node that its pod's token is bound to. Needs Kubernetes 1.30.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: mig-node-agent
  {{ include "migd.labels" . }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: ["*"], resources: [leases]}
  matchConditions:
    - name: from-the-agent
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:mig-node-agent$')
  variables:
    - name: kind
      expression: request.resource.resource
    - name: own
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - name: target
      expression: "variables.kind == 'pods' ? oldObject.spec.?nodeName.orValue('') : request.name"
  validations:
    - expression: variables.kind == 'leases' || variables.target in variables.own
      message: mig-node-agent may act only on the node that its token is bound to
      reason: Forbidden
    - expression: variables.kind != 'leases' || request.name.startsWith('mig-node-agent-')
      message: mig-node-agent may write only its own Leases
      reason: Forbidden
    - expression: >-
        variables.kind != 'pods'
        || oldObject.metadata.?labels.?app.orValue('').matches('^nvidia-(operator|cuda|device-plugin)-validator$')
        || oldObject.spec.?volumes.orValue([]).exists(v, v.?hostPath.?path.orValue('').matches('/device-plugins/?$'))
      message: mig-node-agent may delete only a validator or a device plugin
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: mig-node-agent
  {{ include "migd.labels" . }}
spec:
  policyName: mig-node-agent
  validationActions: [Deny]
---
# Keeps the agent's permissions while a node is paused or cordoned. `kubectl delete -k` removes them before the
# DaemonSet, and an agent without them could not undo either.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: mig-node-agent-removal
  {{ include "migd.labels" . }}
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: Node}
  matchConstraints:
    objectSelector:
      matchLabels: {app.kubernetes.io/part-of: migd}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [serviceaccounts]}
      - {apiGroups: [rbac.authorization.k8s.io], apiVersions: [v1], operations: [DELETE], resources: ["*"]}
  matchConditions:
    - name: needed-to-undo
      expression: oldObject.metadata.name in ['mig-node-agent', 'mig-node-agent-events']
  validations:
    - expression: >-
        !params.metadata.?annotations.orValue({}).exists(key, key in ['nvidia.com/migd.pause', 'nvidia.com/migd.cordon'])
      messageExpression: >-
        'Node ' + params.metadata.name + ' is in the middle of a MIG change, and its agent needs this to end it; '
        + 'delete it again once the agent has stopped, or run `mig-node-agent uninstall` first'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: mig-node-agent-removal
  {{ include "migd.labels" . }}
spec:
  policyName: mig-node-agent-removal
  validationActions: [Deny]
  paramRef:
    selector:
      matchExpressions: [{key: nvidia.com/migd.state, operator: Exists}]
    parameterNotFoundAction: Allow
---
# Where nothing holds kubelet back at a boot, a device plugin may find the GPUs before they have their layout. This
# keeps kubelet from offering them to the scheduler until the agent has recorded the new boot.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: mig-node-agent-boot
  {{ include "migd.labels" . }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: nvidia.com/migd.state, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  matchConditions:
    - name: in-a-new-boot
      expression: >-
        oldObject.metadata.?annotations[?'nvidia.com/migd.boot'].orValue(object.status.nodeInfo.bootID)
        != object.status.nodeInfo.bootID
  validations:
    - expression: >-
        object.status.?allocatable.orValue({}).all(name, !name.matches('^nvidia[.]com/(gpu|mig-)')
        || object.status.allocatable[name] in ['0', oldObject.status.?allocatable[?name].orValue('0')])
      messageExpression: >-
        'the GPUs may not be offered before mig-node-agent has found their layout in this boot; see its pod and '
        + 'the condition MigLayoutReady, or run '
        + '`kubectl annotate node ' + request.name + ' nvidia.com/migd.boot-`'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: mig-node-agent-boot
  {{ include "migd.labels" . }}
spec:
  policyName: mig-node-agent-boot
  validationActions: [Deny]
---
# The same for the devices that NVIDIA's DRA driver offers. kubelet removes its earlier ResourceSlices when it starts.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: mig-node-agent-boot-dra
  {{ include "migd.labels" . }}
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: Node}
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [resourceslices]}
  matchConditions:
    - name: gpus-of-this-node
      expression: object.spec.driver == 'gpu.nvidia.com' && object.spec.?nodeName.orValue('') == params.metadata.name
  validations:
    - expression: >-
        params.metadata.?annotations[?'nvidia.com/migd.boot'].orValue(params.status.nodeInfo.bootID)
        == params.status.nodeInfo.bootID
      messageExpression: >-
        'the GPUs may not be offered before mig-node-agent has found their layout in this boot; see its pod and '
        + 'the condition MigLayoutReady, or run '
        + '`kubectl annotate node ' + params.metadata.name + ' nvidia.com/migd.boot-`'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: mig-node-agent-boot-dra
  {{ include "migd.labels" . }}
spec:
  policyName: mig-node-agent-boot-dra
  validationActions: [Deny]
  paramRef:
    selector:
      matchExpressions: [{key: nvidia.com/migd.state, operator: Exists}]
    parameterNotFoundAction: Allow
