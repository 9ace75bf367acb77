"""The mask methods, AUP and AUR against time_interpret, with equal steps."""

import logging
import warnings

import pytorch_lightning
import torch
from tint import attr
from tint.attr.models import ExtremalMaskNet, MaskNet
from tint.metrics import white_box
from torch import nn

import xts_torch as xt
from benchmarks.timing import faster, race
from xts_torch import metrics

N_STEPS = 100


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mT)


def rows(device):
    x, _, mask = xt.SyntheticTSDataset("first_not_second", 1000, seed=0, device=device)[:]
    model, few = ChannelsLast(xt.models.FCN(2, 2)).to(device).eval(), x[:32].mT.contiguous()
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    off = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )

    for name, explainer, network in [
        ("dynamask", attr.DynaMask, MaskNet),
        ("extremal_mask", attr.ExtremalMask, ExtremalMaskNet),
    ]:
        options = {"n_steps": N_STEPS, "loss": "mse", "data_format": "channels_last"}
        if name == "dynamask":
            options["area"] = 0.5  # one mask, as the peer fits
        adapter = xt.CaptumAdapter(model, name, **options)

        def theirs(explainer=explainer, network=network):
            trainer = pytorch_lightning.Trainer(
                max_epochs=N_STEPS, accelerator=device.type, devices=1, **off
            )
            return explainer(model).attribute(
                few, trainer=trainer, mask_net=network(model, lr=0.01)
            )

        if name == "extremal_mask":  # its Dynamask drops the penalties under Lightning 2
            assert (adapter.attribute(few) - theirs().to(few)).abs().median() < 0.01
        ours, peer = race(lambda adapter=adapter: adapter.attribute(few), theirs, rounds=3)
        yield faster(f"`{name}`, FCN, 32 samples, {N_STEPS} steps", ours, "time_interpret", peer)

    for name in ("aup", "aur"):

        def ours(name=name):
            return getattr(metrics, name)(x, mask, average=None)

        def theirs(name=name):
            return [
                getattr(white_box, name)(a[None], m[None]) for a, m in zip(x, mask, strict=True)
            ]

        torch.testing.assert_close(ours().cpu(), torch.tensor(theirs()).float(), atol=1e-4, rtol=0)
        seconds, peer = race(ours, theirs, rounds=3)
        yield faster(f"{name.upper()}, 1000 x 240", seconds, "time_interpret", peer)
