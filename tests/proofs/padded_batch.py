"""A batch of two requests among many dummy rows, whose tokens are NaN."""

from tests.proofs.support import ints, starts, torch

_REQUESTS = {1: [3, 4], 4: [5, 6]}  # Row: its state slots.
_ROWS = 12


class PaddedBatch:
    """Runs one step. Rows have `length` tokens, and the dummy ones point at `dummy_slot`."""

    def __init__(self, kernel, length: int, dummy_slot: int):
        self.kernel = kernel
        self.slots = [_REQUESTS.get(row, [dummy_slot] * 2)[:length] for row in range(_ROWS)]
        self.tokens = torch.full((_ROWS, length, kernel.WIDTH), torch.nan)
        for row in _REQUESTS:
            self.tokens[row].normal_()
        self.own_slots = {slot for row in _REQUESTS for slot in self.slots[row]}

        arguments = [self.tokens.flatten(0, 1), starts([length] * _ROWS), ints(self.slots)]
        if kernel.SPECULATES and length > 1:
            arguments.append(ints([1] * _ROWS))
        self.output = kernel.step(*arguments).unflatten(0, (_ROWS, length))
        self.dummy_output = self.output[[row not in _REQUESTS for row in range(_ROWS)]]

    def assert_requests_are_right(self):
        for row in _REQUESTS:
            expected = self.kernel.expected(self.tokens[row], self.slots[row])
            torch.testing.assert_close(self.output[row], expected, atol=1e-4, rtol=1e-4)
