"""What each of two processes runs for test_distributed.py."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, default_collate

import xts_torch as xt
from tests.helpers import Module, Watched, dataset, task, trainer

METHODS = ["saliency", {"method": "gradient_shap", "n_samples": 3}, "random"]
METRICS = ["rma", "ds_gaussian"]


def comparisons(network):
    permuted = xt.compare(network, dataset(11), "feature_permutation", "rma", batch_size=4)
    assessed = xt.assess(lambda x: x[:, 0, 3], dataset(11), metrics="faithfulness", n_donors=2)
    plain = [xt.compare(network, dataset(n), METHODS, METRICS).scores for n in (11, 1)]
    return [*plain, permuted.scores, assessed.scores]


class Stream(IterableDataset):
    def __init__(self, sharded):
        self.sharded = sharded

    def __iter__(self):
        ranks = (dist.get_rank(), None, 2) if self.sharded and dist.is_initialized() else (None,)
        return iter(list(dataset(8))[slice(*ranks)])


def loaders():
    def doubled(rows):
        x, y, mask = default_collate(rows)
        return 2 * x - 1, y, mask

    sampler = [1, 4, 5, 8, 9]
    return {
        "sampled": DataLoader(dataset(11), 2, sampler=sampler, collate_fn=doubled),
        "sharded stream": DataLoader(Stream(True), 2),
        "whole stream": DataLoader(Stream(False), 2),
    }


def reliance(**options):
    watcher = xt.RelianceCallback(network=lambda x: x[:, 0, :12].mean(1) + x[:, 0, 3], n_samples=20)
    trainer(watcher, **options).validate(Module(), DataLoader(dataset(33), 4), verbose=False)
    return watcher.history


def main():
    outcome = {}
    for validate in (1, 0):
        module, watcher = Module(), xt.AttributionCallback(dataset(11), METHODS, METRICS)
        run = trainer(watcher, strategy="ddp", devices=2, limit_val_batches=validate)
        torch.seed()  # each rank draws another seed for the data module
        data = xt.SyntheticTSDataModule(
            task(), n_train=13, n_val=4, batch_size=4, resample=True, num_workers=validate
        )
        run.fit(module, data)
        logged = run.callback_metrics["xai/saliency/rma"].item()
        outcome[validate] = (
            watcher.history,
            logged,
            module.state_dict(),
            module.seen,
            data.datasets["train"].seed,
        )

    for name, loader in loaders().items():
        watcher = xt.AttributionCallback(metrics=METRICS)
        trainer(watcher, strategy="ddp", devices=2).validate(Module(), loader, verbose=False)
        outcome[name] = watcher.history

    outcome["reliance"] = reliance(strategy="ddp", devices=2)
    outcome["compare"] = comparisons(torch.nn.parallel.DistributedDataParallel(module.net))
    xt.compare(watched := Watched(module.net), dataset(11), "random", "rma")
    outcome["rows"] = watched.rows[-1]
    try:
        x, y, mask = dataset(11)[:]
        x[8] = torch.nan  # which only the second process reads
        xt.compare(module.net, torch.utils.data.TensorDataset(x, y, mask), "saliency", "rma")
    except (ValueError, RuntimeError) as error:
        outcome["error"] = str(error)
    if dist.get_rank() == 0:
        outcome["alone"] = len(
            xt.compare(module.net, dataset(11), "random", "rma", distributed=False).scores
        )
    torch.save(outcome, f"rank{dist.get_rank()}.pt")
    dist.barrier()


if __name__ == "__main__":
    main()
