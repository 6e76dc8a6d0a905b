# cv.glmnet at its defaults on one real table, as a worker: see processes.py.
suppressMessages({library(glmnet); library(Matrix)})
options(warn = -1)
args <- commandArgs(TRUE)
setwd(args[1])
family <- args[2]; alpha <- as.numeric(args[3] == "l1"); n <- as.integer(args[4])
doubles <- function(name) readBin(name, "double", file.size(name) / 8)
integers <- function(name) readBin(name, "integer", file.size(name) / 4)
y <- doubles("y"); m <- length(y); stored <- file.exists("indptr")
X <- if (stored) {
  sparseMatrix(i = integers("indices"), p = integers("indptr"), x = doubles("X"),
               dims = c(m, n), index1 = FALSE)
} else matrix(doubles("X"), m, n, byrow = TRUE)
run <- function(X, y) {
  set.seed(0)
  cv.glmnet(X, y, family = family, alpha = alpha, nfolds = 5)
}
# A toy of the same kind loads and compiles R's code, so that even a single run is warm.
toy <- Matrix(matrix(sin((1:300)^2), 100), sparse = TRUE)
labels <- 1:100 %% (if (family == "binomial") 2 else 3)
for (i in 1:2) run(if (stored) toy else as.matrix(toy), labels)
input <- file("stdin", "r")
cat("ready\n")
while (length(readLines(input, 1))) {
  started <- Sys.time()
  run(X, y)
  cat(as.numeric(Sys.time() - started, units = "secs"), "0\n")
}
