"""Complete files with synthetic values, compared with the sample columns as pandas reads them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from perseo_cv.data.pipeline import as_dataset
from perseo_cv.errors import InputError
from perseo_cv.io.readers.read import read

FILES_DIRECTORY = Path(__file__).parent / "files"
SIX_SAMPLE_IDS, TWELVE_SAMPLE_IDS = ([f"s{i:02}" for i in range(1, n + 1)] for n in (6, 12))
FRACTION_IDS = [f"F{i}" for i in range(1, 7)]


def read_with_pandas(file_name):
    return pd.read_csv(FILES_DIRECTORY / file_name, sep=None, engine="python")


@pytest.mark.parametrize(
    ("file_name", "layer", "sample_ids", "column_template", "kind"),
    [
        ("fragpipe.tsv", "Spectral Count", TWELVE_SAMPLE_IDS, "{} Spectral Count", "count"),
        ("proteome_discoverer.txt", None, FRACTION_IDS, "Abundances Normalized {} Sample", "positive"),
        ("proteome_discoverer.txt", "Abundance", FRACTION_IDS, "Abundance {} Sample", "positive"),
        ("mzmine.csv", None, [f"{file_name}.mzML" for file_name in SIX_SAMPLE_IDS], "{} Peak area", "positive"),
        ("tmt_integrator.tsv", None, SIX_SAMPLE_IDS, "{}", "real"),
        ("bracken.tsv", None, SIX_SAMPLE_IDS, "{}_num", "count"),
        ("bracken.tsv", "frac", SIX_SAMPLE_IDS, "{}_frac", "unit"),
        ("one.bracken", None, ["one"], "new_est_reads", "count"),
        ("methylkit.txt", "coverage", ["methylkit"], "coverage", "count"),
    ],
)
def test_only_sample_columns_become_values(file_name, layer, sample_ids, column_template, kind):
    dataset = read(FILES_DIRECTORY / file_name, layer=layer)
    assert (list(dataset.sample_ids), dataset.kind) == (sample_ids, kind)
    np.testing.assert_allclose(
        dataset.values,
        read_with_pandas(file_name)[[column_template.format(sample) for sample in sample_ids]],
        rtol=1e-14,
    )


def test_fragpipe_zeros_are_missing():
    dataset = read(FILES_DIRECTORY / "fragpipe.tsv", pd.DataFrame(index=TWELVE_SAMPLE_IDS))
    np.testing.assert_array_equal(
        dataset.values, read_with_pandas("fragpipe.tsv").filter(like="MaxLFQ").replace(0, np.nan)
    )
    assert (dataset.values.shape, dataset.kind) == ((60, 12), "positive")


@pytest.mark.parametrize("id_template", ["{}", "{}.mzML", "{}.mzML Peak area"])
def test_sample_ids_follow_the_spelling_in_the_sample_table(id_template):
    ids = [id_template.format(name) for name in SIX_SAMPLE_IDS]
    assert list(read(FILES_DIRECTORY / "mzmine.csv", pd.DataFrame(index=ids[::-1])).sample_ids) == ids


def test_methylkit_gives_proportions_of_one_sample():
    dataset = read(FILES_DIRECTORY / "methylkit.txt")
    np.testing.assert_allclose(dataset.values, read_with_pandas("methylkit.txt")[["freqC"]] / 100)
    assert dataset.kind == "unit"


def test_humann_unmapped_and_unintegrated_rows_are_dropped():
    frame = pd.read_csv(FILES_DIRECTORY / "humann.tsv", sep="\t", index_col=0)
    for dataset in (read(FILES_DIRECTORY / "humann.tsv"), as_dataset(frame)):
        np.testing.assert_allclose(dataset.values, frame.iloc[2:])
        assert "UNMAPPED, UNINTEGRATED" in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("file_name", "columns", "shape", "kind"),
    [
        ("tidy.csv", ("gene", "sample", "count"), (12, 12), "count"),
        ("olink.csv", ("OlinkID", "SampleID", "NPX"), (12, 12), "real"),
        ("msstats.csv", ("PeptideSequence", "Run", "Intensity"), (8, 6), "positive"),
    ],
)
def test_long_tables_are_pivoted(file_name, columns, shape, kind):
    dataset = read(FILES_DIRECTORY / file_name)
    expected = read_with_pandas(file_name).pivot_table(columns[2], columns[0], columns[1], sort=False)
    np.testing.assert_allclose(dataset.values, expected)
    assert (dataset.values.shape, dataset.kind, list(dataset.sample_ids)) == (
        shape,
        kind,
        list(map(str, expected.columns)),
    )


@pytest.mark.parametrize("id_header", ["Patient ID", "Subject", "ID"])
def test_patient_id_header_implies_samples_in_rows(tmp_path, id_header):
    frame = read_with_pandas("patients.csv").rename(columns={"Patient ID": id_header})
    frame.to_csv(tmp_path / "matrix.csv", index=False)
    dataset = read(tmp_path / "matrix.csv")
    np.testing.assert_allclose(dataset.values, frame.iloc[:, 2:].T)
    assert dataset.samples.to_dict("list") == {"Status": list(frame["Status"])}


@pytest.mark.parametrize("text_column", ["Status", "Class"])
def test_orientation_under_a_generic_id_header_is_inferred_from_abundances(tmp_path, text_column):
    rng = np.random.default_rng(0)
    values = rng.lognormal(5, 2, (12, 1)) * rng.lognormal(0, 0.3, (12, 12))
    for cells in (values, values.T):
        frame = pd.DataFrame(cells).add_prefix("c").add_prefix("r", axis=0).assign(**{text_column: list("xy") * 6})
        frame.to_csv(tmp_path / "matrix.csv", index_label="ID")
        np.testing.assert_array_equal(read(tmp_path / "matrix.csv").values, values)


@pytest.mark.parametrize(("file_name", "levels"), [("label_numbers.csv", [0, 1]), ("label_words.csv", ["a", "b"])])
def test_label_row_becomes_a_covariate(file_name, levels):
    expected = pd.read_csv(FILES_DIRECTORY / file_name, index_col=0, skiprows=[1])
    for dataset in (
        read(FILES_DIRECTORY / file_name),
        as_dataset(pd.read_csv(FILES_DIRECTORY / file_name, index_col=0)),
    ):
        np.testing.assert_allclose(dataset.values, expected)
        assert list(dataset.samples["Label"]) == list(np.repeat(levels, 6))


def test_feature_ids_can_be_in_the_last_column(tmp_path):
    read_with_pandas("label_words.csv").iloc[:, ::-1].to_csv(tmp_path / "matrix.csv", index=False)
    np.testing.assert_array_equal(
        read(tmp_path / "matrix.csv").values[:, ::-1], read(FILES_DIRECTORY / "label_words.csv").values
    )


def test_text_row_becomes_a_covariate_under_any_name(tmp_path):
    (tmp_path / "matrix.csv").write_text(
        (FILES_DIRECTORY / "label_words.csv").read_text().replace("Label", "Muscle loss")
    )
    assert list(read(tmp_path / "matrix.csv").samples) == ["Muscle loss"]


def test_unknown_layer_error_lists_the_choices():
    with pytest.raises(InputError, match="MaxLFQ Intensity, Spectral Count"):
        read(FILES_DIRECTORY / "fragpipe.tsv", layer="iBAQ")
