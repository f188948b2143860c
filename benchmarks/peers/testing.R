# P-values of the peers for each table in a directory. A table's columns are named by side: a or b.
# Usage: Rscript testing.R DIRECTORY
suppressPackageStartupMessages(library(edgeR))

test_quasi_likelihood <- function(counts, design) {
  fit <- glmQLFit(estimateDisp(counts, design, robust = TRUE), design, robust = TRUE)
  glmQLFTest(fit)$table$PValue
}
test_moderated_t <- function(counts, design) eBayes(lmFit(voom(counts, design), design), robust = TRUE)$p.value[, 2]

for (path in list.files(commandArgs(trailingOnly = TRUE)[1], "\\.tsv$", full.names = TRUE)) {
  values <- as.matrix(read.delim(path, check.names = FALSE))
  design <- model.matrix(~ factor(colnames(values)))
  colnames(values) <- NULL
  run_method <- function(method, is_included) {
    replace(rep(NA, nrow(values)), is_included, method(calcNormFactors(DGEList(values[is_included, ])), design))
  }
  is_expressed <- filterByExpr(values, design)
  pvalues <- cbind(
    "edgeR" = run_method(test_quasi_likelihood, is_expressed),
    "edgeR, unfiltered" = run_method(test_quasi_likelihood, rowSums(values) > 0),
    "limma-voom" = run_method(test_moderated_t, is_expressed)
  )
  write.csv(pvalues, sub("tsv$", "csv", path), row.names = FALSE)
}
