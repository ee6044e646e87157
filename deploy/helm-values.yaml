# Values for Dagster's own chart, dagster/dagster. Each run gets a pod, sized by its kind of work.
# Set the image (four times) and the database's host. docs/guides/deploy.md has the commands and the two secrets.

dagster-user-deployments:
  enabled: true
  serviceAccount:
    annotations: {}  # on EKS, eks.amazonaws.com/role-arn: the role that has iam-policy.json
  deployments:
    - name: lakewright
      image: {repository: registry.example.com/lakewright, tag: "0.1.0", pullPolicy: IfNotPresent}
      dagsterApiGrpcArgs: [--module-name, dagster_lakewright.workspace]
      port: 4000
      labels: {lakewright/role: code}
      includeConfigInLaunchedRuns: {enabled: true}
      # CONTROL_DB_URL, and any other variable of the project file. Pods share no disk, so `control` is PostgreSQL.
      envSecrets: [{name: lakewright}]
      # The sensors run here. Backfills and assets materialized by hand get pods of this size too, hence the limit.
      resources: {requests: {cpu: "1", memory: 2Gi}, limits: {memory: 8Gi}}
      env:
        - name: LAKEWRIGHT_POD_BURST
          value: '{"container_config": {"resources": {"requests": {"cpu": "2"}, "limits": {"memory": "4Gi"}}}}'
        - name: LAKEWRIGHT_POD_CONSTANT
          value: '{"container_config": {"resources": {"requests": {"cpu": "1"}, "limits": {"memory": "3Gi"}}}}'
        - name: LAKEWRIGHT_POD_MAINTENANCE
          value: '{"container_config": {"resources": {"requests": {"cpu": "4"}, "limits": {"memory": "8Gi"}}}}'

runLauncher:
  type: K8sRunLauncher
  config:
    k8sRunLauncher:
      imagePullPolicy: IfNotPresent
      runK8sConfig:
        jobSpecConfig: {ttlSecondsAfterFinished: 3600}

dagsterWebserver:
  labels: {lakewright/role: webserver}
  service: {type: ClusterIP}

ingress: {enabled: false}

# The same limits as dagster.yaml's.
dagsterDaemon:
  labels: {lakewright/role: daemon}
  runCoordinator:
    config:
      queuedRunCoordinator:
        maxConcurrentRuns: -1
        tagConcurrencyLimits:
          - {key: lakewright/job, value: {applyLimitPerUniqueValue: true}, limit: 1}
          - {key: lakewright/pool, value: {applyLimitPerUniqueValue: true}, limit: 2}
          - {key: lakewright/service, limit: 2}
          - {key: dagster/backfill, limit: 2}
  runMonitoring:
    enabled: true
    pollIntervalSeconds: 10
    startTimeoutSeconds: 300
    cancelTimeoutSeconds: 60
  sensors: {useThreads: true, numWorkers: 4}

telemetry: {enabled: false}
retention:
  enabled: true
  sensor:
    purgeAfterDays: {failure: 7, skipped: 7, started: 7, success: 7}
additionalInstanceConfig:
  nux: {enabled: false}

# The chart's own PostgreSQL has a well-known password, so bring yours.
generatePostgresqlPasswordSecret: false
generateCeleryConfigSecret: false
postgresql:
  enabled: false
  postgresqlHost: postgres.example.com
  postgresqlUsername: lakewright
  postgresqlPassword: ""
  postgresqlDatabase: lakewright
  postgresqlScheme: postgresql+psycopg2

extraManifests:
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: lakewright-metrics}
    spec:
      selector:
        matchLabels: {lakewright/role: metrics}
      template:
        metadata:
          labels: {lakewright/role: metrics}
          annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
        spec:
          automountServiceAccountToken: false
          containers:
            - name: metrics
              image: registry.example.com/lakewright:0.1.0
              command: [lakewright, metrics, --host, 0.0.0.0]
              envFrom: [{secretRef: {name: lakewright}}]
              ports: [{name: metrics, containerPort: 9464}]
              resources: {requests: {cpu: 50m}, limits: {memory: 512Mi}}

  # For `executor: {dask: "tcp://lakewright-dask:8786"}`.
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: lakewright-dask}
    spec:
      strategy: {type: Recreate}
      selector:
        matchLabels: {lakewright/role: dask-scheduler}
      template:
        metadata:
          labels: {lakewright/role: dask-scheduler}
        spec:
          automountServiceAccountToken: false
          containers:
            - name: scheduler
              image: registry.example.com/lakewright:0.1.0
              command: [dask, scheduler, --host, 0.0.0.0, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:8787"]
              ports: [{name: dask, containerPort: 8786}]
              resources: {requests: {cpu: 500m}, limits: {memory: 2Gi}}

  - apiVersion: v1
    kind: Service
    metadata: {name: lakewright-dask}
    spec:
      selector: {lakewright/role: dask-scheduler}
      ports: [{port: 8786}]

  - apiVersion: v1
    kind: ServiceAccount
    metadata:
      name: lakewright-dask-worker
      annotations: {}  # on EKS, the same role as above

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: lakewright-dask-worker}
    spec:
      replicas: 4
      selector:
        matchLabels: {lakewright/role: dask-worker}
      template:
        metadata:
          labels: {lakewright/role: dask-worker}
        spec:
          serviceAccountName: lakewright-dask-worker
          automountServiceAccountToken: false
          containers:
            - name: worker
              image: registry.example.com/lakewright:0.1.0
              command: [dask, worker, "tcp://lakewright-dask:8786", --nthreads, "1", --memory-limit, 2GiB, --no-dashboard]
              # Of the secret, only what reaches S3.
              env:
                - name: AWS_ACCESS_KEY_ID
                  valueFrom: {secretKeyRef: {name: lakewright, key: AWS_ACCESS_KEY_ID, optional: true}}
                - name: AWS_SECRET_ACCESS_KEY
                  valueFrom: {secretKeyRef: {name: lakewright, key: AWS_SECRET_ACCESS_KEY, optional: true}}
                - name: AWS_SESSION_TOKEN
                  valueFrom: {secretKeyRef: {name: lakewright, key: AWS_SESSION_TOKEN, optional: true}}
                - name: AWS_REGION
                  valueFrom: {secretKeyRef: {name: lakewright, key: AWS_REGION, optional: true}}
                - name: AWS_DEFAULT_REGION
                  valueFrom: {secretKeyRef: {name: lakewright, key: AWS_DEFAULT_REGION, optional: true}}
                - name: AWS_ENDPOINT_URL
                  valueFrom: {secretKeyRef: {name: lakewright, key: AWS_ENDPOINT_URL, optional: true}}
                - name: AWS_ENDPOINT_URL_S3
                  valueFrom: {secretKeyRef: {name: lakewright, key: AWS_ENDPOINT_URL_S3, optional: true}}
              resources: {requests: {cpu: "1", memory: 2Gi}, limits: {memory: 2Gi}}

  # Nothing here has a login, so no pod may connect but as allowed below. `kubectl port-forward` still reaches the UI.
  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: lakewright-closed}
    spec:
      podSelector:
        matchExpressions: [{key: lakewright/role, operator: Exists}]
      policyTypes: [Ingress]

  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: lakewright-code}
    spec:
      podSelector:
        matchLabels: {lakewright/role: code}
      ingress:
        - from:
            - podSelector:
                matchExpressions: [{key: lakewright/role, operator: In, values: [webserver, daemon]}]
          ports: [{port: 4000}]

  # Dask runs any code that it is sent.
  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: lakewright-dask}
    spec:
      podSelector:
        matchExpressions: [{key: lakewright/role, operator: In, values: [dask-scheduler, dask-worker]}]
      ingress:
        - from:
            - podSelector:
                matchExpressions: [{key: lakewright/role, operator: In, values: [dask-scheduler, dask-worker, code]}]
            - podSelector:
                matchLabels: {app.kubernetes.io/component: run_worker}

  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: lakewright-metrics}
    spec:
      podSelector:
        matchLabels: {lakewright/role: metrics}
      ingress:
        - from:
            - namespaceSelector:
                matchLabels: {kubernetes.io/metadata.name: monitoring}
          ports: [{port: 9464}]
