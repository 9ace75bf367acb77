"""The one table of attribution methods."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import captum.attr
from torch import Tensor

from xts_torch.attribution import gradients, perturbations
from xts_torch.attribution.grad_cam import grad_cam


@dataclass(frozen=True)
class Method:
    """A function `(job, **options) -> attributions`, and how to feed it.

    Attributes:
        captum_class: The class that also stands for it.
        batching: `rows`: as many samples as a pass has rows. `pairs`: half that, as each goes in
            with its baseline. `alone`: one by one, each with its own seed, so that random draws
            do not depend on the batch. `mates`: like `rows`, but the batch shapes the result.
    """

    run: Callable[..., Tensor]
    captum_class: type | None = None
    batching: Literal["rows", "pairs", "alone", "mates"] = "rows"

    def samples_per_call(self, rows: int) -> int:
        """Return how many samples to hand over at once."""
        return {"pairs": max(1, rows // 2), "alone": 1}.get(self.batching, rows)


METHODS = {
    method.run.__name__: method
    for method in [
        Method(gradients.saliency, captum.attr.Saliency),
        Method(gradients.input_x_gradient, captum.attr.InputXGradient),
        Method(gradients.integrated_gradients, captum.attr.IntegratedGradients),
        Method(gradients.deep_lift, captum.attr.DeepLift, "pairs"),
        Method(gradients.deep_lift_shap, captum.attr.DeepLiftShap, "pairs"),
        Method(gradients.gradient_shap, captum.attr.GradientShap, "alone"),
        Method(gradients.smoothgrad, captum.attr.NoiseTunnel, "alone"),
        Method(gradients.guided_backprop, captum.attr.GuidedBackprop),
        Method(gradients.deconvolution, captum.attr.Deconvolution),
        Method(grad_cam, captum.attr.LayerGradCam),
        Method(perturbations.occlusion, captum.attr.Occlusion),
        Method(perturbations.feature_ablation, captum.attr.FeatureAblation),
        Method(perturbations.feature_permutation, captum.attr.FeaturePermutation, "mates"),
        Method(perturbations.shapley_value_sampling, captum.attr.ShapleyValueSampling, "alone"),
        Method(perturbations.kernel_shap, captum.attr.KernelShap, "alone"),
        Method(perturbations.lime, captum.attr.Lime, "alone"),
        Method(perturbations.random),
    ]
}
