# A pod that does not fit: no node has eight GPUs.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: eight-gpus
  namespace: ml
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.example.com
            count: 8
---
apiVersion: v1
kind: Pod
metadata:
  name: pretrain
  namespace: ml
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: eight-gpus}
  containers:
    - name: main
      image: example.com/pretrain:1.0
      resources:
        requests: {cpu: "32", memory: 64Gi}
        claims: [{name: gpu}]
