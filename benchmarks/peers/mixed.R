# The peers of benchmarks/mixed.py. Each job is a matrix and a sample table, and gives a p-value or a time per feature.
# Usage: Rscript mixed.R METHOD DIRECTORY, where METHOD is the name of one of the three functions below.
suppressMessages(library(edgeR))
arguments <- commandArgs(trailingOnly = TRUE)
method <- arguments[1]

test_blocked <- function(values, samples, design) {
  run_voom <- function(...) voom(calcNormFactors(DGEList(values)), design, ...)
  is_count <- !anyNA(values)
  y <- if (is_count) run_voom() else normalizeMedianValues(values)
  if (!is_count) y <- log2(y)
  correlation <- duplicateCorrelation(y, design, block = samples$donor)$consensus
  if (is_count) {
    y <- run_voom(block = samples$donor, correlation = correlation)
    correlation <- duplicateCorrelation(y, design, block = samples$donor)$consensus
  }
  fit <- lmFit(y, design, block = samples$donor, correlation = correlation)
  eBayes(fit, trend = !is_count, robust = TRUE)$p.value[, "sideb"]
}

test_pseudobulk <- function(values, samples, design) {
  is_paired <- any(tapply(samples$side, samples$donor, function(sides) length(unique(sides))) > 1)
  pseudobulk_ids <- if (is_paired) paste(samples$donor, samples$side) else samples$donor
  pseudobulk_samples <- samples[match(sort(unique(pseudobulk_ids)), pseudobulk_ids), ]
  design <- model.matrix(if (is_paired) ~ donor + within + side else ~ side, pseudobulk_samples)
  y <- estimateDisp(calcNormFactors(DGEList(t(rowsum(t(values), pseudobulk_ids)))), design)
  glmQLFTest(glmQLFit(y, design, robust = TRUE), coef = "sideb")$table$PValue
}

# The CPU seconds per feature for one full fit and five folds.
time_glmmtmb <- function(values, samples, design) {
  samples$size <- log(colSums(values) / mean(colSums(values)))
  fold <- as.integer(factor(samples$donor)) %% 5
  apply(values, 1, function(y) sum(system.time(for (held_out in -1:4) glmmTMB::glmmTMB(
    y ~ within + (1 | donor) + offset(size), cbind(samples, y)[fold != held_out, ], family = glmmTMB::nbinom2, se = FALSE
  ))[1:2]))
}

for (path in Sys.glob(file.path(arguments[2], "*.tsv"))) {
  values <- as.matrix(read.delim(path))
  samples <- read.delim(sub("tsv$", "samples", path), colClasses = "character")
  design <- if (method != "time_glmmtmb") model.matrix(~ within + side, samples)
  value <- rep(NA, nrow(values))
  is_usable <- rowSums(!is.na(values)) > 0
  value[is_usable] <- suppressWarnings(get(method)(values[is_usable, ], samples, design))
  write.csv(data.frame(value), sub("tsv$", "csv", path), row.names = FALSE)
}
