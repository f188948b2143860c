"""The general shapes of tables: framed blocks, either orientation, several quantities, and sparse per-sample files."""

import numpy as np
import pandas as pd
import pytest

from perseo_cv.data.pipeline import as_dataset
from perseo_cv.errors import InputError
from perseo_cv.io.readers.read import read

EXPECTED = {"a": {"g1": 1, "g2": 3}, "b": {"g1": 2, "g2": 4}}

FRAMED_TABLES = {  # (text, covariates, annotation)
    "margins above": ("||Diet|x|y\nid|rank|note|a|b\ng1|7|u|1|2\ng2|8|v|3|4\n", ["Diet"], ["rank", "note"]),
    "ids in a margin": (
        "||Diet|x|x\n||Sample name|a|b\nrank|compound|note||\n7|g1|u|1|2\n8|g2|v|3|4\n",
        ["Diet"],
        ["rank", "note"],
    ),
    "groups in the header": (
        "||Sample name|a|b\nid|rank|Arm|x|x\ng1|7|u|1|2\ng2|8|v|3|4\n",
        ["Arm"],
        ["rank", "Arm"],
    ),
    "labels on the left": ("File||a|b\nLane||1|1\nProbes\nname|rank||\ng1|7|1|2\ng2|8|3|4\n", ["Lane"], ["rank"]),
    "margins below": (
        "Plate|Sample code|Site|g1|g2\n||Unit|mM|nM\n||LOD|0.1|0.2\np|a|x|1|3\np|b|y|2|4\n",
        ["Plate", "Site"],
        ["Unit", "LOD"],
    ),
    "header of several rows": (
        "Diet|x|x\nSex|F|M\ngene|a|b\ng1|1|2\ng2|3|4\n\nLOD|0.5|0.5\nMethod|u|v\n",
        ["Diet", "Sex"],
        [],
    ),
    "remark in the corner": (
        "May||Sample name|a|b\n||Age|30|40\nid|rank|Arm|x|x\ng1|7|u|1|2\ng2|8|v|3|4\n",
        ["Arm", "Age"],
        ["rank", "Arm"],
    ),
    "spanning titles": (
        "||Normalised abundance||Raw abundance|\n\nCompound|Anova|a|b|a|b\ng1|0.1|8|9|1|2\ng2|0.2|8|9|3|4\n",
        [],
        ["Anova", "Normalised abundance a", "Normalised abundance b"],
    ),
    "groups above an unlabelled header": ("|x|x\n|a|b\ng1|1|2\ng2|3|4\n", ["row"], []),
    "measure below each sample": ("Scan REF|a|b\nReporter REF|RMA|RMA\ng1|1|2\ng2|3|4\n", ["Reporter REF"], []),
    "measure beside a feature header": ("Scan REF|a|b\ngene_id|RSEM|RSEM\ng1|1|2\ng2|3|4\n", ["gene_id"], []),
    "mwTab": (
        "#METABOLOMICS WORKBENCH\nVERSION|1\nMS_METABOLITE_DATA_START\nSamples|a|b\nFactors|Diet:x|Diet:y\n"
        "g1|1|2\ng2|3|4\nMS_METABOLITE_DATA_END\nMETABOLITES_START\nmetabolite_name|moverz\ng1|80\n#END\n",
        ["Factors"],
        [],
    ),
    "units": ("gene|a|b\n|ng|ng\ng1|1|2\ng2|3|4\n", ["line 2"], []),
    "totals and a footnote": ("gene|a|b\ng1|1|2\ng2|3|4\nTotal|4|6\nMean|2|3\n\nSource: the May run\n", [], []),
}


@pytest.mark.parametrize("name", FRAMED_TABLES)
def test_frame_becomes_covariates_and_annotation(table_writer, name):
    text, covariates, annotation = FRAMED_TABLES[name]
    dataset = read(table_writer(text))
    assert dataset.matrix.to_dict() == EXPECTED
    assert (list(dataset.samples), list(dataset.annotation)) == (covariates, annotation)


def test_first_sample_is_kept_if_its_margin_cell_is_empty(table_writer):
    dataset = read(table_writer("|Diet||x|y\nid|note|a|b|c\ng1|u|1|2|3\ng2|v|4|5|6\n"))
    assert dataset.samples["Diet"].fillna("missing").to_dict() == {"a": "missing", "b": "x", "c": "y"}


def test_level_named_like_a_statistic_is_a_sample(table_writer):
    dataset = read(table_writer("|Diet|SD|HFD\n|Sex|F|M\nid|note|a|b\ng1|u|1|2\ng2|v|3|4\n"))
    assert dataset.matrix.to_dict() == EXPECTED


def test_first_feature_is_not_mistaken_for_a_header_or_a_margin(table_writer):
    dataset = read(table_writer("|symbol|a|b\ng0|TP53||\ng1|MYC|1|2\ng2|ALB|3|4\n"))
    assert list(dataset.features) == ["g0", "g1", "g2"]
    with pytest.raises(InputError, match="no id on line 2"):
        read(table_writer("gene|symbol|a|b\n|TP53|5|6\ng1|MYC|1|2\ng2|ALB|3|4\n"))


def test_ids_are_taken_from_a_later_column_if_the_first_has_levels(table_writer):
    assert read(table_writer("Kind|Name|a|b\nx|g1|1|2\nx|g2|3|4\n")).matrix.to_dict() == EXPECTED


@pytest.mark.parametrize(
    ("features", "sample_ids"),
    [
        (["ENSG00000000001", "ENSG00000000002"], ["a", "b"]),
        (["ASV_1", "ASV_2"], ["a", "b"]),
        (["TP53", "MYC"], ["GSM10001", "GSM10002"]),
        (["TP53", "MYC"], ["AAACCTGAGAAACCAT-1", "AAACCTGAGAAACCGC-1"]),
    ],
)
def test_form_of_the_ids_decides_the_orientation(table_writer, features, sample_ids):
    expected = pd.DataFrame([[1, 2], [3, 4]], features, sample_ids)
    for frame in (expected, expected.T):
        for dataset in (read(table_writer(frame.to_csv())), as_dataset(frame)):
            assert dataset.matrix.to_dict() == expected.to_dict()


@pytest.mark.parametrize("shape", [(6, 20), (40, 20)])
def test_doubtful_orientation_must_be_specified(table_writer, rng, shape):
    values = np.logspace(0, 5, shape[1]) * rng.lognormal(0, 0.2, shape)
    frame = pd.DataFrame(values).add_prefix("c").add_prefix("r", axis=0)
    path = table_writer(frame.to_csv())
    with pytest.raises(InputError, match=r"its rows \(r0.*samples_in_rows=True or samples_in_columns=True"):
        read(path)
    np.testing.assert_array_equal(read(path, samples_in_rows=True).values, values.T)
    assert list(read(path, samples_in_columns=True).sample_ids) == list(frame.columns)
    with pytest.raises(InputError, match="Omit either"):
        read(path, samples_in_rows=True, samples_in_columns=True)
    for id_header in ("SampleID", "client_sample_id"):
        np.testing.assert_array_equal(read(table_writer(frame.to_csv(index_label=id_header))).values, values.T)


def test_metrics_beside_a_measure_are_layers(table_writer):
    path = table_writer("gene|a_FPKM|a_conf_lo|b_FPKM|b_conf_lo\ng1|1|0.5|2|1.5\ng2|3|2.5|4|3.5\n")
    assert read(path).matrix.to_dict() == EXPECTED
    np.testing.assert_array_equal(read(path, layer="conf_lo").values, [[0.5, 1.5], [2.5, 3.5]])


def test_unknown_quantity_beside_a_measure_is_not_a_sample(table_writer):
    path = table_writer("Name|Area (Max.)|Area: a|Area: b|Peaks: a|Peaks: b\ng1|2|1|2|7|7\ng2|4|3|4|8|8\n")
    assert read(path).matrix.to_dict() == EXPECTED


@pytest.mark.parametrize(
    "header",
    [
        "a_raw|b_raw|a_boiled|b_boiled",
        "a_SD|b_SD|a_HFD|b_HFD",
        "Signal_1|Signal_2|Mock_1|Mock_2",
        "Beta_d1|Beta_d2|Alpha_d1|Alpha_d2",
        "a_fraction|b_fraction|a_input|b_input",
        "Raw|SD_1|SD_2|SD_3",
        "WT_area|KO_area|WT_rep2|KO_rep2",
    ],
)
def test_groups_named_like_a_measure_are_samples(table_writer, header):
    assert list(read(table_writer(f"gene|{header}\ng1|1|2|3|4\n")).sample_ids) == header.split("|")


def test_measures_of_one_sample_are_layers(table_writer):
    path = table_writer("Gene ID|Start|Coverage|FPKM|TPM\ng1|5|9|7.5|1.5\ng2|8|9|8.5|2.5\n", "a.tab")
    assert read(path).matrix.to_dict() == {"a": {"g1": 1.5, "g2": 2.5}}
    assert read(path, layer="FPKM").matrix.to_dict() == {"a": {"g1": 7.5, "g2": 8.5}}


@pytest.mark.parametrize(
    "text",
    [
        "Gene ID|Reference|Coverage|FPKM|TPM\ng1|1|9|7|1\ng2|2|9|8|3\n",
        "tracking_id|class_code|tss_id|FPKM|FPKM_conf_lo|FPKM_status\ng1|-|-|1|0.5|OK\ng2|-|-|3|2.5|OK\n",
        "file|percent|reads|taxon_id|taxon_name\na.out|25|1|NA|g1\na.out|75|3|NA|g2\n",
    ],
    ids=["StringTie", "Cufflinks", "Kaiju"],
)
def test_annotation_beside_the_measures_of_one_sample_is_not_a_sample(table_writer, text):
    assert read(table_writer(text, "a.txt")).matrix.to_dict() == {"a": EXPECTED["a"]}


@pytest.mark.parametrize(
    "header",
    [
        "Scan REF|a|a|b|b\nReporter REF|VALUE|Detection Pval|VALUE|Detection Pval",
        "ID_REF|a|Detection Pval|b|Detection Pval",
        "TargetID|a.AVG_Beta|a.Intensity|b.AVG_Beta|b.Intensity",
        "ID_REF|a Methylated Signal|a Unmethylated Signal|b Methylated Signal|b Unmethylated Signal",
        "Accession|Area a|#Spec a|Area b|#Spec b",
        "Peptide|a Total Area|a Retention Time|b Total Area|b Retention Time",
        "LipidIon|Area[a]|Height[a]|Area[b]|Height[b]",
        "PG.Genes|a.PG.Quantity|a.PG.NrOfPrecursors|b.PG.Quantity|b.PG.NrOfPrecursors",
    ],
)
def test_first_of_two_quantities_is_read(table_writer, header):
    assert read(table_writer(f"{header}\ng1|1|9|2|9\ng2|3|9|4|9\n")).matrix.to_dict() == EXPECTED


def test_header_rows_are_joined_if_none_is_unique(table_writer):
    dataset = read(table_writer("|WT|WT|KO|KO\n|r1|r2|r1|r2\ng1|1|2|3|4\ng2|5|6|7|8\n"))
    assert dataset.matrix.loc["g1"].to_dict() == {"WT r1": 1, "WT r2": 2, "KO r1": 3, "KO r2": 4}


def test_repeated_sample_names_do_not_transpose_the_table(table_writer):
    with pytest.raises(InputError, match="Sample names occur more than once"):
        read(table_writer("gene|a|a|b\nunit|ng|ng|ng\ng1|1|2|3\ng2|4|5|6\n"))


@pytest.mark.parametrize(
    "header",
    [
        "|Treatment|Treatment|Control|Control\ngene|a|b|c|d",
        "gene|a|b|c|d\n|Sample|Sample|QC|QC",
    ],
)
def test_group_named_like_a_label_keeps_its_first_sample(table_writer, header):
    assert list(read(table_writer(f"{header}\ng1|1|2|3|4\ng2|5|6|7|8\n")).sample_ids) == ["a", "b", "c", "d"]


def test_group_in_merged_cells_is_not_a_label(table_writer):
    path = table_writer("|Treatment||KO|HET\ngene|a|b|c|d\ng1|1|2|3|4\ng2|5|6|7|8\n")
    with pytest.raises(InputError, match="header_line="):
        read(path)
    assert list(read(path, header_line=2).sample_ids) == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("features", "sample_ids"),
    [
        (["TP53", "MYC", "ALB"], ["pre-miR-21_1", "pre-miR-21_2", "control"]),
        (["AAACCTGAGAAACCA", "AAACCTGAGAAACCG", "AAACCTGAGAAACCT"], ["a", "b", "c"]),
    ],
)
def test_form_of_the_ids_does_not_override_the_values(table_writer, features, sample_ids):
    frame = pd.DataFrame([[10, 11, 12], [210, 200, 190], [3000, 3100, 3200]], features, sample_ids)
    assert read(table_writer(frame.to_csv(index_label="gene"))).matrix.to_dict() == frame.to_dict()
    assert as_dataset(frame).matrix.to_dict() == frame.to_dict()
    with pytest.raises(InputError, match="samples_in_columns=True"):
        read(table_writer(frame.to_csv()))


def test_sample_names_that_start_with_chr_are_not_positions(table_writer):
    assert list(read(table_writer("|chronic_1|chronic_2\ng1|1|2\ng2|3|4\n")).features) == ["g1", "g2"]


@pytest.mark.parametrize("header", ["hsa-miR-1|hsa-miR-2|U6", "GFP|ENSG00000000001|ENSG00000000002", "g__A|g__B|Other"])
def test_feature_without_a_known_form_is_not_a_covariate(table_writer, header):
    dataset = read(table_writer(f"SampleID|Diet|{header}\na|x|1|2|3\nb|y|4|5|6\n"))
    assert list(dataset.features) == header.split("|")


def test_property_of_features_settles_a_doubtful_orientation(table_writer):
    dataset = read(table_writer("key|mass_to_charge|charge|a|b\ng1|900.5|1|1|2\ng2|950.5|1|3|4\n"))
    assert dataset.matrix.to_dict() == EXPECTED


def test_long_table_of_an_unknown_tool_asks_for_its_quantity(table_writer):
    path = table_writer("Run|Item|Score|Amount\na|g1|9|1\na|g2|8|3\nb|g1|7|2\nb|g2|6|4\n")
    with pytest.raises(InputError, match=r"long table.*Score, Amount.*layer="):
        read(path)
    assert read(path, layer="Amount").matrix.to_dict() == EXPECTED


def test_long_table_names_the_repeated_feature(table_writer):
    path = table_writer("Peptide|Replicate|Area\ng1|a|1\ng1|b|2\ng2|a|3\ng2|b|4\ng2|a|5\ng2|b|6\n")
    with pytest.raises(InputError, match="g2 in a on line 6"):
        read(path)


def test_kind_decides_the_value_of_a_feature_that_a_file_omits(table_writer):
    paths = [table_writer("g1|1\ng2|3\n", "a.txt"), table_writer("g2|4\ng3|5\n", "b.txt")]
    with pytest.raises(InputError, match="kind='count' if the others are zeros"):
        read(paths)
    np.testing.assert_array_equal(read(paths, kind="count").values, [[1, 0], [3, 4], [0, 5]])
    np.testing.assert_array_equal(read(paths, kind="positive").values, [[1, np.nan], [3, 4], [np.nan, 5]])
    with pytest.raises(InputError, match=r"same annotation\.$"):
        read([*paths, table_writer("g1|0\ng2|3\n", "c.txt")], kind="count")


def test_decimal_comma_in_annotation_makes_a_point_ambiguous(table_writer):
    path = table_writer("gene|gc|a\ng1|0,45|16.324\ng2|0,5|7\n")
    with pytest.raises(InputError, match=r"'16\.324' may have a decimal mark"):
        read(path)
    np.testing.assert_array_equal(read(path, decimal=",").values, [[16324], [7]])


@pytest.mark.parametrize(
    ("header", "layer"),
    [
        ("Area_A|Area_B|Ctrl_A|Ctrl_B", "area"),
        ("TPM_r1|TPM_r2|Air_r1|Air_r2", "TPM"),
        ("m1_SE|m2_SE|m1_raw|m2_raw", "SE"),
    ],
)
def test_sets_that_may_be_groups_must_be_specified(table_writer, header, layer):
    path, names = table_writer(f"gene|{header}\ng1|1|2|3|4\n"), header.split("|")
    with pytest.raises(InputError, match=r"all its numeric columns.*layer=.*annotation=.*samples="):
        read(path)
    assert read(path, pd.DataFrame({"diet": list("xxyy")}, names)).values.tolist() == [[1, 2, 3, 4]]
    assert read(path, layer=layer).values.tolist() == read(path, annotation=names[2:]).values.tolist() == [[1, 2]]


def test_two_known_quantities_show_that_a_third_set_is_a_quantity(table_writer):
    path = table_writer("gene|a_count|a_tpm|a_other|b_count|b_tpm|b_other\ng1|1|9|9|2|9|9\ng2|3|9|9|4|9|9\n")
    assert read(path).matrix.to_dict() == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "May run||x|y\ngene|a|b|c\ng1|1|2|3\ng2|4|5|6\n",
        "May run|||x|y\ngene|note|a|b|c\ng1|u|1|2|3\ng2|v|4|5|6\n",
        "May run|||x|y\ngene|Length|a|b|c\ng1|90|1|2|3\ng2|80|4|5|6\n",
        "May run||Diet||x|y\ngene|note|kind|a|b|c\ng1|u|u|1|2|3\ng2|v|v|4|5|6\n",
    ],
)
def test_title_in_the_corner_keeps_a_first_sample_without_a_group(table_writer, text):
    assert read(table_writer(text)).matrix.loc["g1"].to_dict() == {"a": 1, "b": 2, "c": 3}


def test_features_after_a_total_are_kept(table_writer):
    dataset = read(table_writer("gene|a|b\ng1|1|2\n\nTotal|1|2\nSD|0|0\ng2|3|4\nMethod|u|v\n"))
    assert dataset.matrix.to_dict() == EXPECTED


def test_unknown_row_after_a_total_is_rejected(table_writer):
    text = "gene|a|b\nTP53|1|2\nALB|3|4\n\nTotal|4|6\nMYC|5|6\n"
    with pytest.raises(InputError, match=r"Line 6 .*'MYC'.*Remove the rows of summaries"):
        read(table_writer(text))
    assert list(read(table_writer(text.replace("Total|4|6\n", ""))).features) == ["TP53", "ALB", "MYC"]


@pytest.mark.parametrize("statistic", ["mean", "sum"])
@pytest.mark.parametrize(
    "names",
    [
        ["Ctrl_1_FPKM", "Ctrl_2_FPKM", "KO_1_FPKM", "KO_2_FPKM", "Ctrl_FPKM", "KO_FPKM"],
        ["wt.A", "wt.B", "ko.A", "ko.B", "Wild type", "Knockout"],
    ],
)
def test_summaries_of_replicates_are_annotation(table_writer, rng, statistic, names):
    frame = pd.DataFrame(rng.lognormal(3, 2, (30, 1)) * rng.lognormal(0, 0.3, (30, 4)), columns=names[:4])
    frame.iloc[0, 0] = np.nan
    frame[names[4]], frame[names[5]] = (frame[group].agg(statistic, axis=1) for group in (names[:2], names[2:4]))
    frame = frame.round(2).add_prefix("g", axis=0)
    path = table_writer(frame.to_csv(index_label="gene"))
    for dataset in (read(path), as_dataset(frame)):
        pd.testing.assert_frame_equal(dataset.matrix, frame[names[:4]], check_names=False)
        assert list(dataset.annotation) == names[4:]
    assert list(read(path, pd.DataFrame({"diet": list("xxyyxy")}, names)).sample_ids) == names
    frame[names[4]] *= rng.lognormal(0, 0.05, 30)
    assert list(read(table_writer(frame.to_csv(index_label="gene"))).sample_ids) == names[:5]


@pytest.mark.parametrize(
    "text",
    [
        "Sample||||g1 Results||g2 Results|\n||Name|Type|RT|Area|RT|Area\n!||a|Cal|9|1|9|3\n||b|Sample|9|2|9|4\n",
        "Sample|||g1 Results|g2 Results\nName|Data File|Type|Resp.|Resp.\na|a.d|Cal|1|3\nb|b.d|Sample|2|4\n",
    ],
)
def test_masshunter_compounds_are_features(table_writer, text):
    dataset = read(table_writer(text))
    assert dataset.matrix.to_dict() == EXPECTED
    assert list(dataset.samples["Sample Type"]) == ["Cal", "Sample"]


def test_salmon_counts_are_read_below_a_respelled_header(table_writer):
    path = table_writer("Name|Effective Length|TPM|Num Reads\ng1|80|2.5|1\ng2|85|7.5|3\n", "a.txt")
    assert read(path).matrix.to_dict() == {"a": EXPECTED["a"]}


@pytest.mark.parametrize(
    ("text", "annotation"),
    [
        ("x|x|Diet||\na|b|note|rank|id\n1|2|u|7|g1\n3|4|v|8|g2\n", ["rank"]),
        ("x|x|Diet\na|b|id\n1|2|g1\n3|4|g2\n", []),
    ],
)
def test_frame_with_ids_on_the_right_requires_options(table_writer, text, annotation):
    path = table_writer(text)
    with pytest.raises(InputError, match=r"right of the measurements.*header_line=.*id_column=.*annotation="):
        read(path)
    assert read(path, header_line=2, id_column="id", annotation=annotation).matrix.to_dict() == EXPECTED


@pytest.mark.parametrize("header", ["a_count|a_tpm|b_count", "count.a|TPM.b|count.b"])
def test_one_sample_with_two_measures_defines_column_sets(table_writer, header):
    assert read(table_writer(f"gene|{header}\ng1|1|9.5|2\ng2|3|8.5|4\n")).matrix.to_dict() == EXPECTED


def test_two_measures_of_the_only_sample_are_layers(table_writer):
    assert read(table_writer("gene|a_count|a_tpm\ng1|1|9.5\ng2|3|8.5\n")).matrix.to_dict() == {"a": EXPECTED["a"]}


def test_layer_is_required_if_the_preferred_measure_lacks_a_sample(table_writer):
    path = table_writer("gene|a_count|a_tpm|b_tpm\ng1|9|1|2\ng2|8|3|4\n")
    with pytest.raises(InputError, match=r"count, TPM.*layer="):
        read(path)
    assert read(path, layer="tpm").matrix.to_dict() == EXPECTED


def test_measures_with_a_common_prefix_do_not_hide_a_long_table(table_writer):
    path = table_writer("gene|sample|peak_area|peak_height\ng1|a|1|9\ng1|b|2|8\ng2|a|3|7\ng2|b|4|6\n")
    assert read(path, layer="peak_area").matrix.to_dict() == EXPECTED
