"""Handing samples to the official scorers, which run them in processes with time limits."""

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
    """Before the samples are made, which takes long."""
    if plus:
        import_module("evalplus")
    for id, problem in problems.items():
        if missing := [
            key for key in (_NEEDED_FOR_PLUS if plus else _NEEDED) if key not in problem
        ]:
            raise StartError(f"The problem {id!r} has no {missing[0]}, which the scorer needs.")


def score(problems: Problems, output: Path, *, plus: bool) -> None:
    """In a scratch folder with only the attempted problems, so that no earlier result is reused."""
    samples = read_samples(output)
    attempted = [problems[id] for id in dict.fromkeys(sample["task_id"] for sample in samples)]
    program = (_EVALPLUS if plus else _HUMAN_EVAL).format(cores=usable_cores())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, records in (("samples.jsonl", samples), ("problems.jsonl", attempted)):
            (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        print(f"Scoring {len(samples)} samples of {len(attempted)} problems.", flush=True)
        # The model's code has no business with keys and tokens.
        kept = {
            k: v
            for k, v in os.environ.items()
            if k.startswith(("PATH", "PYTHON", "HOME", "LD_", "EVALPLUS_"))
        }
        environment = kept | {"HUMANEVAL_OVERRIDE_PATH": str(folder / "problems.jsonl")}
        command = [sys.executable, "-c", program]
        if subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL
        ).returncode:
            raise StartError(f"The scorer failed; the cause is above. {output} is unchanged.")
        results = next(folder.glob("samples*results.json*"))
        shutil.copyfile(
            results, kept_at := output.with_name(output.stem + results.name.removeprefix("samples"))
        )
        print(f"Each sample's result is in {kept_at}.")
