"""Variants of tools' formats that their documentation describes."""

import numpy as np
import pandas as pd
import pytest

from perseo_cv.errors import InputError
from perseo_cv.io.readers.read import read

VALUES = [[1, 2], [3, 4]]
TWO_BY_TWO_TABLES = {  # (text, features, kind)
    "MSstats from Skyline": (
        "ProteinName|PeptideSequence|File.Name|Area\np|K|a|1\np|K|b|2\np|R|a|3\np|R|b|4\nCont_q|M|a|9\n",
        ["p_K", "p_R"],
        "positive",
    ),
    "MSstats fractions": (
        "ProteinName|PeptideSequence|Condition|BioReplicate|Run|Fraction|Intensity\n"
        "p|K|x|a|a1|1|1\np|K|x|a|a2|2|NA\np|K|y|b|b1|1|2\np|R|x|a|a1|1|1\np|R|x|a|a2|2|2\np|R|y|b|b2|2|4\n",
        ["p_K", "p_R"],
        "positive",
    ),
    "FragPipe TMT": (
        "Protein|Protein ID|Protein Probability|Razor Intensity|Indistinguishable Proteins|a|b\n"
        "g1|P1|1|9||1|2\ng2|P2|1|9||3|4\n",
        ["g1", "g2"],
        "positive",
    ),
    "FragPipe TMT peptides": (
        "Peptide|Probability|Spectral Count|Intensity|Protein|Protein ID|Entry Name|Mapped Proteins|a|b\n"
        "K|1|7|9|p|P|u||1|2\nR|1|7|9|p|P|u||3|4\n",
        ["K", "R"],
        "positive",
    ),
    "FragPipe TMT ions": (
        "Peptide Sequence|Modified Sequence|Charge|Spectral Count|Intensity|Protein|Protein ID|Mapped Proteins|a|b\n"
        "K||2|7|9|p|P||1|2\nK|n[230]K|2|7|9|p|P||3|4\n",
        ["K_2", "K_n[230]K_2"],
        "positive",
    ),
    "Compound Discoverer": (
        "Name|Calc. MW|RT [min]|Area (Max.)|mzCloud Best Match|Area: a (F1)|Area: b (F2)|Group Area: x\n"
        "urea|60.03|1.5|2|90|1|2|1.5\n|75.03|2.5|4||3|4|3.5\n",
        ["60.03_1.5_urea", "75.03_2.5"],
        "positive",
    ),
    "FragPipe without Entry Name": (
        "Sequence|Probability|Protein|Protein ID|Protein Description|a Intensity|b Intensity\n"
        "K|1|p|P|u|1|2\nM|1|contam_q|Q|v|9|9\nR|1|p|P|u|3|4\n",
        ["K", "R"],
        "positive",
    ),
    "DIA-NN from FragPipe": (
        "Protein.Group|Genes|a|b|All Mapped Proteins|All Mapped Genes\ng1|A|1|2|u|\ncRAP-P1|B|9|9|v|\ng2|C|3|4|w|\n",
        ["g1", "g2"],
        "positive",
    ),
    "TMT-Integrator with a remark": (
        "Index|ReferenceIntensity|a|b|Remark\ng1|9|1|2|u\ncontam_P1|9|9|9|v\ng2|9|3|4|w\n",
        ["g1", "g2"],
        "real",
    ),
    "Spectronaut precursors": (
        "R.FileName|PG.ProteinGroups|EG.PrecursorId|PG.Quantity\na|g1|K|1\na|g1|R|1\nb|g1|K|2\na|g2|M|3\nb|g2|M|4\n",
        ["g1", "g2"],
        "positive",
    ),
    "Olink wide": (
        "Study|Olink NPX Manager\nNPX data\nPanel|P|P|P|P\nAssay|IL6|IL8|Plate ID|QC Deviation from median\n"
        "Uniprot ID|P1|P2||\nOlinkID|OID1|OID2||Inc Ctrl\n\na|1|3|p1|0.1\nb|2|4|p1|0.2\nCONTROL_SAMPLE_1|9|9|p1|0.1\n\n"
        "LOD|0.5|0.5||\nMissing Data freq.|5%|0%||\nNormalization|IPC|IPC||\n",
        ["OID1", "OID2"],
        "real",
    ),
    "SomaScan with calibrators": (
        "^HEADER\n!Version|1.2\n^TABLE_BEGIN\n|||SEQID|10-1|11-2\n|||Target|A|B\nPlateId|SampleId|SampleType|||\n"
        "p|9|Calibrator||90|90\np|a|Sample||1|3\np|9|Calibrator||90|90\np|b|Sample||2|4\n",
        ["10-1", "11-2"],
        "real",
    ),
}


@pytest.mark.parametrize("name", TWO_BY_TWO_TABLES)
def test_format_gives_the_expected_features_and_samples(table_writer, name):
    text, features, kind = TWO_BY_TWO_TABLES[name]
    dataset = read(table_writer(text))
    np.testing.assert_array_equal(dataset.values, VALUES)
    assert (list(dataset.features), list(dataset.sample_ids), dataset.kind) == (features, ["a", "b"], kind)


def test_maxquant_site_multiplicities_are_summed_for_each_channel(table_writer):
    channels = "|".join(f"Reporter intensity corrected {i} A___{j}" for i in (1, 2) for j in (1, 2, 3))
    header = f"Positions within proteins|Protein|Amino acid|Position|Intensity A|Intensity___1|{channels}"
    dataset = read(table_writer(f"{header}\n5|p|S|5|9|9|1|2|4|8|0|0\n7|p|T|7|9|9|0|0|0|0|16|0\n"))
    np.testing.assert_array_equal(dataset.values, [[7, 8], [np.nan, 16]])
    assert list(dataset.sample_ids) == ["1 A", "2 A"]


def test_kraken_count_with_a_thousands_point_needs_the_decimal_mark(table_writer):
    path = table_writer("100.00|16.324|0|R|1|root\n2.62|428|428|S|9|A taxon\n")
    with pytest.raises(InputError, match=r"has 16\.324.*decimal=','"):
        read(path)
    np.testing.assert_array_equal(read(path, decimal=",").values, [[16324], [428]])


def test_diann_main_report_is_filtered_and_pivoted(tmp_path):
    rows = [("a", "g1", "K", 1, 5), ("a", "g1", "R", 1, 6), ("b", "g1", "K", 2, 7), ("b", "g2", "M", 4, 8)]
    report = pd.DataFrame(rows, columns=["Run", "Protein.Group", "Precursor.Id", "PG.MaxLFQ", "Precursor.Quantity"])
    report.loc[4] = ("a", "g3", "W", 9, 9)
    report.assign(**{"Global.PG.Q.Value": [0.001] * 4 + [0.2]}).to_parquet(tmp_path / "report.parquet")
    np.testing.assert_array_equal(read(tmp_path / "report.parquet").values, [[1, 2], [np.nan, 4]])
    assert list(read(tmp_path / "report.parquet", layer="Precursor.Quantity").features) == ["K", "R", "M"]


@pytest.mark.parametrize(("first_ratio", "kind"), [(0.5, "positive"), (-0.5, "real")])
def test_tmt_integrator_ratios_are_logged_if_any_is_negative(table_writer, first_ratio, kind):
    assert read(table_writer(f"Index|ReferenceIntensity|a|b\ng1|20|{first_ratio}|1.5\n")).kind == kind


@pytest.mark.parametrize(
    ("quantity", "sign", "kind"), [("IPCNormalizedNPX", 1, "real"), ("Quantified", 1, "positive"), ("Ct", -1, "real")]
)
def test_olink_quantity_is_read_and_not_the_count(table_writer, quantity, sign, kind):
    dataset = read(table_writer(f"SampleID|OlinkID|Count|{quantity}\na|g1|9|1\nb|g1|8|2\na|g2|7|3\nb|g2|6|4\n"))
    np.testing.assert_array_equal(dataset.values, sign * np.array(VALUES))
    assert dataset.kind == kind


@pytest.mark.parametrize(
    "template",
    [
        "# Pathway|{sample}\nUNMAPPED|9\n{feature}|{value}\n",
        " 5.00|{value}|0|S|{feature}|    A taxon\n",
        " 5.00|{value}|0|90|80|S1|{feature}|    A taxon\n",
        "#mpa_v30\n#SampleID|Metaphlan_Analysis\n#clade_name|NCBI_tax_id|relative_abundance|additional_species\n"
        "{feature}|2|{value}|\n",
    ],
    ids=["HUMAnN", "Kraken", "Kraken with minimizers", "MetaPhlAn 3"],
)
def test_profiles_are_joined_with_zeros(table_writer, template):
    *head, row = template.splitlines(keepends=True)
    paths = [
        table_writer("".join([*head, *(row.format(feature=f, value=v) for f, v in rows)]).format(sample=name), name)
        for name, rows in (("a", [(10, 1), (11, 2), (12, 3)]), ("b", [(11, 4), (12, 5), (13, 6)]))
    ]
    np.testing.assert_array_equal(read(paths).values, [[1, 0], [2, 4], [3, 5], [0, 6]])
