# A pod of high priority that fits only if a running pod is evicted. To see which one:
#
#   moorage preempt --cluster-file examples/cluster.yaml -f examples/urgent.yaml
apiVersion: v1
kind: Pod
metadata:
  name: urgent
  namespace: ml
spec:
  priority: 1000
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: gpu-pair}
  containers:
    - name: main
      image: example.com/urgent:1.0
      resources:
        requests: {cpu: "16", memory: 128Gi}
        claims: [{name: gpu}]
