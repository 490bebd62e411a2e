"""Which files of a folder make up its table."""

import gzip

from tests.tables.reading import HALVES, read, refusal, same, text_of, written


def gzipped(frame, name):
    written(gzip.compress(text_of(frame).encode()), name)


def test_the_files_may_differ_in_their_compression():
    written(text_of(HALVES[0]), "d/a.csv")
    gzipped(HALVES[1], "d/b.csv.gz")
    same(read("d"))


def test_one_compression_does_not_hide_two_formats():
    gzipped(HALVES[0], "d/a.csv.gz")
    HALVES[1].to_parquet("d/b.parquet.gz", compression="gzip")
    assert "several kinds (.csv, .parquet)" in refusal("d")


def test_a_compressed_copy_is_not_counted_twice():
    written(text_of(HALVES[0]), "d/a.csv")
    gzipped(HALVES[0], "d/a.csv.gz")
    assert "holds both a.csv and a.csv.gz" in refusal("d")
    same(read("d/*.csv"), HALVES[0])
