import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from perseo_cv.data import values as values_module
from perseo_cv.data.pipeline import as_dataset
from perseo_cv.errors import InputError
from perseo_cv.study.study import prepare_study
from tests.helpers import compute_offset, learn_fixed_prior_states


def collect_fitting_inputs(study):
    """Return the values, and each fold state's sample ids, design matrix and offset, sorted by sample id."""
    chunk = study.get_chunk(np.arange(len(study.dataset.features)))
    sample_indices, sample_ids = study.sample_indices, study.dataset.sample_ids
    fold_inputs = [
        (
            list(sample_ids[state.train]),
            list(sample_ids[state.test]),
            state.designs["mu"].values[sample_indices],
            compute_offset(chunk, state)[:, sample_indices],
        )
        for state in learn_fixed_prior_states(study)
    ]
    return chunk.y[:, sample_indices], fold_inputs


def as_anndata(count_matrix, sample_table, values):
    return anndata.AnnData(values, obs=sample_table, var=pd.DataFrame(index=count_matrix.index))


INPUT_FORMS = {
    "table reordered": lambda matrix, samples: (matrix, samples.sample(frac=1, random_state=0)),
    "both reordered": lambda matrix, samples: (matrix.iloc[:, ::-1], samples.iloc[::-1]),
    "transposed": lambda matrix, samples: (matrix.T, samples),
    "annotated": lambda matrix, samples: (matrix.assign(gene_name="x", Length=1500, mito=False), samples),
    "annotated and transposed": lambda matrix, samples: (matrix.assign(gene_name="x", Length=1500).T, samples),
    "ids in columns": lambda matrix, samples: (matrix.reset_index(), samples.iloc[::-1].reset_index()),
    "ids in a column, rows shuffled": lambda matrix, samples: (
        matrix,
        samples.reset_index().sample(frac=1, random_state=0),
    ),
    "transposed, with its covariates": lambda matrix, samples: (
        matrix.T.join(samples).assign(Idx=range(24), x=1.5),
        samples.assign(x=1.5),
    ),
    "one table as matrix and samples": lambda matrix, samples: (matrix.T.join(samples), matrix.T.join(samples)),
    "summary rows": lambda matrix, samples: (
        pd.concat([matrix, matrix.iloc[:2].set_axis(["__no_feature", "N_unmapped"]) * 999]),
        samples,
    ),
    "int32": lambda matrix, samples: (matrix.astype("int32"), samples),
    "uint8": lambda matrix, samples: (matrix.astype("uint8"), samples),
    "float32": lambda matrix, samples: (matrix.astype("float32"), samples),
    "nullable": lambda matrix, samples: (matrix.astype("Int64"), samples.convert_dtypes()),
    "arrow": lambda matrix, samples: (matrix.astype("int64[pyarrow]"), samples.convert_dtypes(dtype_backend="pyarrow")),
    "text": lambda matrix, samples: (matrix.astype(str), samples.astype(object)),
    "pandas sparse": lambda matrix, samples: (matrix.astype(pd.SparseDtype("int64", 0)), samples),
    "array": lambda matrix, samples: (matrix.to_numpy(), samples),
    "unlabelled frame": lambda matrix, samples: (pd.DataFrame(matrix.to_numpy()), samples),
    "csc": lambda matrix, samples: (sparse.csc_matrix(matrix.to_numpy()), samples),
    "anndata": lambda matrix, samples: (as_anndata(matrix, samples, matrix.to_numpy().T), None),
    "sparse anndata": lambda matrix, samples: (
        as_anndata(matrix, samples, sparse.csr_matrix(matrix.to_numpy(dtype="float32").T)),
        None,
    ),
    "dataset": lambda matrix, samples: (as_dataset(matrix), samples),
}


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_every_input_form_gives_identical_fitting_inputs(count_matrix, sample_table, form):
    count_matrix.iloc[::7, ::5] = 0
    design = "~ group + ns(age, 2)"
    np.testing.assert_equal(
        collect_fitting_inputs(prepare_study(*INPUT_FORMS[form](count_matrix, sample_table), design)),
        collect_fitting_inputs(prepare_study(count_matrix.astype(float), sample_table, design)),
    )


def test_as_dataset_does_not_copy_values(count_matrix):
    values = count_matrix.to_numpy(dtype=np.int32)
    assert np.shares_memory(as_dataset(values).values, values)
    assert np.shares_memory(as_dataset(count_matrix).values, count_matrix.to_numpy())


def test_sparse_input_stays_sparse_and_distinguishes_zero_from_nan():
    values = np.array([[0, 2, np.nan], [1, 0, 0]])
    sparse_frame = as_dataset(sparse.csr_array(values)).matrix
    np.testing.assert_array_equal(sparse_frame.sparse.to_dense(), values)
    np.testing.assert_array_equal(as_dataset(sparse_frame).values.toarray(), values)


def test_masked_and_nullable_entries_become_nan():
    masked = np.ma.masked_equal([[1, -9], [3, 4]], -9)
    nullable = pd.DataFrame({"a": [1, 3], "b": pd.array([None, 4], dtype="Int64")})
    for matrix in (masked, nullable):
        np.testing.assert_array_equal(as_dataset(matrix).values, [[1, np.nan], [3, 4]])


@pytest.mark.parametrize("has_sample_table", [True, False])
def test_annotation_columns_are_split_off_and_noted(count_matrix, sample_table, has_sample_table):
    dataset = as_dataset(count_matrix.assign(gene_name="x", Length=900), sample_table if has_sample_table else None)
    assert list(dataset.annotation) == ["gene_name", "Length"]
    assert dataset.values.shape == (60, 24)
    assert "gene_name, Length" in dataset.notes[0]


def test_duplicate_feature_ids_get_unique_suffixes(count_matrix):
    dataset = as_dataset(count_matrix.rename(index={"g1": "g0", "g2": "g0#2", "g3": "g0"}))
    assert list(dataset.features[:4]) == ["g0", "g0#3", "g0#2", "g0#4"]
    assert "g0" in dataset.notes[0]


def test_integer_ids_on_both_axes_give_the_correct_orientation(count_matrix, sample_table):
    count_matrix, sample_table = (
        count_matrix.set_axis(range(1, 25), axis=1).set_axis(range(1, 61)),
        sample_table.set_axis(range(1, 25)),
    )
    assert as_dataset(count_matrix.iloc[:10].assign(Length=3), sample_table).values.shape == (10, 24)
    assert as_dataset(count_matrix.T, sample_table).values.shape == (60, 24)


@pytest.mark.parametrize("first_id", [0, 1])
@pytest.mark.parametrize("dtype", [int, float])
def test_numeric_id_column_takes_precedence_over_the_range_index(count_matrix, sample_table, first_id, dtype):
    ids = np.arange(24) + first_id
    reversed_table = sample_table.assign(sample_id=ids.astype(dtype)).iloc[::-1].reset_index(drop=True)
    for matrix in (count_matrix.set_axis(ids, axis=1), count_matrix.set_axis(ids, axis=1).T):
        assert as_dataset(matrix, reversed_table).samples["age"].tolist() == sample_table["age"].tolist()


def test_dataset_matrix_does_not_retain_the_declared_kind(count_matrix):
    matrix = as_dataset(count_matrix, kind="positive").matrix
    assert matrix.attrs == {} and as_dataset(matrix).kind == "count"


def test_layer_selects_an_anndata_layer_and_suggests_close_names(count_matrix, sample_table):
    adata = as_anndata(count_matrix, sample_table, np.log1p(count_matrix.to_numpy().T))
    adata.layers["counts"] = count_matrix.to_numpy().T
    np.testing.assert_array_equal(as_dataset(adata, layer="counts").values, count_matrix)
    with pytest.raises(InputError, match="Did you mean 'counts'"):
        as_dataset(adata, layer="count")


INVALID_INPUTS = {
    "2 of 24 samples.*s3, s7": lambda matrix, samples: (matrix, samples.drop(["s3", "s7"])),
    "score.*annotation=": lambda matrix, samples: (matrix.assign(score=1.5), samples),
    "'000'.*'0'": lambda matrix, samples: (
        matrix.set_axis([f"{i:03}" for i in range(24)], axis=1),
        samples.set_axis(range(24)),
    ),
    "more than once: s0": lambda matrix, samples: (matrix.rename(columns={"s1": "s0"}), samples),
    "more than once in the sample table: s0": lambda matrix, samples: (matrix, samples.rename(index={"s23": "s0"})),
    "'s2'.*'high' at g5": lambda matrix, samples: (
        matrix.assign(s2=matrix["s2"].astype(object).mask(matrix.index == "g5", "high")),
        None,
    ),
    "infinite.*g0 in s4": lambda matrix, samples: (matrix.assign(s4=-np.inf), samples),
    "Transpose": lambda matrix, samples: (matrix.to_numpy().T, samples),
    "0 features": lambda matrix, samples: (matrix.iloc[:0], samples),
    "Every value": lambda matrix, samples: (matrix * np.nan, samples),
    "limits": lambda matrix, samples: (sparse.coo_array((10**9, 10)), None),
    "file name": lambda matrix, samples: ("counts.tsv", samples),
    "two dimensions": lambda matrix, samples: (matrix["s0"], None),
    "zeros or missing": lambda matrix, samples: (matrix.where(matrix > 30).astype(pd.SparseDtype(float)), samples),
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_invalid_input_raises_an_error_that_names_the_cause(count_matrix, sample_table, message):
    with pytest.raises(InputError, match=message):
        as_dataset(*INVALID_INPUTS[message](count_matrix, sample_table))


@pytest.mark.parametrize(
    ("values", "expected_kind"),
    [
        ([0, 3, 7, np.nan], "count"),
        ([0, 1, 1, 0], "count"),
        ([0, 740.999, 12.5, 3], "count"),
        ([-1, 3, 7, 2], "real"),
        ([0, 0.2, 0.9, np.nan], "unit"),
        ([1, 1, 1, 0.4], "unit"),
        ([7.1, 9.3, 12.8, np.nan], "real"),
        ([0, 9.3, 12.8, 7.1], "real"),
        ([0.1, 0.3, 0.2, 12.8], "positive"),
        ([70.1, 93.3, 120.8, 55.5], "positive"),
    ],
)
@pytest.mark.parametrize("container", [np.array, np.asfortranarray, sparse.csr_array])
def test_as_dataset_infers_the_kind_for_every_container(values, expected_kind, container, monkeypatch):
    monkeypatch.setattr(values_module, "BLOCK_ENTRIES", 4)
    assert as_dataset(container(np.repeat([values], 3, axis=0).T)).kind == expected_kind


def test_prepare_study_keeps_a_declared_kind_unless_overridden(count_matrix):
    declared = as_dataset(count_matrix, kind="positive")
    assert prepare_study(declared).kind.name == "positive"
    assert prepare_study(declared, kind="count").kind.name == "count"
    assert prepare_study(declared, trials=1000).kind.name == "binomial"


@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        ([-1, 2], "positive", "negative"),
        ([0.5, 20], "unit", "above 1"),
        ([0.5, 0.2], "count", "proportions"),
        ([7.5, 8.2], "count", "logged"),
        ([1.5, 2], "binomial", "whole"),
        ([1, 2], "counts", "Did you mean 'count'"),
    ],
)
def test_declared_kind_that_contradicts_the_values_is_rejected(values, kind, message):
    with pytest.raises(InputError, match=message):
        as_dataset([values], kind=kind)
