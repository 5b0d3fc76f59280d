"""HumanEval's problems, and the file of samples."""

import gzip
import json
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

from sessions.errors import StartError
from sessions.validation import whole_characters

Problems = dict[str, dict[str, Any]]


def read_problems(file: Path | None, *, plus: bool) -> Problems:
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
        records = _records(
            gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data, file, "prompt"
        )
    except (OSError, EOFError, zlib.error) as error:
        raise StartError(f"Cannot unpack {file}: {error}.") from None
    problems = {record["task_id"]: record for record in records}
    if not problems or len(problems) < len(records):
        raise StartError(f"{file} should have problems, each with a task_id of its own.")
    return problems


def resume(file: Path, problems: Problems) -> Counter[str]:
    """Counts each problem's samples, and leaves the file ready for more."""
    if file.suffix == ".gz":
        raise StartError(f"{file} would not be compressed, but the scorer would take it to be.")
    found = file.read_bytes() if file.exists() else b""
    last = found.rpartition(b"\n")[2]
    try:
        json.loads(last)
    except ValueError:
        is_torn = b'{"task_id": '.startswith(last[:12])  # An interruption cut it short.
        found = found[: len(found) - len(last) * is_torn]
    counts = Counter(record["task_id"] for record in _records(found, file, "completion"))
    if foreign := next((id for id in counts if id not in problems), None):
        raise StartError(f"{file} has samples of another problem, {foreign!r}. Choose another -o.")
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as out:
        out.truncate(len(found))
        out.write(b"\n" if found and not found.endswith(b"\n") else b"")
    return counts


def read_samples(file: Path) -> list[dict[str, Any]]:
    return _records(file.read_bytes(), file, "completion")


def _records(data: bytes, file: Path, text_key: str) -> list[dict[str, Any]]:
    records = []
    for number, line in enumerate(data.splitlines(), 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                records.append(record := whole_characters(json.loads(text), text))
                if not (
                    isinstance(record["task_id"], str | int) and isinstance(record[text_key], str)
                ):
                    raise TypeError
        except (ValueError, LookupError, TypeError, RecursionError):
            shape = f"a JSON object in UTF-8, with task_id and {text_key}"
            raise StartError(f"Line {number} of {file} should be {shape}.") from None
    return records
