"""`adaptive` fails softly when the channel does not change as it expects."""

import functools

import numpy as np
import pytest
from support import PAPER, estimate_many, mean_nmse_db, normal, positions, random_masks

import fas_jax as fas

TRIALS, PATHS = 24, 8
SNRS_DB = (0, 10, 20, 30, 40, 50)
CASES = ("shifted", "unrelated", "zero", "noisy", "strong", "weak", "turned", "dopplers", "births", "near", "gains")


@functools.cache
def stressed(case):
    """Fields and their histories, in float64 and from none of the library's generators."""
    rng = np.random.default_rng(CASES.index(case))
    places = np.pad(positions(PAPER) - 1.5, ((0, 0), (0, 1)))

    def environment():
        directions = rng.standard_normal((TRIALS, PATHS, 3)) * [0.4, 1, 1]
        gains = normal(rng, TRIALS, PATHS) * 0.7 ** np.arange(PATHS)
        return gains / np.linalg.norm(gains, axis=1, keepdims=True), directions / np.linalg.norm(
            directions, axis=2, keepdims=True
        )

    def field(gains, directions, places):
        lengths = -directions @ places.T
        if case == "near":
            lengths = np.linalg.norm(4 * directions[:, :, None] - places, axis=-1)
            return np.sum(gains[..., None] * np.exp(-2j * np.pi * lengths) * 4 / lengths, axis=1).reshape(-1, 16, 16)
        return np.sum(gains[..., None] * np.exp(-2j * np.pi * lengths), axis=1).reshape(-1, 16, 16)

    gains, directions = environment()
    old = {"gains": gains, "directions": directions, "places": places - [0, 0.2, 0.2]}
    if case == "unrelated":
        old["gains"], old["directions"] = environment()
    elif case == "turned":
        old["places"] = places @ [[np.cos(0.26), np.sin(0.26), 0], [-np.sin(0.26), np.cos(0.26), 0], [0, 0, 1]]
    elif case == "dopplers":
        old["gains"] = gains * np.exp(2j * np.pi * rng.random(gains.shape))
    elif case == "births":
        old["gains"], gains = gains * (np.arange(PATHS) % 3 != 0), gains * (np.arange(PATHS) % 3 != 1)
    errors = 1 + 0.05 * (case == "gains") * normal(rng, TRIALS, 16, 16)
    history = errors * field(**old) + (1 if case == "noisy" else 0.1) * normal(rng, TRIALS, 16, 16)
    return errors * field(gains, directions, places), history * {"zero": 0, "strong": 10, "weak": 0.1}.get(case, 1)


def error(name, case, snr_db, count, told=True):
    (fields, histories), rng = stressed(case), np.random.default_rng(99)
    pilots = fields + 10 ** (-snr_db / 20) * normal(rng, *fields.shape)
    noise = np.full(TRIALS, 10 ** (-snr_db / 10)) if told else None
    seen = fas.Observation(pilots, random_masks(rng, PAPER, TRIALS, count), histories, noise)
    return mean_nmse_db(estimate_many(fas.make_estimator(name, PAPER, max_pilots=count), seen).field, fields)


@pytest.mark.parametrize("case", CASES)
def test_never_much_worse_than_the_pilots_alone_or_with_more_snr(case):
    found, plain = (np.array([error(name, case, snr_db, 26) for snr_db in SNRS_DB]) for name in ("adaptive", "lmmse"))
    assert np.max(found - plain) < 0.5
    assert np.max(found - np.minimum.accumulate(found)) < 0.2


@pytest.mark.parametrize("case", ["shifted", "unrelated", "near", "gains"])
def test_every_port_at_50_db(case):
    assert error("adaptive", case, 50, 256) < -45


def test_more_pilots_than_modes_at_high_snr():
    found = [error("adaptive", "near", snr_db, 128) for snr_db in (40, 50)]
    assert found[1] < min(found[0], error("lmmse", "near", 50, 128) + 0.5)


def test_a_miscalibrated_history_is_still_used():
    assert max(error("adaptive", case, 20, 26) for case in ("strong", "weak")) < -14


def test_an_unknown_noise_level_costs_little():
    for snr_db in (5, 15, 30):
        assert error("adaptive", "shifted", snr_db, 26, told=False) < error("adaptive", "shifted", snr_db, 26) + 1
