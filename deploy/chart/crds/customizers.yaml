# Written by `python -m tunewright.operator.chart deploy/chart`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: customizers.apps.tunewright}
spec:
  group: apps.tunewright
  names: {kind: Customizer, singular: customizer, plural: customizers}
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Status, type: string, jsonPath: .status.state}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        type: object
        x-kubernetes-preserve-unknown-fields: true
        properties:
          spec:
            description: A Tunewright service. The fields at this level are the server's; those of jobs are in trainingConfig.
            type: object
            x-kubernetes-preserve-unknown-fields: true
            properties:
              env:
                description: Environment variables. They override those that the operator sets.
                type: array
                items:
                  type: object
                  required: [name]
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    name: {type: string}
                    value: {type: string}
                    valueFrom: {type: object, x-kubernetes-preserve-unknown-fields: true, description: 'As in a container:
                        a key of a Secret or ConfigMap, or a field of the pod.'}
              resources: {type: object, x-kubernetes-preserve-unknown-fields: true, description: The container's requests
                  and limits.}
              nodeSelector:
                type: object
                additionalProperties: {type: string}
              tolerations:
                type: array
                items: {type: object, x-kubernetes-preserve-unknown-fields: true}
              affinity: {type: object, x-kubernetes-preserve-unknown-fields: true}
              podAffinity: {type: object, x-kubernetes-preserve-unknown-fields: true, description: Used where `affinity` has
                  no podAffinity.}
              image:
                type: object
                required: [repository, tag]
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  repository: {description: One of NVIDIA's is replaced by the operator's image. Any other must hold Tunewright.,
                    type: string}
                  tag: {type: string}
                  pullPolicy: {type: string}
                  pullSecrets:
                    type: array
                    items: {type: string}
              command:
                description: Unsupported. If it is given, `args` is ignored too.
                type: array
                items: {type: string}
              args:
                description: More flags for `tunewright serve`.
                type: array
                items: {type: string}
              labels:
                type: object
                additionalProperties: {type: string}
              annotations:
                type: object
                additionalProperties: {type: string}
              userID: {type: integer}
              groupID: {type: integer}
              runtimeClass: {type: string}
              replicas: {type: integer, minimum: 1, description: 'More than one needs PostgreSQL, and a ReadWriteMany PVC
                  NAME-home.'}
              scale:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  enabled: {type: boolean}
                  annotations:
                    type: object
                    additionalProperties: {type: string}
                  hpa:
                    type: object
                    required: [maxReplicas]
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      minReplicas: {type: integer, minimum: 1}
                      maxReplicas: {type: integer}
                      metrics:
                        type: array
                        items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                      behavior: {type: object, x-kubernetes-preserve-unknown-fields: true}
                description: Autoscaling, instead of `replicas` and with the same needs.
              expose:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  service:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      name: {type: string, description: 'A second name, beside the resource''s.'}
                      type: {type: string}
                      port: {type: integer, minimum: 1, maximum: 65535}
                      labels:
                        type: object
                        additionalProperties: {type: string}
                      annotations:
                        type: object
                        additionalProperties: {type: string}
                      grpcPort: {type: integer, minimum: 1, maximum: 65535, description: Unsupported.}
                      metricsPort: {type: integer, minimum: 1, maximum: 65535, description: 'Unsupported: /metrics is on the
                          API''s port.'}
                  ingress:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      enabled: {type: boolean}
                      annotations:
                        type: object
                        additionalProperties: {type: string}
                      spec:
                        type: object
                        required: [ingressClassName]
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          ingressClassName: {type: string}
                          host: {type: string}
                          paths:
                            type: array
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                path: {type: string}
                                pathType: {type: string}
                    description: An Ingress with a host and paths of your choice. Not together with router.ingress.
                  router:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      hostDomainName: {type: string, description: The host is NAME.NAMESPACE. followed by this.}
                      annotations:
                        type: object
                        additionalProperties: {type: string}
                      ingress:
                        type: object
                        required: [ingressClass]
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          ingressClass: {type: string, minLength: 1}
                          tlsSecretName: {type: string}
                        description: Makes an Ingress.
                      gateway:
                        type: object
                        required: [name, namespace]
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          name: {type: string, minLength: 1}
                          namespace: {type: string, minLength: 1}
                          httpRoutesEnabled: {type: boolean}
                          grpcRoutesEnabled: {description: Unsupported., type: boolean}
                          backendRef: {type: object, x-kubernetes-preserve-unknown-fields: true, description: 'Where the route
                              leads, if not to the server''s Service.'}
                        description: Makes an HTTPRoute on this Gateway.
                      eppConfig: {type: object, x-kubernetes-preserve-unknown-fields: true, description: Unsupported.}
              metrics:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  enabled: {type: boolean}
                  serviceMonitor:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      additionalLabels:
                        type: object
                        additionalProperties: {type: string}
                      annotations:
                        type: object
                        additionalProperties: {type: string}
                      interval: {type: string}
                      scrapeTimeout: {type: string}
                description: A ServiceMonitor for Prometheus.
              databaseConfig:
                type: object
                required: [host, databaseName, credentials]
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  host: {type: string, minLength: 1}
                  port: {type: integer, minimum: 1, maximum: 65535}
                  databaseName: {type: string, minLength: 1}
                  credentials:
                    type: object
                    required: [user, secretName]
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      user: {type: string, minLength: 1}
                      secretName: {type: string, minLength: 1}
                      passwordKey: {type: string}
                description: PostgreSQL. Without it, SQLite on the server's PVC.
              datastore:
                type: object
                required: [endpoint]
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  endpoint: {description: 'Its URL, as pods reach it.', type: string, pattern: ^http}
                description: A NeMo Data Store. Without it, the server's own.
              entitystore:
                type: object
                required: [endpoint]
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  endpoint: {description: 'Its URL, as pods reach it.', type: string, pattern: ^http}
                description: A NeMo Entity Store. Without it, the server's own.
              mlflow:
                type: object
                required: [endpoint]
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  endpoint: {description: 'Its URL, as pods reach it.', type: string, pattern: ^http}
              wandb:
                type: object
                required: [secretName]
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  secretName: {description: 'If this Secret has the key, every job is sent to W&B.', type: string, minLength: 1}
                  apiKeyKey: {type: string, minLength: 1}
                  encryptionKey: {description: Unsupported., type: string}
                  entity: {description: The text "null" means none., type: string}
                  projectName: {type: string}
              otel:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  enabled: {type: boolean}
                  exporterOtlpEndpoint: {type: string}
                  exporterConfig:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      tracesExporter:
                        type: string
                        enum: [otlp, console, none]
                      metricsExporter:
                        type: string
                        enum: [otlp, console, none]
                      logsExporter:
                        type: string
                        enum: [otlp, console, none]
                  excludedUrls:
                    description: Patterns of paths that get no span.
                    type: array
                    items: {type: string}
                  disableLogging: {description: Do not export the server's log., type: boolean}
                  logLevel:
                    description: The server's LOG_LEVEL. DEBUG adds a line for each request.
                    type: string
                    enum: [INFO, DEBUG]
              modelConfig:
                type: object
                required: [name]
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  name: {type: string, minLength: 1}
                description: The ConfigMap of base models. Without it, the built-in catalogue.
              modelDownloadJobs:
                description: The server downloads models itself, so only hfSecret takes effect.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  hfSecret:
                    type: object
                    required: [name]
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      name: {type: string, minLength: 1}
                      key: {type: string}
                    description: A Hugging Face token, for gated models.
                  ngcAPISecret:
                    type: object
                    required: [name]
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      name: {type: string, minLength: 1}
                      key: {type: string}
                  image: {type: string, minLength: 1}
                  imagePullPolicy:
                    type: string
                    enum: [Always, IfNotPresent, Never]
                  securityContext: {type: object, x-kubernetes-preserve-unknown-fields: true}
                  ttlSecondsAfterFinished: {type: integer, minimum: 60}
                  pollIntervalSeconds: {type: integer, minimum: 15}
              nemoDatastoreTools:
                type: object
                required: [image]
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  image: {type: string, minLength: 1}
                description: 'Unsupported: jobs move their own files.'
              scheduler:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  type:
                    description: Run:ai is unsupported, and gives plain Jobs.
                    type: string
                    enum: [volcano, runai]
              trainingConfig:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  env:
                    description: Environment variables. They override those that the operator sets.
                    type: array
                    items:
                      type: object
                      required: [name]
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        name: {type: string}
                        value: {type: string}
                        valueFrom: {type: object, x-kubernetes-preserve-unknown-fields: true, description: 'As in a container:
                            a key of a Secret or ConfigMap, or a field of the pod.'}
                  resources: {type: object, x-kubernetes-preserve-unknown-fields: true, description: The container's requests
                      and limits.}
                  nodeSelector:
                    type: object
                    additionalProperties: {type: string}
                  tolerations:
                    type: array
                    items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                  affinity: {type: object, x-kubernetes-preserve-unknown-fields: true}
                  podAffinity: {type: object, x-kubernetes-preserve-unknown-fields: true, description: Used where `affinity`
                      has no podAffinity.}
                  image:
                    type: object
                    required: [repository, tag]
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      repository: {description: One of NVIDIA's is replaced by the operator's image. Any other must hold Tunewright.,
                        type: string}
                      tag: {type: string}
                      pullPolicy: {type: string}
                      pullSecrets:
                        type: array
                        items: {type: string}
                  configMap:
                    type: object
                    required: [name]
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      name: {type: string, minLength: 1}
                    description: Its key `training` gives `queue`, `annotations`, and `container_defaults` (imagePullPolicy,
                      env, resources).
                  modelPVC:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      storageClass: {type: string}
                      volumeAccessMode: {type: string}
                      size: {type: string}
                      name: {type: string, description: 'By default, NAME-pvc.'}
                      create: {description: Create the PVC if it is absent. It outlives the resource., type: boolean}
                      subPath: {type: string}
                      annotations:
                        type: object
                        additionalProperties: {type: string}
                    description: Caches base models. The server's own PVC, NAME-home, is made with the same class, mode and
                      size.
                  workspacePVC:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      storageClass: {type: string}
                      volumeAccessMode: {type: string}
                      size: {type: string}
                      mountPath: {type: string}
                    description: The PVC that each job gets.
                  networkConfig:
                    description: Environment variables for jobs on several nodes.
                    type: array
                    items:
                      type: object
                      required: [name]
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        name: {type: string}
                        value: {type: string}
                        valueFrom: {type: object, x-kubernetes-preserve-unknown-fields: true, description: 'As in a container:
                            a key of a Secret or ConfigMap, or a field of the pod.'}
                  sharedMemorySizeLimit: {x-kubernetes-int-or-string: true}
                  timeout: {type: integer, description: The most seconds that a job may train.}
                  ttlSecondsAfterFinished: {type: integer, description: How long an ended job's pods and workspace are kept.}
                  runaiQueue: {description: Unsupported., type: string}
          status:
            type: object
            default: {}
            properties:
              state: {type: string, description: 'Ready, NotReady or Failed.'}
              availableReplicas: {type: integer}
              crd: {type: string, default: tunewright}
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type: {type: string}
                    status: {type: string}
                    reason: {type: string}
                    message: {type: string}
                    lastTransitionTime: {type: string}
                    observedGeneration: {type: integer}
