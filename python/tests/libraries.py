"""Other people's libraries on `nfs://` URLs. They are large, so lab/python/libraries runs this."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import dask.dataframe
import datasets
import pandas as pd
import pyarrow.dataset
import pyarrow.parquet
import pytest
import torch
from sites import Server, Site

EXAMPLES = Path(__file__).parents[1] / "examples"
FRAME = pd.DataFrame({"year": [2000 + n % 3 for n in range(90_000)], "n": range(90_000)}).assign(
    half=lambda frame: frame.n / 2, text=lambda frame: frame.n.astype(str)
)


def test_pyarrow_reads_columns_of_a_partitioned_dataset(site: Site) -> None:
    table = pyarrow.table(FRAME)
    pyarrow.parquet.write_to_dataset(table, site / "set", ["year"], filesystem=site.fs)
    assert len(list((site.local / "set").iterdir())) == 3
    dataset = pyarrow.dataset.dataset(site / "set", filesystem=site.fs, partitioning="hive")
    found = dataset.to_table(["n", "half"], filter=pyarrow.dataset.field("year") == 2001)
    assert found.sort_by("n").to_pydict() == FRAME[FRAME.year == 2001][["n", "half"]].to_dict(
        "list"
    )


@pytest.mark.parametrize("name", ["frame.parquet", "frame.csv.gz"])
def test_pandas_takes_a_url(site: Site, name: str) -> None:
    kind, frame = name.split(".")[1], FRAME[["n", "half"]]
    getattr(frame, f"to_{kind}")(site.url(name).removesuffix(site.query), index=False)
    found = getattr(pd, f"read_{kind}")(site.url(name).removesuffix(site.query))
    assert found.equals(frame) and (site.local / name).exists()


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_dask_takes_a_url(site: Site, scheduler: str) -> None:
    dask.dataframe.from_pandas(FRAME, npartitions=3).to_parquet(site.url("parts"))
    found = dask.dataframe.read_parquet(site.url("parts"), columns=["n"])
    assert found.n.sum().compute(scheduler=scheduler) == FRAME.n.sum()


def test_hugging_face_datasets_saves_loads_and_streams(site: Site, tmp_path: Path) -> None:
    url, frame = site.url("").removesuffix(site.query), FRAME.head(1000)
    datasets.Dataset.from_pandas(frame).save_to_disk(url + "/saved")
    assert datasets.load_from_disk(url + "/saved").to_dict() == frame.to_dict("list")
    frame.to_parquet(url + "/part-0.parquet")
    for streaming in (True, False):
        options = {"streaming": streaming, "cache_dir": str(tmp_path), "split": "train"}
        rows = datasets.load_dataset("parquet", data_files=url + "/*.parquet", **options)
        assert [row["n"] for row in rows] == list(range(1000))


def test_four_forked_workers_run_two_epochs_across_a_restart(server: Server) -> None:
    spec = importlib.util.spec_from_file_location("example", EXAMPLES / "data_loader.py")
    assert spec and spec.loader
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    url = f"{server.address}{server.export}/samples"
    example.make_samples(url, 1000)
    options = {"num_workers": 4, "multiprocessing_context": "fork", "shuffle": True}
    loader = torch.utils.data.DataLoader(example.Samples(url), batch_size=20, **options)
    for _ in range(2):
        seen = []
        for number, batch in enumerate(loader):
            if number == 10:
                server.kill()
                server.start()
            assert (batch == batch[:, :1, :1, :1]).all()
            seen += batch[:, 0, 0, 0].tolist()
        assert sorted(seen) == list(range(1000))


def test_a_tensor_is_a_buffer(site: Site) -> None:
    tensor = torch.randn(1000, 1000).to(torch.bfloat16)
    site.fs.pipe_file(site / "tensor", tensor)
    site.fs.read_into(site / "tensor", back := torch.empty_like(tensor))
    assert torch.equal(back, tensor)
    with pytest.raises(ValueError, match="contiguous"):
        site.fs.read_into(site / "tensor", back.T)


@pytest.mark.parametrize(
    ("example", "sign"), [("checkpoint.py", "equal"), ("data_loader.py", "mean is 499.5")]
)
def test_an_example_runs(server: Server, example: str, sign: str) -> None:
    command = [sys.executable, str(EXAMPLES / example), f"{server.address}{server.export}/new"]
    assert subprocess.check_output(command, text=True).count(sign) == 2
