"""`python -m experiments.sweep`, the same as `fas-jax sweep`."""

import sys

from fas_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["sweep", *sys.argv[1:]]))
