"""Incidents rebuilt from public reports. Their causes are model-labelled."""

import pytest
import yaml

from batchscope.workflows.analyze import analyze

COUNTS = {"llamacpp": 3, "sglang": 5, "tgi": 2, "trtllm": 1, "trtllm-triton": 5, "vllm": 8}


@pytest.mark.parametrize("name", [f"{server}-{n + 1:02}" for server in COUNTS for n in range(COUNTS[server])])
def test_the_labelled_cause_comes_first(cases, name):
    case = yaml.safe_load((cases / name / "case.yaml").read_text())
    assert analyze([cases / name / file for file in case["inputs"]]).findings[0].cause == case["cause"]
