# "operator" serves each NemoCustomizer. "service" is one server, with no operator.
mode: operator

image:
  repository: tunewright  # built from deploy/Containerfile
  tag: ""  # by default, the chart's appVersion
  pullSecrets: []  # names, each needed in every namespace that runs a pod

nodeSelector: {}
tolerations: []

operator:
  namespaces: []  # to watch, and to have rights in. By default, all
  ownKindOnly: false  # true serves only Customizers, and leaves NemoCustomizers to NVIDIA's operator
  resources:
    requests: {cpu: 50m, memory: 192Mi}

service:
  tokenSecret: ""  # a Secret whose key `token` every request must bring
  noAuth: false  # instead, let in anyone who can reach the service
  database: ""  # postgresql://USER@HOST:PORT/NAME. By default, SQLite on the PVC
  passwordSecret: ""  # a Secret whose key `password` is the database's
  modelConfig: ""  # a ConfigMap whose key `models.yaml` is a catalogue
  args: []  # more flags for `tunewright serve`
  env: []
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  storage:  # the PVC RELEASE-home, which outlives the release
    class: ""
    size: 50Gi
  ingress:
    host: ""  # makes an Ingress
    class: ""
    tlsSecret: ""
    annotations: {}
  jobs:
    enabled: true  # false trains in the server's own pod, which then needs no rights
    settings: {}  # the keys of the file for `--kubernetes`
