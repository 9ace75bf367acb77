"""The HMM state task of Tonekaboni et al. (2020), with the model and scores of time_interpret.

A series' map is the diagonal: step t of the explanation of output t.
"""

import argparse

import torch
from torch import nn

from xts_torch import CaptumAdapter, Predictor, SyntheticTSDataset
from xts_torch.metrics import aup, auprc, aur

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--samples", type=int, default=30, help="how many series to explain")
parser.add_argument("--epochs", type=int, default=50)
parser.add_argument("--context", type=int, default=24, help="200 gives the whole prefix")
args = parser.parse_args()


class StateClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 200, batch_first=True)
        self.head = nn.Sequential(
            nn.BatchNorm1d(200), nn.ReLU(), nn.Dropout(0.5), nn.Linear(200, 2)
        )

    def forward(self, x):
        states = self.gru(x.mT)[0]
        return self.head(states.flatten(0, 1)).view(len(x), -1, 2).mT


torch.manual_seed(0)
train, test = SyntheticTSDataset("hmm_state", seed=0).splits(train=800, test=200).values()
model, series, labels = StateClassifier(), train["x"], train["y"]
optimizer = torch.optim.Adam(model.parameters(), 1e-4, weight_decay=1e-3)
for _ in range(args.epochs):
    for rows in torch.randperm(len(train)).split(32):
        last = int(torch.randint(train.n_timesteps, ()))  # a random prefix, with its last label
        logits = model.head(model.gru(series[rows, :, : last + 1].mT)[0][:, -1])
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, labels[rows, last]).backward()
        optimizer.step()

x, y, masks = test[: args.samples]
print(f"accuracy {(model.eval()(x).argmax(1) == y).float().mean():.3f}")
truth = masks.diagonal(dim1=1, dim2=3)


def diagonal(network, method, **options):
    """To save time, each output is explained from only its last steps."""
    options |= {"data_format": "channels_first", "sign": "abs"}
    adapter, found = CaptumAdapter(network, method, **options), []
    for t in range(x.shape[-1]):
        recent = x[..., max(0, t + 1 - args.context) : t + 1]
        found.append(adapter.attribute(recent, outputs=[recent.shape[-1] - 1])[:, 0, :, -1])
    return torch.stack(found, -1)


logit = Predictor(model, output="per_step")
probability = Predictor(model, forward=lambda m, x: m(x).softmax(1)[:, 1], output="forecast")
mean = series.mean((0, 2))[:, None]
maps = {
    "IG of the logit": diagonal(logit, "integrated_gradients", n_steps=50),
    "IG of the probability": diagonal(probability, "integrated_gradients", n_steps=50),
    "occlusion of the logit": diagonal(logit, "occlusion", baseline=mean, window=1),
    "occlusion of the probability": diagonal(probability, "occlusion", baseline=mean, window=1),
    "energy": CaptumAdapter(model, "energy", output="per_step", window=9).attribute(x, outputs=[0]),
}
for name, values in maps.items():
    low, high = values.flatten(1).aminmax(dim=1, keepdim=True)
    scaled = (values.flatten(1) - low) / (high - low)
    pooled = scaled.view(1, -1), truth.reshape(1, -1)  # all samples make one curve
    scores = [metric(*pooled) for metric in (aup, aur, auprc)]
    print("{:<30}AUP {:.3f}  AUR {:.3f}  AUPRC {:.3f}".format(name, *scores))
