"""Run the paper's experiments: `python -m experiments.reproduce [--quick] [--output=DIR] [--only=snr,rho]`.

Each is one flagfile in experiments/flags/reproduce, and gets a folder of its own in the output.
"""

import concurrent.futures
import contextlib
import io
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any

from absl import flags

from fas_jax.cli import main as command
from fas_jax.errors import check_choice

ROOT = Path(__file__).resolve().parents[1]
# Longest first, so that the workers finish together.
SWEEPS = ("budget", "snr", "rho", "pattern", "age", "history_noise", "ablation", "waves", "varying_aging")
QUICK = {"sweep": ["--trials=8", "--batch_size=8"], "profile": ["--seconds=0.05", "--batch_size=1"]}
FLAGS = {
    "output": (flags.DEFINE_string, "the folder for all results [runs/reproduce, or runs/reproduce_quick]"),
    "only": (flags.DEFINE_list, f"some of {', '.join(SWEEPS)}, profile"),
    "quick": (flags.DEFINE_bool, "a few trials each, to see that everything runs"),
}


def run_experiment(name: str, output: Path, quick: bool) -> int:
    """Run one experiment, print its table in one piece, and return its exit status."""
    kind = "profile" if name == "profile" else "sweep"
    arguments = [kind, f"--flagfile=experiments/flags/reproduce/{name}.cfg", f"--output={output / name}"]
    with contextlib.chdir(ROOT), contextlib.redirect_stdout(io.StringIO()) as printed:
        status = command.main(arguments + QUICK[kind] * quick)
    print(f"\n{name}\n{printed.getvalue()}", end="", flush=True)
    return status


def _take_a_core(cores: "multiprocessing.Queue[int]") -> None:
    """Keep each worker on its own core: XLA's threads gain little on these small arrays, and get in the way."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that the workers can share a GPU
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {cores.get()})


def reproduce(given: dict[str, Any]) -> int:
    """Run the sweeps side by side, then the profile alone."""
    quick, names = given.get("quick", False), given.get("only", [*SWEEPS, "profile"])
    for name in names:
        check_choice("experiment", name, [*SWEEPS, "profile"])
    output = Path(given.get("output", "runs/reproduce_quick" if quick else "runs/reproduce")).resolve()
    context = multiprocessing.get_context("spawn")
    available = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = context.Queue()
    for core in available:
        cores.put(core)
    with concurrent.futures.ProcessPoolExecutor(min(len(available), 4), context, _take_a_core, (cores,)) as pool:
        jobs = [pool.submit(run_experiment, name, output, quick) for name in SWEEPS if name in names]
        statuses = [job.result() for job in jobs]
    if "profile" in names:
        statuses.append(run_experiment("profile", output, quick))
    return max(statuses)


if __name__ == "__main__":
    sys.exit(command.run_program(reproduce, FLAGS, __doc__, sys.argv[1:]))
