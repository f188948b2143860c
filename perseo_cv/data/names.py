"""Classification of rows and columns by their names, for files and DataFrames."""

import re
from collections.abc import Collection, Sequence

import numpy as np

DETECTION_LIMIT = "detection_limit"
"""The annotation column with each feature's detection limit: the number in cells such as <0.05, or inf for <LOD."""

# Summary rows that read counters write among the features. Old HTSeq omits the underscores, and R prefixes an X.
HTSEQ_SUMMARY_ROWS = tuple(
    prefix + name
    for prefix in ("", "__", "X__")
    for name in ("no_feature", "ambiguous", "too_low_aQual", "not_aligned", "alignment_not_unique")
)
STAR_SUMMARY_ROWS = ("N_unmapped", "N_multimapping", "N_noFeature", "N_ambiguous")
_HUMANN_SUMMARY_PATTERN = r"(READS_)?UNMAPPED|(UNINTEGRATED|UNGROUPED)(\|.*)?"
SUMMARY_ROW_PATTERN = f"^({'|'.join((*HTSEQ_SUMMARY_ROWS, *STAR_SUMMARY_ROWS, _HUMANN_SUMMARY_PATTERN))})$"
TOTAL_PATTERN = r"(?i)^(grand |column |row )?(totals?|sum):?$"

_FEATURE_NOUNS = (
    "gene|feature|probe|probeset|protein|peptide|transcript|tx|mirna|metabolite|compound|lipid|peak|otu|asv|taxon|cpg"
    "|site|locus|entrez|entrezgene|ensembl|target|tracking|mz"
)
_FEATURE_ID_PATTERN = re.compile(
    rf"({_FEATURE_NOUNS}|analyte|assay|taxa|genus|species|pathway|clade|biochemical|sgrna|contig|genome)"
    r"(id|name|symbol|accession)?s?|symbol|(olink|seq)id"
)
_ENTITY_NOUNS = f"{_FEATURE_NOUNS}|sample|subject|patient|cell|barcode|row"
_ID_PATTERN = re.compile(
    rf"({_ENTITY_NOUNS})?(id|name|symbol|accession|identifier)?s?(?<=..)|(olink|seq)id|idref|index|x|unnamed0"
)
# Matches "gene_id" and "geneID", but not "Bid" or "citric acid".
_ID_SUFFIX_PATTERN = re.compile(r"(?i:[\W_](id|name|symbol|accession)s?)$|[a-z]I[Dd]s?$")
_SAMPLE_ID_PATTERN = re.compile(r"samples?|[a-z]*samples?(id|name|identifier|identification|(bar)?code|number|no)")
_SUBJECT_ID_PATTERN = re.compile(
    r"(patient|subject|participant|donor|individual|animal|specimen)s?(id|name|code|no|number)?"
)

# Properties that no sample has.
_FEATURE_PROPERTY_PATTERN = re.compile(
    r"(calc)?mz(med|min|max)?|masstocharge|retentiontime(min)?|(ncbi)?tax(on|onomy)?id"
    r"|(avg|exact|monoisotopic|neutral)mass(da)?|calcmw"
)
# Numeric columns that describe features. Any other numeric column is a sample, so none is dropped by mistake.
_ANNOTATION_PATTERN = re.compile(
    r"(gene|transcript|tx|feature|exon|exonic|protein|peak|probe|sequence|seq|effective|eff|merged|chrom)?"
    r"(length|len|width|start|end|stop|strand|position|pos|id|name|symbol|description|biotype|chr|chrom|chromosome)"
    r"(position|bp|kb)?|chromosomename|seqnames?|mapinfo|(percent(age)?|pct)?(gene)?gc(content|percent|pct)?"
    rf"|{_FEATURE_PROPERTY_PATTERN.pattern}|entrez(gene)?(id)?|basemean|rt(med|min|max)?|npeaks"
    r"|mass|charge|molweight(kda)?|unnamed0"
    r"|(row|grand)?(totals?|sums?|means?|medians?|average)|aveexpr|log2?(fc|foldchange)|[pq]val(ue)?|padj|adjpval|fdr"
    r"|detectionlimit|detectionpval(ue)?\d*"
)
_STATISTIC_PATTERN = re.compile(r"mean|average|avg|median|max|min|stdev|stddev|rsd")
# The first of the rows that summarise a table's columns below it.
_FOOTER_PATTERN = re.compile(
    r"(grand|column)?(totals?|sum|mean|average|median)|(max|plate)?lod|missingdatafreq|assaywarning"
)
# Rows that follow those, but that do not start a footer: MAX is also a gene.
_FOOTER_CONTINUATION_PATTERN = re.compile(
    rf"{_STATISTIC_PATTERN.pattern}|(min|max)imum|sd|sem?|cv|n|count|variance|[lu]?loq|(low|high)estquantifiablelevel"
)
# Attributes of samples only. Class, label and index are omitted because features can have them too.
_TRAIT_PATTERN = re.compile(
    r"(age|weight|height|time|dose)(years?|months?|weeks?|days?|hours?|kg|g|mg|cm|h|min)?|sex|gender|bmi|rin|pmi"
    r"|batch|plate|group|condition|treatment|timepoint|day|week|visit|rep|replicate|qc"
    r"|(disease)?status|diagnosis|disease|outcome|phenotype|genotype|cohort|sampletype"
)
_COVARIATE_PATTERN = re.compile(
    rf"{_TRAIT_PATTERN.pattern}|class|label|(run|injection)?order|(subject|patient|donor|sample)(id)?|idx|index|unnamed0"
)
# A shorter list for row names, which could be gene symbols: rep, rin and pmi all are.
_LABEL_ROW_PATTERN = re.compile(
    r"(class)?labels?|class(es)?|groups?|condition|treatment|status|diagnosis|phenotype|genotype|sample(type|group)"
    r"|batch|sex|gender|age|time(point)?|(run|injection)order|factors|(reporter|compositeelement)ref"
)

LINEAGE_PATTERN = r"([dkpcofgs]|D_\d)__|Unassigned\b|(Bacteria|Archaea|Eukaryota)[;|]"
# A lineage, an amplicon's sequence or number, or the pooled remainder of the taxa.
_TAXON_ID_FORMS = re.compile(
    rf"{LINEAGE_PATTERN}|[ACGTN]{{50,}}$|(?i:(z?otu|asv)[\W_]?\d+$|(others?|un(assigned|classified|known)|remainder)$)"
)
_FEATURE_ID_FORMS = re.compile(
    rf"{_TAXON_ID_FORMS.pattern}|AFFX-|ILMN_\d|A_\d\d_P\d|X?\d+(_[a-z])?_at$"
    r"|(?i:gene|protein|metabolite|feature)[\W_]?\d+$"
    r"|ENS[A-Z]*[GTP]\d{11}|FBgn\d{7}|AT[1-5CM]G\d{5}|[NX][MRP]_\d{6}|ERCC\W\d{5}|[a-z]{3}\W(miR|mir|let)\W"
    r"|cg\d{8}|ch\.\w+\.\d+[FR]$|chr[\dA-Z]+[:_-]\d{3}|(sp|tr)\||UniRef\d|HMDB\d{5}|OID\d{5}|seq\.\d+\.\d+$"
)
_SAMPLE_ID_FORMS = re.compile(
    r"GSM\d{4}|[SED]R[RSX]\d{6}|SAM[NED]A?\d{6}|(TCGA|GTEX)\W|(.*_)?[ACGT]{14,16}([\W_]\d+)?$"
    r"|(?i:sample|patient|subject|donor)[\W_]?\d+$"
)


def normalise_name(name: str) -> str:
    """Return `name` case-folded and without spaces or punctuation, all of which R and spreadsheets may alter."""
    return re.sub(r"[\W_]", "", name.casefold())


def split_words(name: str) -> list[str]:
    """Return the lower-case words of `name`, which punctuation or camel case separates."""
    return [word.lower() for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name)]


def is_id_name(name: str) -> bool:
    """Return whether `name` is a conventional header of an id column."""
    is_known_name = _ID_PATTERN.fullmatch(normalise_name(name)) or is_sample_id_name(name)
    return bool(is_known_name or _ID_SUFFIX_PATTERN.search(name.strip()))


def is_feature_id_name(name: str) -> bool:
    """Return whether `name` is a conventional header of a column of feature ids."""
    return bool(_FEATURE_ID_PATTERN.fullmatch(normalise_name(name)))


def is_sample_id_name(name: str) -> bool:
    """Return whether `name` is a conventional header of a column of sample ids."""
    return bool(_SAMPLE_ID_PATTERN.fullmatch(normalise_name(name)))


def is_subject_id_name(name: str) -> bool:
    """Return whether `name` is a conventional header of a column of patient or animal ids."""
    return bool(_SUBJECT_ID_PATTERN.fullmatch(normalise_name(name)))


def is_trait_name(name: str) -> bool:
    """Return whether a column called `name` (Status, sex, age, ...) describes samples and not features."""
    return bool(_TRAIT_PATTERN.fullmatch(normalise_name(name)))


def contains_trait_name(name: str) -> bool:
    """Return whether any word in `name` is a trait name, as in age_at_onset."""
    return any(map(is_trait_name, split_words(name)))


def is_label_row_name(name: str) -> bool:
    """Return whether a leading row called `name` (Label, Class, Batch, ...) describes the samples."""
    return bool(_LABEL_ROW_PATTERN.fullmatch(normalise_name(name)))


def is_annotation_name(name: str) -> bool:
    """Return whether a column called `name` (Length, Start, gc_content, ...) describes features even if numeric."""
    return bool(_ANNOTATION_PATTERN.fullmatch(normalise_name(name)))


def is_feature_property_name(name: str) -> bool:
    """Return whether a column called `name` (m/z, taxID, ...) shows that the rows are features."""
    return bool(_FEATURE_PROPERTY_PATTERN.fullmatch(normalise_name(name)))


def is_statistic_name(name: str) -> bool:
    """Return whether `name` is that of a summary statistic, such as Average or Stdev."""
    return bool(_STATISTIC_PATTERN.fullmatch(normalise_name(name)))


def is_footer_name(name: str) -> bool:
    """Return whether a trailing row called `name` (Total, Mean, LOD, ...) summarises the rows above it."""
    return bool(re.match(TOTAL_PATTERN, name) or _FOOTER_PATTERN.fullmatch(normalise_name(name)))


def is_footer_continuation_name(name: str) -> bool:
    """Return whether a row called `name` (SD, Max, LLOQ, ...) is a summary if it follows a row such as Total."""
    return is_footer_name(name) or bool(_FOOTER_CONTINUATION_PATTERN.fullmatch(normalise_name(name)))


def match_feature_ids(ids: Sequence[str]) -> np.ndarray:
    """Return a mask of the `ids` that have a form that only features have, such as ENSG00000141510 or a lineage."""
    return np.array([bool(_FEATURE_ID_FORMS.match(name)) for name in ids], dtype=bool)


def match_sample_ids(ids: Sequence[str]) -> np.ndarray:
    """Return a mask of the `ids` that have a form that only samples have, such as GSM1234 or a cell barcode."""
    return np.array([bool(_SAMPLE_ID_FORMS.match(name)) for name in ids], dtype=bool)


def are_covariate_names(names: Sequence[str], sample_table_columns: Collection[str]) -> np.ndarray:
    """Return a mask of the covariates among the numeric columns `names` of a table with samples in rows.

    A covariate has a conventional name, or is in `sample_table_columns`. Those are ignored if no feature would remain,
    because the sample table is then the matrix itself.
    """
    has_conventional_name = np.array(
        [bool(_COVARIATE_PATTERN.fullmatch(normalise_name(name))) for name in names], dtype=bool
    )
    # Columns before and after a run of taxa, as year after the last lineage. Other features mix forms of id, as U6
    # after the microRNAs or GFP after the Ensembl genes.
    is_taxon = np.array([bool(_TAXON_ID_FORMS.match(name)) for name in names], dtype=bool)
    if 2 * is_taxon.sum() > len(names) and (np.diff(np.flatnonzero(is_taxon)) == 1).all():
        has_conventional_name |= ~is_taxon
    is_covariate = has_conventional_name | np.array([name in sample_table_columns for name in names], dtype=bool)
    return has_conventional_name if is_covariate.all() else is_covariate
