"""Which explanation can be trusted for a real pretrained forecaster, Chronos-Bolt?

The series repeat a random pattern, so a good forecast must read the steps that lie a whole number
of periods back. It needs `pip install chronos-forecasting`, and loads the model from the hub.
"""

import torch
from chronos import BaseChronosPipeline

from xts_torch import Predictor, SyntheticTSDataset, assess

pipeline = BaseChronosPipeline.from_pretrained("amazon/chronos-bolt-tiny", dtype=torch.float32)


def median(model, x):
    # The pipeline's own `predict` runs without gradients.
    return model(context=x[:, 0]).quantile_preds[:, 4, :24]


forecaster = Predictor(pipeline.model, forward=median, output="forecast")
test, pool = SyntheticTSDataset("seasonal_forecast", seed=0).splits(test=16, pool=64).values()
methods = ["saliency", {"method": "integrated_gradients", "n_steps": 16}, "occlusion_typical"]
results = assess(
    forecaster, test, methods, donors=pool, n_donors=1, outputs=[0, 23], diagnose=False
)
print(results)
print(f"R2 of the forecast: {results.performance()['r2'][0]:.2f}")
