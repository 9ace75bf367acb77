"""Contenders take turns, so that a machine's drift falls on all alike."""

import statistics
import time

import torch


def _once(work):
    begun = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - begun


def race(*contenders, rounds=5):
    """Return each contender's median seconds. A quick one repeats for 0.15 s in each round."""
    first = [_once(work) for work in contenders]
    repeats = [max(1, min(200, int(0.15 / seconds))) for seconds in first]
    rounds = 1 if max(first) > 5 else rounds  # so long a run is steady enough
    times = [[] for _ in contenders]
    for _ in range(rounds):
        for work, count, kept in zip(contenders, repeats, times, strict=True):
            kept += [_once(work) for _ in range(count)]
    return [statistics.median(kept) for kept in times]


def _ms(seconds):
    return f"{seconds * 1e3:,.{2 if seconds < 0.01 else 0}f} ms"


def faster(work, ours, peer, theirs):
    ratio = theirs / ours
    return (
        work,
        _ms(ours),
        f"{peer}, {_ms(theirs)}",
        f"{ratio:,.{2 if ratio < 2 else 1 if ratio < 20 else 0}f}x faster",
    )


def relative(work, ours, floor, theirs):
    return work, _ms(ours), f"{floor}, {_ms(theirs)}", f"{ours / theirs:.2f}x the time"
