import pytest

from lakewright.errors import ConfigError

HEADER = "id,seq,consent\n"


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(
    "query",
    [
        "FROM source WHERE consent",
        "SELECT id, seq FROM (FROM source WHERE consent)",
        "WITH kept AS (FROM source WHERE consent) SELECT id + 0 AS id, seq, ln(consent::INT) AS n FROM kept",
        "FROM source JOIN (SELECT true AS consent, 'yes' AS word) USING (consent)",
        "SELECT s.* FROM (SELECT true AS ok) AS answers, source AS s WHERE s.consent = ok",
        "FROM source SEMI JOIN (SELECT true AS ok) ON consent = ok",
        "SELECT * EXCLUDE (unnest) FROM source, unnest([1]) WHERE consent",
    ],
)
def test_an_update_that_is_filtered_out_deletes_its_row(shop, query, cut):
    shop.configure(drops={"transform": query})
    batches = ["1,1,true\n2,5,true\n3,1,true\n4,1,false\n", "1,2,false\n2,4,false\n3,1,\n4,1,true\n", "1,1,true\n"]
    shop.feed(*(HEADER + rows for rows in (batches if cut else ["".join(batches)])))
    assert (shop.column("id"), shop.quarantined()) == ([2, 4], [])


def test_a_computed_key_is_deleted_in_whatever_partition_it_is(shop):
    query = "SELECT code[2:]::INT AS id, seq, region FROM source WHERE region = 'eu' AND code <> 'Total'"
    shop.configure(partition_by="region", drops={"transform": query})
    shop.feed("code,seq,region\nA1,1,eu\nA2,1,eu\n", "code,seq,region\nA1,2,us\nTotal,2,eu\nA2,,us\n")
    assert (shop.rows(), shop.quarantined()) == ([(2, 1, "eu")], [])


def test_a_delete_that_holds_only_its_key_is_not_filtered_out(shop):
    shop.configure(delete_marker="gone", drops={"transform": "FROM source WHERE consent"})
    shop.feed("id,seq,consent,gone\n1,1,true,\n2,1,true,\n", "id,seq,consent,gone\n1,,,true\n")
    assert shop.column("id") == [2]


def test_a_filtered_file_needs_no_delete_marker(shop):
    shop.configure(
        delete_marker="deleted", columns={"consent": "boolean"}, drops={"transform": "FROM source WHERE consent"}
    )
    shop.feed(HEADER + "1,1,true\n2,1,true\n1,2,false\n")
    assert shop.column("id") == [2]


def test_one_of_a_rows_items_may_be_filtered_out(shop):
    shop.configure(drops={"transform": "FROM (SELECT seq, unnest(items, recursive := true) FROM source) WHERE n > 0"})
    line = '{"seq": %d, "items": [{"id": 1, "n": 1}, {"id": 2, "n": %d}]}\n'
    shop.feed(line % (1, 1), line % (2, 0), suffix="jsonl")
    assert shop.column("id") == [1]


def test_a_load_is_filtered_as_changes_are(shop):
    shop.configure(load={"transform": "FROM source WHERE consent"})
    shop.put("export/a.csv", HEADER + "1,1,true\n1,2,false\n2,1,true\n")
    shop.load()
    assert shop.column("id") == [2]


def test_a_partial_update_that_says_nothing_of_the_filter_deletes_nothing(shop):
    shop.configure(merge="partial", drops={"transform": "FROM source WHERE consent"})
    shop.feed(HEADER + "1,1,true\n2,1,true\n", HEADER + "1,2,\n2,2,false\n")
    assert shop.column("id") == [1]


@pytest.mark.parametrize(
    ("table", "source"),
    [({}, {"filtered_rows": "ignore"}), ({"merge": "partial", "strategies": {"n": "increment"}}, {})],
)
def test_filtered_events_are_only_passed_over(shop, table, source):
    shop.configure(**table, drops={"transform": "SELECT *, 1 AS n FROM source WHERE consent", **source})
    shop.feed(HEADER + "1,1,true\n", HEADER + "1,2,false\n")
    assert shop.rows() == [(1, 1, True, 1)]


def test_sources_that_share_an_input_must_say_what_a_filter_means(shop):
    def configure(**settings):
        queries = {"yes": "FROM source WHERE consent", "no": "FROM source WHERE NOT consent"}
        shop.configure(
            sources={name: {"files": "changes/*", "transform": q, **settings} for name, q in queries.items()}
        )

    configure()
    with pytest.raises(ConfigError, match="filtered_rows: ignore"):
        shop.feed(HEADER + "1,1,true\n2,1,false\n")
    configure(filtered_rows="ignore")
    shop.ingest()
    assert shop.column("id") == [1, 2]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id, max(seq) AS seq FROM source WHERE consent GROUP BY id",
        "SELECT DISTINCT id, seq FROM source JOIN (SELECT true AS consent) USING (consent);",
        "SELECT id, seq FROM (SELECT *, row_number() OVER (PARTITION BY id) AS n FROM source) WHERE n = 1 AND consent",
    ],
)
def test_a_filter_that_cannot_delete_stops_once_it_drops_a_row(shop, query):
    shop.configure(drops={"transform": query})
    shop.feed(HEADER + "1,1,true\n")
    with pytest.raises(ConfigError, match=r"1.csv: its `transform` filters some.*`filtered_rows: ignore`"):
        shop.feed(HEADER + "1,2,false\n2,1,true\n")
    shop.configure(drops={"transform": query, "filtered_rows": "ignore"})
    shop.ingest()
    assert shop.column("id") == [1, 2]


@pytest.mark.parametrize(
    "query",
    [
        "WITH r AS (SELECT *, rank() OVER (PARTITION BY id ORDER BY seq DESC) AS n FROM source) FROM r WHERE n = 1",
        "FROM source AS s WHERE seq = (SELECT max(seq) FROM source WHERE id = s.id)",
    ],
)
def test_a_filter_that_picks_one_row_of_each_key_needs_no_setting(shop, query):
    shop.configure(drops={"transform": query})
    shop.feed(HEADER + "1,1,true\n1,2,true\n2,1,true\n")
    assert shop.column("seq") == [2, 1]
