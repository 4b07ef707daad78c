# The webhook, but it only reports, and no write fails while it is down.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../webhook]
patches:
  - target: {kind: Deployment, name: moorage-webhook}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --audit}
  - target: {kind: MutatingWebhookConfiguration, name: moorage}
    patch: |-
      - {op: replace, path: /webhooks/0/failurePolicy, value: Ignore}
      - {op: replace, path: /webhooks/0/sideEffects, value: None}
      - {op: replace, path: /webhooks/0/timeoutSeconds, value: 3}
