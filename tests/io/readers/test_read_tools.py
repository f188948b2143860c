"""Minimal files in the output formats of omics tools, under a generic file name so that detection uses the content."""

import gzip

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.io import mmwrite

from perseo_cv.data.pipeline import as_dataset
from perseo_cv.errors import InputError
from perseo_cv.io.readers.read import read

GEO = """!Series_title|"A study"

!Sample_title|"first"|"second"
!Sample_characteristics_ch1|"age: 31"|"sex: F"
!Sample_characteristics_ch1|""|"age: 45"
!series_matrix_table_begin
"ID_REF"|"a"|"b"
"g1"|1|2
"g2"|3|4
!series_matrix_table_end
"""
MAXQUANT = """\
Protein IDs|Peptides a|Intensity|Intensity a|Intensity b|LFQ intensity a|LFQ intensity b|Reverse|Potential contaminant
g1|7|30|10|20|1|2||
REV__g3|7|9|9|9|9|9|+|
g2|7|30|30|0|3|4||
g4|7|9|9|9|9|9||+
"""
STAR = "N_unmapped|9|9|9\nN_multimapping|9|9|9\nN_noFeature|9|9|9\nN_ambiguous|9|9|9\ng1|1|0|5\ng2|3|0|6\n"
GCT = "#1.2\n2|2\nName|Description|a|b\ng1|na|1|2\ng2|na|3|4\n"

TWO_SAMPLE_TABLES = {
    "featureCounts": (
        '# Program:featureCounts v2; Command:"featureCounts" "-p"\nGeneid|Chr|Start|End|Strand|Length|a|b\n'
        "g1|1|10|90|+|81|1|2\ng2|2;2|5;50|9;60|-;-|16|3|4\n",
        "count",
    ),
    "HTSeq": ("a|b\ng1|1|2\ng2|3|4\n__no_feature|9|9\n__ambiguous|9|9\n", "count"),
    "nf-core": ("gene_id|gene_name|a|b\ng1|TP53|1|2\ng2|MYC|3|4\n", "count"),
    "QIIME": ("# Constructed from biom file\n#OTU ID|a|b|taxonomy\ng1|1.0|2.0|k__A; p__B\ng2|3.0|4.0|k__A\n", "count"),
    "GCT 1.2": (GCT, "count"),
    "GCT 1.3": ("#1.3\n2|2|1|1\nid|rank|a|b\ndose|na|5|6\ng1|8|1|2\ng2|9|3|4\n", "count"),
    "GEO": (GEO, "count"),
    "MaxQuant": (MAXQUANT, "positive"),
    "DIA-NN genes": ("Genes|N.Sequences|N.Proteotypic.Sequences|a|b\ng1|7|5|1|2\ng2|8|6|3|4\n", "positive"),
    "FragPipe": (
        "Protein|Protein ID|Entry Name|Combined Spectral Count|a Total Intensity|a Razor Intensity|b Razor Intensity\n"
        "g1|P1|A|9|9|1|2\ncontam_g3|P3|C|9|9|9|9\ng2|P2|B|9|9|3|4\n",
        "positive",
    ),
    "FragPipe peptides": (
        "Peptide Sequence|Start|Protein|Protein ID|Entry Name|a Spectral Count|b Spectral Count|a Intensity|"
        "b Intensity|a MaxLFQ Intensity|b MaxLFQ Intensity\ng1|5|p|P|A|9|9|8|8|1|2\ng2|7|p|P|A|9|9|8|8|3|4\n",
        "positive",
    ),
    "TMT-Integrator": ("Index|Start|ReferenceIntensity|a|b|RefInt_p1\ng1|7|9|1|2|9\ng2|7|9|3|4|9\n", "real"),
    "MZmine 3": (
        "id|area|mz|datafile:a:height|datafile:a:area|datafile:b:height|datafile:b:area\ng1|9|9|9|1|9|2\ng2|9|9|9|3|9|4\n",
        "positive",
    ),
    "suffixes": ("gene|a_TPM|a_count|b_TPM|b_count|total_count\ng1|9.5|1|9.5|2|3\ng2|8.5|3|8.5|4|7\n", "count"),
    "prefixes": ("gene|exons|FPKM.a|FPKM.b|reads.a|reads.b\ng1|5|9.5|9.5|1|2\ng2|6|8.5|8.5|3|4\n", "count"),
    "qualifiers": ("gene|a|a.Detection Pval|b|b.Detection Pval\ng1|1|0.5|2|0.1\ng2|3|0.2|4|0.3\n", "count"),
    "DIA-NN": ("Protein.Group|Genes|N.Sequences|a|b\ng1|TP53|7|1|2\ng2||8|3|4\n", "positive"),
}


@pytest.fixture
def file_writer(tmp_path):
    def write_file(text, separator="\t"):
        (tmp_path / "a.txt").write_text(text.replace("|", separator))
        return tmp_path / "a.txt"

    return write_file


@pytest.mark.parametrize("separator", "\t,")
@pytest.mark.parametrize("tool", TWO_SAMPLE_TABLES)
def test_multi_sample_tool_outputs_give_the_expected_values_and_kind(file_writer, tool, separator):
    text, expected_kind = TWO_SAMPLE_TABLES[tool]
    dataset = read(file_writer(text, separator))
    assert dataset.matrix.to_dict() == {"a": {"g1": 1, "g2": 3}, "b": {"g1": 2, "g2": 4}}
    assert dataset.kind == expected_kind


@pytest.mark.parametrize(
    "text",
    [
        "g1|1\ng2|3\nno_feature|9\nalignment_not_unique|9\n",
        "g1|TP53|1\ng2|MYC|3\n__no_feature||9\n",
        STAR,
        "gene_id|gene_name|unstranded|stranded_first\nN_unmapped||9|9\ng1|TP53|1|0\ng2|MYC|3|0\n",
        "Name|Length|EffectiveLength|TPM|NumReads\ng1|90|80|2.5|1\ng2|90|80|7.5|3\n",
    ],
)
def test_single_sample_tool_outputs_give_the_expected_values(file_writer, text):
    assert read(file_writer(text)).matrix.to_dict() == {"a": {"g1": 1, "g2": 3}}


def test_layer_selects_the_star_strand_or_the_maxquant_quantity(file_writer):
    np.testing.assert_array_equal(read(file_writer(STAR), layer="reverse").values, [[5], [6]])
    dataset = read(file_writer(MAXQUANT), layer="Intensity")
    np.testing.assert_array_equal(dataset.values, [[10, 20], [30, np.nan]])
    assert "REV__g3, g4" in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("header", "options", "expected_ids"),
    [
        ("Intensity|Intensity L|Intensity H", {}, ["L", "H"]),
        ("Intensity L|Intensity H|Intensity a|Intensity L a|Intensity H a", {}, ["L a", "H a"]),
        ("Intensity H|Intensity H 2|Intensity 2", {}, ["H", "H 2", "2"]),
        ("Intensity -Dox|Intensity +Dox", {}, ["-Dox", "+Dox"]),
        ("Reporter intensity 0|Reporter intensity not corrected 0|Reporter intensity count 0", {}, ["0"]),
        ("Reporter intensity 0|Reporter intensity 1|Reporter intensity 0 a|Reporter intensity 1 a", {}, ["0 a", "1 a"]),
        ("Intensity a|Reporter intensity not corrected 0", {"layer": "Reporter intensity not corrected"}, ["0"]),
    ],
)
def test_maxquant_label_columns_give_the_expected_sample_ids(file_writer, header, options, expected_ids):
    dataset = read(file_writer(f"Protein IDs|{header}\ng1{'|5' * (header.count('|') + 1)}\n"), **options)
    assert (list(dataset.sample_ids), dataset.kind) == (expected_ids, "positive")


def test_diann_site_and_gene_tables_are_recognised(file_writer):
    sites = read(file_writer("Protein|Protein.Names|Gene.Names|Residue|Site|Sequence|a|b\nP1|A|A|S|15|AASAA|100|0\n"))
    assert (list(sites.features), sites.kind) == (["P1_S_15"], "positive")
    np.testing.assert_array_equal(sites.values, [[100, np.nan]])
    assert read(file_writer("Genes|D:\\a.raw|D:\\b.raw\ng1|100|200\n")).kind == "positive"
    assert list(read(file_writer("Genes|rep.c|rep.d\ng1|1|2\n")).sample_ids) == ["rep.c", "rep.d"]


def test_proteome_discoverer_headers_with_punctuation_are_parsed(file_writer):
    path = file_writer(
        "Accession|# PSMs|Abundance Ratio: (b) / (a)|Abundances (Grouped): a|Abundance: F1: 126, Sample|"
        "Abundance: F1: 127N, Sample|Abundances Count: F1: 126, Sample\nP1|9|2|9|10|20|9\n"
    )
    assert read(path).matrix.to_dict("index") == {"P1": {"F1: 126": 10, "F1: 127N": 20}}


def test_unlogged_tmt_integrator_values_are_positive(file_writer):
    assert read(file_writer("Index|ReferenceIntensity|a|b\ng1|9000|8000|7000\n")).kind == "positive"


def test_gct_sentinel_in_metadata_is_missing(file_writer):
    dataset = read(file_writer("#1.3\n2|2|1|1\nid|rank|a|b\ndose|-666|5|-666\ng1|-666|1|2\ng2|9|3|4\n"))
    np.testing.assert_array_equal(dataset.samples["dose"], [5, np.nan])
    np.testing.assert_array_equal(dataset.annotation["rank"], [np.nan, 9])


@pytest.mark.parametrize("header", ["a_1|a_2|b_1|b_2", "p1_tumour|p1_normal|p2_tumour|p2_normal"])
def test_other_shared_suffixes_do_not_form_column_sets(file_writer, header):
    assert list(read(file_writer(f"gene|{header}\ng1|1|2|3|4\n")).sample_ids) == header.split("|")


def test_layer_and_sample_table_override_column_set_detection(file_writer):
    path = file_writer("gene|a_raw|b_raw|a_tpm|b_tpm\ng1|1|2|3.5|4.5\n")

    def read_listed_samples(*ids):
        return read(path, pd.DataFrame(index=list(ids))).matrix.loc["g1"].to_dict()

    assert read(path, layer="tpm").matrix.loc["g1"].to_dict() == {"a": 3.5, "b": 4.5}
    assert read_listed_samples("a_tpm", "b_tpm") == {"a_tpm": 3.5, "b_tpm": 4.5}
    assert len(read_listed_samples("a_raw", "b_raw", "a_tpm", "b_tpm")) == 4
    with pytest.raises(InputError, match="may be s1, s2, or the sets"):
        read(file_writer("gene|s1|s2|a_raw|b_raw|a_tpm|b_tpm\ng1|1|2|1|2|3.5|4.5\n"))
    patients_path = file_writer("Patient|b_count|t_count|b_percent|t_percent\np1|10|30|25|75\np2|20|20|50|50\n")
    assert list(read(patients_path).sample_ids) == ["p1", "p2"]


def test_geo_characteristics_are_matched_by_label(file_writer):
    samples = read(file_writer(GEO)).samples
    assert list(samples["age"]) == [31, 45]
    assert list(samples["sex"].fillna("missing")) == ["missing", "F"]


def test_integer_microarray_intensities_are_positive_by_default(file_writer):
    path = file_writer(GCT.replace("g1", "1000_at").replace("g2", "1001_s_at"))
    assert (read(path).kind, read(path, kind="count").kind) == ("positive", "count")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (GEO.replace('"g1"|1|2\n"g2"|3|4\n', ""), {}, "2 samples, but its table is empty"),
        (GEO.removesuffix("!series_matrix_table_end\n"), {}, "is truncated"),
        (GCT.replace("2|2", "3|2"), {}, "declares 3 features"),
        (MAXQUANT, {"layer": "iBAQ"}, "Choose from: LFQ intensity, Intensity"),
        (GCT, {"layer": "raw"}, "single quantity"),
    ],
)
def test_malformed_tool_outputs_and_unknown_layers_are_rejected(file_writer, text, options, message):
    with pytest.raises(InputError, match=message):
        read(file_writer(text), **options)


COUNTS = np.array([[0, 2], [3, 0], [7, 8]])
FEATURE_TYPES = ["Gene Expression", "Gene Expression", "Antibody Capture"]


def assert_sparse_genes(dataset):
    assert sparse.issparse(dataset.values)
    np.testing.assert_array_equal(dataset.values.toarray(), COUNTS[:2])
    assert (list(dataset.features), list(dataset.sample_ids)) == (["g0", "g1"], ["AA-1", "CC-1"])


@pytest.mark.parametrize("prefix", ["", "GSM1_"])
def test_10x_directory_is_read_and_validated(tmp_path, prefix):
    matrix_path = tmp_path / f"{prefix}matrix.mtx.gz"
    with gzip.open(matrix_path, "wb") as stream:
        mmwrite(stream, sparse.coo_array(COUNTS))
    (tmp_path / f"{prefix}features.tsv").write_text(
        "".join(f"g{i}\tNA\t{feature_type}\n" for i, feature_type in enumerate(FEATURE_TYPES))
    )
    with pytest.raises(InputError, match=r"has no .*barcodes"):
        read(tmp_path)
    (tmp_path / f"{prefix}barcodes.tsv").write_text("AA-1\nCC-1\n")
    assert_sparse_genes(read(tmp_path))
    assert_sparse_genes(read(matrix_path))
    assert list(read(tmp_path, layer="Antibody Capture").features) == ["g2"]
    with pytest.raises(InputError, match="sheet="):
        read(tmp_path, sheet=0)

    (tmp_path / f"{prefix}barcodes.tsv").write_text("AA-1\n")
    with pytest.raises(InputError, match=r"1 barcode\."):
        read(tmp_path)
    matrix_path.write_bytes(b"%%MatrixMarket matrix coordinate integer general\n900000000 2 1\n1 1 1\n")
    with pytest.raises(InputError, match="the limits are"):
        read(tmp_path)


def test_uncompressed_10x_directory_is_read(tmp_path):
    mmwrite(tmp_path / "matrix.mtx", sparse.coo_array(np.tile(COUNTS, (1, 500))))
    (tmp_path / "features.tsv").write_text(
        "".join(f"g{i}\tNA\t{feature_type}\n" for i, feature_type in enumerate(FEATURE_TYPES))
    )
    (tmp_path / "barcodes.tsv").write_text("".join(f"c{i}\n" for i in range(1000)))
    np.testing.assert_array_equal(read(tmp_path).values.toarray(), np.tile(COUNTS[:2], (1, 500)))


@pytest.mark.parametrize("version", [2, 3])
def test_10x_hdf5_gives_sparse_gene_expression(tmp_path, version):
    h5py = pytest.importorskip("h5py")
    counts = sparse.csc_array(COUNTS[:version])
    ids = np.array(["g0", "g1", "g2"][:version], dtype="S")
    features = {"genes": ids, "gene_names": ids}
    if version == 3:
        features = {
            "features/id": ids,
            "features/name": ids,
            "features/feature_type": np.array(FEATURE_TYPES, dtype="S"),
        }
    with h5py.File(tmp_path / "cells", "w") as file:
        group = file.create_group("matrix" if version == 3 else "GRCh38")
        group.update({name: getattr(counts, name) for name in ("data", "indices", "indptr", "shape")})
        group.update({**features, "barcodes": np.array(["AA-1", "CC-1"], dtype="S")})
    assert_sparse_genes(read(tmp_path / "cells"))


def test_h5ad_layer_is_read_with_obs_as_the_sample_table(tmp_path):
    anndata = pytest.importorskip("anndata")
    counts = sparse.csr_matrix(COUNTS[:2].T)
    obs, var = pd.DataFrame({"depth": [3, 2]}, index=["AA-1", "CC-1"]), pd.DataFrame(index=["g0", "g1"])
    anndata.AnnData(counts * 0.37, obs=obs, var=var, layers={"counts": counts}).write_h5ad(tmp_path / "cells.h5ad")
    dataset = read(tmp_path / "cells.h5ad", layer="counts")
    assert_sparse_genes(dataset)
    assert list(dataset.samples["depth"]) == [3, 2]


def test_anndata_antibody_features_are_dropped_unless_selected_by_layer():
    anndata = pytest.importorskip("anndata")
    var = pd.DataFrame({"feature_types": pd.Categorical(FEATURE_TYPES)}, index=["g0", "g1", "CD3"])
    adata = anndata.AnnData(sparse.csr_matrix(COUNTS.T), obs=pd.DataFrame(index=["AA-1", "CC-1"]), var=var)
    assert_sparse_genes(as_dataset(adata))
    assert "Antibody Capture" in as_dataset(adata).notes[0]
    assert list(as_dataset(adata, layer="Antibody Capture").features) == ["CD3"]
    adata.var = pd.DataFrame({"feature_type": ["protein_coding", "lncRNA", "lncRNA"]}, index=var.index)
    assert len(as_dataset(adata).features) == 3
