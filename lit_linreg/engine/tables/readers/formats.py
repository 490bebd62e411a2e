"""The file formats, by suffix. A file whose suffix is not listed here is read as delimited text."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Any

import pyarrow as pa

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
FEATHER = (".feather", ".arrow", ".ipc")
JSON_LINES = (".jsonl", ".ndjson", ".json")
NUMPY = ".npy"
# The formats of Stata, SPSS and SAS, each with the function of pyreadstat that reads it.
READSTAT = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}

# A folder's table is made of the files of the first of these groups that the folder has. Files of
# the later groups, such as a README.txt, often lie beside a table without being part of it.
FOLDER_PRIORITY = (
    (".csv", ".tsv", *PARQUET, *WORKBOOKS),
    (*FEATHER, *READSTAT, NUMPY, ".jsonl", ".ndjson"),
    (".json",),
    (".txt", ".dat", ".data"),
)

# For each suffix of compression, the function that wraps a binary stream to decompress it.
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lzma": lzma.open,
    ".zst": partial(pa.CompressedInputStream, compression="zstd"),
    ".zstd": partial(pa.CompressedInputStream, compression="zstd"),
}

_TO_NPY = 'Save the features and the target each with numpy.save("x.npy", {})'
_TO_PARQUET = 'Convert it with pandas.{}.to_parquet("table.parquet")'
_UNSUPPORTED_GROUPS = {
    (".npz",): ("a NumPy archive", _TO_NPY.format("numpy.load(path)[name]")),
    (".pt", ".pth"): ("a PyTorch file", _TO_NPY.format("tensor.float().numpy()")),
    (".safetensors",): ("a safetensors file", _TO_NPY.format("load_file(path)[name]")),
    (".mat",): ("a MATLAB file", _TO_NPY.format("scipy.io.loadmat(path)[name]")),
    (".h5", ".hdf5", ".hdf"): ("an HDF5 file", _TO_PARQUET.format("read_hdf(path)")),
    (".pkl", ".pickle"): ("a pickle", _TO_PARQUET.format("read_pickle(path)")),
    (".orc",): ("an ORC file", _TO_PARQUET.format("read_orc(path)")),
    (".xml",): ("an XML file", _TO_PARQUET.format("read_xml(path)")),
    (".html", ".htm"): ("a web page", _TO_PARQUET.format("read_html(path)[0]")),
    (".avro",): ("an Avro file", "Convert it with polars.read_avro(path).write_parquet(...)"),
    (".rds", ".rda", ".rdata"): ("an R file", 'In R, save it with write.csv(table, "table.csv")'),
    (".sqlite", ".sqlite3", ".db", ".duckdb", ".mdb", ".accdb"): (
        "a database",
        "Export the table as CSV or Parquet",
    ),
    (".numbers", ".pdf", ".docx"): ("a document", "Export the table as CSV or Excel"),
    (".tar", ".tgz", ".7z", ".rar"): ("an archive", "Unpack it, and name the folder"),
}
# For each suffix that is recognised but not read: what its format is called, and how to convert it.
UNSUPPORTED = {suffix: advice for group, advice in _UNSUPPORTED_GROUPS.items() for suffix in group}


def format_suffix(path: PurePath) -> str:
    """Return the lower-case suffix that names a file's format, such as ".csv" for t.csv.gz."""
    if path.suffix.lower() in (*DECOMPRESSORS, ".zip", ".snappy"):
        path = path.with_suffix("")
    return path.suffix.lower()
