"""The invariances of a call on arrays, as source. The audit runs them, and `--write-tests` writes them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

Axes = Sequence[str]


class Relation(NamedTuple):
    """Statements, and then pairs of expressions that should be equal: what was got, and what was expected."""

    lines: list[str]
    pairs: list[tuple[str, str]]


class Positions(NamedTuple):
    """Some positions along an axis, for each row."""

    rows: str  # the axis of the rows, or "" if there is one row
    each: Sequence[Sequence[int]]

    def of(self, chosen: Mapping[str, int]) -> list[int]:
        """Those of the chosen row; if none is chosen, those of any row."""
        rows = [self.each[chosen[self.rows]]] if self.rows in chosen else self.each
        return sorted({at for row in rows for at in row})


@dataclass
class ArrayCall:
    """A call whose arguments' and outputs' axes have names."""

    source: Callable[[Mapping[str, str]], str]  # the call, with other source in place of some names
    arguments: Mapping[str, Axes]
    outputs: Mapping[str, Axes]  # by their source, with {} for the result
    sizes: Mapping[str, int]
    real: Mapping[str, Positions] = field(default_factory=dict)  # for each padded axis
    is_torch: bool = True
    pads: Mapping[str, str] = field(default_factory=dict)  # for an argument that is a mask: where it pads

    def _index(self, axes: Axes, chosen: Mapping[str, int], along: Mapping[str, Positions]) -> str:
        """The subscripts that take the chosen rows, and the given positions of those."""
        slices, lists = [], ""
        for place, axis in enumerate(axes):
            kept = list(range(self.sizes.get(axis, 0)))
            if axis in along:
                kept = along[axis].of(chosen)
            elif axis in chosen:
                kept = [chosen[axis]]
            start, stop = (kept[0], kept[-1] + 1) if kept else (0, 0)
            if len(kept) == self.sizes.get(axis, 0):
                slices.append(":")
            elif len(kept) == stop - start:
                slices.append(f"{start or ''}:{'' if stop == self.sizes[axis] else stop}")
            else:
                slices.append(":")
                lists += f"[{':, ' * place}{kept}]"
        while slices[-1:] == [":"]:
            slices.pop()
        return f"[{', '.join(slices)}]{lists}" if slices else lists

    def _rows(self, axes: Axes, along: Mapping[str, Positions]) -> Iterator[dict[str, int]]:
        """Each choice of the rows that must be taken one by one, as their positions differ."""
        uneven = [one for axis, one in along.items() if axis in axes and len(set(map(tuple, one.each))) > 1]
        names = list(dict.fromkeys(one.rows for one in uneven if one.rows in axes))
        for rows in itertools.product(*(range(self.sizes[name]) for name in names)):
            yield dict(zip(names, rows, strict=True))

    def parts(self, result: str, along: Mapping[str, Positions] | None = None) -> list[str]:
        """The outputs in a result without their padding, or at the given positions."""
        along = self.real if along is None else along
        return [
            output.format(result) + self._index(axes, rows, along)
            for output, axes in self.outputs.items()
            for rows in self._rows(axes, along)
        ]

    def _cut(self, chosen: Mapping[str, int]) -> str:
        """The call on the chosen rows, without the padding that all of those have."""
        changes = {axis: str(len(one.of(chosen))) for axis, one in self.real.items()}
        changes |= dict.fromkeys(chosen, "1")
        for name, axes in self.arguments.items():
            index = self._index(axes, chosen, self.real)
            last = max((place for place, axis in enumerate(axes) if axis in changes), default=0)
            is_strided = index and any(self.sizes[axis] > 1 and axis not in chosen for axis in axes[:last])
            changes[name] = name + index + (".contiguous()" if is_strided and self.is_torch else "")
        return self.source(changes)

    def _without_padding(self, chosen: Mapping[str, int], name: str) -> Relation:
        kept = {axis: one.of(chosen) for axis, one in self.real.items()}
        inside = {
            axis: one._replace(
                each=[[kept[axis].index(at) for at in row if at in kept[axis]] for row in one.each]
            )
            for axis, one in self.real.items()
        }
        cut = replace(self, sizes={**self.sizes, **{axis: len(some) for axis, some in kept.items()}})
        pairs = []
        for output, axes in self.outputs.items():
            for rows in self._rows(axes, {k: one for k, one in self.real.items() if one.rows not in chosen}):
                own = {axis: one for axis, one in inside.items() if one.rows not in chosen}
                got = output.format("result") + self._index(axes, {**rows, **chosen}, self.real)
                pairs.append((got, output.format(name) + cut._index(axes, rows, own)))
        return Relation([f"{name} = {self._cut(chosen)}"], pairs)

    def unpadded(self) -> Relation:
        """Taking away the padding that every row has changes no real output."""
        return self._without_padding({}, "unpadded")

    def alone(self, row: int) -> Relation:
        """A row of the axis B gives the same outputs by itself, without its padding."""
        return self._without_padding({"B": row}, "alone")

    def average(self, output: str, weights: Sequence[int], divisor: int) -> Relation:
        """A scalar is the weighted sum of those of the rows of B, each by itself, over a divisor."""
        rows = [row for row, weight in enumerate(weights) if weight]
        terms = [output.format(f"row{row}") for row in rows]
        if set(weights) != {1}:
            terms = [f"{weights[row]} * {term}" for row, term in zip(rows, terms, strict=True)]
        total = " + ".join(terms) if divisor == 1 else f"({' + '.join(terms)}) / {divisor}"
        lines = [f"row{row} = {self._cut({'B': row})}" for row in rows]
        return Relation(lines, [(output.format("result"), total)])

    @property
    def padding(self) -> dict[str, Positions]:
        """The positions that are not real."""
        return {
            axis: one._replace(each=[sorted({*range(self.sizes[axis])} - {*row}) for row in one.each])
            for axis, one in self.real.items()
        }

    def places(self, name: str, along: Mapping[str, Positions]) -> Iterator[str]:
        """The subscripts of an argument at the given positions, along one axis at a time."""
        axes = self.arguments[name]
        for place, axis in enumerate(axes):
            if axis in along:
                one = along[axis]
                if one.rows not in axes:  # only what is given for every row
                    one = Positions("", [sorted(set.intersection(*map(set, one.each)))])
                only = [other if i == place or other == one.rows else "" for i, other in enumerate(axes)]
                for rows in self._rows(only, {axis: one}):
                    if one.of(rows):
                        yield self._index(only, rows, {axis: one}) or "[:]"

    def refilled(
        self,
        fills: Mapping[str, str],
        changed: Mapping[str, Positions] | None = None,
        compared: Mapping[str, Positions] | None = None,
    ) -> Relation:
        """Other values in the padding change no real output. Or: where `changed`, none `compared`."""
        lines, changes = [], {}
        for name, fill in fills.items():
            axes = self.arguments[name]
            places = list(self.places(name, self.padding if changed is None else changed))
            if changed is None and sum(axis in self.real for axis in axes) < 2:
                fitting = (m for m in self.pads if axes[: len(self.arguments[m])] == self.arguments[m])
                places = [f"[{self.pads[mask]}]" for mask in fitting][:1] or places
            if places:
                other = changes[name] = f"other_{name}"
                lines.append(f"{other} = {name}.{'clone' if self.is_torch else 'copy'}()")
                lines += [f"{other}{place} = {fill}" for place in places]
        if not changes:
            return Relation([], [])
        pairs = zip(self.parts("changed", compared), self.parts("result", compared), strict=True)
        return Relation([*lines, f"changed = {self.source(changes)}"], list(pairs))


def unchanged(name: str, before: str, is_torch: bool = True) -> tuple[str, str]:
    """A statement to put before a call, and the assertion that the call has left an array as it was."""
    if is_torch:
        return f"{before} = {name}.clone()", f"assert torch.equal({name}, {before})"
    return f"{before} = {name}.copy()", f"np.testing.assert_array_equal({name}, {before})"
