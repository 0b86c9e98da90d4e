"""`python -m experiments.train`, the same as `fas-jax train`."""

import sys

from fas_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
