# Lets `moorage schedule` evict pods.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: moorage-schedule}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --preempt}
  # It deletes victims, and patches a gang's members to remove their moorage/starting-gang annotation.
  - target: {kind: ClusterRole, name: moorage-schedule}
    patch: |-
      - {op: add, path: /rules/-, value: {apiGroups: [""], resources: [pods], verbs: [delete, patch]}}
