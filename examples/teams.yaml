# For queues.yaml: research runs on three of four nodes, so it borrows one, and each team has a gang that waits.
apiVersion: v1
kind: Node
metadata: {name: gpu-1}
status:
  allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-2}
status:
  allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-3}
status:
  allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-4}
status:
  allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Pod
metadata:
  name: pretrain-0
  namespace: research
  labels: {moorage/gang: pretrain}
  annotations: {moorage/gang-size: "2"}
spec:
  schedulerName: moorage
  nodeName: gpu-1
  containers: [{name: main, image: trainer, resources: {limits: {cpu: "32", nvidia.com/gpu: "8"}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: pretrain-1
  namespace: research
  labels: {moorage/gang: pretrain}
  annotations: {moorage/gang-size: "2"}
spec:
  schedulerName: moorage
  nodeName: gpu-2
  containers: [{name: main, image: trainer, resources: {limits: {cpu: "32", nvidia.com/gpu: "8"}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: sweep, namespace: research}
spec:
  schedulerName: moorage
  nodeName: gpu-3
  activeDeadlineSeconds: 7200
  containers: [{name: main, image: trainer, resources: {limits: {cpu: "32", nvidia.com/gpu: "8"}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: ablation-0
  namespace: research
  labels: {moorage/gang: ablation}
  annotations: {moorage/gang-size: "2"}
spec:
  schedulerName: moorage
  containers: [{name: main, image: trainer, resources: {limits: {cpu: "32", nvidia.com/gpu: "8"}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: ablation-1
  namespace: research
  labels: {moorage/gang: ablation}
  annotations: {moorage/gang-size: "2"}
spec:
  schedulerName: moorage
  containers: [{name: main, image: trainer, resources: {limits: {cpu: "32", nvidia.com/gpu: "8"}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: tune-0
  namespace: speech
  labels: {moorage/gang: tune}
  annotations: {moorage/gang-size: "2"}
spec:
  schedulerName: moorage
  containers: [{name: main, image: trainer, resources: {limits: {cpu: "32", nvidia.com/gpu: "8"}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: tune-1
  namespace: speech
  labels: {moorage/gang: tune}
  annotations: {moorage/gang-size: "2"}
spec:
  schedulerName: moorage
  containers: [{name: main, image: trainer, resources: {limits: {cpu: "32", nvidia.com/gpu: "8"}}}]
