import gzip
import json

import pytest
from human_eval.data import read_problems, stream_jsonl, write_jsonl
from human_eval.evaluation import evaluate_functional_correctness

from sessions.model_tools.humaneval import function_end
from tests.support import MODEL
from tests.support.scripted import ScriptedBackend

PROBLEMS = read_problems()
FIRST = list(PROBLEMS.values())[:3]


@pytest.fixture
def output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "samples.jsonl"


@pytest.fixture
def solver(monkeypatch):
    """A model that knows the first three solutions, and never stops after one."""
    texts = [(p["prompt"] + p["canonical_solution"] + "\nprint(1)" * 99).encode() for p in FIRST]

    def model(tokens, adapter):
        return next((text[len(tokens)] for text in texts if text.startswith(bytes(tokens))), 0)

    backend = ScriptedBackend(model, slots=16)
    monkeypatch.setattr("sessions.model_tools.humaneval.load_backend", lambda _: backend)
    return backend


def samples(output):
    return sorted((each["task_id"], each["completion"]) for each in stream_jsonl(str(output)))


def test_every_canonical_solution_ends_where_it_should():
    for solution in (
        problem["canonical_solution"].rstrip() + "\n" for problem in PROBLEMS.values()
    ):
        assert function_end(solution) is None
        assert function_end(solution + "assert f()") == len(solution)


@pytest.mark.parametrize(
    "body, rest",
    [
        ('    return """\nin a string\n"""\n', "x"),
        ("    return [\n1,\n]\n\n", "# A test"),
        ("    a = 1\n# Still inside\n    return a\n", "```"),
        ("        a\n    b\n", "def g():"),
        ("", "def g():"),
    ],
)
def test_a_line_at_the_margin_ends_the_function_unless_it_is_part_of_it(body, rest):
    assert function_end(body + rest) == len(body)


def test_it_batches_and_resumes_after_a_torn_line(run, output, solver):
    run("humaneval", "--limit", 2, "--max_new_tokens", 999)
    assert max(len(chunks) for chunks, _ in solver.steps) == 2
    output.write_bytes(output.read_bytes()[:-9])
    assert "Wrote 5 samples" in run("humaneval", "--limit", 3, "-n", 2, "--max-new-tokens", 999)
    assert samples(output) == sorted(
        [(p["task_id"], p["canonical_solution"] + "\n") for p in FIRST] * 2
    )
    assert list(output.parent.iterdir()) == [output], "nothing is run without --score"


@pytest.mark.slow
def test_right_solutions_score_and_wrong_or_endless_ones_do_not(run, output, capfd):
    bodies = [FIRST[0]["canonical_solution"], "    return []\n", "    while True: pass\n"]
    write_jsonl(
        output,
        ({"task_id": p["task_id"], "completion": b} for p, b in zip(FIRST, bodies, strict=True)),
    )
    run("humaneval", "--limit", 3, "--score", "-m", "no-model-is-needed")
    assert "pass@1: 0.333" in capfd.readouterr().out
    results = [each["result"] for each in stream_jsonl(f"{output}_results.jsonl")]
    assert results == ["passed", "failed: ", "timed out"]


@pytest.mark.slow
def test_the_official_scorer_takes_the_real_models_output(run, output, cache_dir):
    write_jsonl("own.jsonl", [PROBLEMS["HumanEval/23"], PROBLEMS["HumanEval/53"]])
    run("humaneval", "-m", MODEL, "--cache-dir", cache_dir, "--problems", "own.jsonl", "-t", 0)
    assert evaluate_functional_correctness(str(output), [1], problem_file="own.jsonl") == {
        "pass@1": 1
    }


def test_problems_may_be_packed_or_saved_on_windows(run, output, solver):
    text = "\ufeff" + "".join(json.dumps(problem) + "\r\n\r\n" for problem in FIRST)
    output.with_name("own").write_bytes(gzip.compress(text.encode()))
    run("humaneval", "--problems", "own", "--max_new_tokens", 4, "-p")
    assert samples(output) == [(p["task_id"], "   ") for p in FIRST]


@pytest.mark.parametrize(
    "content, flags, cause",
    [
        ("My notes", [], "Line 1 of"),
        ('{"task_id": "Mbpp/1", "completion": ""}\n', [], "another problem"),
        ("", ["--top_p", 2], "top_p"),
        ("", ["--problems", "none.jsonl"], "none.jsonl"),
        ("", ["--max_new_tokens", 4000], "Raise --length"),
    ],
)
def test_a_mistake_is_named_and_the_output_is_kept(run, output, solver, content, flags, cause):
    output.write_text(content)
    assert cause in run("humaneval", "--limit", 1, *flags, fails=True)
    assert output.read_text() == content
