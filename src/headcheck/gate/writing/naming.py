"""Name a test for its function, for what it checks, and for what sets its call apart."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from headcheck.gate.writing.drafts import Draft
from headcheck.gate.writing.scenario import Scenario, snake_case
from headcheck.gate.writing.values import Array, Fixed, Instance, Number, Parameter, Value, arguments_in
from headcheck.gate.writing.variations import arrays_in

MAX_NAME, MAX_OWNER = 80, 12  # a method's test is not named for a class with a longer name


def identifier(text: str) -> str:
    """`-0.5` gives `minus_0_5`."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<!\w)-(?=\d)", "minus ", text.lower()))
    return "_".join(words)


def _argument(parameter: Parameter, part: Value) -> str:
    if isinstance(part, Number) and isinstance(part.value, bool):
        return parameter.name if part.value else f"no_{parameter.name}"
    if isinstance(part, Number):
        return f"{parameter.name} {part.value:g}"
    if isinstance(part, Fixed) and len(part.code) < 16:
        return f"{parameter.name} {part.code.removeprefix('torch.')}"
    return parameter.name


def circumstances(scenario: Scenario) -> Iterator[str]:
    """What sets a call apart, the most telling first: options, earlier calls, padding, other arguments."""
    given = [(at, p, part) for at, p, part in arguments_in(scenario) if not p.is_default(part)]
    given.sort(key=lambda found: len(found[0]))  # the call's own arguments, then its object's
    yield from (f"with {_argument(p, part)}" for _, p, part in given if p.default)
    if isinstance(target := scenario.parts[0], Instance):
        for step in [step for step in target.steps if step.subject == target.serial and step.parts][-1:]:
            method = "".join(re.findall(r"\}\.(\w+)", step.text)) or "call"
            yield f"after {method}" if step.times == 1 else f"after {step.times} {method}s"
    arrays = arrays_in(scenario)
    if isinstance(target, Instance) and isinstance(target.constructor, Fixed):
        yield f"for {snake_case(target.constructor.code)}"
    yield from (f"in {array.dtype}" for array in arrays if array.dtype.endswith("float16"))
    scalars = [(p, part) for _, p, part in given if not p.default and isinstance(part, Number | Fixed)]
    yield from (f"for {_argument(*scalar)}" for scalar in scalars)
    for array in [part for _, _, part in given if isinstance(part, Array)]:
        yield f"for shape {'x'.join(map(str, array.shape))}"


def distinct_names(drafts: Sequence[Draft]) -> Iterator[str]:
    """Each draft's name, with those of its circumstances that tell it from its namesakes."""
    taken: Counter[str] = Counter()
    for draft in drafts:
        name, namesakes = draft.name, [one for one in drafts if one.name == draft.name and one is not draft]
        for words in filter(None, draft.circumstances):
            if len(name + words) < MAX_NAME and any(words not in one.circumstances for one in namesakes):
                name += f"_{words}".replace("_with_", "_and_") if "_with_" in name else f"_{words}"
                namesakes = [one for one in namesakes if words in one.circumstances]
        taken[name] += 1
        yield name if taken[name] == 1 else f"{name}_case_{taken[name]}"


def name_for(scenario: Scenario, check: str) -> str:
    """Such as `test_crf_decode_output`."""
    *owners, name = scenario.function.split(".")
    target = scenario.parts[0]
    called = target.constructor if isinstance(target, Instance) else target
    if owners and isinstance(called, Fixed):  # the class that is used, which may have inherited the method
        owners = [called.code]
    owner = " ".join(map(snake_case, owners))
    if owners and (scenario.constructs or name in ("__call__", "forward")):
        name = ""
    elif len(owner) > MAX_OWNER:
        owner = ""
    return identifier(f"test {owner} {name} {check}")
