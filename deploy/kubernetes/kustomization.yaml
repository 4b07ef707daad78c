# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: moorage
resources: [namespace.yaml, redis.yaml, workers.yaml, sync.yaml, schedule.yaml]
components:
  # docs/tasks/deploy.md describes these. Use at most one of the first two.
  # - components/webhook-audit
  # - components/webhook
  # - components/preemption
  # - components/queues
images:
  # Build the Dockerfile at the top of the checkout, push it, and name the result here.
  - name: moorage
    newName: registry.example.com/moorage
    newTag: 0.1.0
