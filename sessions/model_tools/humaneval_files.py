"""Reads HumanEval problems, and reads or resumes a file of samples."""

import gzip
import json
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

from sessions.errors import StartError
from sessions.params.validation import whole_characters

Problems = dict[str, dict[str, Any]]

_GZIP_MAGIC = b"\x1f\x8b"


def read_problems(file: Path | None, *, plus: bool) -> Problems:
    """The problems by task id, from `file` or else from the HumanEval or HumanEval+ package."""
    if plus and not file:
        from evalplus.data import get_human_eval_plus

        try:
            return dict(get_human_eval_plus())
        except OSError as error:
            problem = f"Cannot download HumanEval+ ({error}). Give a copy with --problems."
            raise StartError(problem) from None
    if not file:
        from human_eval.data import HUMAN_EVAL

        file = Path(HUMAN_EVAL)
    data = file.read_bytes()
    try:
        if data.startswith(_GZIP_MAGIC):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise StartError(f"Cannot unpack {file}: {error}.") from None
    records = _records(data, file, "prompt")
    problems = {record["task_id"]: record for record in records}
    if not problems or len(problems) < len(records):
        raise StartError(f"{file} should have problems, each with a task_id of its own.")
    return problems


def resume(file: Path, problems: Problems) -> Counter[str]:
    """Count the existing samples of each problem, and prepare the file for appending."""
    if file.suffix == ".gz":
        raise StartError(f"{file} would not be compressed, but the scorer would take it to be.")
    content = file.read_bytes() if file.exists() else b""
    last_line = content.rpartition(b"\n")[2]
    try:
        json.loads(last_line)
    except ValueError:
        if b'{"task_id": '.startswith(last_line[:12]):  # An interrupted write left half a sample.
            content = content.removesuffix(last_line)
    counts = Counter(record["task_id"] for record in _records(content, file, "completion"))
    if foreign := next((id for id in counts if id not in problems), None):
        raise StartError(f"{file} has samples of another problem, {foreign!r}. Choose another -o.")
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as out:
        out.truncate(len(content))
        if content and not content.endswith(b"\n"):
            out.write(b"\n")
    return counts


def read_samples(file: Path) -> list[dict[str, Any]]:
    return _records(file.read_bytes(), file, "completion")


def _records(data: bytes, file: Path, text_key: str) -> list[dict[str, Any]]:
    records = []
    for number, line in enumerate(data.splitlines(), 1):
        try:
            text = line.decode("utf-8-sig").strip()
            if not text:
                continue
            record = json.loads(whole_characters(text))
        except (ValueError, RecursionError):
            record = None
        if not (
            isinstance(record, dict)
            and isinstance(record.get("task_id"), str | int)
            and isinstance(record.get(text_key), str)
        ):
            shape = f"a JSON object in UTF-8, with task_id and {text_key}"
            raise StartError(f"Line {number} of {file} should be {shape}.")
        records.append(record)
    return records
