"""These are the present names of the options of Hudi's that several steps of adoption read."""

from collections.abc import Mapping

Options = Mapping[str, str]

INDEX = "hoodie.index.type"
BUCKETS = "hoodie.bucket.index.num.buckets"
BUCKET_COLUMNS = "hoodie.bucket.index.hash.field"
PAYLOAD = "hoodie.datasource.write.payload.class"
ORDERING = "hoodie.table.ordering.fields"
KEY_GENERATOR = "hoodie.datasource.write.keygenerator.class"
KEY_GENERATOR_TYPE = "hoodie.datasource.write.keygenerator.type"
RECORD_KEY_FIELDS = "hoodie.datasource.write.recordkey.field"
TABLE_TYPE = "hoodie.datasource.write.table.type"
MERGE_MODE = "hoodie.write.record.merge.mode"
MERGER = "hoodie.record.merge.strategy.id"
DELETE_MARKER = ("hoodie.payload.delete.field", "hoodie.payload.delete.marker")
PARTITION_FIELDS = "hoodie.datasource.write.partitionpath.field"
CONCURRENCY = "hoodie.write.concurrency.mode"
TIME_BASED = "hoodie.keygen.timebased."
