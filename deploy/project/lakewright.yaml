# The Compose stack's example: a PostgreSQL table, through Debezium and Kafka, into S3.
root: s3://lake/tables
control: ${CONTROL_DB_URL}
executor: {dask: "tcp://lakewright-dask:8786"}
defaults: {type: merge_on_read}

tables:
  orders:
    key: order_id
    workload: constant
    sources:
      cdc:
        kafka: {bootstrap_servers: "kafka:9092", topic: shop.public.orders}
        format: debezium

windows:
  nightly: {cron: "0 0 * * *", timezone: UTC, duration: 4h}

alerts:
  notify: []  # ["${ALERT_URL}"], with that variable in project.env
