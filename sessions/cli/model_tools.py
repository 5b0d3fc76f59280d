"""The commands of the model tools. Each imports its libraries only when it runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from sessions.cli.options import CONTEXT, given_flags, with_settings
from sessions.config.settings import ModelSettings, Settings
from sessions.errors import StartError

_HUMANEVAL_SLOTS = 16


def _path(typed: str) -> Path:
    # Path.expanduser raises for an unknown user.
    return Path(os.path.expanduser(typed))  # noqa: PTH111


_EXTRAS = {"evalplus": "evalplus", "human_eval": "humaneval"}


@contextmanager
def _one_line_errors() -> Iterator[None]:
    """Report a missing package or a bad file as one line, without a traceback."""
    try:
        yield
    except ModuleNotFoundError as error:
        extra = _EXTRAS.get(str(error.name).partition(".")[0], "transformers")
        problem = f"This needs the package {error.name}. Install chat-sessions[{extra}]."
        raise click.ClickException(problem) from None
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise click.ClickException(f"{error.strerror or error}{place}.") from None
    except StartError as error:
        raise click.ClickException(str(error)) from None


@click.command(context_settings=CONTEXT)
@click.option(
    "-m", "--model", type=_path, required=True, metavar="DIR", help="The model or adapter folder."
)
@click.option(
    "-d", "--delete", is_flag=True, help="Delete the originals once every file is verified."
)
@click.option(
    "--dtype",
    type=click.Choice(["float16", "bfloat16", "keep"], case_sensitive=False),
    default="float16",
    show_default=True,
    help="Data type of the floating-point tensors in the output.",
)
def to_safetensors(model: Path, delete: bool, dtype: str) -> None:
    """Convert PyTorch .bin weights to safetensors.

    Reads a folder's pytorch_model.bin, its shards, or adapter_model.bin.
    """
    with _one_line_errors():
        from sessions.model_tools.to_safetensors import convert

        for line in convert(model, dtype, delete=delete):
            click.echo(line)


@click.command(context_settings=CONTEXT)
@click.option("-m", "--model", required=True, help="The base model: a Hugging Face id or a folder.")
@click.option(
    "-l",
    "--lora",
    type=_path,
    required=True,
    metavar="DIR",
    help="The LoRA adapter, as a PEFT folder.",
)
@click.option(
    "-o",
    "--output",
    type=_path,
    default="./out",
    show_default=True,
    metavar="DIR",
    help="Folder for the merged model.",
)
@click.option(
    "-r",
    "--remote",
    "--trust-remote-code",
    type=bool,
    default=False,
    is_flag=False,  # Existing scripts write `-r True`.
    flag_value=True,
    metavar="[BOOL]",
    help="Run custom Python code from the model's repository.",
)
@click.option("--force", is_flag=True, help="Merge even if the adapter names another base model.")
def merge_lora(model: str, lora: Path, output: Path, remote: bool, force: bool) -> None:
    """Merge a LoRA adapter into a model's weights, and save the result."""
    with _one_line_errors():
        from sessions.model_tools.merge_lora import merge

        base = ModelSettings(model=model, remote=remote)
        merge(base, lora, output, force=force)
    click.echo(f"Wrote {output}. Serve it with: sessions serve -m {output}")


def humaneval(
    settings: Settings,
    samples: int,
    plus: bool,
    output: Path,
    problems: Path | None,
    limit: int | None,
    score: bool,
    **sampling: Any,
) -> None:
    """Generate completions for the HumanEval benchmark.

    Resumes from the samples already in the output file. Decodes 16 sequences at once unless
    --slots is given.
    """
    with _one_line_errors():
        from sessions.model_tools import humaneval, humaneval_files, humaneval_scoring
        from sessions.params.sampling import SamplingFields

        given = SamplingFields.parse(sampling, settings).given()
        all_problems = humaneval_files.read_problems(problems, plus=plus)
        if score:
            humaneval_scoring.check(all_problems, plus=plus)
        if "slots" not in given_flags():
            settings = replace(settings, slots=_HUMANEVAL_SLOTS)
        click.echo(humaneval.run(settings, all_problems, output, given, samples, limit))
        if score:
            humaneval_scoring.score(all_problems, output, plus=plus)


def _sampling_option(default: float, description: str, *flags: str) -> click.Option:
    metavar = "N" if isinstance(default, int) else "X"
    return click.Option(
        flags, default=default, show_default=True, metavar=metavar, help=description
    )


_COUNT = click.IntRange(min=1)
_HUMANEVAL = with_settings(
    humaneval,
    click.Option(
        ["-n", "--samples"], type=_COUNT, default=1, help="Samples for each problem. [default: 1]"
    ),
    click.Option(
        ["-p", "--plus"], is_flag=True, help="Use HumanEval+, which needs the evalplus extra."
    ),
    click.Option(
        ["-o", "--output"],
        type=_path,
        default="samples.jsonl",
        show_default=True,
        metavar="FILE",
        help="The JSON Lines file of samples.",
    ),
    click.Option(
        ["--problems"],
        type=_path,
        metavar="FILE",
        help="Read the problems from this JSON Lines file, which may be gzipped.",
    ),
    click.Option(["--limit"], type=_COUNT, metavar="N", help="Use only the first N problems."),
    click.Option(["--score"], is_flag=True, help="Execute the generated code, and print pass@k."),
    _sampling_option(0.1, "Sampling temperature.", "-t", "--temperature"),
    _sampling_option(384, "Maximum tokens in a completion.", "--max-new-tokens"),
    _sampling_option(40, "Top-k sampling.", "--top-k"),
    _sampling_option(0.75, "Top-p (nucleus) sampling.", "--top-p"),
    _sampling_option(1.0, "Repetition penalty. 1: off.", "--repetition-penalty"),
    only={setting.name for setting in fields(ModelSettings)},
)

COMMANDS = [to_safetensors, merge_lora, _HUMANEVAL]
