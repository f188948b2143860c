"""The output formats of upstream tools, with one Format record for each.

Signatures, column specs and flag columns refer to normalised column names: lower case and without punctuation. A
column spec is a space-separated list of such names, in which a trailing `?` marks an optional column. A signature
can also match "row:" and the normalised label of a margin row, or "first:" and the verbatim name of the first column.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from math import nan
from typing import NamedTuple

_CONTAMINANT_FLAGS = {
    "(pg)?protein(groups?|accessions|name|id)?|genes|index": r"^((sp|tr)\|)?(cRAP-|Cont_|contam_|CON__|rev_)",
    "(egis)?decoy": "(?i)^(1|true)$",
}


class Quantity(NamedTuple):
    """A quantity that a tool reports for each sample. `layer=` selects it by `name`."""

    name: str
    column_pattern: str
    """A regular expression for its columns, in which `{}` matches a sample name and a space matches any punctuation."""
    kind: str = "auto"
    divisor: float = 1
    id_column_specs: tuple[str, ...] = ()
    """In a long table, the ids of the features that it measures. Their value may be repeated in several rows."""

    @property
    def is_catch_all(self) -> bool:
        return self.column_pattern == "{}"


@dataclass(frozen=True, kw_only=True)
class Format:
    """How to recognise a tool's output by its header, and how to interpret its columns."""

    tool: str
    signature: tuple[str, ...]
    """A table has this format if each of these patterns matches a column, and at least one quantity is present."""
    quantities: tuple[Quantity, ...]
    """In order of preference. A column that matches several belongs to the one that leaves the shortest sample name."""
    id_column_specs: tuple[str, ...] = ()
    """The first of these specs that the header satisfies gives the feature ids. The default is the first column."""
    sample_column_specs: tuple[str, ...] = ()
    """In a long table, the columns that identify a row's sample."""
    fraction_column_specs: tuple[str, ...] = ()
    """The column of fractions, and then those that identify a sample if there are several fractions to sum."""
    samples_in_rows: bool = False
    non_sample_pattern: str = ""
    """Matches the columns that are not samples, although they match a quantity's pattern."""
    last_annotation_column: str = ""
    """If set, a catch-all pattern matches only the columns after this one."""
    has_annotation: bool = True
    """If False, a table has this format only if all its columns but the first are samples."""
    channel_pattern: str = ""
    """Matches isotope labels. Totals over the labels, and over each label's experiments, are not samples."""
    part_pattern: str = ""
    """Matches the suffix of the columns that are summed to give one sample."""
    max_q_values: Mapping[str, float] = field(default_factory=dict)
    """By column. A row with a larger q-value is excluded."""
    exclusion_flags: Mapping[str, str] = field(default_factory=dict)
    """Cell patterns by column pattern. A row with a matching cell in a matching column is excluded."""
    zero_is_missing: bool = False
    writes_integers: bool = False
    fill_value: float | None = None
    """The value of a feature that is omitted for a sample. None if the tool always lists every feature."""
    may_be_linear_scale: bool = False
    """Whether the tool can also write intensities without its usual log transform."""
    has_sample_suffix: bool = False
    """Whether the tool appends a suffix to the sample names."""


def _build_quantities(kind: str, *names: str, template: str = "%s", ids: tuple[str, ...] = ()) -> tuple[Quantity, ...]:
    """Build a quantity for each of `names`. `template` is its column pattern, with `%s` for the name."""
    return tuple(Quantity(name, template % re.sub("[_.] ?", " ", name), kind, id_column_specs=ids) for name in names)


_build_prefixed_quantities = partial(_build_quantities, template="%s {}")
_build_suffixed_quantities = partial(_build_quantities, template="{} %s")
_build_proteomics_format = partial(Format, zero_is_missing=True, exclusion_flags=_CONTAMINANT_FLAGS)

_INTENSITIES = (Quantity("", "{}", "positive"),)
_UNSPECIFIED_SCALE = (Quantity("", "{}", "real"),)
_SPECTRONAUT_IDS = ("pgproteingroups", "pgproteinaccessions", "pggenes")
_REPORTER_INTENSITIES = ("Reporter intensity corrected", "Reporter intensity", "Reporter intensity not corrected")
_FRAGPIPE_INTENSITIES = (
    *("MaxLFQ Intensity", "MaxLFQ Razor Intensity", "Intensity", "Razor Intensity"),
    *("MaxLFQ Unique Intensity", "MaxLFQ Total Intensity", "Unique Intensity", "Total Intensity"),
)
_FRAGPIPE_COUNTS = ("Spectral Count", "Razor Spectral Count", "Unique Spectral Count", "Total Spectral Count")

FORMATS = (
    Format(
        tool="MaxQuant",
        signature=("(majority)?proteinids|leadingrazorprotein|positionswithinproteins",),
        id_column_specs=("protein aminoacid position", "sequence modifications?", "proteinids", "majorityproteinids"),
        quantities=_build_prefixed_quantities("positive", "LFQ intensity", *_REPORTER_INTENSITIES, "Intensity", "iBAQ"),
        non_sample_pattern=r"iBAQ peptides|Reporter intensity count .*|Intensity_+\d",
        part_pattern=r"___\d$",  # The number of modifications of the peptide.
        channel_pattern=r"[LMH]|\d+",
        exclusion_flags={
            "reverse|decoy|(potential)?contaminant|onlyidentifiedbysite": r"^'?\+$",
            "proteinids|leadingrazorprotein": "^(REV|CON)__",
        },
        zero_is_missing=True,
    ),
    Format(
        tool="TMT-Integrator",
        signature=("index", "referenceintensity"),
        id_column_specs=("index",),
        quantities=_UNSPECIFIED_SCALE,
        exclusion_flags=_CONTAMINANT_FLAGS,
        last_annotation_column="referenceintensity",
        non_sample_pattern="RefD?Int .*",
        may_be_linear_scale=True,
    ),
    _build_proteomics_format(
        tool="FragPipe",
        signature=("protein", "proteinid", "entryname|proteindescription|(protein|bestlocalization)probability"),
        id_column_specs=("index", "modifiedsequence charge?", "peptidesequence", "sequence", "peptide", "protein"),
        quantities=(
            *_build_suffixed_quantities("positive", *_FRAGPIPE_INTENSITIES),
            *_build_suffixed_quantities("count", *_FRAGPIPE_COUNTS),
        ),
        non_sample_pattern="(Combined|Summarized) .*|(Razor|Unique|Total) (Intensity|Spectral Count)",
    ),
    _build_proteomics_format(
        tool="FragPipe",  # The protein.tsv of one experiment.
        signature=("protein", "proteinid", "proteinprobability"),
        id_column_specs=("protein",),
        quantities=(
            Quantity("channels", "{}", "positive"),
            *_build_quantities("positive", "Razor Intensity", "Unique Intensity", "Total Intensity"),
            *_build_quantities("count", *_FRAGPIPE_COUNTS),
        ),
        last_annotation_column="indistinguishableproteins",
        fill_value=nan,
    ),
    _build_proteomics_format(
        tool="FragPipe",  # The peptide.tsv or ion.tsv of one experiment.
        signature=("proteinid", "mappedproteins", "spectralcount", "peptide(sequence)?"),
        id_column_specs=("peptidesequence modifiedsequence? charge?", "peptide"),
        quantities=(
            Quantity("channels", "{}", "positive"),
            *_build_quantities("positive", "Intensity"),
            *_build_quantities("count", "Spectral Count"),
        ),
        last_annotation_column="mappedproteins",
        fill_value=nan,
    ),
    _build_proteomics_format(
        tool="DIA-NN",  # The main report, with the q-value filters that DIA-NN applies to its protein matrices.
        signature=("proteingroup", "run"),
        sample_column_specs=("run channel?",),
        quantities=(
            *_build_quantities("positive", "PG.MaxLFQ", ids=("proteingroup",)),
            *_build_quantities("positive", "Precursor.Normalised", "Precursor.Quantity", ids=("precursorid",)),
        ),
        max_q_values={"qvalue": 0.01, "globalqvalue": 0.01, "globalpgqvalue": 0.01, "pgqvalue": 0.05},
    ),
    _build_proteomics_format(
        tool="DIA-NN",  # Modification sites.
        signature=("protein", "genenames", "residue", "site"),
        id_column_specs=("protein residue site",),
        quantities=_INTENSITIES,
        non_sample_pattern="Protein( Names)?|Gene Names|Residue|Site|Sequence",
    ),
    _build_proteomics_format(
        tool="DIA-NN",  # Precursors, protein groups and genes.
        signature=("genes", "proteingroup|nsequences"),
        id_column_specs=("precursorid", "proteingroup", "genes"),
        quantities=_INTENSITIES,
        non_sample_pattern=(
            "Protein (Group|Ids|Names)|Genes|First Protein Description|N (Proteotypic )?Sequences|Proteotypic"
            "|(Stripped|Modified) Sequence|Precursor (Charge|Id)|All Mapped .*"
        ),
    ),
    _build_proteomics_format(
        tool="DIA-NN",  # Older gene matrices, recognisable only by the file extensions of their runs.
        signature=("genes",),
        id_column_specs=("genes",),
        quantities=(Quantity("", r"(?=.*\.(raw|mzML|dia|wiff|d)$){}", "positive"),),
        has_annotation=False,
    ),
    _build_proteomics_format(
        tool="Spectronaut",
        signature=("rfilename",),
        sample_column_specs=("rfilename",),
        quantities=(
            *_build_quantities("positive", "PG.Quantity", "PG.MS2Quantity", "PG.MS1Quantity", ids=_SPECTRONAUT_IDS),
            *_build_quantities("positive", "PEP.Quantity", ids=("pepgroupingkey", "pepstrippedsequence")),
            *_build_quantities("positive", "FG.Quantity", ids=("egprecursorid", "egmodifiedsequence fgcharge")),
        ),
    ),
    Format(
        tool="Proteome Discoverer",
        signature=(r"abundances?(normalized|scaled)?f\d+.*",),
        id_column_specs=("annotatedsequence modifications?", "sequence modifications?", "accession"),
        quantities=(
            Quantity("Abundances (Normalized)", r"Abundances Normalized (?=F\d){}", "positive"),
            Quantity("Abundance", r"Abundances? (?=F\d){}", "positive"),
            Quantity("Abundances (Scaled)", r"Abundances Scaled (?=F\d){}", "positive"),
        ),
        exclusion_flags={"contaminant": "(?i)^true$"},
        zero_is_missing=True,
        has_sample_suffix=True,
    ),
    Format(
        tool="Compound Discoverer",  # Many compounds have no name, or share one.
        signature=("rtmin", r"(norm)?area.+f\d+"),
        id_column_specs=tuple(f"{mass} rtmin name?" for mass in ("calcmw", "molecularweight", "mz")),
        quantities=_build_quantities("positive", "Norm. Area", "Area", template=r"%s {} F\d+\W?"),
    ),
    Format(
        tool="MassHunter",  # A batch table, after its two header rows are joined.
        signature=("sample(name|datafile)", ".+results(area|resp|height|(final|calc)conc)"),
        id_column_specs=("samplename", "sampledatafile"),
        samples_in_rows=True,
        quantities=_build_quantities(
            "positive", "Area", "Resp", "Height", "Final Conc", "Calc Conc", template=r"{}[\W_]Results %s\.?"
        ),
    ),
    Format(
        tool="MZmine",
        signature=("rowid|rowmz",),
        id_column_specs=("rowid", "rowmz rowretentiontime?"),
        quantities=_build_suffixed_quantities("positive", "Peak area", "Peak height"),
        zero_is_missing=True,
        has_sample_suffix=True,
    ),
    Format(
        tool="MZmine",  # Version 3 and later.
        signature=("id", "datafile.*"),
        id_column_specs=("id",),
        quantities=(
            Quantity("area", "datafile:{}:area", "positive"),
            Quantity("height", "datafile:{}:height", "positive"),
        ),
        zero_is_missing=True,
    ),
    Format(
        tool="Olink",
        signature=("sampleid", "olinkid"),
        id_column_specs=("olinkid",),
        sample_column_specs=("sampleid",),
        quantities=(
            *_build_quantities("real", "NPX", "PCNormalizedNPX", "IPCNormalizedNPX"),
            *_build_quantities("positive", "Quantified_value", "QuantifiedValue", "Quantified"),
            Quantity("Ct", "Ct", "real", divisor=-1),  # -Ct is a log2 abundance, as NPX is.
            *_build_quantities("real", "ExtNPX"),
        ),
        exclusion_flags={
            "sampletype": "(?i)control",
            "assaytype": "(?i)ctrl",
            "sampleid": "^(CONTROL_SAMPLE|(NEG|PLATE)_CTRL)",
        },
    ),
    Format(
        tool="Olink",  # The wide export.
        signature=("row:olinkid",),
        samples_in_rows=True,
        quantities=(Quantity("", r"(?=OID\d){}", "real"),),
        exclusion_flags={"(olinkid)?": "(?i)^(CONTROL.SAMPLE|(NEG|PLATE)_CTRL)"},
    ),
    Format(
        tool="SomaScan",
        signature=("sampleid", "row:seqid"),
        id_column_specs=("sampleid",),
        samples_in_rows=True,
        quantities=_UNSPECIFIED_SCALE,
        exclusion_flags={"sampletype": "^(Calibrator|Buffer|QC)$"},
        may_be_linear_scale=True,
    ),
    Format(
        tool="Metabolon",
        signature=("compid", "row:.*"),
        quantities=_UNSPECIFIED_SCALE,
        may_be_linear_scale=True,
    ),
    Format(
        tool="Metabolon",  # The data tables that have samples in rows.
        signature=("first:PARENT.SAMPLE.NAME",),
        samples_in_rows=True,
        quantities=_UNSPECIFIED_SCALE,
        may_be_linear_scale=True,
    ),
    Format(
        tool="MS-DIAL",
        signature=("alignmentid", "averagertmin", "row:.*"),
        id_column_specs=("alignmentid",),
        quantities=_INTENSITIES,
        zero_is_missing=True,
    ),
    Format(
        tool="NanoString",  # An RCC file, or a table of several.
        signature=("codeclass|classname", "(probe)?name", "accession"),
        id_column_specs=("name", "probename"),
        quantities=(Quantity("Count", "Count", "count"), Quantity("", "{}")),
        non_sample_pattern=r"Code\W?Class|(Class |Probe )?Name|Accession\W*|(Avg|Min|Max) Count|\W*CV|StdDev",
        exclusion_flags={"codeclass|classname": "^(Positive|Negative|Binding|Purification|Ligation|SpikeIn)"},
    ),
    _build_proteomics_format(
        tool="MSstats",
        signature=("proteinname", "run|filename", "peptide(modified)?sequence"),
        id_column_specs=(
            "proteinname peptidesequence? peptidemodifiedsequence? precursorcharge? charge? fragmention? "
            "productcharge? isotopelabeltype?",
        ),
        sample_column_specs=("run channel?", "filename"),
        fraction_column_specs=("fraction bioreplicate condition? techreplicate? mixture? techrepmixture? channel?",),
        quantities=_build_quantities("positive", "Intensity", "Area"),
    ),
    _build_proteomics_format(
        tool="Skyline",
        signature=("replicate(name)?", "precursormz", "peptide((modified)?sequence)?|molecule(name)?"),
        id_column_specs=tuple(
            f"{name} precursormz productmz?"
            for name in ("peptidemodifiedsequence", "peptide", "peptidesequence", "molecule", "moleculename")
        ),
        sample_column_specs=("replicate", "replicatename"),
        quantities=_build_quantities("positive", "Area", "Total Area", "Height"),
    ),
    Format(
        tool="mothur",
        signature=("label", "group", "num(otu|asv)s"),
        id_column_specs=("group",),
        samples_in_rows=True,
        quantities=(Quantity("", "{}"),),
        non_sample_pattern="num(Otu|ASV)s",
    ),
    Format(
        tool="Kraken",  # Also KrakenUniq. The name of a taxon is not unique.
        signature=("nclade|taxreads", "rank", "tax(on)?id"),
        id_column_specs=("taxonid", "taxid"),
        quantities=(Quantity("clade", "n clade|reads", "count"), Quantity("direct", "n stay|taxReads", "count")),
        writes_integers=True,
        fill_value=0,
    ),
    Format(
        tool="MetaPhlAn",
        signature=("first:#(clade_name|SampleID)", r"relativeabundance|metaphlan\d?analysis"),
        id_column_specs=("cladename", "sampleid"),
        quantities=(Quantity("relative_abundance", r"relative abundance|Metaphlan\d? Analysis", "positive"),),
        fill_value=0,
    ),
    Format(
        tool="Bracken",
        signature=("name", "taxonomyid", "taxonomylvl"),
        id_column_specs=("name",),
        quantities=(
            *_build_suffixed_quantities("count", "num"),
            *_build_suffixed_quantities("unit", "frac"),
            *_build_quantities("count", "new_est_reads", "kraken_assigned_reads"),
            *_build_quantities("unit", "fraction_total_reads"),
        ),
        fill_value=0,
    ),
    Format(
        tool="HUMAnN",
        signature=("x?(pathway|genefamily)(humann.*)?",),
        quantities=(Quantity("", "{} (Abundance|Coverage)( RPKs)?( CPM| RELAB)?"),),
        has_annotation=False,
        fill_value=0,
    ),
    Format(
        tool="HUMAnN",  # With sample names that lack the suffix.
        signature=("first:# (Pathway|Gene Family).*",),
        quantities=(Quantity("", "{}"),),
        fill_value=0,
    ),
    Format(
        tool="methylKit",
        signature=("chrbase", "coverage", "freqc"),
        id_column_specs=("chrbase",),
        quantities=(Quantity("freqC", "freqC", "unit", divisor=100), *_build_quantities("count", "coverage")),
        fill_value=nan,
    ),
    Format(
        tool="methylKit",  # Samples merged by unite().
        signature=("coverage1", "numcs1", "numts1"),
        id_column_specs=("chr start",),
        quantities=(Quantity("numCs", "numCs{}", "binomial"), Quantity("coverage", "coverage{}", "count")),
    ),
    Format(
        tool="salmon",
        signature=("numreads", "tpm", "effectivelength"),
        quantities=(Quantity("NumReads", r"Num[\W_]?Reads", "count"), *_build_quantities("positive", "TPM")),
    ),
    Format(
        tool="kallisto",
        signature=("estcounts", "tpm", "efflength"),
        quantities=(*_build_quantities("count", "est_counts"), *_build_quantities("positive", "tpm")),
    ),
    Format(
        tool="RSEM",
        signature=("expectedcount", "tpm", "effectivelength"),
        quantities=(*_build_quantities("count", "expected_count"), *_build_quantities("positive", "TPM", "FPKM")),
    ),
)

# The column names of the formats that have no header, by a pattern of their rows with spaces between the cells.
IMPLICIT_HEADERS = {
    r"[\d.,]+( [\d.,]+){2} [A-Z-]\d* \d+ .+": "percent n_clade n_stay rank taxid name",  # Kraken.
    r"[\d.,]+( [\d.,]+){4} [A-Z-]\d* \d+ .+": "percent n_clade n_stay minimizers distinct_minimizers rank taxid name",
}

# Names of measures in tables of no known format, in order of preference. No other prefix or suffix defines a column
# set: in p1_tumour and p1_normal, or a_1 and a_2, every column is a sample.
MEASURE_NAMES = (
    *("count", "counts", "read count", "read counts", "readcount", "raw count", "raw counts", "expected count"),
    *("reads", "num", "raw", "AVG Beta", "intensity", "area", "abundance", "quantity", "PG Quantity", "beta"),
    *("beta value", "signal", "AVG Signal", "methylated signal", "unmethylated signal", "total area"),
    *("expression", "expr", "concentration", "value", "height", "TPM", "FPKM", "RPKM", "CPM", "normalized"),
    *("normalised", "normalized count", "normalized counts", "norm count", "norm counts", "relative abundance"),
    *("frac", "fraction", "percent", "spectral count", "raw abundance", "normalised abundance", "normalized abundance"),
)
# Per-sample columns that accompany a measure, and do not indicate column sets on their own.
QUALITY_METRIC_NAMES = (
    *("cov", "coverage", "peptides", "score", "pval", "p value", "pvalue", "qvalue", "Detection Pval", "detection"),
    *("BEAD STDERR", "stderr", "stdev", "sd", "se", "sem", "cv", "var", "variance", "conf", "ci", "status"),
)
# Words that show that a set of columns beside a measure is another quantity, and not a group of samples.
QUANTITY_WORDS = ("peak", "peaks", "spec", "spectra", "precursors", "psms", "retention", "rt", "mz", "ratio", "ibaq")
