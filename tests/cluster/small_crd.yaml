# Stands in for KServe's CRD unless MODELYARD_TEST_KSERVE_CRD names the full one.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceservices.serving.kserve.io
spec:
  group: serving.kserve.io
  scope: Namespaced
  names: {kind: InferenceService, plural: inferenceservices, singular: inferenceservice}
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
            spec:
              type: object
              properties:
                predictor:
                  type: object
                  properties:
                    minReplicas: {type: integer}
                    maxReplicas: {type: integer}
                    terminationGracePeriodSeconds: {type: integer}
                    serviceAccountName: {type: string}
                    runtimeClassName: {type: string}
                    automountServiceAccountToken: {type: boolean}
                    enableServiceLinks: {type: boolean}
                    deploymentStrategy: &anything {type: object, x-kubernetes-preserve-unknown-fields: true}
                    nodeSelector: *anything
                    tolerations: &anythings {type: array, items: *anything}
                    topologySpreadConstraints: *anythings
                    initContainers: *anythings
                    containers: *anythings
                    volumes: *anythings
