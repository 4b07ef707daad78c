# Four nodes in two racks have 27 of their 32 GPUs free, yet a Job that needs two whole nodes in one rack cannot start:
#
#   moorage why job/ml/train --cluster-file examples/pending-gang.yaml
apiVersion: batch/v1
kind: Job
metadata: {name: train, namespace: ml}
spec:
  parallelism: 2
  completions: 2
  template:
    metadata:
      annotations: {kueue.x-k8s.io/podset-required-topology: rack}
    spec:
      restartPolicy: Never
      containers: [{name: main, image: example.com/train:1.0, resources: {limits: {nvidia.com/gpu: "8"}}}]
---
apiVersion: v1
kind: Node
metadata: {name: gpu-1, labels: {rack: rack-1}}
status: {allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-2, labels: {rack: rack-1}}
status: {allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-3, labels: {rack: rack-2}}
status: {allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-4, labels: {rack: rack-2}}
status: {allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}}
---
apiVersion: v1
kind: Pod
metadata:
  name: notebook-0
  uid: notebook-0
  namespace: ml
  ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: notebook, uid: notebook, controller: true}]
spec:
  nodeName: gpu-2
  containers: [{name: main, image: example.com/notebook:1.0, resources: {limits: {nvidia.com/gpu: "1"}}}]
status: {phase: Running}
---
apiVersion: v1
kind: Pod
metadata:
  name: chat-0
  uid: chat-0
  namespace: ml
  ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: chat, uid: chat, controller: true}]
spec:
  nodeName: gpu-4
  containers: [{name: main, image: example.com/chat:1.0, resources: {limits: {nvidia.com/gpu: "4"}}}]
status: {phase: Running}
