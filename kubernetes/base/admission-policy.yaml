# Confines each agent to the node that its pod's token is bound to. Needs Kubernetes 1.30.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: mig-node-agent
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  matchConditions:
    - name: from-the-agent
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:mig-node-agent$')
  variables:
    - name: own
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - name: target
      expression: "request.resource.resource == 'pods' ? oldObject.spec.?nodeName.orValue('') : request.name"
  validations:
    - expression: variables.target in variables.own
      message: mig-node-agent may act only on the node that its token is bound to
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: mig-node-agent
spec:
  policyName: mig-node-agent
  validationActions: [Deny]
