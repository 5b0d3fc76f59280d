"""The mix of operations, and the crowd of bots that runs it beside a bystander."""

import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing

from tests.support.soak import chains, operations
from tests.support.soak.bot import Bot

BOTS_PER_KEY = 8
_MAX_CHAINS = 3
_CHAIN_SHARE = 0.2
_CONVERSATION_WEIGHTS = {
    operations.turn: 30,
    operations.turn_without_key: 8,
    operations.cancelled_turn: 3,
    operations.tool_call: 4,
    operations.regenerate: 5,
    operations.continue_reply: 4,
    operations.append: 4,
    operations.edit: 6,
    operations.delete_message: 4,
    operations.undo: 6,
    operations.new_persona: 2,
    operations.put: 2,
    operations.fork: 3,
    operations.delete: 1,
    operations.delete_during_turn: 2,
    operations.late_retry: 6,
    operations.search: 4,
    operations.long_talk: 3,
    operations.visitor_is_erased: 2,
    operations.stateless: 6,
    chains.respond_in_conversation: 4,
    chains.add_and_delete_item: 2,
}
_CHAIN_WEIGHTS = {chains.respond: 6, chains.retrieve_response: 1, chains.delete_response: 3}


def mixed_operation(bot):
    """Check a conversation, which kills may have hit since its last change. Then work on it."""
    if bot.chance.random() < _CHAIN_SHARE:
        uuid, operation = _choose_for_chain(bot)
    else:
        uuid = bot.chance.choice(bot.uuids)
        exists = uuid in bot.model.conversations
        operation = _draw(bot, _CONVERSATION_WEIGHTS) if exists else operations.put
    if uuid:
        bot.check(uuid)
    operation(bot, uuid)
    bot.counts["operations"] += 1


def short_turn(bot):
    """All that the bystander does."""
    uuid = bot.uuids[0]
    if uuid not in bot.model.conversations:
        operations.put(bot, uuid)
    operations.turn(bot, uuid, max_length=4, stream=False)
    time.sleep(0.05)


def _choose_for_chain(bot):
    uuids = [uuid for uuid in bot.model.conversations if uuid not in bot.uuids]
    if len(uuids) > _MAX_CHAINS:
        return bot.chance.choice(uuids), operations.delete
    if not uuids:
        return None, chains.respond
    return bot.chance.choice(uuids), _draw(bot, _CHAIN_WEIGHTS)


def _draw(bot, weights):
    return bot.chance.choices(list(weights), weights.values())[0]


class Crowd:
    """Twin bots under two keys, and a bystander under a third. Each runs in its own thread."""

    def __init__(self, server, seed):
        self.bots = []
        for number in range(BOTS_PER_KEY):
            ann, bob = Bot(server, "ann", number, seed), Bot(server, "bob", number, seed)
            ann.twin, bob.twin = bob, ann
            self.bots += [ann, bob]
        self.bystander = Bot(server, "bystander", 0, seed, hang_up_rate=0)
        self.everyone = [*self.bots, self.bystander]
        self._pool = ThreadPoolExecutor(len(self.everyone))
        self._is_stopping = threading.Event()
        self._running = []

    @property
    def counts(self):
        return sum((Counter(dict(bot.counts)) for bot in self.bots), Counter())

    def start(self):
        self._is_stopping.clear()
        self._running = [self._pool.submit(self._run, bot, mixed_operation) for bot in self.bots]
        self._running.append(self._pool.submit(self._run, self.bystander, short_turn))

    def watch(self, seconds):
        """Let the bots work for so long. A bot's failure is raised at once."""
        for ended in wait(self._running, seconds, FIRST_EXCEPTION).done:
            ended.result()

    def stop(self):
        """Let each bot finish its operation, for which the server must be running."""
        self._is_stopping.set()
        self.watch(None)

    def _run(self, bot, step):
        with closing(bot.client):
            while not self._is_stopping.is_set():
                step(bot)
