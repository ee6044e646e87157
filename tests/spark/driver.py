"""Runs in an environment of its own, with pyspark: answers one JSON request a line with Hudi on Spark."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyspark
from pyspark.sql import SparkSession

SETTINGS = {
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.kryo.registrator": "org.apache.spark.HoodieSparkKryoRegistrar",
    "spark.sql.extensions": "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.hudi.catalog.HoodieCatalog",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.shuffle.partitions": "1",
    "spark.default.parallelism": "1",
    "spark.driver.memory": "3g",
    # The tables are tiny, so the optimising compiler costs more than it saves, and a small heap more than a large one.
    "spark.driver.extraJavaOptions": (
        "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m -XX:+UseSerialGC -Xms1500m -XX:MetaspaceSize=400m"
    ),
    "spark.hadoop.fs.file.impl": "PlainFileSystem",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.hoodie.embed.timeline.server": "false",
    # These shape only the Parquet files in which rows travel between the tests and Spark.
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
}
CLASS_PATH = "spark.driver.extraClassPath"
NO_TIMELINE_SERVER = {"hoodie.embed.timeline.server": "false"}
HELD_LOCKS = {}


def read(spark, path, options, where, output):
    rows = spark.read.format("hudi").options(**options).load(path)
    (rows.where(where) if where else rows).write.parquet(output)


def consume(spark, path):
    spark.read.format("hudi").load(path).write.format("noop").mode("overwrite").save()


def write(spark, path, options, files, mode):
    spark.read.parquet(*files).write.format("hudi").options(**NO_TIMELINE_SERVER, **options).mode(mode).save(path)


def sql(spark, statement, options):
    for name, value in options.items():
        spark.conf.set(name, value)
    try:
        return [list(map(str, row)) for row in spark.sql(statement).collect()]
    finally:
        for name in options:
            spark.conf.unset(name)


def listings(spark, path):
    hudi = spark._jvm.org.apache.hudi
    settings = hudi.storage.hadoop.HadoopStorageConfiguration(spark._jsc.hadoopConfiguration())
    context = hudi.common.engine.HoodieLocalEngineContext(settings)
    storage = hudi.storage.HoodieStorageUtils.getStorage(path, settings)
    enabled = hudi.common.config.HoodieMetadataConfig.newBuilder().enable(True).build()
    no_date_folders = [False] * spark.conf.get("spark.jars").endswith("0.15.0.jar")
    found = []
    for listing in (
        hudi.metadata.HoodieBackedTableMetadata(context, storage, enabled, path),
        hudi.metadata.FileSystemBackedTableMetadata(context, storage, path, *no_date_folders),
    ):
        folders = (hudi.storage.StoragePath(f"{path}/{name}") for name in listing.getAllPartitionPaths())
        files = (file for folder in folders for file in listing.getAllFilesInPartition(folder))
        found.append(sorted(f"{file.getPath().toUri().getPath()} {file.getLength()}" for file in files))
        listing.close()
    return found


def lock(spark, path):
    hudi, properties = spark._jvm.org.apache.hudi, spark._jvm.java.util.Properties()
    properties.setProperty("hoodie.base.path", path)
    provider = hudi.client.transaction.lock.StorageBasedLockProvider(
        hudi.common.config.LockConfiguration(properties),
        hudi.storage.hadoop.HadoopStorageConfiguration(spark._jsc.hadoopConfiguration()),
    )
    if not provider.tryLock():
        raise RuntimeError(f"The lock of {path} is taken.")
    HELD_LOCKS[path] = provider


def unlock(spark, path):
    provider = HELD_LOCKS.pop(path)
    provider.unlock()
    provider.close()


VERBS = {verb.__name__: verb for verb in (read, consume, write, sql, listings, lock, unlock)}


def compiled_file_system():
    classes, source = Path("classes").absolute(), Path(__file__).with_name("PlainFileSystem.java")
    hadoop = next(Path(pyspark.__file__).with_name("jars").glob("hadoop-client-api-*.jar"))
    subprocess.run(
        ["javac", "-J-XX:TieredStopAtLevel=1", "-proc:none", "-d", classes, "-cp", hadoop, source], check=True
    )
    return str(classes)


def main(bundle, settings):
    # The JVM shares our standard output, so replies go through a copy of it.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    builder = SparkSession.builder.master("local[2]").config("spark.jars", bundle)
    settings = SETTINGS | json.loads(settings)
    settings[CLASS_PATH] = os.pathsep.join(filter(None, [compiled_file_system(), settings.get(CLASS_PATH)]))
    spark = builder.config(map=settings).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    spark.sql("SET hoodie.embed.timeline.server=false")
    for line in sys.stdin:
        request = json.loads(line)
        try:
            answer = VERBS[request.pop("verb")](spark, **request)
            print(json.dumps({"error": None, "answer": answer}), file=replies)
        except Exception as error:
            print(json.dumps({"error": f"{error}\n{getattr(error, 'stackTrace', '')}"}), file=replies)
    spark.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
