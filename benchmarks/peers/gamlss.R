# Prints the CPU seconds that gamlss needs per gene for one full fit and five folds, held-out scores included.
# Usage: Rscript gamlss.R FAMILY VALUES.csv SAMPLES.csv, where the samples have the columns x, offset and fold.
suppressPackageStartupMessages(library(gamlss))
arguments <- commandArgs(trailingOnly = TRUE)
family <- arguments[1]
values <- as.matrix(read.csv(arguments[2], row.names = 1))
samples <- read.csv(arguments[3], stringsAsFactors = TRUE)
links <- as.gamlss.family(family)
design <- model.matrix(~x, samples)

cross_validate <- function(y) {
  data <- data.frame(y, x = samples$x, o = samples$offset)
  fit_samples <- function(sample_indices) gamlss(y ~ x + offset(o), family = family, data = data[sample_indices, ], trace = FALSE)
  fit_samples(seq_along(y))
  for (fold in unique(samples$fold)) {
    is_test <- samples$fold == fold
    fit <- fit_samples(!is_test)
    parameters <- lapply(setNames(nm = fit$parameters), function(name) {
      eta <- if (name == "mu") drop(design[is_test, ] %*% coef(fit)) + data$o[is_test] else rep(coef(fit, name), sum(is_test))
      links[[paste0(name, ".linkinv")]](eta)
    })
    do.call(paste0("d", family), c(list(y[is_test], log = TRUE), parameters))
  }
}
try_gene <- function(gene) suppressWarnings(try(cross_validate(values[gene, ]), silent = TRUE))

for (warm_up in 1:2) try_gene(1)
timing <- system.time(for (gene in seq_len(nrow(values))) try_gene(gene))
cat((timing[["user.self"]] + timing[["sys.self"]]) / nrow(values), "\n")
