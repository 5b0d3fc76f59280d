"""Listing, search and export in a large database."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.results import Result
from benchmarks.harness import Harness

_CONVERSATIONS, _MESSAGES_EACH = 100_000, 10


def archive(harness: Harness) -> Iterator[Result]:
    server, file = harness.ours(512, 1), harness.scratch / "archive.jsonl"
    with file.open("w") as out:
        for n in range(_CONVERSATIONS):
            lines = [harness.texts.sentence() for _ in range(_MESSAGES_EACH)]
            lines[3] += " Quokka." * (n % 5000 == 0)
            said = [
                {"role": ("user", "assistant")[k % 2], "content": s} for k, s in enumerate(lines)
            ]
            print(json.dumps({"messages": said}), file=out)

    def milliseconds(path: str, expected: int) -> list[float]:
        samples = []
        for _ in range(harness.rounds):
            began = time.perf_counter()
            assert len(server.call("GET", path)["sessions"]) == expected
            samples.append(1000 * (time.perf_counter() - began))
        return [statistics.median(samples)]

    seconds, _ = _time_command("import", file, "--data-dir", server.data)
    yield Result("Import of 100,000 conversations with a million messages", "s", [seconds])
    with server:
        server.wait_until_idle()
        yield Result("… listing a page of 100", "ms", milliseconds("/sessions", 100))
        yield Result("… searching for a rare word", "ms", milliseconds("/sessions?q=quokka", 20))
        common = milliseconds("/sessions?q=river", 100)
        yield Result("… searching for a word in every fourth message", "ms", common)
    seconds, megabytes = _time_command("export", "--data-dir", server.data)
    yield Result("… export", "s", [seconds])
    yield Result("… peak memory of that export", "MB", [megabytes])
    few, folder = harness.scratch / "few.jsonl", harness.folder()
    with file.open() as records:
        few.write_text("".join(islice(records, _CONVERSATIONS // 100)))
    _time_command("import", few, "--data-dir", folder)
    _, megabytes = _time_command("export", "--data-dir", folder)
    yield Result("… and of an export a hundredth the size", "MB", [megabytes])


def _time_command(*words: object) -> tuple[float, float]:
    """Its seconds, and its highest resident size as last seen before it ended."""
    program, began, kilobytes = Path(sys.executable).with_name("sessions"), time.perf_counter(), 0
    with subprocess.Popen([program, *map(str, words)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                kilobytes = int(line.split()[1]) if line.startswith("VmHWM") else kilobytes
            time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - began, kilobytes / 1000
