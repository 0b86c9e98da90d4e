"""Race fas_jax against PyTorch and NumPy: `python -m experiments.benchmark [--only=torch,numpy,sizes,commands]`.

Rivals take turns in one process on the same cores, and their outputs are checked equal first.
The part `torch` needs the extra of that name.
"""

import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from absl import flags

import fas_jax as fas
from experiments.peers import in_numpy
from fas_jax.cli.main import run_program
from fas_jax.diffusion.guidance import warm_start
from fas_jax.diffusion.schedule import SCHEDULE
from fas_jax.errors import check_choice
from fas_jax.estimators.diffusion import VARIANTS
from fas_jax.evaluation.flops import count_flops
from fas_jax.evaluation.profiling import untrained
from fas_jax.evaluation.timing import time_calls
from fas_jax.io.tables import write_csv
from fas_jax.parallel import map_batch
from fas_jax.training.loss import log_loss

PAPER, PILOTS = fas.Aperture(), 26
APERTURES = {
    "8x8": fas.Aperture((8, 8)),
    "16x16": PAPER,
    "1x256": fas.Aperture((1, 256), (0, 10)),
    "32x32": fas.Aperture((32, 32)),
    "64x64": fas.Aperture((64, 64)),
}
ESTIMATORS = ("adaptive", "dcp", "dcp_mean", "dupp", "dunp", "gp_st", "lmmse", "omp", "sbl", "stale", "bound")
FLAGS = {
    "only": (flags.DEFINE_list, "some of torch, numpy, sizes, commands"),
    "shapes": (flags.DEFINE_list, f"for the parts sizes and commands, some of {', '.join(APERTURES)}"),
    "output": (flags.DEFINE_string, "a folder for one CSV file for each part"),
}
Rows = Iterator[dict[str, Any]]


def on_batch(function: Callable[[Any, Any], Any], shared: Any, batch: Any) -> Callable[[], Any]:
    """A call of `function(shared, sample)` over a batch that is on the device, as the sweeps make it."""
    return functools.partial(jax.jit(functools.partial(map_batch, function)), *jax.device_put((shared, batch)))


@functools.cache
def trials(aperture: fas.Aperture, count: int, history: bool = True) -> tuple[Any, fas.Observation]:
    """Fields and observations on the paper setting, at unit power."""

    def draw(scenario: fas.Scenario, key: Any) -> tuple[Any, fas.Observation]:
        field, seen = fas.simulate(key, aperture, scenario)
        seen, amplitude = fas.to_unit_power(seen if history else seen.replace(history=None))
        return field / amplitude, seen

    if count < 256:
        return jax.tree.map(lambda leaf: leaf[:count], trials(aperture, 256, history))
    keys = jax.random.split(jax.random.key(0), count)
    return jax.device_get(on_batch(draw, fas.Scenario(budget=PILOTS / aperture.ports), keys)())


@functools.cache
def peak_gflops() -> float:
    """The best rate of a large single-precision matrix product, in XLA or in NumPy."""
    matrix, product = np.random.default_rng(0).random((2048, 2048), np.float32), jax.jit(jnp.matmul)
    calls: dict[str, Any] = {
        "xla": functools.partial(product, *jax.device_put((matrix, matrix))),
        "numpy": lambda: matrix @ matrix,
    }
    return 2 * 2048**3 / min(time_calls(calls).values()) / 1e9


def rates(call: Any, seconds: float, passes: int = 1) -> dict[str, float]:
    """A call's milliseconds, and its operations a second as a share of the peak."""
    gflops = count_flops(call.func, *call.args, open_passes=passes) / seconds / 1e9
    return {"ms": 1e3 * seconds, "share_of_peak": gflops / peak_gflops()}


def race(
    name: str,
    batch: int,
    ours: Any,
    rivals: dict[str, Callable[[], Any]],
    agree: Callable[[Any, Any], bool],
    passes: int = 1,
) -> dict[str, Any]:
    """Time our call against the fastest of the rivals that give the same output."""
    expected = jax.device_get(ours())
    for rival, call in rivals.items():
        if not agree(expected, np.asarray(call())):
            raise RuntimeError(f"{rival} and fas_jax disagree on {name}")
    times = time_calls({"ours": ours, **rivals}, seconds=1, least=3)
    rival = min(rivals, key=times.__getitem__)
    speed = {"rival": rival, "rival_ms": 1e3 * times[rival], "speedup": times[rival] / times["ours"]}
    return {"job": name, "batch": batch, **rates(ours, times["ours"], passes), **speed}


def same_fields(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Equal to -50 dB, in all but the odd sample where rounding tips a discrete choice."""
    theirs = theirs if np.iscomplexobj(theirs) else theirs[..., 0] + 1j * theirs[..., 1]
    errors = np.linalg.norm(ours - theirs.reshape(ours.shape), axis=(1, 2)) / np.linalg.norm(ours, axis=(1, 2))
    return bool(np.mean(errors < 3e-3) >= 0.98)


def against_numpy(apertures: Sequence[fas.Aperture]) -> Rows:
    """The classical estimators and the generator."""
    modes, scenario = fas.spatial_modes(PAPER, "j0"), fas.Scenario()
    for name in ("lmmse", "gp_st", "omp", "sbl"):
        ours = fas.make_estimator(name, PAPER, statistics=fas.Statistics(modes, 0.855, 0.01), max_pilots=PILOTS)
        rival = (
            getattr(in_numpy.Sparse(ours), name)
            if name in ("omp", "sbl")
            else in_numpy.Linear(modes, 0.855 * (name == "gp_st"))
        )
        for batch in (1, 256):
            seen = trials(PAPER, batch, name == "gp_st")[1]
            call = on_batch(lambda estimator, seen: estimator.estimate(None, seen).field, ours, seen)
            row = race(name, batch, call, {"NumPy": functools.partial(rival, seen)}, same_fields)
            yield row | ({"share_of_peak": np.nan} if name == "omp" else {})

    def same_law(ours: Any, theirs: np.ndarray) -> bool:
        moments = [np.cov(np.reshape(draws, (2, -1))) for draws in (ours, theirs)]
        return np.allclose(moments[0], moments[1], atol=0.06)

    draw = on_batch(
        lambda scenario, key: fas.draw_channel(key, PAPER, scenario), scenario, jax.random.split(jax.random.key(0), 256)
    )
    rival = functools.partial(
        in_numpy.draw_channels, np.random.default_rng(0), np.asarray(modes.factor), 256, 0.855, 0.01
    )
    yield race("generator", 256, draw, {"NumPy": rival}, same_law)


def against_torch(apertures: Sequence[fas.Aperture]) -> Rows:
    """The sampler and the training step. Both sides are given the first guesses and the batch."""
    import torch

    from experiments.peers import in_torch

    dcp: Any = fas.make_estimator("dcp", PAPER, temperature=0)
    guidance, network = dcp.guidance, in_torch.TorchDenoiser(dcp.denoiser)
    fields, seen = trials(PAPER, 256)

    def prepare(denoiser: fas.Denoiser, seen: fas.Observation) -> Any:
        gate, trust = guidance.reliability(seen)
        share = guidance.warm_low + (guidance.warm_high - guidance.warm_low) * gate
        first = warm_start(
            seen.dense_history, 0 * seen.pilots, share, SCHEDULE.amplitudes(SCHEDULE.descent(25, guidance.start)[0])[0]
        )
        return (
            first,
            denoiser.prepare(seen),
            seen.pilots,
            seen.mask,
            seen.history,
            guidance.temporal_weight * gate * trust,
        )

    def descend(dcp: Any, sample: Any) -> Any:
        return fas.sample(
            jax.random.key(0), lambda x, level, _: dcp.denoiser(x, level, sample[1]), sample[0], dcp.guidance
        )

    prepared = jax.device_get(on_batch(prepare, dcp.denoiser.replace(max_pilots=PILOTS), seen)())
    for batch in (1, 256):
        own, theirs = jax.tree.map(lambda leaf, n=batch: leaf[:n], ((seen, prepared[1]), prepared))
        networks: dict[str, Any] = {"torch eager": network, "torch.compile": torch.compile(network, dynamic=False)}
        inputs = jax.tree.map(in_torch.tensor, theirs)
        rivals: dict[str, Any] = {
            name: functools.partial(in_torch.sampler(each, guidance, 25), *inputs) for name, each in networks.items()
        }
        yield race("dcp", batch, on_batch(descend, dcp, own), rivals, same_fields)

    optimizer, level = optax.adam(1e-5), np.arange(32, dtype=np.int32) * 31
    signal, noise = (np.asarray(part)[:, None, None] for part in SCHEDULE.amplitudes(level))  # type: ignore[arg-type]
    eps = np.random.default_rng(0).standard_normal((32, 16, 32), np.float32).view(np.complex64) * 0.5**0.5
    examples = (
        signal * fields[:32] + noise * eps,
        level,
        jax.tree.map(lambda leaf: leaf[:32], prepared[1]),
        fields[:32],
    )

    @jax.jit
    def step(denoiser: fas.Denoiser, state: Any, examples: Any) -> Any:
        def loss(denoiser: fas.Denoiser) -> Any:
            return map_batch(lambda net, one: log_loss(net.predict(*one[:3]), one[3]), denoiser, examples).mean()

        value, gradient = jax.value_and_grad(loss)(denoiser)
        updates, state = optimizer.update(gradient, state)
        return value, optax.apply_updates(denoiser, updates), state

    ours = functools.partial(step, *jax.device_put((dcp.denoiser, optimizer.init(dcp.denoiser), examples)))
    rivals = {
        name: functools.partial(
            in_torch.trainer(in_torch.TorchDenoiser(dcp.denoiser), compiled), *jax.tree.map(in_torch.tensor, examples)
        )
        for name, compiled in {"torch eager": False, "torch.compile": True}.items()
    }
    yield race("training step", 32, ours, rivals, lambda ours, theirs: bool(np.isclose(ours[0], theirs, atol=1e-3)))


def _jobs(aperture: fas.Aperture) -> Iterator[tuple[str, Callable[[Any, Any], Any], Any]]:
    for name in ESTIMATORS:
        options: dict[str, Any] = {"scenario": fas.Scenario()} if name == "bound" else {}
        made = untrained(name, aperture) if name in VARIANTS else fas.make_estimator(name, aperture, **options)
        yield name, lambda estimator, seen: estimator(jax.random.key(0), seen), made.replace(max_pilots=PILOTS)
    adaptive = fas.make_estimator("adaptive", aperture)
    yield (
        "active probing",
        lambda made, seen: fas.choose_ports(made.belief(seen.history), PILOTS, seen.noise_var),
        adaptive,
    )
    tracker = fas.Tracker(aperture, PILOTS)
    yield "tracker step", lambda made, seen: made[0].step(None, made[1], seen)[1], (tracker, tracker.init())


def on_every_size(apertures: Sequence[fas.Aperture]) -> Rows:
    """Everything through the Python API, with 26 pilots."""
    for aperture in apertures:
        for name, function, shared in _jobs(aperture):
            for batch in (1, 256):
                call = on_batch(function, shared, trials(aperture, batch)[1])
                row = rates(call, time_calls({name: call}, seconds=0.2, least=1)[name])
                counted = name not in ("omp", "active probing")  # how often their loops run is not known here
                yield (
                    {"aperture": str(aperture), "job": name, "batch": batch}
                    | row
                    | ({} if counted else {"share_of_peak": np.nan})
                )


def through_the_command(apertures: Sequence[fas.Aperture]) -> Rows:
    """Whole commands, with the interpreter's start: a first run, and a second that finds its compilations."""

    def twice(job: str, *arguments: str) -> dict[str, Any]:
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            seconds.append(time.perf_counter() - start)
        return {"job": job, "first_s": seconds[0], "second_s": seconds[1]}

    yield twice("import jax", "-c", "import jax")
    yield twice("--help", "-m", "fas_jax", "sweep", "--help")
    with tempfile.TemporaryDirectory() as folder:
        for aperture in apertures:
            shape, command = "{}x{}".format(*aperture.shape), ("-m", "fas_jax")
            for batch in (1, 256):
                np.savez(f"{folder}/in.npz", **vars(trials(aperture, batch)[1]))
                files = (f"--input={folder}/in.npz", f"--output={folder}/out.npz", *aperture.flags.split())
                yield twice(f"reconstruct {batch} on {shape}", *command, "reconstruct", *files)
            flags = (*aperture.flags.split(), f"--pilots={PILOTS}", "--pattern=active", "--estimators=tracker")
            yield twice(f"track 50 slots with active probing on {shape}", *command, "track", "--trials=1", *flags)


PARTS = {"numpy": against_numpy, "torch": against_torch, "sizes": on_every_size, "commands": through_the_command}


def benchmark(given: dict[str, Any]) -> int:
    """Run the chosen parts, and print a table for each."""
    for kind, names, known in (("part", given.get("only", ()), PARTS), ("shape", given.get("shapes", ()), APERTURES)):
        for name in names:
            check_choice(kind, name, known)
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}; matmul peak {peak_gflops():.0f} GFLOP/s", flush=True)
    for part in given.get("only", PARTS):
        table = pd.DataFrame(PARTS[part]([APERTURES[shape] for shape in given.get("shapes", APERTURES)]))
        print(f"\n{part}\n{table.to_string(index=False, na_rep='', float_format='{:.3g}'.format)}", flush=True)
        if "output" in given:
            Path(given["output"]).mkdir(parents=True, exist_ok=True)
            write_csv(Path(given["output"]) / f"{part}.csv", table)
    return 0


if __name__ == "__main__":
    sys.exit(run_program(benchmark, FLAGS, __doc__, sys.argv[1:]))
