"""What each row's users send. A row's name decides its prompts, so every side gets the same."""

import random
import re
from dataclasses import dataclass

SAMPLING = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}
"""The model card's."""

_CHATS = ("chat-1", "chat-5", "chat-20", "chat-48")
ROWS = (*_CHATS, "chat-128", "reasoning-128", "agents-8", "first-32", "first-700", "first-2000")
ROWS_WITH_DRAFTS = (*_CHATS, "agents-8")
ROW_NAME = re.compile(r"(chat|reasoning|agents|first)-([1-9][0-9]*)")

_SHARED_PREFIX, _TURNS, _FIRST_TOKEN_REQUESTS = 16_000, 5, 20
_LARGEST_STEP = 8192  # vLLM's default on an H100.


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int


Users = list[list[Request]]
"""Each sends one request after another."""


@dataclass(frozen=True)
class Row:
    users: Users
    primers: Users
    """Sent first, and not timed."""


@dataclass(frozen=True)
class Traffic:
    vocabulary: int
    """Prompts are token ids below this."""
    shrink: int = 1
    """Divides every length, for trials with a small model."""

    def row(self, name: str) -> Row:
        kind, size = kind_and_size(name)
        draw = random.Random(name)
        if kind == "agents":
            prefix = self._prompt(draw, _SHARED_PREFIX)
            # A service has seen its system prompt before. A hybrid model's cache learns where the
            # shared part ends only from several prompts.
            primers = [Request(prefix + self._prompt(draw, 100), 2) for _ in range(3)]
            return Row([self._agent(draw, prefix) for _ in range(size)], [primers])
        if kind == "first":
            lengths = [size] * _FIRST_TOKEN_REQUESTS
            return Row([[Request(self._prompt(draw, length), 1) for length in lengths]], [])
        count, prompts, outputs = {
            "chat": (4 if size <= 8 else 3 if size <= 32 else 2, (200, 2000), (100, 400)),
            "reasoning": (1, (60, 100), (400, 400)),
        }[kind]
        users = [[self._request(draw, prompts, outputs) for _ in range(count)] for _ in range(size)]
        return Row(users, [])

    def warm_up(self, names: list[str], context: int) -> list[Users]:
        """Meets each size of step and of batch that these rows will, since kernels differ by it."""
        draw, rows = random.Random("warm-up"), [self.row(name).users for name in names]
        crowd = max(map(len, rows))
        at_once = max(sum(max(len(r.prompt) for r in user) for user in users) for users in rows)
        top = min(_LARGEST_STEP, min(at_once, context - 2) * self.shrink)
        ladder = [16, 32, 64, *range(128, 2048, 128), *range(2048, _LARGEST_STEP, 384)]
        lengths = [*[n for n in ladder if n < top][:: self.shrink], top]
        alone = [Request(self._prompt(draw, length), 2) for length in lengths]
        # They leave one by one, and the first few come back with a prompt while the rest decode.
        leaving = [
            [Request(self._prompt(draw, 40 + user), self._length(24 + user))]
            for user in range(crowd)
        ]
        for user in leaving[:4]:
            user.append(self._request(draw, (1, min(top, 2000)), (8, 16)))
        return [[alone], leaving]

    def _agent(self, draw: random.Random, history: list[int]) -> list[Request]:
        """What a turn adds stands for the last answer too, which would differ between sides."""
        turns = []
        for _ in range(_TURNS):
            turn = self._request(draw, (100, 1200), (60, 240))
            history = history + turn.prompt
            turns.append(Request(history, turn.max_tokens))
        return turns

    def _request(
        self, draw: random.Random, prompts: tuple[int, int], outputs: tuple[int, int]
    ) -> Request:
        prompt = self._prompt(draw, draw.randint(*prompts))
        return Request(prompt, self._length(draw.randint(*outputs)))

    def _prompt(self, draw: random.Random, length: int) -> list[int]:
        return draw.choices(range(self.vocabulary), k=self._length(length))

    def _length(self, tokens: int) -> int:
        return -(-tokens // self.shrink)


def kind_and_size(name: str) -> tuple[str, int]:
    kind, _, size = name.partition("-")
    return kind, int(size)
