"""Write docs/reports/shortcuts.md: does `diagnose` name a planted artefact, and can it be cured?

    python -m benchmarks.make_shortcuts

It needs the packages aeon and wildboar, and for that scikit-learn 1.5. Trained networks and
finished cases are kept in runs/.
"""

import json
from dataclasses import dataclass
from functools import cache
from itertools import product

import pandas as pd
import torch
from torch.utils.data import ConcatDataset, TensorDataset

import xts_torch as xt
from benchmarks.artefacts import ARTEFACTS, names, planted
from benchmarks.pages import REPORTS, fill
from benchmarks.tasks import KEPT, archive, trained
from xts_torch.core.streams import digest

SETS = ["GunPoint", "ItalyPowerDemand", "BasicMotions", "ArrowHead", "OSULeaf", "ACSF1"]
SEED = 3  # the rules of the search were chosen on the seeds 1 and 2
# What is planted, and in which share of the class.
CASES = {artefact: ([artefact], 1) for artefact in ARTEFACTS} | {
    "fixed spike and tone": (["fixed spike", "tone"], 1),
    "offset and moving burst": (["offset", "moving burst"], 1),
    "tone in 60%": (["tone"], 0.6),
    "fixed spike in 60%": (["fixed spike"], 0.6),
}
RELIES, IGNORES = 0.8, 0.2
MOVED = 0.3

archive = cache(archive)


def answers(network, x):
    with torch.no_grad():
        return network(x).argmax(1)


def accuracy(network, x, y):
    return (answers(network, x) == y).float().mean().item()


@dataclass
class Setting:
    """A data set, a kind of network, and the seed that also picks the class with the artefact."""

    name: str
    kind: str
    seed: int

    def __post_init__(self):
        (self.x, self.y), (self.test, self.truth) = archive(self.name)
        self.target = self.seed % 2
        self.clean = self.fit(TensorDataset(self.x, self.y), "clean")

    def fit(self, data, label):
        return trained(self.kind, data, int(self.y.max()) + 1, f"{self.name}-{label}", self.seed)

    def with_artefact(self, x, y, case, draw):
        artefacts, share = CASES[case]
        chance = torch.rand(len(y), generator=torch.Generator().manual_seed(self.seed))
        rows = (y == self.target) & (chance < share)
        return TensorDataset(planted(x, rows, artefacts, 10 * self.seed + draw), y)

    def reliance(self, network, artefact):
        """Return the share of other series that the artefact alone turns into the class."""
        others = answers(network, self.test) != self.target
        changed = planted(self.test, others, [artefact], 10 * self.seed + 3)
        return (answers(network, changed)[others] == self.target).float().mean().item()

    def reaction(self, network, artefact):
        """Return the share of the class's own answers that the artefact changes."""
        own = self.truth == self.target
        changed = planted(self.test, own, [artefact], 10 * self.seed + 1)
        return (answers(network, changed) != answers(network, self.test))[own].float().mean().item()

    def trained_without_a_link(self, artefact):
        """Train with the artefact in as many series, but of any class: mended data."""
        x, y = self.x.repeat(8, 1, 1), self.y.repeat(8)
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(self.seed))
        data = TensorDataset(planted(x, y[order] == self.target, [artefact], self.seed), y)
        return self.fit(data, f"unlinked-{artefact}")


def found_parts(setting, network, data):
    findings = xt.diagnose(network, data, seed=setting.seed).findings
    return [finding.region for finding in findings if finding.target == setting.target]


def in_one_class(setting, case, cure=True):
    """Yield a row for each artefact, and for a network trained with it and without it."""
    artefacts, _ = CASES[case]
    train = setting.with_artefact(setting.x, setting.y, case, 0)
    seen = setting.with_artefact(setting.test, setting.truth, case, 1)
    networks = {"planted": setting.fit(train, case), "clean": setting.clean}
    for (trained_on, network), artefact in product(networks.items(), artefacts):
        reliance = setting.reliance(network, artefact)
        is_single = case in ARTEFACTS
        is_counted = reliance >= RELIES or (is_single and reliance <= IGNORES)
        if not is_counted or (trained_on == "clean" and not is_single):
            continue
        found = found_parts(setting, network, seen)
        counted = found[:1] if is_single else found
        row = {"case": case, "artefact": artefact, "trained on": trained_on, "reliance": reliance}
        row["reaction"] = setting.reaction(network, artefact)
        row["found"] = "; ".join(map(str, found))
        row["named"] = any(names(part, artefact, setting.x.shape[-1]) for part in counted)
        if cure and is_single and trained_on == "planted" and reliance >= RELIES:
            others = setting.truth != setting.target  # the artefact has changed class
            moved = planted(setting.test, others, artefacts, 10 * setting.seed + 2)
            label = f"{case}-{digest(str([part.settings for part in found]))}"
            cured = setting.fit(xt.Shuffled(train, *found), label) if found else network
            row["before"] = accuracy(network, moved, setting.truth)
            row["after"] = accuracy(cured, moved, setting.truth)
            row["mended"] = accuracy(setting.trained_without_a_link(artefact), moved, setting.truth)
            row["clean"] = accuracy(setting.clean, setting.test, setting.truth)
        yield row


def at_a_second_site(setting, artefact, cure=True):
    """Yield a row if the artefact, in all test series, moves the rate of some answer."""
    network, truth = setting.clean, setting.truth
    everywhere = torch.ones_like(truth, dtype=torch.bool)
    new = planted(setting.test, everywhere, [artefact], 10 * setting.seed + 4)
    before, after = (
        answers(network, x).bincount(minlength=int(truth.max()) + 1) / len(x)
        for x in (setting.test, new)
    )
    if (after - before).abs().max() < MOVED:
        return
    diagnosis = xt.diagnose(network, new, compared_with=setting.x, seed=setting.seed)
    found = [finding.region for finding in diagnosis.findings]
    row = {"case": artefact, "found": "; ".join(map(str, found))}
    row["named"] = any(names(part, artefact, new.shape[-1]) for part in found[:1])
    if cure:
        train = TensorDataset(setting.x, setting.y)
        donors = ConcatDataset([train, TensorDataset(new)])
        label = f"site-{artefact}-{digest(str([part.settings for part in found]))}"
        cured = setting.fit(xt.Shuffled(train, *found, donors=donors), label) if found else network
        row["before"] = accuracy(network, new, truth)
        row["after"] = accuracy(cured, new, truth)
        row["clean"] = accuracy(network, setting.test, truth)
    yield row


def with_wildboar(setting, artefact):
    """Yield a row for an FCN of one channel that relies on the artefact."""
    from benchmarks.importances import importances

    if setting.kind == "fcn" and setting.x.shape[1] == 1:
        network = setting.fit(setting.with_artefact(setting.x, setting.y, artefact, 0), artefact)
        if setting.reliance(network, artefact) >= RELIES:
            seen = setting.with_artefact(setting.test, setting.truth, artefact, 1)
            yield {"case": artefact} | importances(network, seen, artefact)


def largest_losses(rows):
    losses = {name: f"{rows[name].mean():.2f}" for name in ("interval", "frequency", "amplitude")}
    return losses | {"placed": count(rows.dropna(subset="placed"), "placed")}


def table_of(experiment, cases):
    rows = []
    for name, kind in product(SETS, ("fcn", "gru")):
        for case in cases:
            path = KEPT / f"{experiment.__name__}-{name}-{kind}-{case}-{SEED}.json"
            if not path.exists():
                path.write_text(json.dumps(list(experiment(Setting(name, kind, SEED), case))))
            rows += [{"data": name, "network": kind} | row for row in json.loads(path.read_text())]
    return pd.DataFrame(rows)


def count(rows, column="named"):
    return f"{int(rows[column].sum())} of {len(rows)}" if len(rows) else ""


def won_back(rows, after="after"):
    lost = (rows["clean"] - rows["before"]).sum()
    return f"{(rows[after] - rows['before']).sum() / lost:.0%}" if lost else ""


def summary(rows):
    others = rows[rows["reliance"] <= IGNORES]
    return {
        "relies": count(rows[rows["reliance"] >= RELIES]),
        "ignores": count(others[others["reaction"] <= IGNORES]),
        "is misled": count(others[others["reaction"] > IGNORES]),
        "won back": won_back(rows),
        "with mended data": won_back(rows, "mended"),
    }


def by_case(table, describe):
    groups = {case: table[table["case"] == case] for case in CASES if case in set(table["case"])}
    rows = {name: describe(part) for name, part in (groups | {"all": table}).items()}
    return pd.DataFrame(rows).T.rename_axis("artefact").style


def main():
    table = table_of(in_one_class, CASES)
    table.to_csv(REPORTS / "shortcuts.csv", index=False, float_format="%.3f")
    is_single = table["case"].isin(list(ARTEFACTS))
    sites = table_of(at_a_second_site, ARTEFACTS)
    sites.to_csv(REPORTS / "shortcuts_sites.csv", index=False, float_format="%.3f")
    fill(
        "shortcuts.md",
        artefacts=by_case(table[is_single], summary),
        harder=by_case(table[~is_single], lambda rows: {"named": count(rows)}),
        wildboar=by_case(table_of(with_wildboar, ARTEFACTS), largest_losses),
        sites=by_case(sites, lambda rows: {"named": count(rows), "won back": won_back(rows)}),
    )


if __name__ == "__main__":
    main()
