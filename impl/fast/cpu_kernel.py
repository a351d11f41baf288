"""The pools as loops for Numba: one pass over the mask, then one over the tokens that it selects.

All that is compiled is in this file, since Numba's cache watches no other.
"""

import ctypes
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

SUM, COPY, SPREAD = range(3)  # the jobs
CLS, MEAN, LAST = range(3)
STREAMS = 4  # distant places that a thread reads at once: one cannot keep the memory busy
TASKS = 32  # no row of a mean is cut once it has this many tasks
TURNS = 128  # threads take tasks in at most this many turns
LINE = 64  # the bytes of a cache line

FIELDS = (
    "source",  # the address of the states, [rows, length, width], or of the result's gradient
    "mask",  # the address of a contiguous [rows, length], or of rows + 1 offsets
    "out",  # the address of the contiguous result
    "how",
    "row_stride",
    "token_stride",
    "column_stride",
    "itemsize",
    "mask_size",  # 1 or 8 bytes for each flag; 0 for offsets
    "rows",
    "length",
    "width",
    "job",
    "parts",  # a mean's task is one part of one row
    "sums",  # the address of [rows, parts, width], where parts wait to be joined
    "not_binary",  # these two are results
    "empty_row",
)


class Call(ctypes.Structure):
    """The counters come last, away from the cache lines that every thread keeps reading."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in FIELDS),
        ("summed", ctypes.c_int64 * TASKS),  # the finished parts of each row, where rows are cut
        ("taken", ctypes.c_int64),  # the tasks that threads have begun
    )


TAKEN, SUMMED = Call.taken.offset, Call.summed.offset
RECORD = np.dtype([(name, np.int64) for name in FIELDS])
loop = register_jitable(error_model="numpy")  # 0 / 0 is NaN, and raises nothing


# What Numba has no words for. bfloat16 is held as uint16, and float16 as int16.


@intrinsic
def _at(_: Any, address: Any, dtype: Any) -> Any:
    """A pointer, which is indexed with no check and no wrapping."""
    pointer = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(pointer))

    return pointer(address, dtype), emit


@intrinsic
def _fetch_and_add(_: Any, pointer: Any, amount: Any) -> Any:
    """A thread then sees all that others wrote before they added here."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", *values, "acq_rel")

    return amount(pointer, amount), emit


@intrinsic
def _from_float16(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.fpext(builder.bitcast(*values, ir.HalfType()), ir.FloatType())

    return types.float32(bits), emit


@intrinsic
def _to_float16(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.bitcast(builder.fptrunc(*values, ir.HalfType()), ir.IntType(16))

    return types.int16(value), emit


@loop
def _widen(x: Any) -> Any:
    if isinstance(x, np.uint16):
        return np.uint32(np.uint32(x) << 16).view(np.float32)
    if isinstance(x, np.int16):
        return _from_float16(x)
    return x


@loop
def _narrow(x: Any, stored: Any) -> Any:
    """The nearest number, ties to even."""
    if isinstance(stored(0), np.uint16):
        bits = np.int64(np.float32(x).view(np.uint32))
        return stored(0x7FC0 if np.isnan(x) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    if isinstance(stored(0), np.int16):
        return _to_float16(x)
    return x


@loop
def _aligned(count: int, dtype: Any) -> Any:
    """An array that starts a cache line. Numba's own may not, and then each wide store touches two."""
    room = np.empty(count + LINE, dtype)
    return room[-np.int64(room.ctypes.data) % LINE // room.itemsize :][:count]


# Rows


@loop
def _state(call: Any, row: int, token: int, column: int, stored: Any) -> Any:
    index = row * call.row_stride + token * call.token_stride + column * call.column_stride
    return _at(call.source + index * call.itemsize, stored)


@loop
def _is_real(call: Any, row: int, token: int) -> Any:
    if call.mask_size == 8:
        return _at(call.mask, np.int64)[row * call.length + token] != 0
    return call.mask_size == 0 or _at(call.mask, np.uint8)[row * call.length + token] != 0


@loop
def _extent(call: Any, row: int) -> tuple[int, int]:
    """The positions of a row, which lie inside the states whatever the offsets say."""
    if call.mask_size:
        return 0, call.length
    offsets = _at(call.mask, np.int64)
    return max(offsets[row], 0), min(offsets[row + 1], call.length)


@loop
def _count(call: Any, row: int) -> int:
    """The number of real tokens. Notes what is wrong with the row's mask."""
    start, stop = _extent(call, row)
    count = seen = 0
    if call.mask_size == 8:
        for token in range(stop):
            flag = _at(call.mask, np.int64)[row * stop + token]
            count += flag != 0
            seen |= flag
    else:
        for token in range(start, stop):
            count += _is_real(call, row, token)
    if seen >> 1:
        call.not_binary = True
    if not count:
        call.empty_row = True
    return count


@loop
def _end(call: Any, row: int) -> int:
    """Where "cls" or "last" reads."""
    for step in range(call.length):
        token = step if call.how == CLS else call.length - 1 - step
        if _is_real(call, row, token):
            break
    return token


# Sums


@loop
def _add_tokens(call: Any, row: int, tokens: Any, sums: Any, stored: Any) -> None:
    """For states whose columns are adjacent."""
    each = len(tokens) // STREAMS
    for i in range(each):
        a = _state(call, row, tokens[i], 0, stored)
        b = _state(call, row, tokens[i + each], 0, stored)
        c = _state(call, row, tokens[i + 2 * each], 0, stored)
        d = _state(call, row, tokens[i + 3 * each], 0, stored)
        for j in range(len(sums)):
            sums[j] += (_widen(a[j]) + _widen(b[j])) + (_widen(c[j]) + _widen(d[j]))
    for token in tokens[STREAMS * each :]:
        a = _state(call, row, token, 0, stored)
        for j in range(len(sums)):
            sums[j] += _widen(a[j])


@register_jitable(fastmath={"reassoc"})  # a sum along memory is vectorised only if its order may change
def _add_columns(call: Any, row: int, tokens: Any, sums: Any, stored: Any) -> None:
    """For states whose tokens are adjacent, as a convolution leaves them: each run of real tokens in turn."""
    first = 0
    for last in range(len(tokens)):
        if last + 1 < len(tokens) and tokens[last + 1] == tokens[last] + 1:
            continue
        for j in range(len(sums)):
            column, total = _state(call, row, tokens[first], j, stored), sums[j]
            for i in range(last + 1 - first):
                total += _widen(column[i])
            sums[j] = total
        first = last + 1


@loop
def _divide(sums: Any, count: int, out: Any, stored: Any) -> None:
    divisor = sums.dtype.type(count)
    for j in range(len(sums)):
        out[j] = _narrow(sums[j] / divisor, stored)


# Jobs. `sums` is room for a row's sums, and `tokens` for a part's positions. `stored` is the states' type.


@loop
def _result(call: Any, index: int, stored: Any) -> Any:
    return _at(call.out + index * call.width * call.itemsize, stored)


@loop
def _kept_sums(call: Any, row: int, part: int, sums: Any) -> Any:
    return _at(call.sums + (row * call.parts + part) * sums.nbytes, sums.dtype)


@loop
def _sum(call: Any, row: int, part: int, tokens: Any, sums: Any, stored: Any) -> None:
    start, stop = _extent(call, row)
    length, found = stop - start, 0
    for token in range(start + length * part // call.parts, start + length * (part + 1) // call.parts):
        tokens[found] = token
        found += _is_real(call, row, token)
    sums.fill(0)
    if call.column_stride == 1:
        _add_tokens(call, row, tokens[:found], sums, stored)
    else:
        _add_columns(call, row, tokens[:found], sums, stored)


@loop
def _join(call: Any, row: int, part: int, sums: Any, summed: Any) -> bool:
    """Keep a part's sums. If it is the last of its row to finish, leave the whole row's in `sums`."""
    kept = _kept_sums(call, row, part, sums)
    for j in range(call.width):
        kept[j] = sums[j]
    if _fetch_and_add(summed, 1) + 1 < call.parts:
        return False
    sums.fill(0)
    for other in range(call.parts):
        kept = _kept_sums(call, row, other, sums)
        for j in range(call.width):
            sums[j] += kept[j]
    return True


@loop
def _means(call: Any, address: int, sums: Any, stored: Any) -> None:
    """Take tasks until none is left, since rows differ in their number of real tokens."""
    tasks = call.rows * call.parts
    step = tasks // TURNS + 1
    tokens = np.empty(-(-call.length // call.parts), np.int64)
    while True:
        first = _fetch_and_add(_at(address + TAKEN, np.int64), step)
        if first >= tasks:
            return
        for task in range(first, min(first + step, tasks)):
            row, part = task // call.parts, task % call.parts
            _sum(call, row, part, tokens, sums, stored)
            if call.parts == 1 or _join(call, row, part, sums, _at(address + SUMMED + 8 * row, np.int64)):
                _divide(sums, _count(call, row), _result(call, row, stored), stored)


@loop
def _copy(call: Any, row: int, stored: Any) -> None:
    _count(call, row)
    token = _state(call, row, _end(call, row), 0, stored)
    out, step = _result(call, row, stored), call.column_stride
    for j in range(call.width):
        out[j] = token[j * step]


@loop
def _spread(call: Any, begin: int, end: int, sums: Any, stored: Any) -> None:
    """Write these tokens of the whole gradient: the row's share for each that was read, and else zero."""
    share = _aligned(call.width, stored)
    for row in range(call.rows):
        start, stop = _extent(call, row)
        before = row * call.length if call.mask_size else 0
        start, stop = max(start, begin - before), min(stop, end - before)
        if start >= stop:
            continue
        upstream = _state(call, row, 0, 0, stored)
        for j in range(call.width):
            sums[j] = _widen(upstream[j])
        _divide(sums, _count(call, row) if call.how == MEAN else 1, share, stored)
        chosen = _end(call, row)
        for token in range(start, stop):
            out = _result(call, before + token, stored)
            read = _is_real(call, row, token) if call.how == MEAN else token == chosen
            if read:
                for j in range(len(share)):
                    out[j] = share[j]
            else:
                for j in range(len(share)):
                    out[j] = 0


@loop
def work(begin: int, end: int, address: int, stored: Any, wide: Any) -> None:
    """What each thread runs. Sums are of type `wide`.

    Work that is even is split as torch splits it, so that a thread finds its memory in its own caches.
    """
    call = numba.carray(_at(address, RECORD), 1)[0]
    sums = _aligned(call.width, wide)
    if call.job == SUM:
        _means(call, address, sums, stored)
    elif call.job == SPREAD:
        _spread(call, begin, end, sums, stored)
    else:
        for row in range(begin, end):
            _copy(call, row, stored)


def compiled(stored: Any, wide: Any) -> Any:
    """`work` as a C function of the kind that torch's threads call. Numba keeps it on disk where it can."""
    # The closure keys the cache. With our name in it, a copy of this folder takes nothing from the original.
    known = stored, wide, __name__

    def thread(begin: int, end: int, address: int) -> None:
        work(begin, end, address, known[0], known[1])

    signature = "void(int64, int64, int64)"
    try:
        return numba.cfunc(signature, cache=True)(thread)
    except RuntimeError:  # no folder can be written to
        return numba.cfunc(signature)(thread)
