"""The models on which every method is tried, and what a call must leave alone."""

import torch
from torch import nn

from tests.helpers import Recurrent, cnn, generator_states


class Attentive(nn.Module):
    def __init__(self, n_channels):
        super().__init__()
        self.embed, self.head = nn.Linear(n_channels, 8), nn.Linear(8, 2)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x.mT)).mean(1))


MODELS = {
    "cnn": cnn,
    "lstm": Recurrent,
    "transformer": Attentive,
    "single logit": lambda c: cnn(c, 1),
}


def mid_training(model):
    """Give a model gradients, a hook of its own and one frozen module."""
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    list(model.children())[1].eval()
    model.register_forward_hook(lambda *_: None)
    return model


def snapshot(model, x):
    modules = [
        (m.training, sorted(vars(m)), [list(v) for k, v in vars(m).items() if k.endswith("_hooks")])
        for m in model.modules()
    ]
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), x]
    flags = x.requires_grad, torch.is_grad_enabled(), torch.backends.cudnn.enabled
    return modules, [t.tolist() for t in tensors], flags, generator_states()
