# A pod is charged to the queue that its label names now, so changing the label would take a running pod out of its quota.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: moorage-queue-label}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - {name: bound, expression: "oldObject.spec.?nodeName.orValue('') != ''"}
  validations:
    - expression: >-
        object.metadata.?labels['kueue.x-k8s.io/queue-name'].orValue('') ==
        oldObject.metadata.?labels['kueue.x-k8s.io/queue-name'].orValue('')
      message: the label kueue.x-k8s.io/queue-name cannot change once the pod has a node; create the pod again instead
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: moorage-queue-label}
spec: {policyName: moorage-queue-label, validationActions: [Deny]}
