"""Deciding between the decimal point and the decimal comma."""

import pytest

from tests.tables.reading import read, read_for, refusal, written


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a,y\n1.234,1\n", "a;y\n1,234;2\n"),
        ("a,y\n1.234,1.5\n", "a;y\n1,234;2\n"),
        ("a,y\n1.234,1\n0.5,3\n", "a;y\n1,234;2\n"),
        ("a;y\n1,5;1\n", "a,y\n1.234,2\n"),
        ("a\ty\n1.5\t1\n", "a\ty\n1,234\t2\n"),
        ("a\ty\n1.234\t1.5\n", "a\ty\n1,234\t2,5\n"),
    ],
)
def test_files_that_disagree_about_the_decimal_mark(first, second):
    written(first, "d/1.csv")
    written(second, "d/2.csv")
    assert "234' is ambiguous" in refusal("d")


def test_files_that_agree_settle_each_other():
    written("a;y\n45.000;1,5\n", "d/1.csv")
    written("a;y\n46.000;2\n", "d/2.csv")
    assert list(read("d").frame.a) == [45000, 46000]


def test_a_late_decimal_comma_settles_earlier_points(any_blocks):
    path = written("a;y\n" + "45.000;1\n" * 30 + "46.000;2,5\n")
    assert list(read(path).frame.a) == [45000] * 30 + [46000]
    assert "ambiguous" in refusal(written("a;y\n" + "45.000;1\n" * 30))
    assert list(read(written("a;y\n" + "45.000;1\n" * 99 + "0.125;2\n")).frame.a)[-2:] == [
        45,
        0.125,
    ]


@pytest.mark.parametrize(
    ("trained", "new", "value"),
    [
        ("a;y\n1;2,5\n2;3\n", "a\n45.000\n", 45000),
        ("a;y\n1;2,5\n2;3\n", "a;b\n1,234;1\n", 1.234),
        ("a,y\n1.5,2\n2,3\n", 'a,b\n"1,234",1\n', 1234),
        ("a;y\n1;2,5\n2;3\n", "a\n45.000\n0.5\n", 45),
    ],
)
def test_the_model_remembers_the_decimal_mark(trained, new, value):
    x, notes = read_for(read(written(trained)).schema, written(new, "new.csv"))
    assert x[0, 0] == value
    assert ("decimal_assumed" in notes) == (len(x) == 1)
