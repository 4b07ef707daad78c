# To remove the webhook at once: kubectl delete mutatingwebhookconfiguration moorage
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: moorage}
webhooks:
  - name: moorage-webhook.moorage.svc
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: moorage-webhook, namespace: moorage, path: /admit}
    failurePolicy: Fail
    sideEffects: NoneOnDryRun
    timeoutSeconds: 10
    # If a later webhook changes the node or the devices, those must be reserved too.
    reinvocationPolicy: IfNeeded
    # These pods must start while the webhook is down. Add every namespace that Moorage's own pods depend on, such as
    # those of the network plugin, of DNS, and of the storage driver for Redis.
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, moorage]}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods/binding, bindings]
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [resourceclaims/status]
    matchConditions:
      # Claims can be freed, and drivers can report on their devices, while the webhook is down.
      - name: binds-or-allocates
        expression: >-
          request.operation == "CREATE" ||
          (object.?status.?allocation.hasValue() && !oldObject.?status.?allocation.hasValue())
