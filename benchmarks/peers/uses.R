# The peers of uses.py. Reads counts.tsv and samples.tsv from a directory, and writes one table per method there.
# Usage: Rscript uses.R DIRECTORY vst DESIGN, or Rscript uses.R DIRECTORY batch
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])
counts <- as.matrix(read.delim("counts.tsv", row.names = 1, check.names = FALSE))
samples <- read.delim("samples.tsv", row.names = 1, stringsAsFactors = TRUE)
rownames(samples) <- colnames(counts)
write_output <- function(values, name) write.csv(values, paste0(name, ".csv"))

if (arguments[2] == "vst") {
  data <- DESeq2::DESeqDataSetFromMatrix(counts, samples, as.formula(arguments[3]))
  write_output(SummarizedExperiment::assay(DESeq2::vst(data, blind = FALSE, nsub = 500)), "vst")
} else {
  log_cpm <- edgeR::cpm(edgeR::calcNormFactors(edgeR::DGEList(counts)), log = TRUE, prior.count = 0.5)
  write_output(limma::removeBatchEffect(log_cpm, samples$batch, design = model.matrix(~group, samples)), "removeBatchEffect")
  data <- DESeq2::DESeqDataSetFromMatrix(counts, samples, ~ group + batch)
  stabilised <- SummarizedExperiment::assay(DESeq2::vst(data, blind = FALSE, nsub = 300))
  write_output(limma::removeBatchEffect(stabilised, samples$batch, design = model.matrix(~group, samples)), "vst")
  write_output(sva::ComBat_seq(counts, samples$batch, samples$group), "ComBat_seq")
}
