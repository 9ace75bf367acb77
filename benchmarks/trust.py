"""How often a verdict trusts what it must not: maps of noise, and models that are constant."""

import warnings

import torch

import xts_torch as xt

N_TRIALS = 100


def reads_a_stretch(x):
    return 5 * x[:, 0, 10:20].mean(1)


def constant_up_to_rounding(x):
    return (x[:, 0, 10:20].mean(1) + 100) - 100 - x[:, 0, 10:20].mean(1)


def rows(device):
    noises = {f"noise {k}": lambda model, x, target: torch.randn_like(x) for k in range(7)}
    for work, model, methods in [
        ("seven maps of noise", reads_a_stretch, noises),
        ("a model that is constant up to rounding", constant_up_to_rounding, None),
    ]:
        n_trusted = 0
        for seed in range(N_TRIALS):
            torch.manual_seed(seed)
            data = xt.RecordedTSDataset(torch.randn(64, 1, 48), None)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", xt.ValidityWarning)
                results = xt.assess(model, data, methods, seed=seed, diagnose=False, device=device)
            n_trusted += results.verdict().trusted
        yield f"`assess`, {work}", f"trusted in {n_trusted} of {N_TRIALS} trials", "", ""
