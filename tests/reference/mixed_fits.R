# Simulates data, and fits them with lmerTest, glmmTMB and mgcv. Run in this directory: Rscript mixed_fits.R
# Generated with R 4.2, lme4 1.1-31, lmerTest 3.1-3, glmmTMB 1.1.5 and mgcv 1.8-41.
suppressMessages({library(lmerTest); library(glmmTMB); library(mgcv)})
set.seed(16)

samples <- expand.grid(replicate = 1:3, condition = c("a", "b"), donor = sprintf("d%02d", 1:14))
samples <- samples[runif(nrow(samples)) < 0.85, -1]
n <- nrow(samples)
samples$group <- ifelse(as.integer(samples$donor) %% 2 == 0, "x", "y")
samples$batch <- factor(sample(paste0("b", 1:6), n, TRUE))
samples$age <- round(runif(n, 20, 80), 1)
samples$trials <- 5 + rpois(n, 25)
specimen <- interaction(samples$donor, samples$condition)

designs <- c(
  single = "~ condition + group + (1 | donor)",
  nested = "~ condition + group + (1 | donor) + (1 | donor:condition)",
  crossed = "~ condition + group + (1 | donor) + (1 | batch)"
)
draw_response <- function(family, eta, intercept) switch(family,
  NO = round(intercept + eta + rnorm(n, 0, 0.4), 3),
  NBI = rnbinom(n, mu = exp(intercept + eta), size = 6),
  BB = rbinom(n, samples$trials, rbeta(n, 15 * plogis(intercept - 2.5 + eta), 15 * plogis(2.5 - intercept - eta)))
)
result_rows <- list()
record_values <- function(feature, family, design, values) {
  result_rows[[length(result_rows) + 1]] <<- data.frame(feature, family, design, quantity = names(values), value = signif(values, 8))
}

for (family in c("NO", "NBI", "BB")) for (name in names(designs)) for (intercept in c(0.5, 2, 5)) {
  eta <- 0.5 * (samples$condition == "b") + 0.4 * (samples$group == "y") + rnorm(14, 0, 0.7)[samples$donor]
  eta <- eta + switch(name, single = 0, nested = rnorm(28, 0, 0.5)[specimen], crossed = rnorm(6, 0, 0.5)[samples$batch])
  feature <- paste(family, name, intercept, sep = "_")
  data <- cbind(samples, y = samples[[feature]] <- draw_response(family, eta, intercept))
  formula <- as.formula(paste(if (family == "BB") "cbind(y, trials - y)" else "y", designs[name]))
  if (family == "NO") {
    fit <- lmer(formula, data, REML = FALSE)
    coefficient_table <- summary(lmer(formula, data))$coefficients[-1, ]
    estimates <- c(fixef(fit), sapply(VarCorr(fit), c), sigma = sigma(fit), fitted = unname(fitted(fit)[1:3]),
                   df = sum(hatvalues(fit)) + 1, estimate = coefficient_table[, 1],
                   error = coefficient_table[, 2], pvalue = coefficient_table[, 5])
  } else {
    fit <- glmmTMB(formula, data, family = if (family == "NBI") nbinom2 else betabinomial)
    estimates <- c(fixef(fit)$cond, sapply(VarCorr(fit)$cond, c), sigma = 1 / sigma(fit), fitted = unname(predict(fit)[1:3]))
  }
  record_values(feature, family, designs[[name]], estimates)
}

knots <- list(age = min(samples$age) + diff(range(samples$age)) / 10 * (-3:13))
curves <- list(line = (samples$age - 50) / 40, arch = -((samples$age - 45) / 30)^2, wave = 0.7 * sin(samples$age / 6))
for (family in c("NO", "NBI")) for (name in names(curves)) {
  feature <- paste(family, name, sep = "_")
  data <- cbind(samples, y = samples[[feature]] <- draw_response(family, curves[[name]], 3))
  fit <- gam(y ~ s(age, bs = "ps", k = 13, m = c(2, 2)), if (family == "NO") gaussian else nb, data, knots = knots, method = "ML")
  record_values(feature, family, "~ pb(age)", c(df = sum(fit$edf) + 1, fitted = as.vector(predict(fit))))
}

write.csv(samples, "mixed_data.csv", row.names = FALSE, quote = FALSE)
write.csv(do.call(rbind, result_rows), "mixed_fits.csv", row.names = FALSE, quote = FALSE)
