"""Every reason not to take a leaderboard at face value."""

from xts_torch.results.audit import SHORTCUT
from xts_torch.results.leaderboard import listed
from xts_torch.results.scores import Scores, kind_of, parts_of

_NAMED = 4


def caveats(results: Scores) -> list[tuple[str, str]]:
    """Return each as a heading and a sentence. Cells that share one are named together."""
    reasons = []
    if weak := _weak_models(results):
        reasons.append(
            (
                "Weak model",
                f"{_some(weak)}. One that has not learned the task need not use the features.",
            )
        )
    audits = {part["dataset"]: part["audit"] for part in parts_of(results) if part.get("audit")}
    if leaky := [name for name, audit in audits.items() if audit["leaks"]]:
        reasons.append(
            (
                "Leak",
                f"in {_some(leaky)} the class leaks outside the mask, so a faithful map may point "
                "there.",
            )
        )
    shortcuts = {name: audit.get("shortcut") or 0 for name, audit in audits.items()}
    if easy := [f"{name} ({score:.2f})" for name, score in shortcuts.items() if score > SHORTCUT]:
        reasons.append(
            (
                "Shortcut",
                f"a map that never sees the model finds the mask of {_some(easy)}, so a high "
                "localisation score alone proves little there.",
            )
        )
    return reasons + [("Warning", message) for message in _warnings(results)]


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED
    return listed([*names[:_NAMED], f"{more} more"] if more > 1 else names)


def _weak_models(results: Scores) -> list[str]:
    table = results.performance()
    keys = [name for name in ("dataset", "model", "seed") if name in table]
    weak: dict[str, str] = {}
    for _, row in table.iterrows():
        rows = results.scores
        for key in keys:
            rows = rows[rows[key] == row[key]]
        kind = kind_of(rows)
        if weakness := kind.weakness(row.to_dict(), rows[kind.columns[0]].to_numpy()):
            where = " / ".join(str(row[key]) for key in keys if key != "seed") or "the model"
            weak.setdefault(where, f"{where} has {weakness}")
    return list(weak.values())


def _warnings(results: Scores) -> list[str]:
    """Return the messages; one that a study gives under several cells' names, once."""
    own = {message for part in parts_of(results) for message in part.get("warnings", ())}
    places: dict[str, list[str]] = {}
    for line in results.settings.get("warnings", ()):
        message = next((message for message in own if line.endswith(f": {message}")), line)
        places.setdefault(message, []).append(line.removesuffix(message).removesuffix(": "))
    return [f"{_some(at)}: {message}" if any(at) else message for message, at in places.items()]
