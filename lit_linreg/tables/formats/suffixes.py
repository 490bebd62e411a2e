"""A file's format goes by its suffix. One that is not listed here is taken for delimited text."""

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
FEATHER = (".feather", ".arrow", ".ipc")
JSON_LINES = (".jsonl", ".ndjson", ".json")
READSTAT = {  # Stata, SPSS and SAS, with the function of pyreadstat that reads each
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
NUMPY = ".npy"

# Of these groups, the first that a folder has is its table. The later ones often lie beside one.
IN_A_FOLDER = (
    (".csv", ".tsv", *PARQUET, *WORKBOOKS),
    (*FEATHER, *READSTAT, NUMPY, ".jsonl", ".ndjson"),
    (".json",),
    (".txt", ".dat", ".data"),
)

_TO_NPY = 'Save the features and the target each with numpy.save("x.npy", {})'
_TO_PARQUET = 'Convert it with pandas.{}.to_parquet("table.parquet")'
_NOT_READ = {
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
# What each format is called, and how to convert it.
NOT_READ = {suffix: advice for group, advice in _NOT_READ.items() for suffix in group}
