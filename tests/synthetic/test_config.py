import copy
import re
import warnings

import pytest
import torch
import yaml
from hypothesis import given, settings, strategies as st

import xts_torch as xt
from tests.helpers import ROOT, every_component, task

VALID = """
shared:
  noise: &noise {function: gaussian_noise, params: {sigma: 0.5}}
task:
  n_timesteps: 20
  feature_fill_value: .nan
  background_fill_value: 0
  classes:
    - {id: 0, signals: [*noise]}
    - id: 1
      signals: [{<<: *noise, params: {sigma: 2}}]
      features:
        - {function: seasonal, params: {amplitude: 3}, random_location: true, length_pct: [0.1, 0.5]}
"""


def load(text, **options):
    return xt.load_builders_from_config(config_str=text, **options)


def test_anchors_merges_and_choices():
    [(name, builder)] = load(VALID).items()
    config = builder.to_config()
    assert name == "task"
    assert [spec["signals"][0]["params"]["sigma"] for spec in config["classes"]] == [0.5, 2]
    assert builder.build()["mask"].sum((1, 2)).unique().tolist() == [0, 2, 10]


def test_everything_survives_yaml_with_or_without_a_name(tmp_path):
    data = xt.SyntheticTSDataset(every_component(), 30, seed=4)
    for document in (data.to_config(), {"no": data.to_config()}):
        (tmp_path / "task.yaml").write_text(yaml.safe_dump(document))
        assert torch.equal(xt.SyntheticTSDataset.from_yaml("task.yaml")["X"], data["X"])


def test_path_key_and_names():
    text = "x: {y: {2024: {classes: [{id: 010}]}, no: {classes: [{id: 1}]}}}"
    assert list(load(text, path_key="x/y")) == ["2024", "no"]
    assert load(text, path_key="x/y", dataset_names=["2024"])["2024"].build().classes == [10]
    with pytest.raises(xt.DefinitionError, match="name one of its data sets: pulse_or_sine, short"):
        xt.SyntheticTSDataset.from_yaml(ROOT / "configs/paper_examples.yaml")


@pytest.mark.parametrize(
    ("signal", "same", "warns"),
    [
        ("function: gaussian_noise", True, True),
        ("function: constant, params: {value: {range: [0, 1]}}", True, True),
        ("function: trend", True, False),
        ("function: gaussian_noise, shared_randomness: true", True, False),
        ("function: gaussian_noise, shared_randomness: false", False, False),
        ("function: gaussian_noise, dimensions: [0, 1]", False, False),
    ],
)
def test_a_signal_without_dimensions_is_the_same_in_every_channel(signal, same, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        builder = load(
            f"a: {{n_dimensions: 2, normalization: none, classes: [{{id: 0, signals: [{{{signal}}}]}}]}}"
        )["a"]
    x = builder.build()[0].x
    assert torch.equal(x[0], x[1]) == same
    assert ["shared_randomness" in str(w.message) for w in caught] == [True] * warns


def test_an_error_names_file_place_and_nearest_name(tmp_path):
    (tmp_path / "bad.yaml").write_text(VALID.replace("amplitude", "amplitud"))
    with pytest.raises(xt.DefinitionError) as caught:
        xt.SyntheticTSDataset.from_yaml("bad.yaml")
    assert str(caught.value) == (
        "bad.yaml: task.classes[1].features[0].params.amplitud: unknown parameter of seasonal "
        "'amplitud'; the nearest is 'amplitude' (expected one of: period, amplitude, phase)"
    )


BOMB = "a0: &a0 [0, 0]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
BAD = {
    "the file is empty": "# nothing\n\n",
    "holds no data set": "shared: {a: 1}",
    "expected names": "- 1",
    "nearest is 'classes'": VALID + "other: {clases: [{id: 0}]}",
    "nearest is 'seasonal'": VALID.replace("seasonal", "seasnal"),
    "nearest is 'zscore'": VALID.replace("n_timesteps: 20", "normalization: z-score"),
    "only nan is supported": VALID.replace(".nan", "0"),
    "only 0.0 is supported": VALID.replace("fill_value: 0", "fill_value: 1"),
    "n_timesteps: expected a valid integer": VALID.replace("20", ""),
    "sigma: expected a valid number": VALID.replace("0.5}", "'0,5'}"),
    "not tabs": "a:\n\tclasses: []",
    "non-breaking space": VALID.replace("n_timesteps: ", "n_timesteps:\xa0"),
    "Markdown fence": f"```yaml{VALID}```",
    "normalization: expected one of: zscore, minmax, background, none; got an empty value": VALID.replace(
        "n_timesteps: 20", "normalization:"
    ),
    "line 2": "a: [\n}",
    "undefined alias": "a: *missing",
    "single document": VALID + "---\na: 1",
    "got the tag": "a: !!python/object/apply:os.mkdir [made]",
    "generator: expected callable": "a: {classes: [{id: 0, signals: [{function: manual, params: {generator: os.mkdir}}]}]}",
    "inside its own anchor": "a: &a [*a]",
    "limit of 100,000 values": BOMB,
    "limit of 32 levels": "a: " + "[" * 500 + "]" * 500,
    "limit of 1,000,000 bytes": VALID + "#" * 1_000_000,
    "limit of 10,000,000": VALID.replace("20", "1e9"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files_name_their_cause(message, tmp_path):
    with pytest.raises(xt.DefinitionError, match=re.escape(message)):
        load(BAD[message])
    assert not list(tmp_path.iterdir())


def places(node, path=()):
    children = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


CONFIGS = [
    config | {"classes": [spec]}
    for config in (
        every_component().to_config(),
        xt.load_preset("low_var").to_config(),
        xt.load_preset("cbf").to_config(),
    )
    for spec in config["classes"]
]
SCALARS = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        2,
        7,
        0.5,
        1e-30,
        1e-300,
        1e14,
        1e300,
        10**30,
        float("nan"),
        float("inf"),
        "",
        "x",
        "3",
        "peak",
    ]
)
KEYS = st.sampled_from(
    [
        "range",
        "normal",
        "choice",
        "id",
        "x",
        "start",
        "length",
        "dimensions",
        "n_channels",
        "params",
    ]
)
JUNK = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=600)
@given(st.data())
@pytest.mark.filterwarnings("ignore:.*shared_randomness")
@pytest.mark.slow
def test_a_mutated_definition_works_or_raises_our_error(data):
    config = copy.deepcopy(data.draw(st.sampled_from(CONFIGS)))
    *path, last = data.draw(st.sampled_from(list(places(config))))
    parent = config
    for key in path:
        parent = parent[key]
    action = data.draw(st.sampled_from(["set", "set", "set", "delete", "add"]))
    if action == "delete":
        del parent[last]
    else:
        parent[data.draw(KEYS) if action == "add" and isinstance(parent, dict) else last] = (
            data.draw(JUNK)
        )
    try:
        builder = load(yaml.safe_dump({"a": config}))["a"]
    except xt.DefinitionError:
        return
    assert xt.SyntheticTSDataset(builder, 3, seed=0)["X"].isfinite().all()


@pytest.mark.parametrize("order", [{"shuffle": False}, {"deterministic_class_counts": False}])
def test_a_config_keeps_the_order_and_the_counts_of_the_classes(order):
    data = task(n_samples=12, random_state=1).build(**order)
    [again] = xt.load_builders_from_config(config_str=yaml.safe_dump(data.to_config())).values()
    assert not torch.equal(data["y"], task(n_samples=12, random_state=1).build()["y"])
    assert torch.equal(again.build()["X"], data["X"])
    assert torch.equal(xt.SyntheticTSDataset(again)["y"], data["y"])
