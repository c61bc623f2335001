"""Every case of the exactness suite, on two ranks.

Architectures take turns, and so do greedy and sampled decoding. With INSTEP_EVERY_FAMILY=1, each
case runs on all of them.
"""

import inspect
import os
from itertools import cycle, product

import pytest

from tests.support.models import FAMILIES
from tests.support.ranks import LAYOUTS
from tests.workers import test_exact

# These look into the engine between steps, and expect none to be running.
ONE_STEP_AT_A_TIME = (
    test_exact.test_cancelled_in_mid_prefill_and_sent_again,
    test_exact.test_a_prompt_keeps_its_scores_when_preemption_loses_its_pages,
)


def cases():
    families, everything = cycle(FAMILIES), os.environ.get("INSTEP_EVERY_FAMILY")
    for name, test in vars(test_exact).items():
        if not name.startswith("test_"):
            continue
        axes = dict(mark.args for mark in getattr(test, "pytestmark", ()))
        modes = [{"sampling": mode} for mode in axes.pop("sampling", ())] or [{}]
        for index, values in enumerate(product(*axes.values())):
            for turn, layout in enumerate(("tensor", "pipeline"), index):
                choices = [(next(families), turn % len(modes))]
                for family, mode in product(FAMILIES, range(len(modes))) if everything else choices:
                    arguments = dict(zip(axes, values, strict=True)) | modes[mode]
                    label = f"{name.removeprefix('test_')}-{index}-{mode}-{layout}-{family}"
                    yield pytest.param(test, arguments, layout, family, id=label)


@pytest.mark.parametrize(("test", "arguments", "layout", "family"), list(cases()))
def test_case(groups, small_model, monkeypatch, test, arguments, layout, family):
    def on_ranks(model, **settings):
        driver = groups.engine(model, **settings, **LAYOUTS[layout])
        if test in ONE_STEP_AT_A_TIME:
            driver.engine.runner.steps_in_flight = 1
        return driver

    monkeypatch.setattr(test_exact, "fresh_engine", on_ranks)
    model = next(iter(inspect.signature(test).parameters))
    test(**{model: small_model(family)}, **arguments)
    assert groups.info is not None
