"""RDS files, BIOM tables, zarr stores, zip archives and Dask arrays."""

import gzip
import shutil
import sys
import zipfile
from compression import zstd
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from perseo_cv.data.pipeline import as_dataset
from perseo_cv.errors import InputError
from perseo_cv.io.readers import files
from perseo_cv.io.readers.read import read

RDS_DIRECTORY = Path(__file__).parent / "files" / "r_rds"
BIOM_PATH = Path(__file__).parent / "files" / "biom_json" / "table.biom"
COUNTS = pd.DataFrame({"a": {"g1": 1, "g2": 3}, "b": {"g1": 2, "g2": 4}})


@pytest.fixture
def zip_writer(tmp_path):
    def write_zip(contents_by_name):
        with zipfile.ZipFile(tmp_path / "archive.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in contents_by_name.items():
                archive.writestr(name, content)
        return tmp_path / "archive.zip"

    return write_zip


def test_rds_matrix_gives_counts():
    dataset = read(RDS_DIRECTORY / "counts.rds")
    assert (dataset.values.shape, dataset.kind) == ((20, 6), "count")
    assert dataset.matrix.loc["g1"].to_dict() == {"s1": 45, "s2": 35, "s3": 55, "s4": 49, "s5": 53, "s6": 50}


@pytest.mark.parametrize("name", ["matrix", "data_frame", "tibble"])
def test_rds_keeps_ids_missing_values_and_ordered_factors(name):
    dataset = read(RDS_DIRECTORY / f"{name}.rds", RDS_DIRECTORY / "samples.rds")
    np.testing.assert_array_equal(dataset.values, [[1, np.nan], [3, 4]])
    assert (list(dataset.features), list(dataset.annotation)) == (["g1", "g2"], [])
    assert (dataset.samples["stage"] > "low").to_dict() == {"a": True, "b": False}


@pytest.mark.parametrize("name", ["unnamed", "call"])
def test_other_r_objects_are_rejected_and_not_evaluated(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="neither a data frame nor a dense matrix"):
        read(RDS_DIRECTORY / f"{name}.rds")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("path", "module", "extra"), [(RDS_DIRECTORY / "counts.rds", "rdata", "rds"), (BIOM_PATH, "biom", "biom")]
)
def test_missing_library_error_names_the_extra(monkeypatch, path, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"perseo-cv\[{extra}\]"):
        read(path)


def test_biom_is_read_from_json_hdf5_and_a_qiime_artifact(tmp_path, zip_writer):
    biom, h5py = pytest.importorskip("biom"), pytest.importorskip("h5py")
    with h5py.File(tmp_path / "table.biom", "w") as file:
        biom.load_table(str(BIOM_PATH)).to_hdf5(file, "test")
    artifact = zip_writer({"id/VERSION": "2", "id/data/feature-table.biom": (tmp_path / "table.biom").read_bytes()})
    for path in (BIOM_PATH, tmp_path / "table.biom", artifact):
        dataset = read(path)
        assert (dataset.values.shape, dataset.kind, list(dataset.samples["group"])) == ((8, 6), "count", list("aaabbb"))
        np.testing.assert_array_equal(dataset.values.toarray()[0], [2536, 1308, 130, 485, 0, 476])


def test_other_json_is_rejected(table_writer):
    pytest.importorskip("biom")
    with pytest.raises(InputError, match="not a complete BIOM table"):
        read(table_writer('{"a": [1, 2]}'))


@pytest.mark.parametrize(
    "contents_by_name",
    [
        {"counts.csv": COUNTS.to_csv(), "__MACOSX/._counts.csv": "\0"},
        {"run/counts.csv.zst": zstd.compress(COUNTS.to_csv().encode())},
        {"run/a.txt": "g1\t1\ng2\t3\n", "run/b.txt": "g1\t2\ng2\t4\n"},
    ],
)
def test_zip_archive_is_read_as_its_content(zip_writer, contents_by_name):
    assert read(zip_writer(contents_by_name)).matrix.to_dict() == COUNTS.to_dict()


def test_damaged_oversized_and_compressed_containers_are_rejected(tmp_path, zip_writer, monkeypatch):
    monkeypatch.setattr(files, "RATIO_EXEMPT_BYTES", 1000)
    path = zip_writer({"counts.csv": "0" * 1_000_000})
    with pytest.raises(InputError, match="times the compressed size"):
        read(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="corrupt or truncated"):
        read(path)
    (tmp_path / "counts.gz").write_bytes(gzip.compress(COUNTS.to_parquet()))
    with pytest.raises(InputError, match="Decompress it first"):
        read(tmp_path / "counts.gz")


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_anndata_is_read_from_zarr_and_with_a_dask_array(tmp_path, convert):
    anndata, dask_array = pytest.importorskip("anndata"), pytest.importorskip("dask.array")
    obs, var = pd.DataFrame(index=COUNTS.columns), pd.DataFrame(index=COUNTS.index)
    anndata.AnnData(convert(COUNTS.T.to_numpy()), obs, var).write_zarr(tmp_path / "cells.zarr")
    archive = shutil.make_archive(tmp_path / "cells", "zip", tmp_path / "cells.zarr")
    lazy_values = dask_array.from_array(COUNTS.T.to_numpy(), chunks=(1, 2)).map_blocks(convert)
    for dataset in (read(tmp_path / "cells.zarr"), read(archive), as_dataset(anndata.AnnData(lazy_values, obs, var))):
        assert dataset.matrix.to_dict() == COUNTS.to_dict()
