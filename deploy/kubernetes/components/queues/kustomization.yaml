# Makes Moorage enforce the quota of Kueue's queues, and `moorage schedule` admit pods in their order.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [queue-label.yaml]
patches:
  - target: {kind: Deployment, name: moorage-sync}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enforce-queues}
