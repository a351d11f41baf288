"""Half precision: NaN that leaks from padding, and a mean that overflows."""

import contextlib

from headcheck.auditing.checks.padding import in_own_dtype, need_padding, padded_corners
from headcheck.auditing.checks.pooling import reads
from headcheck.auditing.findings import Finding, Inapplicable, ModelError, Outcome, Skip
from headcheck.auditing.meter import HALF
from headcheck.auditing.portable import measurements
from headcheck.auditing.subject import Subject

FLOAT16_MAX = 65504


def nan_padding(s: Subject) -> Outcome:
    """NaN at padded positions does not reach the output."""
    need_padding(s)
    seen = [in_own_dtype(s), *(finding.evidence for finding in s.found.get("padding", []))]
    for found in filter(None, seen):
        if found.raised and found.dtype in HALF:
            return s.finding(
                "padding-raises", f"In {found.dtype}, a padded row makes the model raise.", found
            )
        if not found.raised and not found.got.isfinite().all():
            message = f"In {found.dtype}, padding makes the output of a row NaN or infinite."
            return s.finding("nan-from-padding", message, found)
    if s.dtype in HALF and (s.per_token or s.decodes or not s.anatomy.site):
        return f"padding gave none in {s.dtype}"
    s.need_pooling()
    if s.padding_leaks:
        raise Skip("padding changes the output even without NaN")
    found = s.meter.measure(measurements.nan_in_padding, batch=next(padded_corners(s, s.side, [])))
    if not found.wrong:
        return ""
    message = "NaN put into the hidden states of padding reaches the output. No real input gave one there."
    return s.finding("nan-from-padding", message, found, False, usual=True)


def _on_real_text(s: Subject) -> Finding | None:
    """The shortest text, of those tried, whose hidden states are finite and whose output is not."""
    words = s.vocabulary

    def overflows(length: int, step: int) -> Finding | None:
        batch = words.batch([words.sized(length, 0, step)])
        with contextlib.suppress(ModelError):
            found = s.meter.exact(measurements.not_finite, batch=batch)
            if found.wrong and s.meter.run(measurements.states_are_finite, batch=batch):
                message = (
                    f"In {s.meter.dtype}, a text of {length} tokens has finite hidden states and an "
                    "output that is not."
                )
                return s.finding("half-overflow", message, found, fails=s.meter.dtype == s.dtype)
        return None

    for step in (1, 0):  # one word over and over has the largest sum
        if found := overflows(high := words.max_length, step):
            low = words.shortest
            while high - low > max(1, high // 16):
                middle = (low + high) // 2
                if shorter := overflows(middle, step):
                    found, high = shorter, middle
                else:
                    low = middle
            return found
    return None


def half_overflow(s: Subject) -> Outcome:
    """A mean over many positions stays finite in float16."""
    s.need_pooling()
    if (how := reads(s)) not in ("mean", "miscounted", "other"):
        raise Inapplicable("the head takes no mean")
    length = min(96, s.vocabulary.max_length)
    arguments = {
        "batch": s.rows(length),
        "other": s.rows(0),
        "size": float(round(1.25 * FLOAT16_MAX / length)),
    }
    try:
        found = s.meter.exact(measurements.equal_states, **arguments)  # type: ignore[arg-type]
        # A model of any dtype may sum in float16. If this one does not, try it as a float16 model.
        with s.meter.computing_in("float16" if found.got.isfinite().all() else s.dtype):
            if s.meter.dtype != found.dtype:
                found = s.meter.exact(measurements.equal_states, **arguments)  # type: ignore[arg-type]
            if not found.expected.isfinite().all():
                raise Skip("states large enough to overflow a sum overflow the head itself")
            if found.got.isfinite().all():
                return (
                    "the mean stays finite in float16"
                    if how == "mean"
                    else "the pooling stays finite in float16"
                )
            found.tolerance = float(FLOAT16_MAX)
            real = _on_real_text(s) if s.meter.dtype == s.dtype else None
    except ModelError as error:
        raise Skip(f"the model does not run in float16 ({error})") from None
    why = (
        "No text that was tried has states so large."
        if found.dtype == s.dtype
        else f"This model runs in {s.dtype}."
    )
    message = (
        f"In {found.dtype}, {length} hidden states of ±{arguments['size']:g} pool to NaN or infinity. {why}"
    )
    return real or s.finding(
        "half-overflow", message, found, False, usual=True, tokens=length, hidden_states=arguments["size"]
    )
