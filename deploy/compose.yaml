# The whole stack on one machine. Only the UI and the metrics are published, on loopback.
# It has no password of its own: docs/guides/deploy.md says how to make the .env file.
name: lakewright

x-lakewright: &lakewright
  image: lakewright
  pull_policy: never
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  restart: unless-stopped
  volumes: ["logs:/opt/dagster/logs"]

x-dagster: &dagster
  DAGSTER_POSTGRES_URL: postgresql+psycopg2://lakewright@postgres/lakewright
  PGPASSWORD: ${LAKEWRIGHT_DB_PASSWORD:?set it in deploy/.env}
  DAGSTER_CODE_HOST: code
  DAGSTER_CODE_PORT: "4000"

x-s3: &s3
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_REGION: us-east-1
  AWS_ACCESS_KEY_ID: lakewright
  AWS_SECRET_ACCESS_KEY: ${LAKEWRIGHT_S3_PASSWORD:?set it in deploy/.env}
  AWS_EC2_METADATA_DISABLED: "true"

x-project: &project
  env_file: [{path: project.env, required: false}]
  environment:
    <<: [*dagster, *s3]
    CONTROL_DB_URL: postgresql://lakewright@postgres/lakewright

x-minio: &minio
  MINIO_ROOT_USER: root
  MINIO_ROOT_PASSWORD: ${S3_ROOT_PASSWORD:?set it in deploy/.env}

services:
  # The project's sensors and runs are processes of this container.
  code:
    <<: [*lakewright, *project]
    command: [dagster, api, grpc, -m, dagster_lakewright.workspace, -h, 0.0.0.0, -p, "4000"]
    networks: [default, dask]
    healthcheck: {test: [CMD, dagster, api, grpc-health-check, -p, "4000"], interval: 30s, start_period: 2m}
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  webserver:
    <<: *lakewright
    command: [dagster-webserver, -w, /opt/dagster/dagster_home/workspace.yaml, -h, 0.0.0.0, -p, "3000"]
    environment: *dagster
    ports: ["127.0.0.1:3000:3000"]
    depends_on:
      code: {condition: service_healthy}

  daemon:
    <<: *lakewright
    command: [dagster-daemon, run, -w, /opt/dagster/dagster_home/workspace.yaml]
    environment: *dagster
    depends_on:
      code: {condition: service_healthy}

  metrics:
    <<: [*lakewright, *project]
    command: [lakewright, metrics, --host, 0.0.0.0]
    ports: ["127.0.0.1:9464:9464"]
    depends_on:
      postgres: {condition: service_healthy}

  # Dask has no login, and runs any code that it is sent. Hence a network of its own.
  lakewright-dask:
    <<: *lakewright
    command: [dask, scheduler, --host, 0.0.0.0, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:8787"]
    networks: [dask]

  dask-worker:
    <<: *lakewright
    command: [dask, worker, "tcp://lakewright-dask:8786", --nthreads, "1", --memory-limit, 2GiB, --no-dashboard]
    environment: *s3
    networks: [dask]
    deploy: {replicas: 2}
    depends_on: [lakewright-dask]

  postgres:
    image: postgres:17
    restart: unless-stopped
    command: [postgres, -c, wal_level=logical, -c, max_connections=200]
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
      LAKEWRIGHT_DB_PASSWORD: ${LAKEWRIGHT_DB_PASSWORD:?set it in deploy/.env}
      SHOP_DB_PASSWORD: ${SHOP_DB_PASSWORD:?set it in deploy/.env}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./compose/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    # By TCP, since the first start runs the script above behind a socket alone.
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1], interval: 5s, start_period: 1m}

  s3:
    image: &minio-image quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
    restart: unless-stopped
    command: [server, /data]
    networks: [default, dask]
    environment: {<<: *minio, MINIO_UPDATE: "off", MINIO_BROWSER: "off"}
    volumes: ["s3:/data"]
    healthcheck: {test: [CMD, mc, ready, local], interval: 5s, start_period: 1m}

  bucket:
    image: *minio-image
    entrypoint: [sh, /bucket.sh]
    environment:
      <<: *minio
      S3_URL: http://s3:9000
      POLICY_FILE: /iam-policy.json
      LAKEWRIGHT_S3_PASSWORD: ${LAKEWRIGHT_S3_PASSWORD:?set it in deploy/.env}
    volumes: ["./compose/bucket.sh:/bucket.sh:ro", "./iam-policy.json:/iam-policy.json:ro"]
    depends_on:
      s3: {condition: service_healthy}

  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --list]
      interval: 30s
      start_period: 2m

  debezium:
    image: &debezium-image quay.io/debezium/connect:3.7.1.Final
    restart: unless-stopped
    environment:
      BOOTSTRAP_SERVERS: kafka:9092
      GROUP_ID: debezium
      CONFIG_STORAGE_TOPIC: debezium.configs
      OFFSET_STORAGE_TOPIC: debezium.offsets
      STATUS_STORAGE_TOPIC: debezium.statuses
      # The connector names its password's variable, so the password is never stored in Kafka.
      CONNECT_CONFIG_PROVIDERS: env
      CONNECT_CONFIG_PROVIDERS_ENV_CLASS: org.apache.kafka.common.config.provider.EnvVarConfigProvider
      SHOP_DB_PASSWORD: ${SHOP_DB_PASSWORD:?set it in deploy/.env}
    depends_on:
      kafka: {condition: service_healthy}
      postgres: {condition: service_healthy}

  connector:
    image: *debezium-image
    entrypoint: [curl, --fail, --silent, --show-error, --retry, "60", --retry-delay, "3", --retry-all-errors]
    command:
      - --request
      - PUT
      - --header
      - "Content-Type: application/json"
      - --data
      - "@/connector.json"
      - http://debezium:8083/connectors/shop/config
    volumes: ["./compose/connector.json:/connector.json:ro"]
    depends_on: [debezium]

networks:
  dask:

volumes:
  kafka:
  logs:
  postgres:
  s3:
