# Fits dbarts to the CSV files in a directory, and writes its draws there. Called by models.py.
suppressMessages(library(dbarts))
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])
n_trees <- as.integer(arguments[2])
n_sweeps <- as.integer(arguments[3])
read_matrix <- function(path) as.matrix(read.csv(path, header = FALSE))
x <- read_matrix("x.csv")
y <- read_matrix("y.csv")[, 1]
x_test <- read_matrix("x_test.csv")

# For a binary target, bart2 samples the leaf scale, which fits better than bart's fixed scale.
settings <- list(n_trees, n_sweeps, n_sweeps, 4, 2, TRUE, FALSE, FALSE)
if (all(y %in% 0:1)) {
  method <- bart2
  names(settings) <- c("n.trees", "n.burn", "n.samples", "n.chains", "n.threads", "keepTrees",
                       "keepTrainingFits", "combineChains")
} else {
  method <- bart
  names(settings) <- c("ntree", "nskip", "ndpost", "nchain", "nthread", "keeptrees",
                       "keeptrainfits", "combinechains")
}
fit_time <- system.time(fit <- do.call(method, c(list(x, y, verbose = FALSE, seed = 0), settings)))
predict_time <- system.time(draws <- predict(fit, x_test, combineChains = FALSE))

writeBin(c(fit_time[["elapsed"]], predict_time[["elapsed"]]), "seconds.bin")
writeBin(as.vector(aperm(draws)), "draws.bin")
invisible(writeBin(if (is.null(fit$sigma)) numeric(0) else as.vector(t(fit$sigma)), "sigma.bin"))
