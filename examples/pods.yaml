# Two pods that fit: one takes two H100s on one NUMA node, the other half of an A100.
apiVersion: v1
kind: Pod
metadata:
  name: trainer
  namespace: ml
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: gpu-pair}
  containers:
    - name: main
      image: example.com/trainer:1.0
      resources:
        requests: {cpu: "16", memory: 64Gi}
        claims: [{name: gpu}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: half-gpu
  namespace: ml
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: mig.example.com
            selectors:
              - cel:
                  expression: device.attributes["gpu.example.com"].profile == "3g.20gb"
---
apiVersion: v1
kind: Pod
metadata:
  name: chatbot
  namespace: ml
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: half-gpu}
  containers:
    - name: main
      image: example.com/chatbot:1.0
      resources:
        requests: {cpu: "4", memory: 16Gi}
        claims: [{name: gpu}]
