"""What we rely on in the shape of DuckDB's parse tree."""

import pytest

from lakewright.execution import sql_tree


def test_a_changed_tree_is_printed_as_sql():
    (select,) = sql_tree.parse("SELECT a FROM source")
    select["select_list"].append(sql_tree.parse_expression("b"))
    assert sql_tree.to_sql(select).replace('"', "") == "SELECT a, b FROM source"


def test_tables_are_found_at_any_depth():
    tree = sql_tree.parse("FROM source JOIN 'rates.csv' USING (a) WHERE a IN (FROM main.other)")
    assert sorted(sql_tree.table_names(tree)) == [("main", "other"), ("rates.csv",), ("source",)]


def test_the_arguments_of_a_function_are_columns_and_constants():
    column, *constants = sql_tree.arguments(sql_tree.parse_expression("f(a.b, 'it''s', 1.50, NULL)"))
    assert (sql_tree.column_path(column), sql_tree.is_constant(column)) == (["a", "b"], False)
    assert list(map(sql_tree.constant_text, constants)) == ["it's", "1.50", None]


def test_text_that_is_not_a_query_is_refused():
    with pytest.raises(sql_tree.SqlSyntaxError, match="SELEC"):
        sql_tree.parse("SELEC 1")
