"""The options of every call that runs a model, with their defaults. `compare` describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

import torch

from xts_torch.core.schema import Count, Integer, any_case, parse, validated_by
from xts_torch.core.tensors import usable_device
from xts_torch.predict.outputs import output_kind
from xts_torch.predict.views import Outputs, View

Domain = Literal["time", "frequency"]
Select = Literal["first", "random", "stratified"]
Sign = Literal["abs", "positive", "signed", "auto"]
Target = Literal["predicted", "true"]

_Names = Annotated[Sequence[str] | None, validated_by(lambda names: names)]  # checked with the data


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each value is checked against its annotation."""

    n_samples: Count | None = None
    select: Annotated[Select, any_case("selection", Select)] = "stratified"
    target: Annotated[Target, any_case("target", Target)] = "predicted"
    references: bool = False
    sign: Annotated[Sign, any_case("sign", Sign)] = "auto"
    donors: Any = None
    n_donors: Count = 4
    keep_attributions: bool = False
    batch_size: Count | None = None
    seed: Integer = 0
    device: Annotated[str | torch.device | None, validated_by(usable_device)] = None
    output: Annotated[str | None, validated_by(lambda name: output_kind(name).name)] = None
    outputs: Outputs = None
    domain: Annotated[Domain, any_case("domain", Domain)] = "time"
    data_format: str | None = None
    class_names: _Names = None
    channel_names: _Names = None
    sampling_rate: float | None = None
    progress: bool | None = None
    distributed: bool = True

    def __post_init__(self) -> None:
        for option in fields(self):
            if (value := getattr(self, option.name)) is not option.default:
                object.__setattr__(self, option.name, parse(option.type, value, option.name))
        object.__setattr__(self, "outputs", View.parse(self.outputs, self.domain).outputs)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """Check those of a public call's arguments that are options."""
        return cls(**{k.name: arguments[k.name] for k in fields(cls) if k.name in arguments})

    @classmethod
    def for_one_output(cls, arguments: Mapping[str, Any]) -> "Options":
        """Do the same for a call that follows one horizon or step."""
        options = cls.among(arguments)
        if options.outputs == "all" or len(options.outputs or ()) > 1:
            raise ValueError("outputs: expected one horizon or step")
        return options

    @property
    def view(self) -> View:
        return View(self.outputs, self.domain)
