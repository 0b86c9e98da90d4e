import jax
import numpy as np
import pytest
import scipy.special
from support import KEY, PAPER, SMALL, covariance, db, normal, positions, simulate_many

import fas_jax as fas
from fas_jax.channel.aging import bessel_j0, rho_to_travel
from fas_jax.channel.patterns import PATTERNS
from fas_jax.channel.simulate import draw_moments

APERTURES = [PAPER, fas.Aperture((8, 12), (2, 3)), fas.Aperture((1, 256), (0, 10)), fas.Aperture((16, 16), (0.5, 0.5))]


def correlation(first, second):
    return np.vdot(first, second) / np.asarray(first).size


@pytest.mark.parametrize("kernel", ["j0", "sinc"])
@pytest.mark.parametrize("aperture", [*APERTURES, fas.Aperture((20, 5), (8, 1)), fas.Aperture((1, 1), (0, 0))], ids=str)
def test_modes_give_the_closed_form_covariance(aperture, kernel):
    factor = np.asarray(fas.spatial_modes(aperture, kernel).factor)
    assert factor.dtype == np.float32
    np.testing.assert_allclose(factor @ factor.T, covariance(aperture, kernel), atol=5e-5)


@pytest.mark.parametrize("channel", ["j0", "sinc"])
def test_fields_on_half_a_wavelength_have_the_covariance(channel):
    fields = np.asarray(simulate_many(APERTURES[3], 4000, fas.Scenario(channel=channel))[0]).reshape(4000, -1)
    np.testing.assert_allclose(fields.T @ fields.conj() / 4000, covariance(APERTURES[3], channel), atol=0.06)


@pytest.mark.parametrize("snr_db", [0, 15, 40])
def test_measured_snr_and_history_model(snr_db):
    scenario = fas.Scenario(budget=0.5, snr_db=snr_db, rho=0.8, age=3, alpha=0.9, history_snr_db=10)
    field, seen = jax.device_get(simulate_many(PAPER, 2000, scenario))
    assert db(np.mean(np.abs(field) ** 2) / np.mean(np.abs(seen.pilots - field)[seen.mask] ** 2)) == pytest.approx(
        snr_db, abs=0.1
    )
    assert not seen.pilots[~seen.mask].any()
    assert correlation(seen.history, field) == pytest.approx(0.9 * 0.8**3, abs=0.015)
    assert correlation(seen.history, seen.history) == pytest.approx(1.1, abs=0.02)


@pytest.mark.parametrize("aperture", APERTURES[:3], ids=str)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns_have_exactly_the_traced_budget(aperture, pattern):
    counts = np.arange(aperture.ports + 1)
    masks = jax.jit(jax.vmap(lambda budget: fas.probing_mask(KEY, aperture, budget, pattern)))(counts / aperture.ports)
    np.testing.assert_array_equal(np.sum(masks, axis=(1, 2)), counts)


def test_patterns_have_their_shapes():
    def ports(pattern, count):
        return np.argwhere(jax.jit(fas.probing_mask, static_argnums=(1, 3))(KEY, PAPER, count / 256, pattern))

    assert {tuple(np.diff(np.unique(side))) for side in ports("grid", 16).T} == {(4, 4, 4)}
    assert len(np.unique(ports("rows", 32)[:, 0])) == 2
    assert np.prod(np.ptp(ports("block", 25), axis=0) + 1) <= 36


def test_bessel_and_doppler():
    x = np.r_[np.linspace(0, 120, 500), 400, 1000].astype(np.float32)
    np.testing.assert_allclose(bessel_j0(x), scipy.special.j0(x.astype(float)), atol=1e-5)
    assert fas.doppler_to_rho(16.3, 0.005) == pytest.approx(scipy.special.j0(2 * np.pi * 0.0815), abs=1e-6)
    rho = np.linspace(0, 1, 21)
    np.testing.assert_allclose(scipy.special.j0(2 * np.pi * np.asarray(rho_to_travel(rho))), rho, atol=1e-5)


def test_plane_waves_match_their_formula():
    rng = np.random.default_rng(0)
    gains, directions, offset = normal(rng, 5), rng.standard_normal((5, 3)), np.array([0.1, -0.2, 0.3])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    places = np.pad(positions(SMALL), ((0, 0), (0, 1))) + offset
    expected = np.exp(2j * np.pi * places @ directions.T) @ gains
    np.testing.assert_allclose(fas.plane_waves(SMALL, gains, directions, offset).ravel(), expected, atol=1e-5)


def test_random_paths_span_one_path_to_rich_scattering():
    paths = jax.jit(jax.vmap(fas.random_paths))(jax.random.split(KEY, 500))
    np.testing.assert_allclose(np.linalg.norm(paths.directions, axis=-1), 1, atol=1e-5)
    effective = 1 / np.sum(np.abs(paths.gains) ** 4, axis=1)
    assert effective.min() < 1.05
    assert effective.max() > 15


@pytest.mark.parametrize("channel", ["j0", "waves"])
def test_speed_ages_by_jakes_at_every_lag(channel):
    aperture, keys = fas.Aperture((3, 3), (3, 3)), jax.random.split(KEY, 16000)

    @jax.jit
    def draw(scenario):
        sequences = jax.vmap(lambda key: fas.draw_sequence(key, aperture, scenario, 9))(keys)
        return sequences, jax.vmap(lambda key: draw_moments(key, aperture, scenario, 1.5))(keys)

    for speed in (1, 6, 30):
        travel = speed * 3.5e9 * 5e-3 / 299_792_458
        scenario = fas.Scenario(channel=channel, travel=fas.travel_per_slot(speed, 3.5, 5), age=2, alpha=1)
        sequences, (field, history, later) = jax.device_get(draw(scenario))
        pairs = {lag: (sequences[:, 0], sequences[:, lag]) for lag in range(1, 9)}
        for lag, pair in [*pairs.items(), (2, (history, field)), (1.5, (field, later)), (3.5, (history, later))]:
            assert correlation(*pair) == pytest.approx(scipy.special.j0(2 * np.pi * travel * lag), abs=0.02)


def test_rician_factor_sets_the_fourth_moment():
    field, _ = simulate_many(SMALL, 8000, fas.Scenario(rician_k=4))
    assert np.mean(np.abs(field) ** 2) == pytest.approx(1, abs=0.02)
    assert np.mean(np.abs(field) ** 4) == pytest.approx((2 + 4 * 4 + 4**2) / (1 + 4) ** 2, abs=0.04)


def test_own_covariance_is_drawn():
    blocks = np.kron(np.eye(4), 0.2 * np.eye(6) + 0.8)
    fields = np.reshape(
        simulate_many(SMALL, 8000, fas.Scenario(covariance=fas.covariance_modes(7 * blocks)))[0], (-1, 24)
    )
    np.testing.assert_allclose(fields.T @ fields.conj() / 8000, blocks, atol=0.05)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: fas.Scenario(budget=20), "20% is 0.2"),
        (lambda: fas.Scenario(rho=1.2), "rho"),
        (lambda: fas.Scenario(snr_db=np.nan), "snr_db"),
        (lambda: fas.Aperture((200, 200), (3, 3)), "limit"),
        (lambda: fas.Aperture((16, 16), (100, 100)), "limit"),
        (lambda: fas.Aperture((16, 16), (0, 3)), "size"),
        (lambda: fas.Observation(np.ones((2, 2)), np.full((2, 2), 0.5)), "0 and 1"),
        (lambda: fas.Observation(np.full((2, 2), np.nan), np.ones((2, 2))), "NaN"),
        (lambda: fas.Observation(np.ones((2, 2)), np.ones((2, 3))), "shape"),
        (lambda: fas.covariance_modes(np.array([[1, 2], [2, 1]])), "positive"),
    ],
)
def test_bad_values_are_refused(make, cause):
    with pytest.raises(fas.InputError, match=cause):
        make()
