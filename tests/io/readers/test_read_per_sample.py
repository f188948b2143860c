"""Joining single-sample files into one matrix."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import perseo_cv as pc
from perseo_cv.cli import main
from perseo_cv.errors import InputError
from perseo_cv.io.readers.read import read

COUNTS = {"ko_1": {"g1": 1, "g2": 30}, "wt_1": {"g1": 2, "g2": 40}}
TOOL_FORMATS = {  # (file name template, header, row template, footer)
    "HTSeq": ("{}.htseq.counts", "", "{}|{}", "__no_feature|9\n"),
    "headerless": ("{}_counts.txt", "", "{}|{}", ""),
    "STAR": ("{}ReadsPerGene.out.tab", "N_unmapped|9|9|9\n", "{}|{}|0|7", ""),
    "salmon": ("{}/quant.sf", "Name|Length|EffectiveLength|TPM|NumReads\n", "{}|90|80|2.5|{}", ""),
    "kallisto": ("{}/out/abundance.tsv", "target_id|length|eff_length|est_counts|tpm\n", "{}|90|80|{}|2.5", ""),
    "RSEM": ("{}.genes.results", "gene_id|effective_length|expected_count|TPM|FPKM\n", "{}|80|{}|2.5|1.5", ""),
    "Bracken": ("{}.bracken", "name|taxonomy_id|taxonomy_lvl|new_est_reads\n", "{}|5|S|{}", ""),
}


def write_sample_files(directory, tool, counts=COUNTS):
    name_template, header, row_template, footer = TOOL_FORMATS[tool]
    for sample, values in counts.items():
        path = directory / name_template.format(sample)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            (header + "".join(row_template.format(*pair) + "\n" for pair in values.items()) + footer).replace("|", "\t")
        )
    return [directory / name_template.format(sample) for sample in counts]


@pytest.mark.parametrize("tool", TOOL_FORMATS)
def test_read_accepts_a_list_an_iterator_a_glob_and_a_directory(tmp_path, tool):
    paths = write_sample_files(tmp_path, tool)
    (paths[0].parent / "run.log").write_text("Started.\nFinished without errors.\n")
    for source in (paths, map(str, paths), tmp_path / TOOL_FORMATS[tool][0].format("*"), tmp_path):
        dataset = read(source)
        assert (dataset.matrix.to_dict(), dataset.kind) == (COUNTS, "count")


def test_features_are_joined_by_id(tmp_path):
    assert (
        read(write_sample_files(tmp_path, "HTSeq", COUNTS | {"wt_1": {"g2": 40, "g1": 2}})).matrix.to_dict() == COUNTS
    )


def test_absent_feature_is_zero_for_bracken_and_an_error_for_htseq(tmp_path):
    counts = {"a": {"g1": 1, "g2": 30}, "b": {"g3": 5, "g1": 2}}
    np.testing.assert_array_equal(
        read(write_sample_files(tmp_path, "Bracken", counts)).values, [[1, 2], [30, 0], [0, 5]]
    )
    with pytest.raises(InputError, match="different features: g2, g3"):
        read(write_sample_files(tmp_path, "HTSeq", counts))


@pytest.mark.parametrize("ids", [["ko", "wt"], ["ko_1", "wt_1"], ["ko_1.htseq.counts", "wt_1.htseq.counts"]])
def test_sample_table_selects_among_ids_derived_from_file_names(tmp_path, ids):
    write_sample_files(tmp_path, "HTSeq")
    pd.DataFrame({"sample": ids, "group": ["x", "y"]})[::-1].to_csv(tmp_path / "samples.csv", index=False)
    assert read(tmp_path, tmp_path / "samples.csv").samples["group"].to_dict() == dict(zip(ids, "xy", strict=True))


def test_other_files_in_a_directory_are_read_or_listed_in_a_note(tmp_path):
    paths = write_sample_files(tmp_path, "HTSeq", COUNTS | {"wt_2": {"g1": 3, "g2": 50}})
    paths[2].rename(tmp_path / "wt_2.txt")
    (tmp_path / "README.md").write_text("Counts of May.\n")
    dataset = read(tmp_path)
    assert dataset.values.shape == (2, 3)
    assert "README.md" in dataset.notes[1]


def test_invalid_file_lists_are_rejected(tmp_path):
    htseq_paths, salmon_paths = write_sample_files(tmp_path, "HTSeq"), write_sample_files(tmp_path, "salmon")
    (tmp_path / "both.csv").write_text("gene,a,b\ng1,1,2\ng2,3,4\n")
    (tmp_path / "truncated.counts").write_text("g1\t1\ng2\t4\ng3\t5\ng4")
    sources_by_message = {
        "one format": [htseq_paths[0], salmon_paths[1]],
        "has 2 samples": [*htseq_paths, tmp_path / "both.csv"],
        "Line 4 of truncated.counts": [*htseq_paths, tmp_path / "truncated.counts"],
        "Pass each sample once": [*htseq_paths, htseq_paths[0]],
        "does not exist": tmp_path / "*.absent",
        "list of files is empty": [],
    }
    for message, source in sources_by_message.items():
        with pytest.raises(InputError, match=message):
            read(source)


def test_select_command_accepts_multiple_per_sample_files(tmp_path):
    rng = np.random.default_rng(0)
    counts = pd.DataFrame(rng.poisson(50, (5, 6)), list("vwxyz"), list("abcdef"))
    paths = write_sample_files(tmp_path, "HTSeq", counts.to_dict())
    options = ["--families", "PO", "--cv", "none", "--criterion", "bic", "--out", str(tmp_path / "run")]
    cli_result = CliRunner().invoke(main, ["select", *map(str, paths), *options])
    assert cli_result.exit_code == 0, cli_result.output
    assert pc.load(tmp_path / "run").best["n"].to_dict() == dict.fromkeys("vwxyz", 6)
