import lakewright as lw


def test_every_exported_name_resolves_to_the_object_of_that_name():
    assert {"Table", "OutsideWriter", "Clock", "ConfigError"} <= set(lw.__all__)
    assert [getattr(lw, name).__name__ for name in lw.__all__] == lw.__all__
