"""A table beside a plain dictionary that follows the same rules, one row at a time."""

import pyarrow as pa

import lakewright as lw

BASE = {
    "id": pa.string(),
    "seq": pa.int64(),
    "region": pa.string(),
    "status": pa.string(),
    "n": pa.int32(),
    "deleted": pa.bool_(),
}
REGIONS = ["eu", "us", None]


class KeepsHighest(lw.MergeRule):
    """The row with the higher `n`; of equals, the older."""

    def merge(self, older, newer):
        wins = pa.compute.greater(newer["n"].fill_null(0), older["n"].fill_null(0))
        return pa.table({name: pa.compute.if_else(wins, newer[name], older[name]) for name in older.column_names})


RULES = {
    "event_time": {},
    "commit_time": {"merge": "commit_time"},
    "partial": {"merge": "partial", "strategies": {"n": "increment"}},
    "first_wins": {"merge": "first_wins"},
    "custom": {"merge": KeepsHighest()},
}
LAYOUTS = {"table": {}, "partition": {"key_scope": "partition"}, "buckets": {"buckets": 2}}


class ModelledTable:
    checks_counts = True

    def __init__(self, location, rule, type, layout="table", version=9):
        self.rule, self.scoped, self.columns = rule, layout != "table", dict(BASE)
        contract = {"key": "id", "ordering": "seq", "partition_by": "region", "delete_marker": "deleted"}
        contract["version"] = version
        self.table = lw.Table.create(location, pa.schema(BASE), type=type, **contract, **RULES[rule], **LAYOUTS[layout])
        self.live, self.tombstones, self.past = {}, {}, {}

    def reopen(self, memory_budget=None):
        rule = RULES["custom"] if self.rule == "custom" else {}
        self.table = lw.Table.open(self.table.location, memory_budget=memory_budget, **rule)

    def add_column(self):
        self.columns[f"extra{len(self.columns)}"] = pa.string()

    def widen(self):
        self.columns["n"] = pa.int64()

    def write(self, verb, rows):
        rows = [{name: row.get(name, row.get("status")) for name in self.columns} for row in rows]
        if self.scoped:  # a delete with a null partition that finds no row there may be refused
            found = () if verb == "insert_overwrite" else self.live
            rows = [row for row in rows if not row["deleted"] or row["region"] or self._key(row) in found]
        before = len(self.live)
        commit = getattr(self.table, verb)(pa.Table.from_pylist(rows, pa.schema(self.columns)))
        if verb == "insert_overwrite":
            self._overwrite(rows)
        else:
            for key in dict.fromkeys(map(self._key, rows)):
                self._apply(key, [row for row in rows if self._key(row) == key], self.live, self.tombstones)
            growth = commit.summary.rows_inserted - commit.summary.rows_deleted
            assert growth == len(self.live) - before or not self.checks_counts
        self.past[commit.requested] = self.expected()

    def delete_partition(self, region):
        commit = self.table.delete_partitions([f"region={region or '__HIVE_DEFAULT_PARTITION__'}"])
        self.live = {key: row for key, row in self.live.items() if row["region"] != region}
        self.past[commit.requested] = self.expected()

    def compact(self):
        self.table.maintenance.compact()
        assert spelt(self.table.scan("read_optimized").to_arrow()) == self.expected()

    def clean(self):
        earliest = self.table.maintenance.clean(retain_commits=2).earliest_retained or ""
        self.past = {time: rows for time, rows in self.past.items() if time >= earliest}

    def expected(self):
        return spelt(self.live.values())

    def _key(self, row):
        return row["id"], row["region"] if self.scoped else None

    def _overwrite(self, rows):
        regions = {row["region"] for row in rows if not row["deleted"]}
        dropped = {key: self.live.pop(key) for key, row in list(self.live.items()) if row["region"] in regions}
        for key in dropped.keys() - set(map(self._key, rows)) if self.rule not in ("commit_time", "first_wins") else ():
            self._bury(key, dropped[key] | {"deleted": True}, self.tombstones)
        for key in dict.fromkeys(map(self._key, rows)):
            own, fresh = [row for row in rows if self._key(row) == key], {}
            self._apply(key, own, fresh, buried := {})
            if not fresh:
                self._apply(key, own, self.live, self.tombstones)
            elif buried:
                self._bury(key, buried[key], self.tombstones)
            self.live |= fresh

    def _apply(self, key, rows, live, tombstones):
        tombstone, was_live = tombstones.get(key), key in live
        stored = live.pop(key, None) or tombstone
        combines = self.rule in ("custom", "partial")
        floor = tombstone["seq"] if combines and tombstone else -1
        versions = [stored] if stored else []
        late = []
        for row in rows:
            seen = [version["seq"] for version in (*versions, tombstone if floor >= 0 else row)]
            highest = max((seq for seq in seen if seq is not None), default=None)
            if row["deleted"] or not was_live or row["seq"] >= floor:
                versions.append(row if row["seq"] is not None else {**row, "seq": highest})
            elif self.rule == "partial" and row["seq"] >= stored["seq"]:  # an overwrite stored it below its tombstone
                versions.append(row)
                late.append(row)
        if any(version["deleted"] and version["seq"] >= stored["seq"] for version in versions if late):
            versions = [version for version in versions if not any(version is row for row in late)]
        result = self._merge(versions)
        if not result["deleted"]:
            live[key] = result
        for version in versions if combines else [result]:
            if version["deleted"] and (version["seq"] is not None or self.rule == "first_wins"):
                self._bury(key, version, tombstones)

    def _bury(self, key, delete, tombstones):
        tombstones[key] = max(delete, tombstones.get(key, delete), key=lambda version: version["seq"] or 0)

    def _merge(self, versions):
        def by_seq(some):
            return sorted(some, key=lambda version: -1 if version["seq"] is None else version["seq"])

        if self.rule == "commit_time":
            return versions[-1]
        if self.rule == "first_wins":
            first = versions[0]
            return first if first["deleted"] else by_seq([first, *(v for v in versions if v["deleted"])])[-1]
        ordered = by_seq(versions)
        if self.rule == "event_time" or ordered[-1]["deleted"]:
            return ordered[-1]
        start = max((n + 1 for n, version in enumerate(ordered) if version["deleted"]), default=0)
        if self.rule == "custom":
            return max((v for v in versions if any(v is other for other in ordered[start:])), key=lambda v: v["n"] or 0)
        result = dict(ordered[start])
        for version in ordered[start + 1 :]:
            given = {name: value for name, value in version.items() if value is not None}
            result |= given | ({"n": given["n"] + (result["n"] or 0)} if "n" in given else {})
        return result


def spelt(rows):
    """Without nulls, so that rows from before a column was added compare equal."""
    rows = rows.to_pylist() if isinstance(rows, pa.Table) else rows
    return sorted(sorted((name, value) for name, value in row.items() if value is not None) for row in rows)


def random_rows(rng, step):
    """Few keys and close ordering values, so that rows collide, tie and arrive late."""
    rows = []
    for serial in range(rng.choice([1, 4, 25])):
        deleted = rng.random() < 0.25
        seq = None if deleted and rng.random() < 0.3 else rng.randrange(step, step + 5)
        values = {"status": rng.choice([f"{step}-{serial}", None]), "n": rng.choice([1, 2, 3, None])}
        rows.append(
            {"id": f"k{rng.randrange(10)}", "seq": seq, "region": rng.choice(REGIONS), "deleted": deleted, **values}
        )
    return rows


def play(model, rng, step):
    """One random step of a history."""
    match rng.choice(
        [*["upsert"] * 6, "bulk_insert", "overwrite", "drop", "compact", "clean", "reopen", "add", "widen"]
    ):
        case "upsert" | "bulk_insert" as verb:
            model.write(verb, random_rows(rng, step))
        case "overwrite":
            region = rng.choice(REGIONS)
            rows = [row | {"region": region} for row in random_rows(rng, step)]
            model.write("insert_overwrite", [*rows, {**rows[0], "id": "anchor", "seq": step, "deleted": False}])
        case "drop":
            model.delete_partition(rng.choice(REGIONS))
        case "compact":
            model.compact()
        case "clean":
            model.clean()
        case "reopen":
            model.reopen(memory_budget=rng.choice([None, 2048]))
        case "add":
            model.add_column()
        case "widen":
            model.widen()
