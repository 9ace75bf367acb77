"""The callback explains what `validation_step` sees."""

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

import xts_torch as xt
from tests.helpers import (
    Masked,
    Module,
    dataset,
    dicts,
    generator_states,
    loader,
    same,
    scores_of,
    task,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("error::xts_torch.ValidityWarning")

X, Y, MASK = dataset()[:]
METRICS = ["rma", "ds_zero"]


def shifted(batch):
    return [batch[0] * 9 + 4, *batch[1:]]


def history(module, source, given=None, **options):
    watcher = xt.AttributionCallback(given, **{"metrics": METRICS} | options)
    trainer(watcher).validate(module, source, verbose=False)
    return watcher.history


def expected(module, x=X * 9 + 4, n=12):
    return scores_of(module, TensorDataset(x, Y, MASK), metrics=METRICS, n_samples=n)


def hooked(name="on_after_batch_transfer", base=Module):
    return type("Hooked", (base,), {name: lambda self, batch, *_: shifted(batch)})


@pytest.mark.parametrize(
    "hook", ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]
)
def test_the_hooks_of_the_module_and_of_the_data_module(hook):
    class Data(hooked(hook, LightningDataModule)):
        def val_dataloader(self):
            return DataLoader(xt.SyntheticTSDataset(task(), 12, seed=0, return_mask=False), 5)

    same(
        history(hooked(hook)(), DataLoader(dataset(), 5), n_samples=7)["value"],
        expected(Module(), n=7),
    )
    same(history(Module(), Data())["value"], expected(Module()))


def test_a_collate_fn_gets_the_loaders_own_batches():
    def centred(rows):
        x, y, mask = default_collate([(row["series"], row["label"], row["where"]) for row in rows])
        return x - x.mean(), y, mask

    source = DataLoader(dicts(series=X, label=Y, where=MASK), 5, collate_fn=centred)
    x = torch.cat([batch[0] for batch in source])
    same(history(Module(), source, n_samples=7, batch_size=3)["value"], expected(Module(), x, 7))


def test_batches_that_are_padded_each_to_its_own_length():
    def pad(rows):
        x = torch.nn.utils.rnn.pad_sequence([row[0].T for row in rows], batch_first=True).mT
        return {
            "x": x,
            "y": torch.stack([row[1] for row in rows]),
            "length": torch.tensor([row[0].shape[1] for row in rows]),
        }

    class Padded(Module):
        def validation_step(self, batch):
            pass

    network, lengths = Masked(1), range(13, 25)
    source = DataLoader(
        [(x[:, :n], y) for x, y, n in zip(X, Y, lengths, strict=True)], 5, collate_fn=pad
    )
    got = history(Padded(), source, network=network, metrics="ds_zero")
    same(got["value"], scores_of(network, dicts(x=X, y=Y, length=lengths)))


def test_batches_that_cannot_be_read_are_refused():
    source = DataLoader(dataset(), 5, collate_fn=lambda rows: (*default_collate(rows), "more"))
    with pytest.raises(ValueError, match="expected each sample to be"):
        history(Module(), source)
    same(history(Module(), source, dataset())["value"], expected(Module(), X))


def test_a_given_loader_or_dataset_passes_the_hooks():
    same(history(hooked()(), loader(), DataLoader(dataset(), 4))["value"], expected(Module()))
    same(history(hooked()(), loader(), dataset())["value"], expected(Module()))


def test_only_the_samplers_rows_are_scored():
    rows = [3, 7, 8, 10]
    for options in (
        {"batch_size": 3, "sampler": SubsetRandomSampler(rows)},
        {"batch_sampler": [rows[2:], rows[:2]]},
    ):
        got = history(Module(), DataLoader(dataset(), **options), metrics="rma")
        same(got["value"].sort_values(), sorted(expected(Module(), X).reshape(12, 2)[rows, 0]))


class Endless(IterableDataset):
    """Gives new samples in every epoch."""

    def __iter__(self):
        while True:
            yield torch.randn(1, 24), torch.randint(2, ()), MASK[0]


@pytest.mark.parametrize("kind", ["sampler", "stream"])
def test_the_samples_stay_and_the_training_is_bit_identical(kind):
    class Augmenting(Module):
        def on_after_batch_transfer(self, batch, index):
            return batch[0] + torch.randn(()) * self.trainer.training, *batch[1:]

    def fit(*callbacks):
        module, shared = Augmenting(), torch.Generator().manual_seed(0)
        sampler = WeightedRandomSampler([1] * 12, 8, generator=shared)
        source = (
            DataLoader(dataset(), 4, sampler=sampler)
            if kind == "sampler"
            else DataLoader(Endless(), 4)
        )
        trainer(*callbacks, max_epochs=3, limit_val_batches=2).fit(
            module, loader(shuffle=True, generator=shared), source
        )
        return module.state_dict(), generator_states()

    watcher = xt.AttributionCallback(methods=lambda model, x, target: x, metrics="rma", n_samples=5)
    (weights, states), (plain_weights, plain_states) = fit(watcher), fit()
    torch.testing.assert_close(weights, plain_weights, atol=0, rtol=0)
    assert states == plain_states
    assert len(watcher.history) == 15
    assert watcher.history.groupby("sample")["value"].nunique().tolist() == [1] * 5


def test_a_stream_passes_the_hooks():
    class RowIndex(IterableDataset):
        def __iter__(self):
            return iter(dataset())

    same(
        history(hooked()(), DataLoader(RowIndex(), 5), n_samples=7)["value"],
        expected(Module(), n=7),
    )


@pytest.mark.filterwarnings("ignore:.*validation_step")
def test_without_a_validation_loop_the_hooks_do_not_take_it_for_training():
    class Augmenting(Module):
        def on_after_batch_transfer(self, batch, index):
            return batch if self.trainer.training or self.training else shifted(batch)

    watcher, module = (
        xt.AttributionCallback(DataLoader(dataset(), 4), metrics=METRICS),
        Augmenting(),
    )
    trainer(watcher, max_epochs=1).fit(module, loader())
    same(watcher.history["value"], expected(module))


def test_a_warning_is_raised_once_a_run():
    watcher = xt.AttributionCallback(methods=lambda model, x, target: 0 * x)
    with pytest.warns(xt.ValidityWarning) as caught:
        trainer(watcher, max_epochs=3).fit(Module(), loader(), loader())
    assert len([w for w in caught if w.category is xt.ValidityWarning]) == 1


def test_of_a_long_stream_a_bounded_choice_is_kept_with_every_class():
    class Sorted(IterableDataset):
        def __iter__(self):
            return ((X[0] + k, int(k == 2500)) for k in range(3000))

    got = history(Module(), DataLoader(Sorted(), 100), n_samples=8, metrics="sparseness")
    assert got["true_class"].value_counts().to_dict() == {0: 7, 1: 1}
    assert got["sample"].min() < 1500 < got["sample"].drop(got["true_class"].idxmax()).max()


def stepping(step, base=Module):
    """Return a module whose `validation_step` is `step(module, x)`."""
    return type("Stepping", (base,), {"validation_step": lambda self, b, *_: step(self, b[0])})()


@pytest.mark.parametrize(
    "step",
    [
        lambda module, x: module(x * 9 + 4),
        lambda module, x: module.forward(x=x * 9 + 4),
        lambda module, x: module.net(x * 9 + 4),
        lambda module, x: module(x.mul_(9).add_(4)),
        lambda module, x: [module(x * 9 + 4), module(x * 9 + 4)],
    ],
)
def test_what_the_step_does_to_the_series_is_explained(step):
    module, source = stepping(step), DataLoader(dataset(), 5)
    ready = TensorDataset(X * 9 + 4, Y, MASK)
    for given in (None, source, dataset(), DataLoader(dataset(), 7), ready):
        same(history(module, source, given)["value"], expected(Module()))
    assert "forward" not in vars(module)


def test_a_forward_that_scales_is_not_scaled_twice():
    class Scaling(Module):
        def forward(self, x):
            return self.net(x * 9 + 4)

    module = stepping(lambda module, x: module.net(x * 9 + 4), Scaling)
    same(history(module, DataLoader(dataset(), 5))["value"], expected(Scaling(), X))


def test_a_step_that_turns_the_axes_and_passes_further_inputs():
    class Turned(Module):
        def forward(self, x, gain, verbose=False):
            return self.net(x.mT * gain.view(-1, 1, 1) + 4)

    module = stepping(lambda module, x: module(x.mT, torch.full((len(x),), 9.0), False), Turned)
    got = history(module, DataLoader(dataset(), 5))
    same(got["value"], expected(lambda x: module.net(x * 9 + 4), X))


def test_a_step_that_scales_differently_in_each_epoch():
    module = stepping(lambda module, x: module(x * (1 + 8 * module.current_epoch) + 4))
    watcher = xt.AttributionCallback(metrics=METRICS)
    trainer(watcher).fit(module, loader(), DataLoader(dataset(), 5))
    same(watcher.history.query("epoch == 1")["value"], expected(module))


def test_each_loader_gets_the_hooks_of_its_own_number():
    class TwoSites(Module):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return shifted(batch) if dataloader_idx else batch

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self(batch[0])

    loaders = [loader(), DataLoader(dataset(), 5)]
    same(history(TwoSites(), loaders, loaders[1])["value"], expected(Module()))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda module, x: [module(x), module(-x)], "2 times, on different series"),
        (lambda module, x: module(torch.cat([x, -x])), "8 series for 4"),
        (lambda module, x: module(x.flip(0)), "changes the order"),
        (lambda module, x: module.net[1][2](x), "feeds its layers otherwise"),
    ],
)
def test_a_step_that_cannot_be_matched_is_refused_and_ends_no_training(step, message):
    with pytest.raises(ValueError, match=f"{message}.*network=.*dataset="):
        history(stepping(step), loader())
    same(history(stepping(step), loader(), dataset())["value"], expected(Module(), X))
    run = trainer(watcher := xt.AttributionCallback())
    with pytest.warns(UserWarning, match=message):
        run.fit(stepping(step), loader(), loader())
    assert (run.current_epoch, len(watcher.history)) == (2, 0)


def test_a_method_that_fails_ends_no_training():
    run = trainer(xt.AttributionCallback(methods=lambda model, x, target: 1 / 0))
    with pytest.warns(UserWarning, match="no scores in epoch 1: division by zero"):
        run.fit(Module(), loader(), loader())
