"""Platforms' exports with synthetic values, compared with the block of measurements as pandas reads it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from perseo_cv.io.readers.read import read

FILES_DIRECTORY = Path(__file__).parent / "files"
SAMPLE_IDS = [f"s{i:02}" for i in range(1, 13)]

WIDE_FILES = {  # (rows and columns of the measurements, samples in rows, sample ids, first feature, kind)
    "qiime_barplot_csv/level-6.csv": (
        np.s_[1:, 1:31],
        True,
        SAMPLE_IDS,
        "k__Bacteria;p__P0;c__C0;o__O0;f__F0;g__G0",
        "count",
    ),
    "dada2_seqtab/seqtab.csv": (np.s_[1:, 1:], True, SAMPLE_IDS[:6], "ATCGCGCGAGACTATGAAAC", "count"),
    "metabolon_samples_in_rows/report.xlsx": (np.s_[1:, 1:], True, SAMPLE_IDS, "M0", "positive"),
    "cuffdiff_count_tracking/genes.count_tracking": (np.s_[1:, [1, 6]], False, ["wt", "ko"], "g0", "count"),
    "nanostring_table/counts.txt": (np.s_[13:, 3:], False, SAMPLE_IDS, "Gene0", "count"),
    "mothur_shared/final.shared": (np.s_[1:, 3:], True, SAMPLE_IDS, "Otu001", "count"),
    "msdial_alignment/Height.txt": (np.s_[5:, 10:16], False, SAMPLE_IDS[:6], "0", "positive"),
    "metabolon_header_block/report.xlsx": (np.s_[4:, 4:], False, SAMPLE_IDS, "met0", "positive"),
    "biocrates_export/export.xlsx": (np.s_[4:, 5:], True, [str(5000 + i) for i in range(12)], "C0", "positive"),
    "somascan_adat/study.adat": (np.s_[4:, 5:], True, SAMPLE_IDS, "2000-1", "positive"),
    "gene_count_with_positions/gene_count.xls": (np.s_[1:, 1:7], False, SAMPLE_IDS[:6], "G00000", "count"),
}


def read_cells(file_name):
    path = FILES_DIRECTORY / file_name
    if path.suffix == ".xlsx":
        return pd.read_excel(path, header=None, engine="openpyxl")
    separator = "," if path.suffix == ".csv" else "\t"
    return pd.read_csv(path, sep=separator, header=None, skiprows=11 if path.suffix == ".adat" else 0)


@pytest.mark.parametrize("has_sample_table", [False, True])
@pytest.mark.parametrize("file_name", WIDE_FILES)
def test_wide_export_gives_its_block_of_measurements(file_name, has_sample_table):
    block, samples_in_rows, sample_ids, first_feature, kind = WIDE_FILES[file_name]
    dataset = read(FILES_DIRECTORY / file_name, pd.DataFrame(index=sample_ids) if has_sample_table else None)
    expected = read_cells(file_name).iloc[block].to_numpy(dtype=float)
    np.testing.assert_array_equal(dataset.values, expected.T if samples_in_rows else expected)
    assert (list(dataset.sample_ids), dataset.kind) == (sample_ids, kind)
    assert dataset.features[0].startswith(first_feature)


@pytest.mark.parametrize(
    ("file_name", "covariates", "annotation"),
    [
        ("qiime_barplot_csv/level-6.csv", {"site": "gut", "year": 2020, "days-on-diet": 0}, {}),
        (
            "msdial_alignment/Height.txt",
            {"Class": "a", "File type": "Sample", "Injection order": 1, "Batch ID": 1},
            {"Average Mz": 80, "Average a": 162678.43, "Stdev b": 29185.57},
        ),
        ("metabolon_header_block/report.xlsx", {"GROUP": "a", "RUN_DAY": "day1"}, {"COMP_ID": 300}),
        (
            "biocrates_export/export.xlsx",
            {
                "Plate Bar Code": "plate1",
                "Sample Type": "Sample",
                "Tissue": "liver",
                "Measurement Time": "2021.01.05 10:00",
            },
            {"Class": "Acylcarnitines", "LOD (calc.)": 7.423},
        ),
        (
            "somascan_adat/study.adat",
            {"PlateId": "plate1", "SampleType": "Sample", "NormScale_20": 0.97},
            {"Target": "P0", "Dilution": 20},
        ),
    ],
)
def test_metadata_becomes_covariates_and_annotation(file_name, covariates, annotation):
    dataset = read(FILES_DIRECTORY / file_name)
    assert dataset.samples.iloc[0].to_dict() == covariates
    assert dataset.annotation.iloc[0][list(annotation)].to_dict() == annotation


@pytest.mark.parametrize(
    ("file_name", "value", "feature", "sample", "shape"),
    [
        ("spectronaut_long/report.csv", "PG.Quantity", "PG.ProteinAccessions", "R.FileName", (15, 6)),
        ("skyline_long/transitions.csv", "Area", "Product Mz", "Replicate", (12, 6)),
    ],
)
def test_long_export_is_pivoted(file_name, value, feature, sample, shape):
    dataset = read(FILES_DIRECTORY / file_name)
    expected = pd.read_csv(FILES_DIRECTORY / file_name).pivot_table(value, feature, sample, sort=False)
    np.testing.assert_array_equal(dataset.values, expected)
    assert (dataset.values.shape, dataset.kind, list(dataset.sample_ids)) == (shape, "positive", SAMPLE_IDS[:6])


def test_rcc_files_give_the_counts_without_controls():
    dataset = read(FILES_DIRECTORY / "nanostring_rcc/rcc")
    expected = pd.read_csv(FILES_DIRECTORY / "nanostring_table/counts.txt", sep="\t", index_col="Name").iloc[12:, 2:6]
    assert (dataset.matrix.to_dict(), dataset.kind) == (expected.to_dict(), "count")
    assert "12 rows set aside" in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("directory", "id_column", "value_column", "kind"),
    [
        ("kraken_reports/reports", "taxonid", "n-clade", "count"),
        ("metaphlan_profiles/profiles", "#SampleID", "Metaphlan2_Analysis", "positive"),
    ],
)
def test_taxon_absent_from_a_profile_is_zero(directory, id_column, value_column, kind):
    profiles = {
        path.stem: pd.read_csv(path, sep="\t", dtype={id_column: str}).set_index(id_column)[value_column]
        for path in (FILES_DIRECTORY / directory).iterdir()
    }
    dataset = read(FILES_DIRECTORY / directory)
    assert (dataset.matrix.to_dict(), dataset.kind) == (pd.DataFrame(profiles).fillna(0).to_dict(), kind)
