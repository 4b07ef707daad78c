# docs/tasks/run-beside-kube-scheduler.md says how to make the three files that this needs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [webhook.yaml, configuration.yaml]
secretGenerator:
  - name: moorage-webhook-tls
    namespace: moorage
    type: kubernetes.io/tls
    files: [tls.crt, tls.key, ca.crt]
    # The webhook reads a new certificate without a restart.
    options: {disableNameSuffixHash: true}
replacements:
  - source: {kind: Secret, name: moorage-webhook-tls, fieldPath: "data.[ca.crt]"}
    targets:
      - select: {kind: MutatingWebhookConfiguration, name: moorage}
        fieldPaths: [webhooks.0.clientConfig.caBundle]
        options: {create: true}
