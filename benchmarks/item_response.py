"""A two-parameter logistic model for 100,000 people and 40 items, beside R's mirt. Compilation is included.

The argument is the path of an Rscript that has mirt, such as conda-forge's r-mirt.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import numpy as np
from scipy.special import expit
from timing import header, row

import emppl

MIRT = """
suppressMessages(library(mirt))
answers <- read.csv(commandArgs(TRUE)[1], header = FALSE)
seconds <- system.time(fit <- mirt(answers, 1, "2PL", verbose = FALSE))[["elapsed"]]
cat(sprintf("%.3f %.4f %s", seconds, extract.mirt(fit, "logLik"), packageVersion("mirt")))
"""


def main(rscript):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=40) + rng.lognormal(0.2, 0.3, 40) * rng.normal(size=(100_000, 1))
    answers = (rng.random(logits.shape) < expit(logits)).astype(int)
    start = time.perf_counter()
    fit = emppl.em(models.two_parameter_logistic, progress=False).fit(answers)
    own = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        script, data = Path(folder, "fit.R"), Path(folder, "answers.csv")
        script.write_text(MIRT)
        np.savetxt(data, answers, fmt="%d", delimiter=",")
        seconds, log_likelihood, version = subprocess.check_output([rscript, script, data], text=True).split()
    header("Package", "Seconds", "Log-likelihood")
    row("emppl", f"{own:.1f}", f"{fit.log_likelihood:.4f}")
    row(f"mirt {version}", f"{float(seconds):.1f}", log_likelihood)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "Rscript")
