"""Compare Captum methods on 50 channels, and save their heat maps as heat_maps.png."""

import torch
from torch.utils.data import DataLoader

from xts_torch import CaptumAdapter, SyntheticTSDataset, compare, plot_attributions
from xts_torch.models import FCN

torch.manual_seed(0)
data = SyntheticTSDataset("ismail_moving_small_middle", seed=0)
train, test = data.splits(train=4096, test=32).values()

model = FCN(data.n_channels, len(data.classes))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for x, y, _mask in DataLoader(train, batch_size=64):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()

methods = {
    "saliency": CaptumAdapter(model, "saliency"),
    "integrated gradients": CaptumAdapter(model, "integrated_gradients"),
    "ablation of 10 steps": CaptumAdapter(model, "feature_ablation", segment=10),
    "random": CaptumAdapter(model, "random"),
}
results = compare(model, test, methods, ["auc_pr_norm", "rma"])
print(f"accuracy {results.performance()['accuracy'].item():.3f}\n{results}")

x, _, mask = test[:3]
maps = {name: adapter.attribute(x) for name, adapter in methods.items()}
plot_attributions(x, maps, mask).savefig("heat_maps.png")
print("Wrote heat_maps.png")
