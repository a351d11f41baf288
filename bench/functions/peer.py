"""pytest-torch's checks, on one padded batch of ordinary values from the same line, as its users give."""

import numpy as np
import pytest_torch
import torch

from headcheck.properties.strategies.lines import NAMES, Line
from headcheck.properties.strategies.shapes import SIDES, Draw, corners


def checks(function, text, oracle, padding_side="right", causal=None):
    """Each check by name, as a function that raises AssertionError if it finds a fault."""
    line = Line(text)
    draw = next(corners(Draw(line, line.least), SIDES[padding_side][-1:]))
    tensors = {name: draw.tensors()[name] for name in line.tensors}
    inputs, floats = tuple(tensors.values()), line.named("float", "prob")
    [axes] = line.outputs.values()
    mask = next((tensors[name] for name in line.named("mask")), None)

    def called(target, **values):
        out = torch.as_tensor(eval(line.source(), {"model": target, **NAMES, **values}))
        real = values[line.named("mask")[0]].bool() if mask is not None and "T" in axes else None
        return out if real is None else torch.where(real.reshape(*real.shape, *[1] * (out.ndim - 2)), out, 0)

    def model(*given):
        return called(function, **dict(zip(tensors, given, strict=True)))

    def reference(*given):
        def on_arrays(*arguments):
            return np.array(
                oracle(*(x.double().numpy() if x.is_floating_point() else x.numpy() for x in arguments))
            )

        return called(on_arrays, **dict(zip(tensors, given, strict=True))).to(model(*given).dtype)

    def padding():
        name = line.named("mask")[0]
        named = {"attention_mask" if key == name else key: value for key, value in tensors.items()}
        pytest_torch.assert_padding_invariant(
            lambda attention_mask, **others: called(function, **others, **{name: attention_mask}),
            named,
            side=draw.side,
            ids_key=next(key for key in floats if "T" in line.tensors[key].axes),
        )

    def finite_gradients():
        given = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        out = model(*given)
        out[out.isfinite()].sum().backward()
        pytest_torch.assert_finite([x.grad for x in given if x.grad is not None])

    def future():
        place, own = (
            line.tensors[floats[0]].axes.index(causal),
            next(i for i, a in enumerate(axes) if causal in a),
        )
        later = torch.arange(1, draw.sizes[causal])
        pytest_torch.assert_invariant(
            lambda *given: model(*given).narrow(own, 0, 1),
            inputs,
            lambda given: (given[0].index_fill(place, later, 2.5), *given[1:]),
        )

    found = {
        "shape": lambda: pytest_torch.assert_output_spec(
            model(*inputs), pytest_torch.TensorSpec(draw.shape(axes))
        ),
        "finite": lambda: pytest_torch.assert_finite(model(*inputs)),
        "deterministic": lambda: pytest_torch.assert_deterministic(model, inputs),
        "layout": lambda: pytest_torch.assert_layout_invariant(model, inputs),
        "half": lambda: pytest_torch.check_inference_contract(
            model, inputs, checks=["dtype_parity"], dtypes=[torch.float16]
        ),
        "gradcheck": lambda: pytest_torch.assert_gradcheck(model, inputs),
        "gradients": finite_gradients,
        "batch": "B" in axes and (lambda: pytest_torch.assert_batch_invariant(model, inputs)),
        "padding": mask is not None and padding,
        "causal": causal and future,
        "reference": oracle and (lambda: pytest_torch.assert_matches_reference(model, reference, inputs)),
    }
    return {name: check for name, check in found.items() if check}


def failing(*arguments, **options):
    """The checks that fail, or raise."""
    names = set()
    for name, check in checks(*arguments, **options).items():
        try:
            check()
        except Exception:
            names.add(name)
    return names
