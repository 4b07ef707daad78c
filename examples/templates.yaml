# Kinds of node that could be added to cluster.yaml. Try:
#
#   moorage scale-up --cluster-file examples/cluster.yaml -t examples/templates.yaml -f examples/too-big.yaml
#
# Another node like gpu-a1, with its four GPUs, in either rack.
name: gpu-4
copy: gpu-a1
price: 14
requirements:
  - {key: example.com/rack, operator: In, values: [rack-a, rack-b]}
---
# A kind of machine that the cluster does not have yet.
name: gpu-8
price: 26
maxCount: 2
requirements:
  - {key: example.com/rack, operator: In, values: [rack-b, rack-c]}
  - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand, spot], minValues: 2}
manifests:
  - apiVersion: v1
    kind: Node
    metadata:
      name: gpu-8
      labels: {pool: gpu}
    status:
      allocatable: {cpu: "128", memory: 1Ti, pods: "110"}
  - apiVersion: resource.k8s.io/v1
    kind: ResourceSlice
    metadata:
      name: gpus
    spec:
      driver: gpu.example.com
      nodeName: gpu-8
      pool: {name: gpus, generation: 1, resourceSliceCount: 1}
      devices:
        - {name: gpu-0, attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 0}}, capacity: {memory: {value: 80Gi}}}
        - {name: gpu-1, attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 0}}, capacity: {memory: {value: 80Gi}}}
        - {name: gpu-2, attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 0}}, capacity: {memory: {value: 80Gi}}}
        - {name: gpu-3, attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 0}}, capacity: {memory: {value: 80Gi}}}
        - {name: gpu-4, attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 1}}, capacity: {memory: {value: 80Gi}}}
        - {name: gpu-5, attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 1}}, capacity: {memory: {value: 80Gi}}}
        - {name: gpu-6, attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 1}}, capacity: {memory: {value: 80Gi}}}
        - {name: gpu-7, attributes: {type: {string: gpu}, model: {string: H100}, numa: {int: 1}}, capacity: {memory: {value: 80Gi}}}
