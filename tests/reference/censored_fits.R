# Simulates left-censored values, and fits them with survreg. Run in this directory: Rscript censored_fits.R
# Generated with R 4.2 and survival 3.5.
library(survival)
set.seed(17)
data <- data.frame(group = rep(c("a", "b"), 15), age = round(runif(30, 20, 80)))
result_rows <- list()
for (family in c("NO", "LOGNO", "logLO", "WEI")) for (censored_fraction in c(0.1, 0.6)) {
  y <- 3 + 0.7 * (data$group == "b") + 0.01 * data$age + rnorm(30, 0, 0.5)
  y <- signif(if (family == "NO") y else exp(y), 5)
  limit <- signif(quantile(y, censored_fraction, names = FALSE), 3)
  dist <- c(NO = "gaussian", LOGNO = "lognormal", logLO = "loglogistic", WEI = "weibull")[[family]]
  fit <- survreg(Surv(pmax(y, limit), y > limit, type = "left") ~ group + age, data, dist = dist)
  feature <- paste(family, censored_fraction, sep = "_")
  data[[feature]] <- y
  result_rows[[feature]] <- data.frame(feature, family, limit, t(coef(fit)[-1]), scale = fit$scale, loglik = fit$loglik[2])
}
write.csv(data, "censored_data.csv", row.names = FALSE, quote = FALSE)
write.csv(do.call(rbind, result_rows), "censored_fits.csv", row.names = FALSE, quote = FALSE)
