# One GPU with four slices of memory. Two small partitions are so placed that neither half of it is free:
#
#   moorage make-room ml/finetune --cluster-file examples/split-gpus.yaml
apiVersion: v1
kind: Node
metadata: {name: mig-1}
status: {allocatable: {cpu: "32", memory: 256Gi, pods: "110"}}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: 1g.example.com}
spec: {selectors: [{cel: {expression: 'device.attributes["gpu.example.com"].profile == "1g"'}}]}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: 2g.example.com}
spec: {selectors: [{cel: {expression: 'device.attributes["gpu.example.com"].profile == "2g"'}}]}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: mig-1-counters}
spec:
  driver: gpu.example.com
  nodeName: mig-1
  pool: {name: mig-1, generation: 1, resourceSliceCount: 2}
  sharedCounters:
    - name: gpu-0
      counters: {slice-0: {value: "1"}, slice-1: {value: "1"}, slice-2: {value: "1"}, slice-3: {value: "1"}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: mig-1-devices}
spec:
  driver: gpu.example.com
  nodeName: mig-1
  pool: {name: mig-1, generation: 1, resourceSliceCount: 2}
  devices:
    - name: gpu-0-1g-0
      attributes: {profile: {string: 1g}}
      consumesCounters: [{counterSet: gpu-0, counters: {slice-0: {value: "1"}}}]
    - name: gpu-0-1g-1
      attributes: {profile: {string: 1g}}
      consumesCounters: [{counterSet: gpu-0, counters: {slice-1: {value: "1"}}}]
    - name: gpu-0-1g-2
      attributes: {profile: {string: 1g}}
      consumesCounters: [{counterSet: gpu-0, counters: {slice-2: {value: "1"}}}]
    - name: gpu-0-1g-3
      attributes: {profile: {string: 1g}}
      consumesCounters: [{counterSet: gpu-0, counters: {slice-3: {value: "1"}}}]
    - name: gpu-0-2g-0
      attributes: {profile: {string: 2g}}
      consumesCounters: [{counterSet: gpu-0, counters: {slice-0: {value: "1"}, slice-1: {value: "1"}}}]
    - name: gpu-0-2g-2
      attributes: {profile: {string: 2g}}
      consumesCounters: [{counterSet: gpu-0, counters: {slice-2: {value: "1"}, slice-3: {value: "1"}}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: mig-1g, namespace: ml}
spec: {spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: 1g.example.com}}]}}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: mig-2g, namespace: ml}
spec: {spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: 2g.example.com}}]}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: embed-0
  namespace: ml
  uid: embed-0
  ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: embed, uid: embed, controller: true}]
spec:
  nodeName: mig-1
  containers: [{name: main, image: example.com/embed:1.0, resources: {claims: [{name: gpu}]}}]
  resourceClaims: [{name: gpu, resourceClaimTemplateName: mig-1g}]
status: {phase: Running, resourceClaimStatuses: [{name: gpu, resourceClaimName: embed-0-gpu}]}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: embed-0-gpu
  namespace: ml
  annotations: {resource.kubernetes.io/pod-claim-name: gpu}
  ownerReferences: [{apiVersion: v1, kind: Pod, name: embed-0, uid: embed-0, controller: true}]
spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: 1g.example.com}}]}}
status:
  allocation:
    devices: {results: [{request: gpu, driver: gpu.example.com, pool: mig-1, device: gpu-0-1g-0}]}
    nodeSelector: {nodeSelectorTerms: [{matchFields: [{key: metadata.name, operator: In, values: [mig-1]}]}]}
  reservedFor: [{resource: pods, name: embed-0, uid: embed-0}]
---
apiVersion: v1
kind: Pod
metadata:
  name: embed-1
  namespace: ml
  uid: embed-1
  ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: embed, uid: embed, controller: true}]
spec:
  nodeName: mig-1
  containers: [{name: main, image: example.com/embed:1.0, resources: {claims: [{name: gpu}]}}]
  resourceClaims: [{name: gpu, resourceClaimTemplateName: mig-1g}]
status: {phase: Running, resourceClaimStatuses: [{name: gpu, resourceClaimName: embed-1-gpu}]}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: embed-1-gpu
  namespace: ml
  annotations: {resource.kubernetes.io/pod-claim-name: gpu}
  ownerReferences: [{apiVersion: v1, kind: Pod, name: embed-1, uid: embed-1, controller: true}]
spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: 1g.example.com}}]}}
status:
  allocation:
    devices: {results: [{request: gpu, driver: gpu.example.com, pool: mig-1, device: gpu-0-1g-2}]}
    nodeSelector: {nodeSelectorTerms: [{matchFields: [{key: metadata.name, operator: In, values: [mig-1]}]}]}
  reservedFor: [{resource: pods, name: embed-1, uid: embed-1}]
---
apiVersion: v1
kind: Pod
metadata: {name: finetune, namespace: ml}
spec:
  containers: [{name: main, image: example.com/finetune:1.0, resources: {claims: [{name: gpu}]}}]
  resourceClaims: [{name: gpu, resourceClaimTemplateName: mig-2g}]
