# limma's p-values for each matrix of benchmarks/detection.py: without imputation, and with three low-value imputations.
suppressMessages(library(limma))
set.seed(17)
for (path in Sys.glob(file.path(commandArgs(trailingOnly = TRUE)[1], "*.tsv"))) {
  y <- log2(as.matrix(read.delim(path, check.names = FALSE)))
  is_complete <- complete.cases(y)
  y <- sweep(y, 2, apply(y[is_complete, ] - rowMeans(y[is_complete, ]), 2, median))
  design <- model.matrix(~ factor(colnames(y)))
  compute_pvalues <- function(y) suppressWarnings(eBayes(lmFit(y, design), trend = TRUE, robust = TRUE)$p.value[, 2])
  impute_missing <- function(values) ifelse(is.na(y), values, y)
  pvalues <- list(
    limma = compute_pvalues(y),
    `limma, minimum` = compute_pvalues(impute_missing(min(y, na.rm = TRUE))),
    `limma, 1% quantile` = compute_pvalues(impute_missing(quantile(y, 0.01, na.rm = TRUE))),
    `limma, Perseus` = compute_pvalues(impute_missing(rnorm(length(y), -1.8, 0.3) * sd(y, na.rm = TRUE) + mean(y, na.rm = TRUE)))
  )
  write.csv(data.frame(pvalues, check.names = FALSE), sub("tsv$", "csv", path), row.names = FALSE)
}
