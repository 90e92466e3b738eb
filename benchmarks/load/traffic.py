"""Which requests a run sends, and how many at a time."""

import random
from dataclasses import dataclass

FEW = (4, 3, 2, 1)
"""Half of each round is sent this many at a time, which is when the small-batch kernels run."""
ROUNDS = 5
MIN_REQUESTS = ROUNDS * 2 * sum(FEW)

_CANCELLED, _AT_BLOCK_END, _SHARED_PREFIX = 0.2, 0.3, 0.5  # Shares of all requests.
_PREFIXES = 3
_IMAGE_DIVISORS = (1, 2, 4, 8)  # Each round has an image of each size.


@dataclass(frozen=True)
class Load:
    requests: int
    concurrency: int
    max_prompt: int
    max_output: int
    vocabulary: int
    seed: int = 0
    max_image: int = 0
    """The side of the largest image in pixels, or 0 for text alone."""


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    temperature: float
    cancel_after: int | None
    """So many tokens, or 0 for as soon as the server has accepted it."""
    image: int = 0
    """The side of an image that is sent in the prompt's place."""


Wave = tuple[int, list[Request]]
"""Requests, and how many of them are in flight at once."""


class Traffic:
    def __init__(self, load: Load, block_size: int, context: int) -> None:
        if load.max_prompt + load.max_output > context:
            raise ValueError(
                f"a prompt of {load.max_prompt} tokens and an output of {load.max_output} "
                f"do not fit the server's context of {context}"
            )
        self._load, self._block_size, self._context = load, block_size, context
        self._draw = random.Random(load.seed)
        self._prefixes = [self._tokens(load.max_prompt) for _ in range(_PREFIXES)]

    def round(self, index: int) -> list[Wave]:
        """A crowd, which overfills a small cache, and then fewer and fewer at a time."""
        count = len(range(index, self._load.requests, ROUNDS))
        few = [(width, count * width // (2 * sum(FEW))) for width in FEW]
        crowd = (self._load.concurrency, count - sum(size for _, size in few))
        waves = [(width, [self._request() for _ in range(size)]) for width, size in (crowd, *few)]
        if self._load.max_image:
            # The largest image and the longest prompt meet a full batch.
            requests, output = waves[0][1], self._load.max_output
            sides = [self._load.max_image // divisor for divisor in _IMAGE_DIVISORS]
            heavy = [Request(self._tokens(4), output, 1.0, None, side) for side in sides]
            heavy.append(Request(self._tokens(self._load.max_prompt), output, 1.0, None))
            places = self._draw.sample(range(len(requests)), len(heavy))
            for place, request in zip(places, heavy, strict=True):
                requests[place] = request
        return waves

    def _request(self) -> Request:
        load, draw = self._load, self._draw
        output = draw.randint(1, load.max_output)
        length = round(load.max_prompt ** draw.random())
        if (blocks := load.max_prompt // self._block_size) and draw.random() < _AT_BLOCK_END:
            # It needs another block as it decodes, which is when a full cache preempts.
            length = max(1, draw.randint(1, blocks) * self._block_size - draw.randrange(output))
        shared = draw.choice(self._prefixes)[: length - 1] * (draw.random() < _SHARED_PREFIX)
        prompt, temperature = shared + self._tokens(length - len(shared)), draw.choice((0.0, 1.0))
        if draw.random() < _CANCELLED:
            # Long enough that it would still be running when the client leaves.
            longest = min(self._context - length, 8 * load.max_output)
            return Request(prompt, longest, temperature, draw.choice((0, output // 2)))
        return Request(prompt, output, temperature, None)

    def _tokens(self, count: int) -> list[int]:
        return self._draw.choices(range(self._load.vocabulary), k=count)
