"""Ray-trace Sionna RT's Munich scene into a channels file: python examples/sionna_to_channels.py OUT.npz

It needs `pip install sionna-rt` and, on a CPU, LLVM: on Debian, the package libllvm19 and
DRJIT_LIBLLVM_PATH=/usr/lib/x86_64-linux-gnu/libLLVM-19.so. It made the sample in fas_jax/data.
"""

import sys

import mitsuba as mi
import numpy as np
from sionna import rt

import fas_jax as fas

APERTURE = fas.Aperture((16, 16), (3.0, 3.0))
SITES, RECEIVERS, SLOTS, TRAVEL = 24, 4, 5, 0.07  # travel is in wavelengths a slot
rng = np.random.default_rng(2027)
scene = rt.load_scene(rt.scene.munich)
scene.frequency = 3.5e9
scene.tx_array = scene.rx_array = rt.PlanarArray(num_rows=1, num_cols=1, pattern="iso", polarization="V")


def surface_height(x: float, y: float) -> float:
    """The height of the roof or the street at a place."""
    ray = mi.Ray3f(mi.Point3f(float(x), float(y), 500), mi.Vector3f(0, 0, -1))
    return 500 - float(scene.mi_scene.ray_intersect(ray).t[0])


def trace_site() -> list[tuple[np.ndarray, np.ndarray]]:
    """Gains and arrival directions at street positions that a random rooftop transmitter reaches."""
    x, y = rng.uniform(-350, 350, 2)
    streets = [
        place for place in rng.uniform(-150, 150, (40, 2)) + np.array([x, y]) if abs(surface_height(*place)) < 0.5
    ]
    for name in [*scene.transmitters, *scene.receivers]:
        scene.remove(name)
    scene.add(rt.Transmitter("tx", [float(x), float(y), max(surface_height(x, y), 20) + 5]))
    for index, place in enumerate(streets[: 3 * RECEIVERS]):
        scene.add(rt.Receiver(f"rx{index}", [*map(float, place), 1.5]))
    paths = rt.PathSolver()(scene, max_depth=4, refraction=False, diffraction=True, samples_per_src=100_000)
    gains = paths.cir(normalize_delays=False, out_type="numpy")[0][:, 0, 0, 0, :, 0]
    zenith, azimuth = paths.theta_r.numpy()[:, 0], paths.phi_r.numpy()[:, 0]
    return [found for found in zip(gains, np.stack([zenith, azimuth], axis=1), strict=True) if found[0].any()][
        :RECEIVERS
    ]


def sequence(gains: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The field on an upright aperture that faces anywhere and moves on the level. Its rows run downwards."""
    facing, course = rng.uniform(0, 2 * np.pi, 2)
    zenith, azimuth = angles[0], angles[1] - facing
    directions = np.stack([-np.cos(zenith), np.sin(zenith) * np.sin(azimuth), np.sin(zenith) * np.cos(azimuth)], axis=1)
    step = TRAVEL * np.array([0, np.sin(course), np.cos(course)])
    return np.stack([fas.plane_waves(APERTURE, gains, directions, slot * step) for slot in range(SLOTS)])


sites, sequences = zip(*((site, sequence(*found)) for site in range(SITES) for found in trace_site()), strict=True)
np.savez(sys.argv[1], h=np.stack(sequences), site=sites, size=APERTURE.size)
print(f"{len(sites)} sequences from {len(set(sites))} sites")
