"""Times HumanEval against a plain `generate` loop. Run it as: python -m benchmarks.humaneval"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from human_eval.data import read_problems, write_jsonl
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.results import paired
from sessions.config.settings import ModelSettings
from sessions.model_files.source import find_model
from sessions.model_tools.humaneval import function_end

_EVERY = 8  # The paired comparison uses every 8th problem.
_ROUNDS = 3


def ours(output: Path, *flags: object) -> float:
    """The seconds that `sessions humaneval` takes, with greedy decoding."""
    command = [sys.executable, "-m", "sessions", "humaneval", "-t", 0, "-o", output, *flags]
    began = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True)
    return time.perf_counter() - began


def plain_loop(problems: list[dict[str, str]]) -> float:
    """The seconds that transformers takes with the same stopping rule, not counting loading."""
    folder = find_model(ModelSettings.model)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval()

    def complete(prompt: str) -> str:
        inputs = tokenizer(prompt.removesuffix("\n"), return_tensors="pt")

        def body(ids: torch.Tensor) -> str:
            return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :]).removeprefix("\n")

        def ended(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return torch.tensor([function_end(body(ids)) is not None])

        options = {"do_sample": False, "max_new_tokens": 384, "stopping_criteria": [ended]}
        text = body(model.generate(**inputs, **options))
        return text[: function_end(text)]

    began = time.perf_counter()
    for problem in problems:
        complete(problem["prompt"])
    return time.perf_counter() - began


def main(folder: Path) -> None:
    sample = list(read_problems().values())[::_EVERY]
    write_jsonl(str(folder / "problems.jsonl"), sample)
    ours(folder / "warm.jsonl", "--limit", 1, "--max-new-tokens", 1)  # Converts the model.
    everything = folder / "all.jsonl"
    seconds = ours(everything)

    def on_sample(round: int) -> float:
        return ours(folder / f"{round}.jsonl", "--problems", folder / "problems.jsonl")

    pair = paired(
        f"Every {_EVERY}th problem", "s", _ROUNDS, on_sample, lambda _: plain_loop(sample)
    )
    print(f"All problems: {seconds:.0f} s", pair.row(), sep="\n", flush=True)
    ours(everything, "--score")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
