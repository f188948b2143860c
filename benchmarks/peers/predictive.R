# The log-probability of each held-out value under edgeR's or limma's fitted model.
# Arguments: a directory with y, design, is_training, and offset or trials where they apply; and the kind of data.
suppressPackageStartupMessages(library(edgeR))
arguments <- commandArgs(trailingOnly = TRUE)
kind <- arguments[2]
load_table <- function(name) {
  path <- file.path(arguments[1], paste0(name, ".tsv"))
  if (file.exists(path)) as.matrix(read.delim(path, header = FALSE))
}
y <- load_table("y")
design <- load_table("design")
train <- load_table("is_training")[, 1] == 1
x <- design[train, , drop = FALSE]
new_x <- design[!train, , drop = FALSE]

# The negative binomial with robust tagwise dispersions. glmFit's coefficients include its default prior count.
score_edger <- function(offset) {
  offset <- offset + log(1e7) # The prior count is added to the library sizes too, so they must be of realistic magnitude.
  dispersion <- estimateDisp(y[, train], x, offset = offset[, train], robust = TRUE)$tagwise.dispersion
  fit <- glmFit(y[, train], x, dispersion, offset[, train])
  dnbinom(y[, !train], mu = exp(fit$coefficients %*% t(new_x) + offset[, !train]), size = 1 / dispersion, log = TRUE)
}

# The moderated t predictive of z: its centre, scale and degrees of freedom.
predict_limma <- function(z) {
  fit <- suppressWarnings(lmFit(z[, train], x))
  is_usable <- fit$df.residual > 0 & !is.na(fit$sigma)
  moderated <- squeezeVar(fit$sigma[is_usable]^2, fit$df.residual[is_usable], covariate = fit$Amean[is_usable], robust = TRUE)
  variance <- df <- rep(NA, nrow(z))
  variance[is_usable] <- moderated$var.post
  df[is_usable] <- moderated$df.prior + fit$df.residual[is_usable]
  leverage <- t(apply(!is.na(z[, train]), 1, function(is_observed) {
    tryCatch(rowSums((new_x %*% solve(crossprod(x[is_observed, , drop = FALSE]))) * new_x), error = function(e) rep(NA, nrow(new_x)))
  }))
  list(centre = fit$coefficients %*% t(new_x), scale = sqrt(variance * (1 + leverage)), df = df)
}

# Exact zeros and ones, which limma cannot model, get their training frequency, with a pseudocount of 0.5 per outcome.
score_continuous <- function(link, log_jacobian, atoms) {
  atoms <- atoms[atoms %in% y[, train]]
  offset <- load_table("offset")
  z <- link(y) - if (is.null(offset)) 0 else offset # Size factors come with the log link alone.
  z[is.infinite(z)] <- NA
  t <- predict_limma(z)
  total <- rowSums(!is.na(y[, train])) + (1 + length(atoms)) / 2
  score <- dt((z[, !train] - t$centre) / t$scale, t$df, log = TRUE) - log(t$scale) + log_jacobian(y[, !train])
  score <- score + log((rowSums(!is.na(z[, train])) + 0.5) / total)
  for (atom in atoms) {
    mass <- (rowSums(y[, train] == atom, na.rm = TRUE) + 0.5) / total
    score <- ifelse(y[, !train] == atom, log(mass), score)
  }
  score
}

# Successes are fitted as empirical logits, and each gets the probability of the interval that rounds to it.
score_binomial <- function(trials) {
  t <- predict_limma(ifelse(trials > 0, qlogis((y + 0.5) / (trials + 1)), NA))
  standardise_boundary <- function(count) (qlogis(count / (trials[, !train] + 1)) - t$centre) / t$scale
  lower <- standardise_boundary(y[, !train])
  upper <- standardise_boundary(y[, !train] + 1)
  log(ifelse(lower > 0, pt(-lower, t$df) - pt(-upper, t$df), pt(upper, t$df) - pt(lower, t$df)))
}

scores <- switch(kind,
  count = score_edger(load_table("offset")),
  binomial = score_binomial(load_table("trials")),
  positive = score_continuous(log, function(y) -log(y), 0),
  unit = score_continuous(qlogis, function(y) -log(y * (1 - y)), c(0, 1)),
  real = score_continuous(identity, function(y) 0, numeric())
)
write.table(scores, file.path(arguments[1], "scores.tsv"), sep = "\t", row.names = FALSE, col.names = FALSE)
