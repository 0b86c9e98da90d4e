"""The examples, and the code and commands in the manual."""

import re
import runpy
import shlex
import shutil

import pytest
from support import ROOT

import fas_jax as fas

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = "fas_jax/data/munich_sample.npz"
# Later flags win. These cut each command's size, and make its shapes those of the others, which compile once.
SHORT = {
    "sweep": ["--trials=2", "--batch_size=16", "--noplots"],
    "track": ["--trials=1", "--slots=2"],
    "train": ["--steps=2", "--batch_size=2", "--optimizer=adam"],
    "tune": ["--estimators=dcp_mean", "--trials=1", "--candidates=2", "--rounds=1"],
    "profile": ["--seconds=0", "--estimators=gp_st,sbl"],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_commands_and_links(page, run, tmp_path):
    for folder in ("experiments/flags", "fas_jax/data"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").replace("=FILE", f"={SAMPLE}").splitlines():
        program, name, *flags = shlex.split(line, comments=True)
        if program == "fas-jax":
            assert run(name, *flags, *SHORT.get(name, []))
    for code in blocks(page, "python"):
        exec(code, {})


def test_every_public_name_is_documented():
    listed = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    for name in fas.__all__:
        assert f"`{name}`" in listed
        assert getattr(fas, name).__doc__


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_example_of_the_sampler():
    errors = example("sampler_in_your_code.py")["errors"]
    assert errors[-1] < errors[0] < 0.5


def test_example_of_a_denoiser_tuned_by_gradient():
    errors = example("own_denoiser.py")["errors"]
    assert errors[-1] < errors[0] / 2


def test_example_of_an_estimator():
    errors = example("own_estimator.py")["table"].pivot(index="pilots", columns="estimator", values="nmse_db")
    assert (errors["mine"] - errors["lmmse"]).abs().max() < 0.2
