"""The examples, and the code and commands in the manual."""

import re
import runpy
import shlex
import shutil

import pytest
from support import ROOT

import fas_jax as fas
from fas_jax.cli.commands import COMMANDS
from fas_jax.cli.flags import parse

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Commands on the other pages take minutes, so only their flags are read.
RUN_IN_FULL = ("your-data.md", "your-estimator.md")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_commands_and_links(page, run, tmp_path, monkeypatch):
    for folder in ("experiments/flags", "fas_jax/data"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("fas-jax "):
            name, *flags = shlex.split(line, comments=True)[1:]
            parse(COMMANDS[name].table, flags)  # raises on a flag that the command lacks
            if page.name in RUN_IN_FULL:
                assert "wrote" in run(name, *flags, *{"sweep": ["--trials=8", "--noplots"]}.get(name, []))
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
