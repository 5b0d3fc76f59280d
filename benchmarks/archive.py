"""Import, listing, search and export with a large database."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from benchmarks.harness import Harness
from benchmarks.results import Result

_CONVERSATIONS = 100_000
_MESSAGES_EACH = 10


def archive(harness: Harness) -> Iterator[Result]:
    server = harness.ours(512, 1)
    file = harness.scratch / "archive.jsonl"
    with file.open("w") as out:
        for n in range(_CONVERSATIONS):
            lines = [harness.texts.sentence() for _ in range(_MESSAGES_EACH)]
            if n % 5000 == 0:
                lines[3] += " Quokka."  # The rare word to search for.
            roles = cycle(["user", "assistant"])
            messages = [{"role": next(roles), "content": line} for line in lines]
            print(json.dumps({"messages": messages}), file=out)

    def milliseconds(path: str, expected: int) -> list[float]:
        samples = []
        for _ in range(harness.rounds):
            began = time.perf_counter()
            page = server.call("GET", path)
            found = len(page["sessions"])
            while found < expected:  # The search has reached its time limit.
                page = server.call("GET", f"{path}&cursor={page['next']}")
                found += len(page["sessions"])
            assert found == expected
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
    few = harness.scratch / "few.jsonl"
    folder = harness.folder()
    with file.open() as records:
        few.write_text("".join(islice(records, _CONVERSATIONS // 100)))
    _time_command("import", few, "--data-dir", folder)
    _, megabytes = _time_command("export", "--data-dir", folder)
    yield Result("… and of an export a hundredth the size", "MB", [megabytes])


def _time_command(*arguments: object) -> tuple[float, float]:
    """Run a `sessions` command. Returns its seconds and its peak resident size in MB."""
    program = Path(sys.executable).with_name("sessions")
    began = time.perf_counter()
    kilobytes = 0
    with subprocess.Popen([program, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM"):
                    kilobytes = int(line.split()[1])
            time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - began, kilobytes / 1000
