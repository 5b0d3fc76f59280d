"""The official scorers, on known answers."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
from human_eval.data import read_problems, write_jsonl

from tests.support.server import environment


def scored(folder, samples, *flags):
    write_jsonl(folder / "samples.jsonl", ({"task_id": id, "completion": c} for id, c in samples))
    command = [sys.executable, "-m", "sessions", "humaneval", "--score", *flags]
    return subprocess.check_output(command, cwd=folder, env=environment(HOME=folder), text=True)


def test_all_canonical_solutions_pass(tmp_path):
    solutions = [(id, problem["canonical_solution"]) for id, problem in read_problems().items()]
    report = scored(tmp_path, solutions)
    assert "of 164 problems" in report and "pass@1: 1.000" in report


def test_evalplus_catches_what_only_its_further_inputs_show(tmp_path):
    if not find_spec("evalplus"):
        pytest.skip("This needs the extra [evalplus]: pip install evalplus")
    problem = {
        "task_id": "HumanEval/0",
        "prompt": "def size(x):\n",
        "entry_point": "size",
        "canonical_solution": "    return abs(x)\n",
        "base_input": [[1]],
        "plus_input": [[-1]],
        **{"contract": "", "test": "", "atol": 0},
    }
    write_jsonl(tmp_path / "plus.jsonl", [problem])
    for body, plus in (("    return x\n", "0.000"), ("    return abs(x)\n", "1.000")):
        report = scored(tmp_path, [("HumanEval/0", body)], "-p", "--problems", "plus.jsonl")
        assert [line.split()[1] for line in report.splitlines() if "pass@1:" in line] == [
            "1.000",
            plus,
        ]
