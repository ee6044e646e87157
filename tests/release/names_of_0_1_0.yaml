# The names that the manual of release 0.1.0 shows. Every later build must offer them, so nothing leaves this file.

# By module.
imports:
  lakewright: [
    Table, MergeRule, Retention, Instant, Clock, adopt, LakewrightError, InputError, ConfigError, TimeRangeError, DataError,
    ContractError, TableNotFoundError, TableExistsError, RetryableError, WriteConflictError, CheckpointConflictError,
    BusyError, StorageError, CommitUnknownError, CorruptTableError, UnsupportedTableError, CatalogError, ClusterError,
    HookError]
  lakewright.project: [Project, SourceFailure]
  dagster_lakewright: [LakewrightTranslator, LakewrightResource, LakewrightProjectComponent, build_definitions]
  dagster_lakewright.instance: [SETTINGS]
  dagster_lakewright.local.runs: [run_all_jobs, LocalRuns, RunFailedError]
  dagster_lakewright.workspace: []

# By an expression that gives the object, which the test evaluates in a small project. A method lists its keywords.
members:
  lw: ["adopt(dry_run, options, services_only, storage_options)", "Retention(period)"]
  lw.Table:
    - create(key, ordering, partition_by, type, merge, strategies, delete_marker, key_scope, buckets, concurrency, version,
      executor, storage_options)
    - open(merge, executor, storage_options)
  lw.MergeRule: [name, "merge(older, newer)"]
  table:
    - bulk_insert()
    - upsert()
    - delete()
    - insert_overwrite(whole_table)
    - delete_partitions()
    - migrate(columns, forget_deletes, dry_run)
    - scan(view, as_of, columns, partitions, where)
    - changes(since, until, cdc)
    - explain()
    - history()
    - file_slices()
  table.maintenance:
    - auto(dry_run)
    - compact(step, due_only, max_bytes, max_time, dry_run)
    - compact_logs(due_only, max_bytes, max_time, dry_run)
    - cluster(sort_by, order, due_only, max_bytes, max_time, dry_run)
    - clean(retain_commits, retain, retain_versions, all_orphans, max_time, dry_run)
    - archive(max_time, dry_run)
    - expire(by, dry_run)
    - rollback(dry_run)
    - savepoint(comment, dry_run)
    - release_savepoint()
    - restore(agreed, dry_run)
    - rebuild_metadata_table()
    - drop_metadata_table()
    - health()
    - doctor()
  table.scan(): [to_arrow(), to_reader(), count(), close(), __arrow_c_stream__()]
  table.changes("earliest"): [to_arrow(), count(), until]
  table.explain(1): [winner, versions]
  table.explain(1).winner: [file, instant, ordering, outcome, reason]
  table.file_slices()[0]: [base]
  table.history()[0]: [action, requested, completed, summary]
  table.history(summaries=True)[0].summary: [rows_inserted, rows_updated, rows_deleted, rows_ignored]
  table.migrate(table.location + "-migrated"): [identical]
  table.maintenance.health(): [
    log_files, log_bytes, read_optimized_age, small_files, partition_skew, reclaimable_files, reclaimable_bytes,
    timeline_length, archival_held_by, stuck, outside_writer, needs]
  table.maintenance.auto(dry_run=True)[0].need: [service, reason]
  table.maintenance.compact(dry_run=True): [left]
  table.maintenance.cluster(dry_run=True): [slices, left, gave_way]
  table.maintenance.clean(dry_run=True): [unexplained]
  table.maintenance.archive(dry_run=True): [held_by]
  table.maintenance.savepoint(dry_run=True): [commit]
  table.maintenance.restore(table.history()[0].requested, dry_run=True): [discarded]
  project:
    - open()
    - ingest_many(continuous, duration, stop)
    - plan_window()
    - run_window()
    - window_runs()
    - runs(limit)
    - health()
    - sync(dry_run)
  project.upkeep("orders"): [run()]
  project.sources("orders"): [awaits_load()]
  project.monitor: [sweep(), check(), check_windows(), deliver(), latest(), history(), alerts()]
  project.plan_window("nightly"): [seconds]
  project.run_window("nightly"): [failures]
  project.health("orders"): [needs]
  batch: [table, rows, quarantined, lag, seconds]
  failure: [table, source, error]
  LakewrightTranslator: [get_asset_spec()]
  LakewrightResource: [open_project()]
  LocalRuns: [open(), load(), ingest(), window(), clean(), job()]

# The keywords of `Table.create` and `Table.open` that set a table's policy, each with a value that it takes.
policy:
  max_file_size: 120MiB
  small_file_limit: 100MiB
  memory_budget: 256MiB
  keep_late_updates: true
  tombstone_ttl: 7d
  first_wins_ttl: 7d
  lock_expiry: 1m
  metadata_table: false
  compact_after_size: 32MiB
  compact_after_commits: 20
  compact_after: 6h
  sort_by: id
  sort_order: linear
  partition_ttl: 90d
  partition_ttl_by: last_write
  timeline_commits: 20
  outside_writers: detect

# By command. The empty name holds the options that come before one.
commands:
  "": [--project, --debug]
  demo: [--port, --no-ui]
  init: []
  schema: []
  validate: [--json, --project]
  ui: [--port, --metrics-port, --project]
  load: [--json, --project]
  ingest: [--continuous, --workers, --json, --project]
  checkpoint: [--source, --to, --dry-run, --json, --project]
  quarantine: [--source, --replay, --drop, --limit, --json, --project]
  verify: [--limit, --json, --project]
  status: [--json, --project]
  doctor: [--json, --project]
  check: [--json, --project]
  alerts: [--test, --dismiss, --json, --project]
  metrics: [--host, --port, --project]
  report: [--output, --project]
  window: [--dry-run, --json, --project]
  pause: [--for, --reason, --project]
  resume: [--project]
  maintain: [--dry-run, --json, --project]
  compact: [--step, --max-bytes, --max-time, --dry-run, --json, --project]
  compact-logs: [--max-bytes, --max-time, --dry-run, --json, --project]
  cluster: [--sort-by, --order, --max-bytes, --max-time, --dry-run, --json, --project]
  clean: [--retain-commits, --retain, --retain-versions, --all-orphans, --max-time, --dry-run, --json, --project]
  archive: [--keep-commits, --max-time, --dry-run, --json, --project]
  expire: [--ttl, --by, --dry-run, --json, --project]
  rollback: [--outside, --dry-run, --json, --project]
  savepoint: [--at, --comment, --list, --release, --dry-run, --json, --project]
  restore: [--to, --yes, --dry-run, --json, --project]
  metadata: [--rebuild, --drop, --project]
  adopt: [--properties, --option, --services-only, --save, --dry-run, --json, --project]
  import-options: [--save, --json, --project]
  migrate: [--to, --dry-run, --forget-deletes, --json, --project]
  sync: [--dry-run, --json, --project]
  read: [--view, --as-of, --columns, --partitions, --where, --format, --output, --limit, --project]
  changes: [--since, --until, --cdc, --columns, --partitions, --where, --format, --output, --limit, --json, --project]
  timeline: [--archived, --json, --project]
  files: [--all-versions, --json, --project]
  explain: [--json, --project]

# By place in the project file, where `*` is any name. A place lists its settings, or the words that it takes.
settings:
  "": [
    root, storage_options, control, readers, catalog, executor, defaults, tables, windows, cleaning, clustering, upkeep,
    ingestion, pools, alerts]
  readers: [
    athena, trino, starrocks, daft, hudi-rs, glue, glue-5.0, glue-5.1, emr, emr-7.11, hudi-0.14, hudi-0.15, hudi-1.0,
    hudi-1.1, hudi-1.2]
  catalog: [type, database, table, timeout, uri, region, catalog_id, profile, endpoint_url]
  catalog.type: [glue, hive]
  executor: [dask, min_size, timeout]
  tables.*: [
    key, ordering, partition_by, type, merge, strategies, delete_marker, key_scope, buckets, concurrency, version,
    compact_after_size, compact_after_commits, compact_after, sort_by, sort_order, partition_ttl, partition_ttl_by,
    timeline_commits, outside_writers, max_file_size, small_file_limit, memory_budget, keep_late_updates, tombstone_ttl,
    first_wins_ttl, lock_expiry, metadata_table, path, storage_options, columns, workload, pool, initial_load, sources,
    commit_interval, verify, readers, catalog, executor]
  tables.*.type: [copy_on_write, merge_on_read]
  tables.*.merge: [event_time, commit_time, partial, first_wins]
  tables.*.strategies.*: [overwrite, ignore, increment, append, union, max, min]
  tables.*.key_scope: [table, partition]
  tables.*.concurrency: [optimistic, non_blocking]
  tables.*.sort_order: [linear, z, hilbert]
  tables.*.partition_ttl_by: [last_write, date]
  tables.*.outside_writers: [detect, take_turns]
  tables.*.workload: [burst, constant]
  tables.*.sources.*: [
    files, kafka, storage_options, format, transform, columns, time_formats, null_values, decimal_separator, delimiter,
    encoding, max_batch_size, max_batch_files, max_batch_rows, max_batch_time, max_bad_share]
  tables.*.sources.*.kafka: [
    bootstrap_servers, topic, group, properties, schema_registry, timeout, keys_may_move, truncates, unavailable_value]
  tables.*.sources.*.kafka.schema_registry: [url, username, password, token, ca_file, certificate_file, key_file]
  tables.*.sources.*.kafka.truncates: [apply, ignore]
  tables.*.sources.*.format: [parquet, csv, json, avro, debezium, dms, jsonl]
  windows.*: [cron, timezone, duration, tables, services, pause_writers, retries, keep_savepoints, outside_writers]
  windows.*.services: [auto, rollback, expire, cluster, compact, compact_logs, clean, archive, savepoint]
  windows.*.outside_writers: [stop, restart, timeout, tables]
  cleaning: [cron, timezone, retain, retain_commits, retain_versions]
  clustering: [cron, timezone]
  upkeep: [services, every]
  upkeep.services: [expire, cluster, compact, compact_logs, clean, archive]
  ingestion: [cron, timezone, workers]
  pools.*: [workers, run_for]
  alerts: [
    stuck_after, stale_after, max_lag, max_lag_files, lag_for, max_log_age, max_log_size, clean_within, max_small_files,
    max_quarantined, ignore, notify, ui_url, group_for, missed_after, check_timeout, tables]
  alerts.ignore: [
    reachable, stuck_instant, freshness, source_lag, compaction_backlog, cleaning_overdue, small_files,
    quarantined_rows, outside_writer, catalog_sync]
  alerts.tables.*: [
    stuck_after, stale_after, max_lag, max_lag_files, lag_for, max_log_age, max_log_size, clean_within, max_small_files,
    max_quarantined, ignore]
  defaults: [type]
  tables.*.catalog: [type, database, table]
  tables.*.executor: [dask]
  tables.*.initial_load: [files, database, format, transform, columns, time_formats]
  tables.*.initial_load.database: [url, table, schema, chunk_rows]
  tables.*.verify: [database]

# For the test's project, which has the pool `checkout` and the window `nightly`.
dagster:
  assets: [orders, orders/drops, orders/initial_load]
  jobs: [
    ingest, stream_checkout, nightly, clean, cluster, maintain, rollback, sync_catalogs, restart_outside_writers, compact,
    compact_logs, archive, expire, savepoint, pause, resume, restore]
  sensors: [
    keep_streaming, dead_runs, alerts, table_checks, dead_instants, due_services, due_syncs, owed_restarts, load_chunks]
  checks: [
    reachable, stuck_instant, freshness, source_lag, compaction_backlog, cleaning_overdue, small_files, quarantined_rows,
    outside_writer, catalog_sync]
  resources: [lakewright]

# By job, a run's config that it takes.
run_config:
  cluster: {ops: {cluster: {config: {tables: [orders], sort_by: [customer_id], max_time: 30m, dry_run: true}}}}
  restore: {ops: {restore: {config: {table: orders, to: "20260301100000000", confirm: orders, dry_run: true}}}}
  nightly: {ops: {plan: {config: {dry_run: true}}}}
