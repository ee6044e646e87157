"""Random writes of every kind, and a dictionary that says what a table holds once they have committed."""

from dataclasses import dataclass, field, replace

import pyarrow as pa

from tests.support.model import spelt

POSITION, UNCHANGED = "_lakewright_position", "_lakewright_unchanged"
MERGE_RULES = ["event_time", "commit_time", "partial"]
BEFORE_EVERYTHING = ""  # when an initial load counts as having arrived


@dataclass(frozen=True)
class Write:
    """One call of a table's `upsert` or `insert_overwrite`. Its rows have distinct keys."""

    rows: list
    schema: pa.Schema
    overwrites: bool = False
    arrived_after: str | None = None
    truncate_below: int = 0

    def run(self, table, checkpoint=None, as_input=lambda rows: rows):
        data = as_input(pa.Table.from_pylist(self.rows, self.schema))
        if self.overwrites:
            return table.insert_overwrite(data)
        options = {"arrived_after": self.arrived_after, "truncate_below": self.truncate_below}
        return table.upsert(data, checkpoint=checkpoint, tombstone_all_deletes=bool(checkpoint), **options)

    @property
    def origin(self):
        return {None: "change", BEFORE_EVERYTHING: "load"}.get(self.arrived_after, "replay")


@dataclass(frozen=True)
class Workload:
    """The columns of a table, and the kinds of write that it gets. A kind that is named twice comes twice as often."""

    ordering: str
    kinds: tuple

    @property
    def schema(self):
        columns = {"id": pa.int64(), self.ordering: pa.int64(), "region": pa.string(), "n": pa.int32()}
        return pa.schema(columns | {"gone": pa.bool_()} | ({"body": pa.string()} if self.is_a_log else {}))

    @property
    def is_a_log(self):
        return self.ordering == POSITION

    def contract(self, rule):
        merging = {
            "event_time": {"ordering": self.ordering},
            "commit_time": {},
            "partial": {"merge": "partial", "strategies": {"n": "increment"}},
        }
        return {"key": "id", "partition_by": "region", "delete_marker": "gone", **merging[rule]}

    def row(self, id, age, region="eu", n=1, gone=False):
        if not self.is_a_log:
            return {"id": id, "seq": age, "region": region, "n": n, "gone": gone}
        # Keys never share a position, as a delete and an insert at one would be a change of key.
        return {"id": id, POSITION: 10 * (age + 1) + id, "region": region, "n": n, "gone": gone, "body": f"body {n}"}

    def random_write(self, rng, commits, age=0):
        """Few keys and close ordering values, from `age` up, so that rows collide, tie and arrive late."""
        rows = [
            self.row(
                id,
                age + rng.randrange(3),
                rng.choice(["eu", "eu", "eu", "us"]),
                rng.randrange(1, 1000),
                rng.random() < 0.2,
            )
            for id in rng.sample(range(4), rng.choice([1, 2, 3]))
        ]
        live = [row | {"gone": False} for row in rows]
        match rng.choice(self.kinds) if len(self.kinds) > 1 else self.kinds[0]:
            case "overwrite":
                # Its rows stand even if they are older than what another partition, or a tombstone, has of their keys.
                place = {"region": rng.choice(["eu", "us"]), self.ordering: age + rng.choice([-1, 1])}
                return Write([row | place for row in live], self.schema, overwrites=True)
            case "load":
                loaded = [row | {POSITION: 0} for row in live] if self.is_a_log else live
                return Write(loaded, self.schema, arrived_after=BEFORE_EVERYTHING)
            case "replay" if commits:
                return Write(live, self.schema, arrived_after=rng.choice(commits))
            case "truncate":
                return Write(rows, self.schema, truncate_below=10 * (age + rng.choice([1, 2, 2, 3])))
            case "unchanged":
                rows = [row if row["gone"] else row | {"body": None, UNCHANGED: ["body"]} for row in rows]
                return Write(rows, self.schema.append(pa.field(UNCHANGED, pa.list_(pa.string()))))
            case "add":
                name = rng.choice(["note", "remark"])
                return Write([row | {name: "added"} for row in rows], self.schema.append(pa.field(name, pa.string())))
            case "absent":
                lacking = self.schema.remove(self.schema.get_field_index("n"))
                return Write([{name: row[name] for name in lacking.names} for row in rows], lacking)
            case "widen":
                wider = self.schema.set(self.schema.get_field_index("n"), pa.field("n", pa.int64()))
                return Write([row | {"n": row["n"] + 2**40} for row in rows], wider)
        return Write(rows, self.schema)


UPSERTS = Workload("seq", ("upsert",))
MIXED = Workload(
    "seq", ("upsert", "upsert", "overwrite", "overwrite", "load", "load", "replay", "add", "widen", "absent")
)
CHANGE_LOG = Workload(POSITION, ("upsert", "unchanged", "unchanged", "unchanged", "truncate", "load", "replay", "add"))


@dataclass(frozen=True)
class _Version:
    row: dict
    commit: str
    origin: str = "change"


@dataclass
class Dictionary:
    """A table's rows. Writes are applied in the order in which they complete."""

    workload: Workload
    rule: str
    by_partition: bool  # whether a key is unique only in its partition
    columns: dict = field(default_factory=dict)
    truncated_below: int = 0
    latest: dict = field(default_factory=dict)  # deletes too
    tombstones: dict = field(default_factory=dict)

    def __post_init__(self):
        self._evolve(self.workload.schema)

    def state(self):
        """What `state_of` must give for the table."""
        return dict(self.columns), spelt([each.row for each in self.latest.values() if not each.row["gone"]])

    def apply(self, write, commit, has_checkpoint=False):
        self._evolve(write.schema)
        if write.overwrites:
            regions = {row["region"] for row in write.rows}
            for key in self.latest.keys() - set(map(self._key, write.rows)) if self.rule == "event_time" else ():
                if (live := self._live(key)) and live.row["region"] in regions:
                    left_out = _Version(live.row | {"gone": True}, commit)
                    self.tombstones[key] = max(left_out, self.tombstones.get(key, left_out), key=self._age)
            self.drop(regions)
            self.latest |= {self._key(row): _Version(row, commit) for row in write.rows}
            return
        if write.truncate_below > self.truncated_below:
            self.truncated_below = write.truncate_below
            self.latest = {key: each for key, each in self.latest.items() if not self._is_truncated(each.row)}
        for row in write.rows:
            if self._is_truncated(row):
                continue
            version = _Version(row, commit, write.origin)
            if write.arrived_after is None:
                self._merge(version, has_checkpoint)
            else:
                self._backfill(version, write.arrived_after)

    def drop(self, regions):
        """A dropped row leaves no tombstone, so an earlier one counts again."""
        self.latest = {key: each for key, each in self.latest.items() if each.row["region"] not in regions}

    def alter(self, dropped, old, new):
        def altered(row):
            kept = {name: value for name, value in row.items() if name not in (dropped, old)}
            return {new: row[old]} | kept if old in row else kept

        self.columns = altered(self.columns)
        self.latest = {key: replace(each, row=altered(each.row)) for key, each in self.latest.items()}

    def _merge(self, version, has_checkpoint=False):
        row, key = dict(version.row), self._key(version.row)
        live, tombstone = self._live(key), self.tombstones.get(key)
        stored = live or (tombstone if self.rule == "event_time" else self.latest.get(key))
        # Writers that do not block each other may complete out of order. A tie goes to the commit requested later.
        if stored and (self._age(version), version.commit) < (self._age(stored), stored.commit):
            return
        if row["gone"] and (self.rule == "event_time" or has_checkpoint):
            highest = max(version, tombstone or version, key=self._age)
            self.tombstones[key] = replace(highest, commit=version.commit)
        if row["gone"] and not live:
            return
        for name in row.pop(UNCHANGED, ()):
            row[name] = live and live.row[name]
        if live and self.rule == "partial" and not row["gone"]:
            row = _combined(live.row, row)
        elif live and not row["gone"]:
            row = live.row | row  # a column that the write does not have keeps its value
        self.latest[key] = replace(version, row=row)

    def _backfill(self, version, arrived_after):
        """The row loses a tie to whatever came after its time, but still gives what that lacks."""
        key = self._key(version.row)

        def beats_it(stored):
            is_later = stored and stored.origin not in ("load", version.origin) and stored.commit > arrived_after
            return is_later and self._age(stored) >= self._age(version)

        live, tombstone = self._live(key), self.tombstones.get(key)
        if beats_it(tombstone):
            return
        if not beats_it(live):
            self._merge(version)
        elif self.rule == "partial":
            self.latest[key] = _Version(_combined(version.row, live.row), version.commit, live.origin)
        elif version.origin == "load" and self.workload.is_a_log and live.row["body"] is None:
            self.latest[key] = _Version(live.row | {"body": version.row["body"]}, version.commit, live.origin)

    def _evolve(self, schema):
        for column in schema:
            if column.name != UNCHANGED and self.columns.get(column.name) != pa.int64():
                self.columns[column.name] = column.type

    def _key(self, row):
        return row["id"], row["region"] if self.by_partition else None

    def _live(self, key):
        return stored if (stored := self.latest.get(key)) and not stored.row["gone"] else None

    def _age(self, version):
        return version.row[self.workload.ordering] if self.rule == "event_time" else 0

    def _is_truncated(self, row):
        return row.get(POSITION, 0) < self.truncated_below


def _combined(older, newer):
    counts = [row["n"] for row in (older, newer) if row.get("n") is not None]
    given = {name: value for name, value in newer.items() if value is not None}
    return older | given | {"n": sum(counts) if counts else None}


def state_of(table):
    """A table's column types and rows, but for the column that names the values which it lacks."""
    rows = table.scan().to_arrow()
    rows = rows.select([name for name in rows.column_names if name != "_lakewright_unavailable"])
    return {column.name: column.type for column in rows.schema}, spelt(rows)
