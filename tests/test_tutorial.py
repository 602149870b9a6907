"""The tutorial's commands run as written, with shorter chains and a free loopback port."""

import json
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

from bayestrees import load
from bayestrees.cli import app
from bayestrees.review.stores import open_store
from benchmarks.measurement import run_server

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text(encoding="utf-8")
DOCUMENTED_URL = "http://127.0.0.1:8000"
# `fit` must still be `steady`; otherwise Monte Carlo error routes many more rows to review.
EXTRA_FLAGS = {"compare": ["--budget", "0.01"], "fit": ["--warmup", "500", "--draws", "2000"]}


def get_code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def parse_commands():
    lines = "".join(get_code_blocks("sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if not line.startswith("pip ")]


@pytest.mark.slow
def test_tutorial_commands_run_and_match_documented_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BAYESTREES_TOKEN", raising=False)
    exec(get_code_blocks("python")[0], {})
    outputs, responses = {}, []
    with ExitStack() as stack:
        for program, *arguments in parse_commands():
            if arguments[0] == "serve":
                port = stack.enter_context(run_server(*arguments[1:]))
            elif program == "curl":
                assert arguments[0].startswith(DOCUMENTED_URL)
                url = arguments[0].replace(DOCUMENTED_URL, f"http://127.0.0.1:{port}")
                curl = ["curl", "--fail", "--noproxy", "*", url, *arguments[1:]]
                responses.append(json.loads(subprocess.check_output(curl)))
            else:
                assert program == "bayestrees"
                arguments += EXTRA_FLAGS.get(arguments[0], [])
                result = CliRunner().invoke(app, arguments, input="q\n")
                assert result.exit_code == 0, result.output
                outputs[arguments[0]] = result.output

    assert Path("comparison/report.html").stat().st_size
    assert load("gate.bart").certificate_.certified
    assert load("gate2.bart").certificate_.certified
    expected = json.loads(get_code_blocks("json")[0])
    assert responses[0].keys() == expected.keys()
    assert responses[0]["prediction"] == expected["prediction"]
    assert responses[0]["review"] == expected["review"]

    decisions = pd.read_csv("decisions.csv").merge(pd.read_csv("truth.csv"))
    automatic = decisions[~decisions["review"]]
    assert len(automatic) > len(decisions) / 2
    assert (automatic["prediction"] != automatic["spam"]).mean() < 0.1
    assert len(open_store("review.db").answered()) == decisions["review"].sum()
    assert re.search(r"Added [1-9]\d* verdict", outputs["fit"])
