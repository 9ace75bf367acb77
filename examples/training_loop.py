"""Train from a stock DataLoader, then score the model's explanations."""

import torch
from torch.utils.data import DataLoader

from xts_torch import (
    CaptumAdapter,
    SyntheticTSDataset,
    TimeSeriesBuilder,
    gaussian_noise,
    gaussian_pulse,
    seasonal,
)
from xts_torch.metrics import auc_pr_score, degradation_score, relevance_mass_accuracy
from xts_torch.models import FCN

torch.manual_seed(0)
task = TimeSeriesBuilder(n_timesteps=100, normalization="background")
for label, feature in enumerate([gaussian_pulse(amplitude=3), seasonal(period=10, amplitude=3)]):
    task.for_class(label).add_signal(gaussian_noise())
    task.add_feature(feature, random_location=True, length_pct=0.3)
train, test = SyntheticTSDataset(task, seed=0).splits(train=1024, test=50).values()

model = FCN(n_channels=1, n_classes=2)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for epoch in range(3):
    train.set_epoch(epoch)  # new samples in every epoch
    for x, y, _mask in DataLoader(train, batch_size=64, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

x, y, mask = test[:]
attributions = CaptumAdapter(model, "integrated_gradients").attribute(x)
print(f"accuracy           {(model.eval()(x).argmax(1) == y).float().mean():.3f}")
print(f"normalised AUC-PR  {auc_pr_score(attributions, mask, normalize=True):.3f}")
print(f"relevance mass     {relevance_mass_accuracy(attributions, mask):.3f}")
print(f"degradation score  {degradation_score(model, x, attributions, mask):.3f}")
