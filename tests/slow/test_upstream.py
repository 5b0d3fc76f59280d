"""A real llama-server, killed again and again under load."""

from sessions.backends.convert import checkpoint_to_gguf
from tests.support.restarts import hold_conversations_through_kills
from tests.support.tiny import build_model


def test_no_turn_is_lost_or_doubled(tmp_path, request):
    model = checkpoint_to_gguf(build_model(tmp_path / "model"), tmp_path, "f16")
    kills = 6 if request.config.getoption("--short") else 30
    counts = hold_conversations_through_kills(tmp_path, model, bots=16, kills=kills)
    print(dict(counts))
    assert counts["upstream_failed"], "no kill came in the middle of a reply"
