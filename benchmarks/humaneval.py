"""All of HumanEval, beside a plain `generate` loop: python -m benchmarks.humaneval"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from human_eval.data import read_problems, stream_jsonl, write_jsonl
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from sessions.backends.lookup import find_model
from sessions.settings import ModelSettings
from sessions.tools.humaneval import function_end

_EVERY = 8


def ours(output: Path, *flags: object) -> float:
    command = [sys.executable, "-m", "sessions", "humaneval", "-t", 0, "-o", output, *flags]
    began = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True)
    return time.perf_counter() - began


def plain_loop(problems: list[dict[str, str]]) -> tuple[float, int]:
    """Its seconds and characters. It ends where the function ends too, and loading is free."""
    folder = find_model(ModelSettings.model)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval()

    def complete(prompt: str) -> str:
        given = tokenizer(prompt.removesuffix("\n"), return_tensors="pt")

        def body(ids: torch.Tensor) -> str:
            return tokenizer.decode(ids[0, given.input_ids.shape[1] :]).removeprefix("\n")

        def ended(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return torch.tensor([function_end(body(ids)) is not None])

        options = {"do_sample": False, "max_new_tokens": 384, "stopping_criteria": [ended]}
        text = body(model.generate(**given, **options))
        return text[: function_end(text)]

    began = time.perf_counter()
    characters = sum(len(complete(problem["prompt"])) for problem in problems)
    return time.perf_counter() - began, characters


def main(folder: Path) -> None:
    sample = list(read_problems().values())[::_EVERY]
    write_jsonl(str(folder / "problems.jsonl"), sample)
    ours(folder / "warm.jsonl", "--limit", 1, "--max-new-tokens", 1)  # Converts the model.
    runs = {
        "All 164": (everything := folder / "all.jsonl", []),
        f"Every {_EVERY}th": (folder / "some.jsonl", ["--problems", folder / "problems.jsonl"]),
    }
    for name, (output, flags) in runs.items():
        seconds = ours(output, *flags)
        characters = sum(len(each["completion"]) for each in stream_jsonl(str(output)))
        print(f"{name}: {seconds:.0f} s for {characters} characters", flush=True)
    print(
        "The same with generate: {:.0f} s for {} characters".format(*plain_loop(sample)), flush=True
    )
    ours(everything, "--score")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
