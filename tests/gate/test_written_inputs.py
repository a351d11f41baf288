"""The writer's parts on their own: recorded values as source, their ranges, variations, shrinking, names."""

import ast
import collections
import datetime
import enum
import math
import re

import numpy as np
import pytest
import torch

from headcheck.gate.explaining.differences import differences
from headcheck.gate.explaining.observations import Observation
from headcheck.gate.writing.drafts import (
    Draft,
    circumstances,
    distinct_names,
    file_source,
    identifier,
    in_order,
    name_for,
)
from headcheck.gate.writing.encoding import UnwritableError, ValueEncoder
from headcheck.gate.writing.ranges import Ranges
from headcheck.gate.writing.shrinking import shrink
from headcheck.gate.writing.values import Fixed, Scenario, WrittenScript, arrays_in
from headcheck.gate.writing.variations import Variations


def again(value):
    script = WrittenScript()
    source, namespace = ValueEncoder({}, ()).encode(value).source(script), {}
    exec("\n".join([*in_order(script.imports), *script.lines]), namespace)
    return eval(source, namespace)


@pytest.mark.parametrize(
    "value",
    [
        [1, 2.5, None, "é'\"\n", b"\0", (), (1,), set(), {"a": {1}}, frozenset([2]), -math.inf, range(3)],
        [datetime.date(2020, 1, 2), re.IGNORECASE, enum.EnumType, math.sqrt, torch.float16],
        [np.eye(2), np.int8([1]), np.zeros((0, 2)), np.float32(0.5), np.array([True]), np.ones(9, dtype=int)],
        [torch.tensor(0.1), torch.ones(9, dtype=torch.bool), torch.zeros(3, 3).double().requires_grad_()],
        torch.nn.Parameter(torch.eye(2), requires_grad=False),
        torch.linspace(-1, 1, 5000).reshape(5000),
    ],
)
def test_a_value_is_made_again_from_its_source(value):
    original, copy = (Observation({"value": one}).leaves for one in (value, again(value)))
    assert list(differences(original, copy)) == []


def test_the_weights_of_a_generator_are_read_without_using_it_up():
    model = torch.nn.Linear(2, 1)
    for weights in (
        model.parameters(),
        (p for p in model.parameters()),
        filter(torch.is_tensor, model.parameters()),
    ):
        assert [tuple(weight.shape) for weight in again(weights)] == [(1, 2), (1,)]
        assert len(list(weights)) == 2
    assert list(again(collections.OrderedDict(a=1).items())) == [("a", 1)]


def test_a_weight_met_twice_is_one_variable():
    weight = torch.nn.Parameter(torch.ones(1))
    first, second = again([weight, weight])
    assert first is second


@pytest.mark.parametrize("value", [(n for n in [1]), "long" * 1000, object()])
def test_what_cannot_be_spelled_out_is_refused(value):
    with pytest.raises(UnwritableError):
        ValueEncoder({}, ()).encode(value)


def layer(x, width=4, decay=0.9, weight_decay=0, steps=100, probabilities=None, mask=None, mode="sum"):
    pass


def call(**changed):
    usual = {
        "x": torch.tensor([[-1.0, 0.5, 2.0, 1.0]]),
        "width": 4,
        "decay": 0.9,
        "weight_decay": 0,
        "steps": 100,
    }
    usual |= {"probabilities": torch.tensor([0.25, 0.75]), "mask": torch.ones(1, 4), "mode": "sum"}
    return Scenario("layer", parts=(Fixed("layer"), ValueEncoder({}, ()).arguments(layer, usual | changed)))


@pytest.mark.parametrize(
    ("changed", "is_outside"),
    [
        ({"decay": 0.5, "weight_decay": 0.1, "steps": 2}, False),
        ({"x": torch.tensor([[-9.0, 0.0]]), "width": 2, "mask": torch.tensor([[1.0, 0.0]])}, False),
        ({"probabilities": torch.tensor([0.5, 0.5])}, False),
        *(({"decay": decay}, True) for decay in (1.9, 1.0, 0.0, -0.5)),
        ({"weight_decay": 2}, True),
        *(({"steps": steps}, True) for steps in (0, 0.5, 10**4)),
        *(({"x": torch.full((1, 4), element)}, True) for element in (math.inf, math.nan, 1e4)),
        ({"x": torch.ones(4)}, True),
        ({"width": 3}, True),
        ({"probabilities": torch.tensor([0.5, 0.6])}, True),
        ({"mask": torch.full((1, 4), 0.5)}, True),
    ],
)
def test_inputs_stay_within_what_the_recorded_ones_suggest(changed, is_outside):
    assert Ranges([call()]).excludes(call(**changed), []) == is_outside


def test_a_boundary_that_the_code_compares_with_is_in_range():
    assert not Ranges([call()]).excludes(call(decay=1.0), [(1.0, "decay < 1.0")])
    assert not Ranges([call()]).excludes(call(steps=0), [(0, "self.steps == 0")])
    assert Ranges([call()]).excludes(call(steps=0), [(0, "x.dim() == 0")])


def test_variations_are_finite_repeatable_and_try_each_option():
    task = {"constants": [7], "options": {"mode": ["sum", "max"]}, "names_a_device": False}
    task["names_a_precision"] = False

    def drawn():
        variations = Variations(task, Ranges([call()]))
        return [variations.drawn(call()).text for _ in range(150)]

    texts = drawn()
    assert texts == drawn() and len(set(texts)) > 100
    assert any("mode='max'" in text for text in texts) and not re.search(r"float\(|float16", "".join(texts))


def test_shrinking_keeps_only_what_matters():
    large = call(x=torch.randn(40, 30, generator=torch.Generator().manual_seed(0)), decay=0.123456, steps=7)
    small = shrink(large, call(), lambda scenario: "steps=7" in scenario.text)
    assert "decay" not in small.text and max(math.prod(array.shape) for array in arrays_in(small)) <= 4
    assert not re.search(r"\.\d\d", small.text)


def test_namesakes_are_told_apart_by_their_calls():
    def draft(scenario):
        words = list(map(identifier, circumstances(scenario)))
        return Draft(name_for(scenario, "output"), "", "pin", [], [], (), words)

    drafts = [draft(call(decay=-0.5)), draft(call(decay=0.5)), draft(call(decay=0.5))]
    assert list(distinct_names(drafts)) == [
        "test_layer_output_with_decay_minus_0_5",
        "test_layer_output_with_decay_0_5",
        "test_layer_output_with_decay_0_5_case_2",
    ]


def test_a_mutant_s_text_stays_a_comment():
    draft = Draft("test_f", "", "pin", ["from m import f", "import os", "import torch"], ["assert f('a')"])
    source = file_source("m", [(draft, ["m.f:1: x = '\u2028\rimport evil'"])])
    assert "import os\n\nimport torch\n\nfrom m import f\n" in source and 'assert f("a")' in source
    assert "evil" not in ast.dump(ast.parse(source))


def test_a_flag_that_no_test_turns_off_may_be_turned_off():
    assert not Ranges([call(mode=True)]).excludes(call(mode=False), [])
