"""Table version 8, of Hudi 1.0, has the files of version 9, but merges rows through a payload class."""

from collections.abc import Callable

import pyarrow as pa

from lakewright.config.table import TableContract
from lakewright.format.dialects.base import Dialect, key_generator, merge_mode
from lakewright.format.instants import Instant
from lakewright.format.merge_settings import MERGER_OF_MODE, UNCOMPARED_ORDERING
from lakewright.schema.roles import check_ordering_in_logs
from lakewright.schema.times import in_utc, refuse_zoneless


class Version8(Dialect):
    version = 8
    complex_generator_names_single_key = False
    logs_merge_by_ordering_field = True
    reads_row_after_unordered_delete = False

    def inflight_content(self, instant: Instant, read_plan: Callable[[], bytes]) -> bytes:
        """Hudi 0.15 fails to archive a cleaning that does not repeat its plan here."""
        return read_plan() if instant.action == "clean" else b""

    def table_properties(self, contract: TableContract) -> dict[str, str]:
        shared = super().table_properties(contract)
        del shared["hoodie.table.ordering.fields"]
        merger = {"hoodie.record.merge.strategy.id": MERGER_OF_MODE[merge_mode(contract)]}
        return shared | payload_properties(contract) | merger

    def check_roles(self, schema: pa.Schema, contract: TableContract) -> None:
        super().check_roles(schema, contract)
        check_ordering_in_logs(schema, contract)

    def check_new_columns(self, schema: pa.Schema, stored: pa.Schema | None = None) -> None:
        refuse_zoneless(self.version, schema, stored)

    def storable_type(self, kind: pa.DataType) -> pa.DataType:
        return in_utc(kind)

    def write_survives_compaction(self, contract: TableContract) -> bool:
        return contract.concurrency == "non_blocking"


def payload_properties(contract: TableContract) -> dict[str, str]:
    """Return the properties by which a table before version 9 merges its rows and spells its keys."""
    by_event_time = merge_mode(contract) == "EVENT_TIME_ORDERING"
    payload = "DefaultHoodieRecordPayload" if by_event_time else "OverwriteWithLatestAvroPayload"
    # Without the second key, Spark's compaction lets an older row win.
    ordering_keys = ["hoodie.table.precombine.field", "hoodie.payload.ordering.field"]
    properties = {
        "hoodie.compaction.payload.class": f"org.apache.hudi.common.model.{payload}",
        **dict.fromkeys(ordering_keys if by_event_time else [UNCOMPARED_ORDERING], ",".join(contract.ordering)),
    }
    if len(contract.key) == 1 and key_generator(contract) == "COMPLEX":
        # From 1.1 Hudi must be told that these keys are bare, as the releases of their version spell them.
        properties["hoodie.write.complex.keygen.new.encoding"] = "true"
        properties["hoodie.write.complex.keygen.validation.enable"] = "false"
    return properties
