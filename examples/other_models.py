"""Three models that are not ours, each checked against plain Captum and a plain loop.

It needs `pip install transformers scikit-learn`.
"""

import torch
from captum.attr import IntegratedGradients, Occlusion
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from torch import nn
from torch.utils.data import DataLoader
from transformers import PatchTSTConfig, PatchTSTForClassification

import xts_torch as xts

STEPS, CHANNELS = 32, 2


def make_data():
    task = xts.TimeSeriesBuilder(STEPS, n_dimensions=CHANNELS, normalization="none")
    for label, height in enumerate((-3, 3)):
        task.for_class(label).add_signal(xts.gaussian_noise())
        task.add_feature(xts.gaussian_pulse(height), dim=0, start=(0, 8), length=12)
    return xts.SyntheticTSDataset(task, seed=0).splits(train=2048, test=8).values()


def fit(model, data, logits):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for batch in DataLoader(data, 32):
        y = batch["y"] if isinstance(batch, dict) else batch.y
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits(batch), y).backward()
        optimizer.step()
    return model.eval()


def by_hand(function, x, mask, explain, probabilities):
    """Return one sample's average precision and degradation score; `x` is `(1, C, T)`."""
    target = int(function(x).argmax())
    relevance = explain(function, x, target).detach().abs().flatten()
    order, gaps = relevance.argsort(descending=True), []
    morf, lerf = x.clone(), x.clone()
    for step in range(int(mask.sum())):
        morf.view(-1)[order[step]] = lerf.view(-1)[order[-1 - step]] = 0
        gaps.append(probabilities(function(torch.cat([morf, lerf])))[:, target].diff())
    # Points that tie have no one order, and then a curve has no one value to check.
    untied = len(relevance.unique()) == len(relevance)
    degradation = torch.cat(gaps).mean().item() if untied else torch.nan
    return average_precision_score(mask.flatten(), relevance), degradation


def report(name, results, method, expected):
    ours = torch.tensor(results.scores.query("method == @method")["value"].tolist()).view(-1, 2)
    errors = (ours - torch.tensor(expected)).abs()
    assert errors.isfinite().any(0).all()
    error = errors.nan_to_num().max()
    assert error < 1e-4, error
    accuracy = results.performance()["accuracy"].item()
    print(f"{name}: accuracy {accuracy:.2f}; differs from the plain loop by {error:.1e}")
    print(results, end="\n\n")


def integrated_gradients(function, x, target):
    return IntegratedGradients(function).attribute(x, target=target)


def softmax(logits):
    return logits.detach().softmax(1)


METHODS = [{"method": "integrated_gradients", "n_steps": 50}, "random"]
METRICS = ["average_precision", "ds_zero"]
torch.manual_seed(0)
train, test = make_data()

# A Hugging Face model: it takes (N, T, C) by keyword, and returns a dict.
config = PatchTSTConfig(
    num_input_channels=CHANNELS,
    context_length=STEPS,
    patch_length=4,
    patch_stride=4,
    d_model=16,
    ffn_dim=32,
    num_attention_heads=2,
    num_hidden_layers=1,
    num_targets=2,
    use_cls_token=True,
    scaling=None,
)
patch_tst = PatchTSTForClassification(config)


def patch_logits(x):
    return patch_tst(past_values=x.mT).prediction_logits


fit(patch_tst, train, lambda batch: patch_logits(batch.x))
predictor = xts.Predictor(
    patch_tst, forward=lambda m, x: m(past_values=x).prediction_logits, data_format="channels_last"
)
expected = [by_hand(patch_logits, x[None], m, integrated_gradients, softmax) for x, _, m in test]
report(
    "PatchTST",
    xts.compare(predictor, test, METHODS, METRICS, sign="abs"),
    "integrated_gradients",
    expected,
)

# A scikit-learn pipeline: it has no gradients, so it is explained by occlusion.
flatten = FunctionTransformer(lambda x: x.reshape(len(x), -1))
pipeline = make_pipeline(flatten, StandardScaler(), LogisticRegression(C=0.002))
pipeline.fit(train["X"].numpy(), train["y"].numpy())


def pipeline_probabilities(x):
    return torch.from_numpy(pipeline.predict_proba(x.numpy()))


def occlusion(function, x, target):
    return Occlusion(function).attribute(x, (1, 1), target=target)


expected = [by_hand(pipeline_probabilities, x[None], m, occlusion, lambda p: p) for x, _, m in test]
results = xts.compare(
    pipeline, test, [{"method": "occlusion", "window": 1}, "random"], METRICS, sign="abs"
)
report("scikit-learn", results, "occlusion", expected)


# A GRU on series of unequal length: samples are dicts, and `length` reaches `forward` by name.
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(CHANNELS, 16, batch_first=True), nn.Linear(16, 2)

    def forward(self, x, length):
        packed = nn.utils.rnn.pack_padded_sequence(x.mT, length.cpu(), True, enforce_sorted=False)
        return self.head(self.gru(packed)[1][-1])


def unequal(data):
    lengths = torch.randint(20, STEPS + 1, (len(data),)).tolist()
    return [
        {"x": x * (torch.arange(STEPS) < n), "y": y, "mask": mask, "length": n}
        for (x, y, mask), n in zip(data, lengths, strict=True)
    ]


def unpadded_logits(x):
    return gru(x, torch.full((len(x),), x.shape[-1]))


gru, samples = Recurrent(), unequal(test)
fit(gru, unequal(train), lambda batch: gru(batch["x"], batch["length"]))
cut = [(s["x"][None, :, : s["length"]].contiguous(), s["mask"][:, : s["length"]]) for s in samples]
expected = [by_hand(unpadded_logits, x, m, integrated_gradients, softmax) for x, m in cut]
report(
    "GRU", xts.compare(gru, samples, METHODS, METRICS, sign="abs"), "integrated_gradients", expected
)
