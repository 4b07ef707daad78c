# Eight nodes with eight GPUs each, in two blocks of two racks, and the Kueue Topology that describes them. One node is
# busy, so one rack has room for one whole-node pod and the others for two.
apiVersion: kueue.x-k8s.io/v1beta2
kind: Topology
metadata: {name: datacenter}
spec:
  levels:
    - nodeLabel: example.com/block
    - nodeLabel: example.com/rack
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-1
  labels: {example.com/block: block-1, example.com/rack: rack-1, kubernetes.io/hostname: gpu-1}
status:
  allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-2
  labels: {example.com/block: block-1, example.com/rack: rack-1, kubernetes.io/hostname: gpu-2}
status:
  allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-3
  labels: {example.com/block: block-1, example.com/rack: rack-2, kubernetes.io/hostname: gpu-3}
status:
  allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-4
  labels: {example.com/block: block-1, example.com/rack: rack-2, kubernetes.io/hostname: gpu-4}
status:
  allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-5
  labels: {example.com/block: block-2, example.com/rack: rack-1, kubernetes.io/hostname: gpu-5}
status:
  allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-6
  labels: {example.com/block: block-2, example.com/rack: rack-1, kubernetes.io/hostname: gpu-6}
status:
  allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-7
  labels: {example.com/block: block-2, example.com/rack: rack-2, kubernetes.io/hostname: gpu-7}
status:
  allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-8
  labels: {example.com/block: block-2, example.com/rack: rack-2, kubernetes.io/hostname: gpu-8}
status:
  allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Pod
metadata: {name: notebook, namespace: ml}
spec:
  nodeName: gpu-1
  containers:
    - name: main
      image: example.com/notebook:1.0
      resources:
        limits: {nvidia.com/gpu: "2"}
