"""What a run saw, and what of that is a fault."""

from dataclasses import dataclass, field

MAX_GROWTH_MIB = 32.0


@dataclass
class Report:
    completed: int = 0
    cancelled: int = 0
    cancelled_but_finished: int = 0
    errors: list[str] = field(default_factory=list)
    tokens: int = 0
    bad_logprobs: int = 0
    prompt_lengths: tuple[int, int] = (0, 0)
    image_sides: list[int] = field(default_factory=list)
    running_at_once: list[int] = field(default_factory=list)
    preemptions: int = 0
    prefix_cache_hits: int = 0
    draft_tokens: int = 0
    memory_mib: dict[str, list[float]] = field(default_factory=dict)
    """After each round. The first round is the warm-up."""
    stopped_because: str | None = None
    seconds: float = 0

    def failures(self) -> list[str]:
        """The faults that are faults whatever the size of the server's caches."""
        found = [self.stopped_because] if self.stopped_because else []
        if self.errors:
            found.append(f"{len(self.errors)} requests failed, the first with {self.errors[0]}")
        if self.bad_logprobs:
            found.append(f"{self.bad_logprobs} tokens had a NaN or infinite log-probability")
        if not self.stopped_because and self.cancelled_but_finished > self.cancelled / 2:
            found.append(f"the server ran {self.cancelled_but_finished} cancelled requests in full")
        return found

    def faults(self, max_growth_mib: float = MAX_GROWTH_MIB) -> list[str]:
        found = self.failures()
        for name, sizes in self.memory_mib.items():
            if (growth := sizes[-1] - sizes[0]) > max_growth_mib:
                found.append(f"{name} memory grew by {growth:.1f} MiB after the first round")
        if self.stopped_because:
            return found
        if not self.preemptions:
            found.append("nothing was preempted: shrink the server's cache, or raise --concurrency")
        if not self.memory_mib:
            found.append("memory was not measured: pass --pid")
        return found

    def __str__(self) -> str:
        rows = {
            "Requests": f"{self.completed} completed, {self.cancelled} cancelled, "
            f"{len(self.errors)} failed, in {self.seconds:.0f} s",
            "Prompts": "{} to {} tokens".format(*self.prompt_lengths),
            "Tokens": f"{self.tokens}, {self.bad_logprobs} with a bad log-probability",
            "Seen running at once": " ".join(map(str, self.running_at_once)),
            "Preemptions": self.preemptions,
            "Prefix cache hits": f"{self.prefix_cache_hits} tokens",
            "Drafted": f"{self.draft_tokens} tokens",
        }
        if self.image_sides:
            rows["Images"] = f"{len(self.image_sides)}, up to {max(self.image_sides)} pixels square"
        for name, sizes in self.memory_mib.items():
            rows[f"MiB, {name}"] = " ".join(f"{size:.1f}" for size in sizes)
        return "\n".join(f"{name:<22}{value}" for name, value in rows.items())
