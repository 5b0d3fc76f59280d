"""Which lines may leave a room, against a plain model of the rule."""

import random
import re
from itertools import product
from types import SimpleNamespace

import pytest

from sessions.caller import Caller
from sessions.store.speakers import Who
from tests.support.database import folder_bytes
from tests.support.erasure import backend
from tests.support.server import eventually

OWNERS, BOTS, SPEAKERS = ("ann", "bob"), ("Mira", "Otto"), ("u1", "u2", None)
MARK = r"mark\d+x"


@pytest.mark.parametrize("seed", range(4))
def test_only_a_speakers_lines_in_the_bots_shared_rooms_are_recalled(make_inn, tmp_path, seed):
    inn, chance = make_inn(backend(context=16384)), random.Random(seed)
    for owner, bot in product(OWNERS, BOTS):
        inn.put_bot(bot, owner, memory={"across_rooms": True, "recall": 4000})
    rooms = [
        SimpleNamespace(owner=owner, bot=bot, uuid=f"{bot}{n}", shared=False, lines={})
        for owner, bot, n in product(OWNERS, (*BOTS, None), range(3))
        if bot == "Mira" or n == 0
    ]
    for room in rooms:
        inn.put_room(room.uuid, room.bot, room.owner)
    erased, recalls = set(), 0
    for step in range(120):
        room, speaker, dice = chance.choice(rooms), chance.choice(SPEAKERS), chance.random()
        if dice < 0.25 and room.bot:
            room.shared = dice < 0.19
            inn.put_room(room.uuid, room.bot, room.owner, resume=True, shared=room.shared)
        elif dice < 0.29 and speaker:
            inn.service.speaker_erasure.erase(Who("speaker", speaker), Caller(room.owner))
            for each in (each for each in rooms if each.owner == room.owner):
                erased |= {mark for mark, who in each.lines.items() if who == speaker}
        else:
            inn.say(f"mark{step}x treasure", room.uuid, room.owner, speaker)
            room.lines[f"mark{step}x"] = speaker
        expected = set(room.lines)
        for other in rooms:
            if other.shared and speaker and (other.owner, other.bot) == (room.owner, room.bot):
                expected |= {mark for mark, who in other.lines.items() if who == speaker}
        shown = set(re.findall(MARK, inn.prompt("treasure", room.uuid, room.owner, speaker)))
        assert shown == expected - erased
        recalls += bool(shown - set(room.lines))
    assert recalls
    stored = lambda: re.findall(MARK, folder_bytes(tmp_path / "data").decode("latin-1"))  # noqa: E731
    eventually(lambda: erased.isdisjoint(stored()), 30)
