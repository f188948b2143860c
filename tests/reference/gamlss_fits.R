# Writes gamlss_fits.csv: maximum-likelihood gamlss fits to features of the example data, and their held-out log-scores.
# From the repository root, with r-gamlss from conda-forge:  Rscript tests/reference/gamlss_fits.R
suppressPackageStartupMessages(library(gamlss))

load_example <- function(name) {
  get_path <- function(file) file.path("perseo_cv", "examples", name, file)
  list(
    values = as.matrix(read.delim(get_path("matrix.tsv.gz"), row.names = 1, check.names = FALSE)),
    samples = read.delim(get_path("samples.tsv"), colClasses = c(sample = "character"))
  )
}
geuvadis <- load_example("geuvadis")
mouse <- load_example("mouse_gut")
leukaemia <- load_example("leukaemia")

select_evenly_spaced <- function(values, n) values[seq(1, nrow(values), length.out = n), ]
# R's PIG is slow on counts of 1000 or more.
counts <- select_evenly_spaced(geuvadis$values[apply(geuvadis$values, 1, max) < 1000, ], 12)
sparse <- select_evenly_spaced(mouse$values[rowSums(mouse$values > 0) >= 40, ], 12)
log_expression <- select_evenly_spaced(leukaemia$values, 12)
depth <- mouse$samples$total_reads

# tests/fitting/test_against_r.py derives the same values from the examples.
build_case <- function(name, values, x, families, offset = 0, trials = 1, sigma = ~1) {
  list(name = name, values = values, x = x, families = families, offset = offset, trials = trials, sigma = sigma)
}
cases <- list(
  build_case("counts", counts, geuvadis$samples$sex, c("PO", "NBI", "NBII", "PIG", "GEOM", "ZINBI"),
             offset = log(geuvadis$samples$lib_size / 1e7)),
  build_case("counts_sigma", counts, geuvadis$samples$sex, "NBI", sigma = ~x),
  build_case("sparse", sparse, mouse$samples$diet, c("NBI", "PIG", "ZIP", "ZIP2", "ZINBI"), offset = log(depth / 1e3)),
  build_case("sparse", sparse[c(2, 5, 8, 11), ], mouse$samples$diet, "ZIPIG", offset = log(depth / 1e3)),
  build_case("binomial", sparse, mouse$samples$diet, c("BI", "BB"), trials = depth),
  build_case("real", log_expression, leukaemia$samples$lineage, c("NO", "TF", "LO", "GU", "RG", "SHASHo")),
  build_case("real_sigma", log_expression, leukaemia$samples$lineage, c("NO", "LO"), sigma = ~x),
  build_case("positive", 2^log_expression, leukaemia$samples$lineage, c("GA", "IG", "LOGNO", "WEI", "GG", "BCCG")),
  build_case("with_zeros", sweep(sparse, 2, depth / 1e3, "/"), mouse$samples$diet, c("ZAGA", "ZAIG")),
  build_case("unit", log_expression / 16, leukaemia$samples$lineage, c("BE", "BEo")),
  build_case("unit_zeros", sweep(sparse, 2, depth, "/"), mouse$samples$diet, c("BEZI", "BEINF0"))
)

fit_gamlss <- function(data, family, sigma) {
  formula <- if (family %in% c("BI", "BB")) cbind(y, bd - y) ~ x else y ~ x + offset(o)
  fit <- gamlss(formula, sigma.formula = sigma, family = family, data = data,
                control = gamlss.control(c.crit = 1e-8, n.cyc = 100, trace = FALSE), i.control = glim.control(cc = 1e-6, cyc = 10))
  fit$converged <- fit$converged && fit$iter < 100
  fit
}

compute_log_score <- function(coefficients, data, family, sigma) {
  links <- as.gamlss.family(family)
  designs <- list(mu = ~x, sigma = sigma, nu = ~1, tau = ~1)
  parameters <- lapply(setNames(nm = names(coefficients)), function(name) {
    eta <- drop(model.matrix(designs[[name]], data) %*% coefficients[[name]]) + if (name == "mu") data$o else 0
    links[[paste0(name, ".linkinv")]](eta)
  })
  if (family %in% c("BI", "BB")) parameters$bd <- data$bd
  sum(do.call(paste0("d", family), c(list(data$y, log = TRUE), parameters)))
}

# gamlss updates one parameter at a time, so it converges slowly or stops early if two are correlated. For the families
# where that is typical, nlminb continues from the gamlss estimates, using the densities of gamlss.dist.
refine_fit <- function(fit, data, family, sigma) {
  if (is.null(fit)) return(NULL)
  start <- lapply(setNames(nm = fit$parameters), function(name) coef(fit, name))
  if (!family %in% c("ZINBI", "ZIPIG", "SHASHo", "BEo")) return(if (fit$converged) start)
  compute_loss <- function(flat_coefficients) tryCatch(-compute_log_score(relist(flat_coefficients, start), data, family, sigma), error = function(e) Inf)
  optimum <- suppressWarnings(nlminb(unlist(start), compute_loss, control = list(iter.max = 2000, eval.max = 4000)))
  if (optimum$convergence == 0 || fit$converged) relist(optimum$par, start)
}

result_rows <- list()
for (case in cases) for (family in case$families) for (feature in rownames(case$values)) {
  data <- data.frame(y = case$values[feature, ], x = factor(case$x), o = case$offset, bd = case$trials)
  fold <- (seq_len(nrow(data)) - 1) %% 5
  try_fit <- function(train) tryCatch(suppressWarnings(fit_gamlss(data[train, ], family, case$sigma)), error = function(e) NULL)
  full_fit <- try_fit(fold >= 0)
  if (is.null(full_fit)) next
  fits <- lapply(0:4, function(k) refine_fit(try_fit(fold != k), data[fold != k, ], family, case$sigma))
  sum_log_scores <- function(compare) sum(mapply(function(fit, k) compute_log_score(fit, data[compare(fold, k), ], family, case$sigma), fits, 0:4))
  converged <- !any(vapply(fits, is.null, TRUE))
  scores <- if (converged) sum_log_scores(`==`) else NA
  training_score <- if (converged) sum_log_scores(`!=`) else NA
  result_rows[[length(result_rows) + 1]] <- data.frame(case = case$name, family, feature, df = full_fit$df.fit, loglik = -deviance(full_fit) / 2,
                                                       training_loglik = training_score, log_score = scores)
}
write.csv(do.call(rbind, result_rows), "tests/reference/gamlss_fits.csv", row.names = FALSE, quote = FALSE)
