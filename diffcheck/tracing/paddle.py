"""Reads the lines that PaddlePaddle's tensor checker prints."""

import math
import re
from collections.abc import Iterator

from .names import op_name
from .record import Record

_MARK = "[PRECISION]"

# C libraries differ: nan, -nan(ind), NaNQ, infinity, and in older Windows runtimes 1.#QNAN0e+000 or 1.#INF00e+000.
_NOT_FINITE = r"[qs]?nan[qs]?(?:\(\w*\))?|inf(?:inity)?|1\.#(?:inf|ind|qnan|snan)0*(?:e[-+]\d+)?"
_FINITE = r"\d+(?:\.\d+)?e[-+]\d\d+|\d+(?:\.\d+)?(?![\d.e])"  # printf's %e, or as a C++ stream writes it
_NUMBER = rf"[-+]?(?i:(?>{_NOT_FINITE})(?!\()|{_FINITE})"
_RECORD = re.compile(
    r"\[PRECISION\] (?P<error>\[ERROR\] )?in \[(?:device=(?P<device>[^,]{1,40}), )?op=(?P<op>[^,]{0,200}?)(?:, |\] \[)"
    r"tensor=(?P<name>.{0,500}?)(?:, |\] \[)dtype=(?P<dtype>[\w:<>]*)\], numel=(?P<elements>\d{1,18}), "
    r"(?:(?:num|find)_nan=(?P<nan>\d{1,18}), (?:num|find)_inf=(?P<inf>\d{1,18}), )?"
    r"(?:num_zero=(?P<zeros>\d{1,18}), )?"
    rf"max=(?P<max>{_NUMBER}), min=(?P<min>{_NUMBER}), mean=(?P<mean>{_NUMBER})"
)
_PRINTF_E = re.compile(r"\d\.\d{6}e[-+](\d+)", re.IGNORECASE)
# The start of a record, what a cut leaves of that, or its middle. A program's own "[PRECISION] 0.93" is none of these.
_PART_OF_RECORD = re.compile(
    r"\[PRECISION\] *(?:\[|in\b|i?$)|\[P(?:R|RE|REC|RECI|RECIS|RECISI|RECISIO|RECISION)?$"
    r"|numel=\d+, (?:num_|find_|max=)"
)
_DTYPES = {
    "fp64": "float64",
    "double": "float64",
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
}


def _value(text: str) -> float:
    if "inf" in text.lower():
        return math.inf
    return math.nan if "n" in text.lower() else float(text)


def _mean_is_cut(match: re.Match[str]) -> bool:
    """A number that was cut is still a number. But where Paddle writes the extremes as %e, so it does the mean."""
    model = _PRINTF_E.search(match["max"]) or _PRINTF_E.search(match["min"])
    if model is None or not math.isfinite(_value(match["mean"])):
        return False
    mean = _PRINTF_E.search(match["mean"])
    return mean is None or len(mean[1]) < len(model[1])


def _record(match: re.Match[str]) -> Record | None:
    values = [_value(match[name]) for name in ("min", "max", "mean")]
    nan, inf = int(match["nan"] or 0), int(match["inf"] or 0)
    if not nan and not inf:  # without counts, the values still show that there is one
        nan, inf = int(any(map(math.isnan, values))), int(any(map(math.isinf, values)))
    if _mean_is_cut(match) or (match["error"] and not nan and not inf):
        return None
    # Paddle's extremes and mean take in the values that aren't finite.
    low, high, mean = (each if math.isfinite(each) else None for each in values)
    dtype, forward_op = match["dtype"].removeprefix("::paddle::platform::"), match["op"].removesuffix("_grad")
    is_backward = forward_op != match["op"]
    return Record(
        _DTYPES.get(dtype, dtype),
        None,
        int(match["elements"]),
        nan,
        inf,
        int(match["zeros"]) if match["zeros"] else None,
        low,
        high,
        mean,
        device=match["device"] or "gpu",  # the oldest form names none, and only GPU kernels printed it
        name=match["name"] or None,
        event="tensor",
        op=op_name(forward_op) + ("_backward" if is_backward else ""),
        role="backward" if is_backward else "forward",
        step=None,
    )


def records_in(line: str) -> Iterator[Record | None]:
    """None stands for text that looks like a record, but can't be read. Other output is passed over."""
    if line in ("[", "===["):  # with no line break after it, it is not the start of a printed list
        yield None
    first, *others = line.rstrip().split(_MARK)
    for text in (first, *(_MARK + each for each in others)):
        if match := _RECORD.match(text):
            yield _record(match)
            text = text[match.end() :]
        if _PART_OF_RECORD.search(text):
            yield None
