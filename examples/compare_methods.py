"""Which Captum method finds the planted feature best, for which class, and how surely?"""

import torch
from torch.utils.data import DataLoader

from xts_torch import SyntheticTSDataset, audit, compare, load_preset
from xts_torch.models import FCN

torch.manual_seed(0)
task = load_preset("amplitude_sine").clone(normalization="background")
train, test = SyntheticTSDataset(task, seed=0).splits(train=4096, test=40).values()

model = FCN(n_channels=1, n_classes=2, n_filters=16)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for x, y, _mask in DataLoader(train, batch_size=64):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()

methods = ["saliency", "deep_lift", {"method": "occlusion", "window": 10, "stride": 5}, "random"]
results = compare(model, test, methods)
print(audit(test, model), results, sep="\n\n", end="\n\n")
print(
    results.class_gaps().query("metric == 'auc_pr_norm'").round(3).to_string(index=False),
    end="\n\n",
)
print(results.differences().query("metric == 'auc_pr_norm'").round(3).to_string(index=False))
