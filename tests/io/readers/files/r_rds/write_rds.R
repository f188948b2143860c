# Writes the RDS files of this directory, other than counts.rds.
counts <- matrix(c(1L, 3L, NA, 4L), 2, dimnames = list(c("g1", "g2"), c("a", "b")))
saveRDS(counts, "matrix.rds", compress = "xz")
saveRDS(as.data.frame(counts), "data_frame.rds", compress = FALSE)
tibble <- data.frame(gene = factor(rownames(counts)), counts, row.names = NULL)
saveRDS(structure(tibble, class = c("tbl_df", "tbl", "data.frame")), "tibble.rds")
saveRDS(unname(counts), "unnamed.rds")
saveRDS(quote(file.create("evaluated")), "call.rds")
saveRDS(data.frame(sample = c("b", "a"), stage = ordered(c("low", "high"), c("low", "high"))), "samples.rds")
