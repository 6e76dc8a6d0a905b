# glmnet behind the same protocol as worker.py.
suppressMessages({library(glmnet); library(Matrix)})
args <- commandArgs(TRUE)
setwd(args[1])
task <- args[2]; family <- args[3]; alpha <- as.numeric(args[4] == "l1"); n <- as.integer(args[5])
doubles <- function(name) readBin(name, "double", file.size(name) / 8)
integers <- function(name) readBin(name, "integer", file.size(name) / 4)
y <- doubles("y"); lams <- doubles("lams"); cox <- family == "cox"
if (cox) y <- matrix(y, ncol = 2, byrow = TRUE, dimnames = list(NULL, c("time", "status")))
m <- NROW(y)
X <- if (file.exists("indptr")) {
  sparseMatrix(i = integers("indices"), p = integers("indptr"), x = doubles("X"),
               dims = c(m, n), index1 = FALSE)
} else matrix(doubles("X"), m, n, byrow = TRUE)
unit <- (if (family == "gaussian" && alpha == 0) sqrt(mean((y - mean(y))^2)) else 1) / m
invisible(glmnet(X[1:200, 1:5], if (cox) y[1:200, ] else y[1:200], family = family))
counts <- if (task == "bootstrap") matrix(doubles("counts"), m)
fitted <- function(solver, tol, X, y, lambda, ...) {
  solver(X, y, family = family, alpha = alpha, lambda = lambda, standardize = FALSE, ...,
         type.gaussian = if (m > n) "covariance" else "naive",
         control = list(thresh = tol * 1e-4, maxit = 1e7))
}
whole <- function(tol) {
  solver <- if (task == "5fold") function(...) cv.glmnet(..., nfolds = 5) else glmnet
  fitted(solver, tol, X, y, lams * unit)
}
draws <- function(tol) apply(counts, 2, function(w) {
  rows <- w > 0
  spread <- if (family == "gaussian" && alpha == 0) sqrt(sum(w * (y - sum(w * y) / m)^2) / m) else 1
  fit <- fitted(glmnet, tol, X[rows, ], y[rows], lams * spread / m, weights = w[rows])
  c(lams, as.vector(coef(fit)))
})
columns <- function(fit) {
  chosen <- if (task == "5fold") fit$lambda.min else fit$lambda
  theta <- if (task == "5fold") coef(fit, s = chosen) else coef(fit)
  rbind(chosen / unit, if (cox) 0, as.matrix(theta))
}
input <- file("stdin", "r")
cat("ready\n")
while (length(line <- readLines(input, 1))) {
  started <- Sys.time()
  fit <- (if (is.null(counts)) whole else draws)(as.numeric(line))
  seconds <- as.numeric(Sys.time() - started, units = "secs")
  writeBin(as.vector(if (is.null(counts)) columns(fit) else fit), "result")
  cat(seconds, "0\n")
}
