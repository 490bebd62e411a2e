"""Tables at URLs: the same results as from a local disk, few and small requests, and failures."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import lit_linreg
from lit_linreg.engine.locations import locate
from lit_linreg.engine.tables.readers import chunk, csv, npy, remote
from lit_linreg.engine.tables.readers.chunk import Layout
from lit_linreg.engine.tables.readers.paths import find_files
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.errors import InputError
from tests.s3_server import HANG_UP
from tests.support import agree, close, finish, saved, start, with_bias

X = np.random.default_rng(0).normal(size=(3000, 3))
Y = X @ [1.0, -2.0, 3.0] + np.random.default_rng(1).normal(size=len(X))
FRAME = pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=Y)
EXPECTED = np.linalg.lstsq(np.c_[np.ones(len(X)), X], Y, rcond=None)[0]
WRITERS = {
    "t.csv": lambda name: FRAME.to_csv(name, index=False),
    "t.csv.gz": lambda name: FRAME.to_csv(name, index=False),
    "t.csv.zip": lambda name: FRAME.to_csv(name, index=False),
    "t.parquet": lambda name: FRAME.to_parquet(name, row_group_size=300),
    "t.feather": FRAME.to_feather,
    "t.xlsx": lambda name: FRAME.to_excel(name, index=False),
    "t.dta": lambda name: FRAME.to_stata(name, write_index=False),
    "x.npy": lambda name: np.save(name, X),
    "by_columns.npy": lambda name: np.save(name, np.asfortranarray(X)),
    "x.npz": lambda name: scipy.sparse.save_npz(name, scipy.sparse.csr_array(X)),
}


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(remote, "MIN_READ_AHEAD", 4000)
    monkeypatch.setattr(remote, "MAX_READ_AHEAD", 16_000)
    monkeypatch.setattr(csv, "BLOCK_BYTES", 16_000)
    monkeypatch.setattr(csv, "SEARCH_BYTES", 4000)
    monkeypatch.setattr(chunk, "CHUNK_CELLS", 1)
    monkeypatch.setattr(npy, "BY_COLUMNS_BYTES", 30_000)


def upload(url):
    """Copy every file of the working folder to `url`."""
    for file in filter(Path.is_file, Path().rglob("*")):
        (locate(url) / file.as_posix()).write_bytes(file.read_bytes())


def written(name, url):
    """Write the table in the format of `name`, and return its URL and its target."""
    WRITERS[name](name)
    np.save("y.npy", Y)
    upload(url)
    return f"{url}/{name}", f"{url}/y.npy" if ".np" in name else "y"


def coefficients(path, target, **options):
    return with_bias(lit_linreg.fit(path, target, **options).results.analytic)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_least_squares_solution(name, memory, small_pieces):
    close(coefficients(*written(name, memory)), EXPECTED)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "x.npy"])
def test_a_file_is_streamed_and_not_copied_whole(name, s3, small_pieces):
    path, target = written(name, s3.url)
    s3.server.requests.clear()
    close(coefficients(path, target), EXPECTED)
    sizes = [each.bytes_sent for each in s3.server.requests if each.key == name]
    # Arrow reads the last 64 KiB of a Parquet file to find its footer.
    largest = max(size for size in sizes if size != 2**16)
    assert largest < Path(name).stat().st_size / 2.5


def test_shards_are_in_the_order_of_their_targets(memory):
    for number, rows in enumerate(np.split(X, 12)):
        np.save(f"x{number}.npy", rows)
    np.save("y.npy", Y)
    upload(memory)
    close(coefficients(f"{memory}/x*.npy", locate(f"{memory}/y.npy")), EXPECTED)


def test_folders_and_globs_find_what_they_find_on_a_disk(s3):
    names = (
        "a.csv a-b.csv a/1.csv a/b/2.csv a/_SUCCESS a/_tmp/3.csv .hid.csv _u.csv a.b/4.csv [x].csv"
    )
    for name in names.split():
        Path("t", name).parent.mkdir(parents=True, exist_ok=True)
        Path("t", name).write_text("y\n1\n")
    s3.upload(Path("t"))
    s3.put("t/a/", b"")
    for pattern in [
        "t",
        "t/",
        "t/*",
        "t/*.csv",
        "t/?.csv",
        "t/**",
        "t/**/*.csv",
        "t/a*/*",
        "*/a",
        "t/[x].csv",
        "t/.*",
    ]:
        local = [f"{s3.url}/{file.as_posix()}" for file in find_files(pattern)]
        assert list(map(str, find_files(f"{s3.url}/{pattern}"))) == local, pattern


def test_partitions_are_columns_and_one_of_them_can_be_predicted(memory):
    FRAME.assign(side=np.where(X[:, 0] > 0, "up", "down")).to_parquet("t", partition_cols="side")
    shutil.make_archive("z", "zip", "t")
    upload(memory)
    local = lit_linreg.fit("t", "y")
    for name in ("t", "z.zip", "t/*/*.parquet"):
        model = lit_linreg.fit(f"{memory}/{name}", "y")
        close(with_bias(model.results.analytic), with_bias(local.results.analytic), rtol=0)
    close(model.predict(f"{memory}/t/side=up"), local.predict("t/side=up"), rtol=0)


@pytest.mark.parametrize("path", ["t", "t/*.parquet", "t/part=1", "*/part=1/*"])
def test_a_delta_lake_table_is_refused(path, memory):
    for name in ("t/a.parquet", "t/part=1/b.parquet", "t/_delta_log/0.json"):
        locate(f"{memory}/{name}").write_bytes(b"x")
    with pytest.raises(InputError, match=f"{memory}/t is a Delta Lake table"):
        find_files(f"{memory}/{path}")


@pytest.mark.slow
def test_a_long_listing_is_complete_and_takes_few_requests(s3):
    urls = [s3.put(f"t/{number:04}/part.csv", b"y\n1\n") for number in range(1010)]
    assert list(map(str, find_files(f"{s3.url}/t"))) == urls
    assert len(s3.server.requests) < 8


def test_files_are_not_stamped_one_by_one(s3):
    for number in range(12):
        s3.put(f"t/{number}.csv", b"y\n1\n2\n")
    source = Source(f"{s3.url}/t", Layout())
    assert sum(each.size for each in source.chunks(["y"], "Reading")) == 24
    assert [each.method for each in s3.server.requests if ".csv" in each.key] == ["GET"] * 24


def test_a_file_that_is_replaced_during_a_pass_is_noticed(s3):
    source = Source(s3.put("t.csv", b"y\n1\n2\n"), Layout())
    chunks = iter(source.chunks(["y"], "Reading"))
    next(chunks)
    s3.put("t.csv", b"y\n3\n4\n")
    with pytest.raises(InputError, match=r"t\.csv changed while it was being read"):
        list(chunks)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.zip", "t.parquet", "x.npy", "x.npz", "t.dta"])
def test_a_store_that_goes_away_is_not_taken_for_a_damaged_file(name, s3, small_pieces, refused):
    path, target = written(name, s3.url)
    reads = []

    def fault(request):
        if request.method == "GET" and request.key == name:
            reads.append(request)
        return HANG_UP if len(reads) >= (1 if name == "t.dta" else 4) else None

    s3.server.fault = fault
    error = refused(f"fit --data.path {path} --data.target {target}")
    assert error.startswith(f"Error: Cannot read {path}: the store failed")


def test_what_cannot_be_read_is_named(s3, refused):
    fit = "fit --data.target y --data.path"
    for path in (f"{s3.url}/t.csv", f"{s3.url}/*.csv", "s3://no-bucket/t.csv", "s3://no-bucket"):
        assert f"There is no file {path}" in refused(fit, path)
    path = s3.put("t.csv", b"y\n1\n")
    assert "cache_dir must be on a local disk" in refused(fit, path, "--data.cache_dir", s3.url)
    assert "hunter2" not in refused(fit, f"{path}?X-Amz-Signature=hunter2")
    s3.server.fault = lambda request: 403
    assert f"Cannot read {path}: access is denied" in refused(fit, path)


def test_the_cache_is_used_until_the_object_changes(s3):
    options = {"solver": "sgd", "memory_mb": 0.001, "cache_dir": "cache"}
    path = s3.put("t.csv", b"x,y\n" + b"1,2\n2,4\n3,7\n" * 50)
    close(coefficients(path, "y", **options)[1], 2.5)
    s3.server.requests.clear()
    close(coefficients(path, "y", **options)[1], 2.5)
    assert {each.method for each in s3.server.requests} == {"HEAD"}
    s3.put("t.csv", b"x,y\n" + b"1,2\n2,4\n3,8\n" * 50)
    close(coefficients(path, "y", **options)[1], 3.0)


def test_a_run_finds_its_data_again(memory, lit):
    path, _ = written("t.csv", memory)
    lit(f"fit --data.path {path} --data.target y --model.solver analytic --run_dir run")
    assert f"path: {path}" in Path("run/config.yaml").read_text()
    lit("test --ckpt_path run --output scores.json")
    assert str(saved()["analytic"]["test"]["rmse"][0])[:10] in Path("scores.json").read_text()
    lit(f"predict --ckpt_path run --data.path {path} --output out.csv")
    assert len(pd.read_csv("out.csv")) == len(FRAME)


@pytest.mark.slow
def test_two_ranks_agree_with_one(s3, lit):
    path, _ = written("t.parquet", s3.url)
    line = "fit --data.target y --model.solver analytic --data.memory_mb 0.01 --data.cache_dir c"
    lit(f"{line} --data.path t.parquet --run_dir one")
    finish(start(f"{line} --data.path {path} --run_dir two --trainer.devices 2"))
    agree(saved("one"), saved("two"))
