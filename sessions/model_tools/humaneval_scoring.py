"""Scores samples with the official scorers, which run them in subprocesses with time limits."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from sessions.backends.hardware import usable_cores
from sessions.errors import StartError
from sessions.model_tools.humaneval_files import Problems, read_samples

_HUMAN_EVAL = """
from human_eval.evaluation import evaluate_functional_correctness as evaluate
shares = evaluate("samples.jsonl", n_workers={cores}, problem_file="problems.jsonl")
for name, share in shares.items():
    print(f"{{name}}: {{share:.3f}}")
"""
_EVALPLUS = """
from evalplus.evaluate import evaluate
evaluate("humaneval", "samples.jsonl", parallel={cores})
"""
_NEEDED = ("entry_point", "test")
_NEEDED_FOR_PLUS = (*_NEEDED, "contract", "canonical_solution", "base_input", "plus_input", "atol")


def check(problems: Problems, *, plus: bool) -> None:
    """Check that scoring is possible, before the slow generation of samples starts."""
    if plus:
        import_module("evalplus")
    for task_id, problem in problems.items():
        for key in _NEEDED_FOR_PLUS if plus else _NEEDED:
            if key not in problem:
                raise StartError(f"The problem {task_id!r} has no {key}, which the scorer needs.")


def score(problems: Problems, output: Path, *, plus: bool) -> None:
    """Score the attempted problems in a temporary folder, so that no cached result is reused."""
    samples = read_samples(output)
    attempted = [problems[id] for id in dict.fromkeys(sample["task_id"] for sample in samples)]
    program = (_EVALPLUS if plus else _HUMAN_EVAL).format(cores=usable_cores())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, records in (("samples.jsonl", samples), ("problems.jsonl", attempted)):
            (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        print(f"Scoring {len(samples)} samples of {len(attempted)} problems.", flush=True)
        # Generated code must not see API keys or tokens in the environment.
        prefixes = ("PATH", "PYTHON", "HOME", "LD_", "EVALPLUS_")
        allowed = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
        environment = allowed | {"HUMANEVAL_OVERRIDE_PATH": str(folder / "problems.jsonl")}
        command = [sys.executable, "-c", program]
        scorer = subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL)
        if scorer.returncode:
            raise StartError(f"The scorer failed; the cause is above. {output} is unchanged.")
        results = next(folder.glob("samples*results.json*"))
        results_copy = output.with_name(output.stem + results.name.removeprefix("samples"))
        shutil.copyfile(results, results_copy)
        print(f"Each sample's result is in {results_copy}.")
