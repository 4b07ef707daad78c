# Kueue's kinds for queues, for a cluster that does not run Kueue: kubectl create -f deploy/queue-kinds.yaml
# `create` fails where Kueue is installed, whereas `apply` would replace its definitions.
# They have only v1beta2, because converting from v1beta1 takes Kueue's webhook, and only the fields that Moorage acts on.
# So kubectl refuses most mistakes. That matters, since a queue that Moorage cannot read stops the queues of all cohorts.
apiVersion: v1
kind: List
items:
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: resourceflavors.kueue.x-k8s.io}
    spec:
      group: kueue.x-k8s.io
      names: {kind: ResourceFlavor, plural: resourceflavors}
      scope: Cluster
      versions:
        - name: v1beta2
          served: true
          storage: true
          schema:
            openAPIV3Schema:
              type: object
              properties:
                spec:
                  type: object
                  properties:
                    nodeLabels: &labels {type: object, additionalProperties: {type: string}}
                    nodeTaints: &objects {type: array, items: {type: object, x-kubernetes-preserve-unknown-fields: true}}
                    tolerations: *objects
                    topologyName: &name {type: string, maxLength: 253, pattern: '^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$'}
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: cohorts.kueue.x-k8s.io}
    spec:
      group: kueue.x-k8s.io
      names: {kind: Cohort, plural: cohorts}
      scope: Cluster
      versions:
        - name: v1beta2
          served: true
          storage: true
          schema:
            openAPIV3Schema:
              type: object
              properties:
                spec:
                  type: object
                  properties:
                    parentName: *name
                    fairSharing: &fairSharing
                      type: object
                      properties:
                        weight: &quantity
                          x-kubernetes-int-or-string: true
                          minimum: 0
                          pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$'
                    resourceGroups: &resourceGroups
                      type: array
                      maxItems: 16
                      items:
                        type: object
                        required: [coveredResources, flavors]
                        x-kubernetes-validations:
                          - rule: self.flavors.all(flavor, size(flavor.resources) == size(self.coveredResources))
                            message: each flavor needs a quota for each of coveredResources
                        properties:
                          coveredResources: {type: array, maxItems: 64, x-kubernetes-list-type: set, items: {type: string}}
                          flavors:
                            type: array
                            maxItems: 64
                            x-kubernetes-list-type: map
                            x-kubernetes-list-map-keys: [name]
                            items:
                              type: object
                              required: [name, resources]
                              properties:
                                name: *name
                                resources:
                                  type: array
                                  maxItems: 64
                                  items:
                                    type: object
                                    required: [name, nominalQuota]
                                    properties:
                                      name: {type: string}
                                      nominalQuota: *quantity
                                      borrowingLimit: *quantity
                                      lendingLimit: *quantity
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: clusterqueues.kueue.x-k8s.io}
    spec:
      group: kueue.x-k8s.io
      names: {kind: ClusterQueue, plural: clusterqueues}
      scope: Cluster
      versions:
        - name: v1beta2
          served: true
          storage: true
          schema:
            openAPIV3Schema:
              type: object
              properties:
                spec:
                  type: object
                  properties:
                    cohortName: *name
                    fairSharing: *fairSharing
                    resourceGroups: *resourceGroups
                    namespaceSelector:
                      type: object
                      properties: {matchLabels: *labels, matchExpressions: *objects}
                    queueingStrategy: {type: string, enum: [BestEffortFIFO, StrictFIFO]}
                    stopPolicy: &stopPolicy {type: string, enum: [None, Hold, HoldAndDrain]}
                    flavorFungibility:
                      type: object
                      properties:
                        whenCanBorrow: &search {type: string, enum: [MayStopSearch, TryNextFlavor]}
                        whenCanPreempt: *search
                        preference: {type: string, enum: [BorrowingOverPreemption, PreemptionOverBorrowing]}
                    preemption:
                      type: object
                      properties:
                        withinClusterQueue: {type: string, enum: [Never, LowerPriority, LowerOrNewerEqualPriority]}
                        reclaimWithinCohort: {type: string, enum: [Never, LowerPriority, Any]}
                        borrowWithinCohort:
                          type: object
                          properties:
                            policy: {type: string, enum: [Never, LowerPriority]}
                            maxPriorityThreshold: &priority {type: integer, format: int32}
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: localqueues.kueue.x-k8s.io}
    spec:
      group: kueue.x-k8s.io
      names: {kind: LocalQueue, plural: localqueues}
      scope: Namespaced
      versions:
        - name: v1beta2
          served: true
          storage: true
          schema:
            openAPIV3Schema:
              type: object
              properties:
                spec:
                  type: object
                  required: [clusterQueue]
                  properties:
                    clusterQueue: *name
                    stopPolicy: *stopPolicy
                    fairSharing: *fairSharing
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: workloadpriorityclasses.kueue.x-k8s.io}
    spec:
      group: kueue.x-k8s.io
      names: {kind: WorkloadPriorityClass, plural: workloadpriorityclasses}
      scope: Cluster
      versions:
        - name: v1beta2
          served: true
          storage: true
          schema:
            openAPIV3Schema:
              type: object
              required: [value]
              properties:
                value: *priority
                description: {type: string}
