"""Find the span of steps, or of frequencies, that adds most for its size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

Span = tuple[int, int]  # as in a slice

_MOST_MOVES = 8
_HOPELESS = 0.3  # a score so far below the one to beat is not mended by moving the ends


@dataclass(frozen=True)
class SpanSearch:
    """A search within the `bounds`.

    Attributes:
        adds: The share that a span adds. Each call may run the model.
        chance: The share that its size alone would add.
        to_beat: The search gives up once it has no hope of this score.
    """

    adds: Callable[[Span], float]
    chance: Callable[[Span], float]
    bounds: Span
    to_beat: float

    def score(self, span: Span) -> float:
        return self.adds(span) - self.chance(span)

    def best(self) -> Span | None:
        """Halve towards the best half, keep the best span on the way, and then move its ends."""
        span = self.bounds
        seen: list[Span] = []
        while (width := span[1] - span[0]) > 1:
            half = (width + 1) // 2
            starts = (span[0], span[0] + (width - half) // 2, span[1] - half)
            span = max(((start, start + half) for start in starts), key=self.score)
            seen.append(span)
            if self.adds(span) < max(self.to_beat / 2, *map(self.score, seen)):
                break  # a piece of it would add even less
        if not seen or max(map(self.adds, seen)) < self.to_beat / 2:
            return None
        return self.refined(max(seen, key=self.score))

    def refined(self, span: Span) -> Span:
        """Move each end in turn, by ever smaller steps."""
        step = max(1, (span[1] - span[0]) // 2)
        for n_moves in range(_MOST_MOVES):
            before = span
            for end in (0, 1):
                span = max(self._with_end_moved(span, end, step), key=self.score)
            is_hopeless = n_moves and self.score(span) < self.to_beat - _HOPELESS
            is_exact = step <= max(1, (span[1] - span[0]) // 16) and span == before
            if is_exact or is_hopeless:
                break
            step = (step + 1) // 2
        return span

    def _with_end_moved(self, span: Span, end: int, step: int) -> Iterator[Span]:
        """Yield the span, and then with one end a step further in and a step further out."""
        for shift in (0, step, -step):
            start = max(self.bounds[0], span[0] + shift) if end == 0 else span[0]
            stop = min(self.bounds[1], span[1] - shift) if end == 1 else span[1]
            if start < stop:
                yield start, stop
