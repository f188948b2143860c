"""The benchmarks' real data sets. Each is a directory with matrix.tsv.gz and samples.tsv; see docs/benchmarks.md."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

import perseo_cv as pc


@dataclass(frozen=True)
class DatasetConfig:
    design: str
    groups: str | None = None
    kind: str = "auto"


DATASETS = {
    "rnaseq_yeast48": DatasetConfig("~ condition"),
    "rnaseq_geuvadis": DatasetConfig("~ sex"),
    "rnaseq_small_airway": DatasetConfig("~ celltype + dex"),
    "sc_mixology_celseq2": DatasetConfig("~ cell_line"),
    "microbiome_mouse_diet": DatasetConfig("~ diet", groups="mouseID"),
    "bsseq_ra_bank1": DatasetConfig("~ cell_type + disease"),
    "metabolomics_gastric_nmr": DatasetConfig("~ Class"),
    "proteomics_plaque_diann": DatasetConfig("~ group", groups="donor"),
    "methyl_tcga_coad": DatasetConfig("~ group + gender + age", groups="patient"),
    "microarray_all": DatasetConfig("~ lineage"),
}
# Every data set with more than twelve samples, so that some can be held out.
PREDICTION_DATASETS = {name: config for name, config in DATASETS.items() if name != "rnaseq_small_airway"} | {
    "rnaseq_gtex_abeille": DatasetConfig("~ 1"),
    "rnaseq_tb_paired": DatasetConfig("~ treatment", groups="donor"),
    "sc_kang_bcells": DatasetConfig("~ condition"),
    "sc_pbmc4k_10x": DatasetConfig("~ 1"),
    "microbiome_hmp2_longitudinal": DatasetConfig("~ 1"),
    "proteomics_plasma_age": DatasetConfig("~ age + sex"),
    "proteomics_ramus_ups1": DatasetConfig("~ ups1_amol", kind="positive"),
}


@dataclass(frozen=True, eq=False)
class RealDataset:
    matrix: pd.DataFrame
    samples: pd.DataFrame
    trials: pd.DataFrame | None
    design: str
    groups: str | None
    kind: str


def load_dataset(data_directory: Path, name: str, config: DatasetConfig | None = None) -> RealDataset:
    config = config or DATASETS[name]
    data = pc.read(
        data_directory / name / "matrix.tsv.gz", samples=data_directory / name / "samples.tsv", kind=config.kind
    )
    trials_path = data_directory / name / "totals.tsv.gz"
    trials = pc.read(trials_path).matrix if trials_path.exists() else None
    return RealDataset(
        data.matrix, data.samples, trials, config.design, config.groups, data.kind if trials is None else "binomial"
    )
