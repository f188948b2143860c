# The p-values of edgeR, and of limma-voom with surrogate variables, for each matrix of benchmarks/hidden.py.
suppressMessages({library(edgeR); library(sva)})
set.seed(18)
for (path in Sys.glob(file.path(commandArgs(trailingOnly = TRUE)[1], "*.tsv"))) {
  counts <- as.matrix(read.delim(path, check.names = FALSE))
  design <- model.matrix(~ factor(colnames(counts)))
  colnames(counts) <- NULL
  is_expressed <- filterByExpr(counts, design)
  y <- estimateDisp(calcNormFactors(DGEList(counts[is_expressed, ])), design)
  invisible(capture.output(surrogates <- sva(voom(y, design)$E, design, design[, 1])$sv))
  augmented_design <- if (is.matrix(surrogates)) cbind(design, surrogates) else design
  pvalues <- data.frame(edgeR = rep(NA, nrow(counts)), sva = NA)
  pvalues$edgeR[is_expressed] <- glmQLFTest(glmQLFit(y, design, robust = TRUE), coef = 2)$table$PValue
  pvalues$sva[is_expressed] <- eBayes(lmFit(voom(y, augmented_design), augmented_design), robust = TRUE)$p.value[, 2]
  write.csv(pvalues, sub("tsv$", "csv", path), row.names = FALSE)
}
