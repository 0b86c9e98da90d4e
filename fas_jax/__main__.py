"""`python -m fas_jax`, the same as `fas-jax`."""

import sys

from fas_jax.cli.main import main

sys.exit(main())
