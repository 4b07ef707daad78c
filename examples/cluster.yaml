# A small GPU cluster in two racks, as `kubectl get -o yaml` would give it, less what does not matter here.
#
#   rack-a  gpu-a1  4 H100s; two are taken, one on each NUMA node
#           gpu-a2  4 H100s, all free; a cache takes most of the memory
#   rack-b  gpu-b1  4 H100s; tainted for maintenance
#           mig-b2  2 A100s, offered as partitions that share each GPU's memory
#           cpu-b3  no GPUs
#
# Ten H100s are free, yet the pod ml/finetune is pending. `moorage why` says why.
apiVersion: v1
kind: Namespace
metadata:
  name: ml
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.example.com
spec:
  selectors:
    - cel:
        expression: device.driver == "gpu.example.com" && device.attributes["gpu.example.com"].type == "gpu"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.example.com
spec:
  selectors:
    - cel:
        expression: device.driver == "gpu.example.com" && device.attributes["gpu.example.com"].type == "mig"
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-a1
  labels:
    kubernetes.io/hostname: gpu-a1
    example.com/rack: rack-a
    pool: gpu
status:
  capacity: {cpu: "64", memory: 512Gi, pods: "110"}
  allocatable: {cpu: "64", memory: 512Gi, pods: "110"}
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-a2
  labels:
    kubernetes.io/hostname: gpu-a2
    example.com/rack: rack-a
    pool: gpu
status:
  capacity: {cpu: "64", memory: 512Gi, pods: "110"}
  allocatable: {cpu: "64", memory: 512Gi, pods: "110"}
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-b1
  labels:
    kubernetes.io/hostname: gpu-b1
    example.com/rack: rack-b
    pool: gpu
spec:
  taints:
    - {key: example.com/maintenance, value: firmware, effect: NoSchedule}
status:
  capacity: {cpu: "64", memory: 512Gi, pods: "110"}
  allocatable: {cpu: "64", memory: 512Gi, pods: "110"}
---
apiVersion: v1
kind: Node
metadata:
  name: mig-b2
  labels:
    kubernetes.io/hostname: mig-b2
    example.com/rack: rack-b
    pool: inference
status:
  capacity: {cpu: "32", memory: 256Gi, pods: "110"}
  allocatable: {cpu: "32", memory: 256Gi, pods: "110"}
---
apiVersion: v1
kind: Node
metadata:
  name: cpu-b3
  labels:
    kubernetes.io/hostname: cpu-b3
    example.com/rack: rack-b
    pool: general
status:
  capacity: {cpu: "32", memory: 128Gi, pods: "110"}
  allocatable: {cpu: "32", memory: 128Gi, pods: "110"}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata:
  name: gpu-a1-gpus
spec:
  driver: gpu.example.com
  nodeName: gpu-a1
  pool: {name: gpu-a1, generation: 1, resourceSliceCount: 1}
  devices:
    - name: gpu-0
      attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 0}}
      capacity: {memory: {value: 80Gi}}
    - name: gpu-1
      attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 0}}
      capacity: {memory: {value: 80Gi}}
    - name: gpu-2
      attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 1}}
      capacity: {memory: {value: 80Gi}}
    - name: gpu-3
      attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 1}}
      capacity: {memory: {value: 80Gi}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata:
  name: gpu-a2-gpus
spec:
  driver: gpu.example.com
  nodeName: gpu-a2
  pool: {name: gpu-a2, generation: 1, resourceSliceCount: 1}
  devices:
    - name: gpu-0
      attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 0}}
      capacity: {memory: {value: 80Gi}}
    - name: gpu-1
      attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 0}}
      capacity: {memory: {value: 80Gi}}
    - name: gpu-2
      attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 1}}
      capacity: {memory: {value: 80Gi}}
    - name: gpu-3
      attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 1}}
      capacity: {memory: {value: 80Gi}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata:
  name: gpu-b1-gpus
spec:
  driver: gpu.example.com
  nodeName: gpu-b1
  pool: {name: gpu-b1, generation: 1, resourceSliceCount: 1}
  devices:
    - name: gpu-0
      attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 0}}
      capacity: {memory: {value: 80Gi}}
    - name: gpu-1
      attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 0}}
      capacity: {memory: {value: 80Gi}}
    - name: gpu-2
      attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 1}}
      capacity: {memory: {value: 80Gi}}
    - name: gpu-3
      attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 1}}
      capacity: {memory: {value: 80Gi}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata:
  name: mig-b2-counters
spec:
  driver: gpu.example.com
  nodeName: mig-b2
  pool: {name: mig-b2, generation: 1, resourceSliceCount: 2}
  sharedCounters:
    - name: gpu-0
      counters: {memory: {value: 40Gi}}
    - name: gpu-1
      counters: {memory: {value: 40Gi}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata:
  name: mig-b2-partitions
spec:
  driver: gpu.example.com
  nodeName: mig-b2
  pool: {name: mig-b2, generation: 1, resourceSliceCount: 2}
  devices:
    - name: gpu-0-7g
      attributes: {type: {string: mig}, model: {string: A100}, profile: {string: 7g.40gb}}
      capacity: {memory: {value: 40Gi}}
      consumesCounters: [{counterSet: gpu-0, counters: {memory: {value: 40Gi}}}]
    - name: gpu-0-3g-0
      attributes: {type: {string: mig}, model: {string: A100}, profile: {string: 3g.20gb}}
      capacity: {memory: {value: 20Gi}}
      consumesCounters: [{counterSet: gpu-0, counters: {memory: {value: 20Gi}}}]
    - name: gpu-0-3g-1
      attributes: {type: {string: mig}, model: {string: A100}, profile: {string: 3g.20gb}}
      capacity: {memory: {value: 20Gi}}
      consumesCounters: [{counterSet: gpu-0, counters: {memory: {value: 20Gi}}}]
    - name: gpu-1-7g
      attributes: {type: {string: mig}, model: {string: A100}, profile: {string: 7g.40gb}}
      capacity: {memory: {value: 40Gi}}
      consumesCounters: [{counterSet: gpu-1, counters: {memory: {value: 40Gi}}}]
    - name: gpu-1-3g-0
      attributes: {type: {string: mig}, model: {string: A100}, profile: {string: 3g.20gb}}
      capacity: {memory: {value: 20Gi}}
      consumesCounters: [{counterSet: gpu-1, counters: {memory: {value: 20Gi}}}]
    - name: gpu-1-3g-1
      attributes: {type: {string: mig}, model: {string: A100}, profile: {string: 3g.20gb}}
      capacity: {memory: {value: 20Gi}}
      consumesCounters: [{counterSet: gpu-1, counters: {memory: {value: 20Gi}}}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: notebook-0-gpu
  namespace: ml
spec:
  devices:
    requests:
      - {name: gpu, exactly: {deviceClassName: gpu.example.com}}
status:
  allocation:
    devices:
      results:
        - {request: gpu, driver: gpu.example.com, pool: gpu-a1, device: gpu-0}
    nodeSelector:
      nodeSelectorTerms:
        - matchFields: [{key: metadata.name, operator: In, values: [gpu-a1]}]
  reservedFor:
    - {resource: pods, name: notebook-0, uid: 6f1c2a9e-0000-4000-8000-000000000001}
---
apiVersion: v1
kind: Pod
metadata:
  name: notebook-0
  namespace: ml
  uid: 6f1c2a9e-0000-4000-8000-000000000001
spec:
  nodeName: gpu-a1
  resourceClaims:
    - {name: gpu, resourceClaimName: notebook-0-gpu}
  containers:
    - name: main
      image: example.com/notebook:1.0
      resources:
        requests: {cpu: "8", memory: 32Gi}
        claims: [{name: gpu}]
status:
  phase: Running
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: notebook-1-gpu
  namespace: ml
spec:
  devices:
    requests:
      - {name: gpu, exactly: {deviceClassName: gpu.example.com}}
status:
  allocation:
    devices:
      results:
        - {request: gpu, driver: gpu.example.com, pool: gpu-a1, device: gpu-2}
    nodeSelector:
      nodeSelectorTerms:
        - matchFields: [{key: metadata.name, operator: In, values: [gpu-a1]}]
  reservedFor:
    - {resource: pods, name: notebook-1, uid: 6f1c2a9e-0000-4000-8000-000000000002}
---
apiVersion: v1
kind: Pod
metadata:
  name: notebook-1
  namespace: ml
  uid: 6f1c2a9e-0000-4000-8000-000000000002
spec:
  nodeName: gpu-a1
  resourceClaims:
    - {name: gpu, resourceClaimName: notebook-1-gpu}
  containers:
    - name: main
      image: example.com/notebook:1.0
      resources:
        requests: {cpu: "8", memory: 32Gi}
        claims: [{name: gpu}]
status:
  phase: Running
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: embedder-gpu
  namespace: ml
spec:
  devices:
    requests:
      - {name: gpu, exactly: {deviceClassName: mig.example.com}}
status:
  allocation:
    devices:
      results:
        - {request: gpu, driver: gpu.example.com, pool: mig-b2, device: gpu-0-3g-0}
    nodeSelector:
      nodeSelectorTerms:
        - matchFields: [{key: metadata.name, operator: In, values: [mig-b2]}]
  reservedFor:
    - {resource: pods, name: embedder, uid: 6f1c2a9e-0000-4000-8000-000000000003}
---
apiVersion: v1
kind: Pod
metadata:
  name: embedder
  namespace: ml
  uid: 6f1c2a9e-0000-4000-8000-000000000003
spec:
  nodeName: mig-b2
  resourceClaims:
    - {name: gpu, resourceClaimName: embedder-gpu}
  containers:
    - name: main
      image: example.com/embedder:1.0
      resources:
        requests: {cpu: "8", memory: 32Gi}
        claims: [{name: gpu}]
status:
  phase: Running
---
apiVersion: v1
kind: Pod
metadata:
  name: cache
  namespace: ml
spec:
  nodeName: gpu-a2
  containers:
    - name: main
      image: example.com/cache:1.0
      resources:
        requests: {cpu: "16", memory: 416Gi}
status:
  phase: Running
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
  namespace: ml
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.example.com
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-pair
  namespace: ml
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.example.com
            count: 2
      constraints:
        - matchAttribute: gpu.example.com/numa
---
apiVersion: v1
kind: Pod
metadata:
  name: finetune
  namespace: ml
spec:
  nodeSelector: {pool: gpu}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: gpu-pair}
  containers:
    - name: main
      image: example.com/finetune:1.0
      resources:
        requests: {cpu: "16", memory: 128Gi}
        claims: [{name: gpu}]
status:
  phase: Pending
