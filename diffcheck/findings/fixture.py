"""The fixture format: a case as versioned JSON, bit for bit. Large arrays go in a safetensors file beside it."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy

from diffcheck.core.case import Case, Focus, Value
from diffcheck.core.pattern import USUAL, Calling, Pattern
from diffcheck.core.route import valid_device
from diffcheck.core.slot import Role, Slot
from diffcheck.core.verdict import required
from diffcheck.errors import UsageError, require_known
from diffcheck.native.precision import MODELS, STORAGE
from diffcheck.oracle.accuracy import STATISTICS
from diffcheck.running.registry import find_backend
from diffcheck.strategies.formats import FORMATS, STORED, Array, is_float
from diffcheck.strategies.layouts import FAR_APART, LAYOUTS, is_layout, span
from diffcheck.strategies.realistic import BASELINES

from .wording import shortest

T = TypeVar("T")

FORMAT = "diffcheck-fixture"
VERSION = 2
MAX_JSON_BYTES = 4 * 2**20
MAX_ELEMENTS = 2**30  # in one array
MAX_RANK = 16
_INLINE_ELEMENTS = 512
_FOCUS = ("result", "statistic", "part", "baseline")


@dataclass(frozen=True)
class Fixture:
    case: Case
    backend: str
    device: str = "cpu"
    subject: str | None = None  # a user's function, by name only: it is never imported
    precision: tuple[str, ...] = ()
    in_place: tuple[str, ...] = ()
    path: str | None = None  # of execution; None is the backend's usual one
    has_separate_backward: bool = False  # the user's function was checked with `backward=`
    require: tuple[str, ...] = ()
    # From the words that say what was found, which a file may lack:
    is_of_values: bool = True  # and not of a crash, a shape or the like
    is_of_a_crash: bool = False

    @property
    def needs_backward(self) -> bool:
        """A function that always raised has not shown whether it has one, yet its case has upstream gradients."""
        return bool(self.case.upstream) and (self.has_separate_backward or not self.is_of_a_crash)

    @property
    def version(self) -> int:
        """The oldest that can hold it, so that older releases open all that they can."""
        case, usual = self.case, (self.case.dtype, "int64", "bool")
        is_plain = all(
            each.format.name in usual and not each.is_state and each.layout in LAYOUTS for each in case.values.values()
        )
        is_plain &= set(self.precision) <= set(MODELS)
        return 1 if is_plain and not case.focus and case.pattern == USUAL and not self.require else 2

    @property
    def name(self) -> str:
        """A file name that differs whenever the fixture does."""
        case = self.case
        settings: list[Any] = [self.device, self.subject, self.precision, self.in_place, case.op, case.options]
        settings += [] if self.path in (None, find_backend(self.backend).route().name) else [self.path]
        settings += ["tight"] if case.tight else []
        settings += (
            []
            if self.version == 1
            else [[each.format.name for each in case.values.values()], list(map(str, case.state(case.inputs)))]
        )
        settings += [list(map(str, case.focus or ())), case.pattern, self.require] if self.version > 1 else []
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for slot, value in case.values.items():
            digest.update(repr((str(slot), value.array.shape, value.layout)).encode() + value.array.tobytes())
        op = re.sub(r"\W+", "_", case.op, flags=re.ASCII)[-60:]
        return f"{op}-{self.backend}-{case.dtype}-{digest.hexdigest()[:10]}"


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _filed_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """safetensors can't read float8 into NumPy."""
    return np.dtype("uint8") if dtype.name.startswith("float8") else dtype


def _encode_element(element: Array) -> Any:
    if not is_float(element):
        return element.item()
    value = shortest(element[()])
    if math.isnan(value):
        return f"nan:{int(_bits(element)):#x}"
    # Words for what JSON lacks, and for the sign of zero, which other tools drop.
    return value if math.isfinite(value) and repr(value) != "-0.0" else repr(value)


def encode(fixture: Fixture, about: Mapping[str, str]) -> dict[str, bytes]:
    """File contents by suffix."""
    case, large = fixture.case, {}

    def entry(slot: Slot, value: Value) -> str:
        name, array = str(slot), value.array
        fields: dict[str, Any] = {"name": name, "dtype": array.dtype.name, "shape": array.shape, "layout": value.layout}
        fields |= {"state": True} if value.is_state else {}
        if array.size > _INLINE_ELEMENTS:
            large[name], fields["values"] = np.ascontiguousarray(array).view(_filed_as(array.dtype)), "safetensors"
        else:
            fields["values"] = [_encode_element(np.asarray(element)) for element in array.flat]
        return json.dumps(fields)

    header = {"format": FORMAT, "version": fixture.version, "op": case.op, "dtype": case.dtype, "options": case.options}
    header |= {
        name: getattr(fixture, name) for name in ("backend", "path", "device", "subject", "precision", "in_place")
    }
    optional: dict[str, Any] = {
        "tight": case.tight,
        "backward": fixture.has_separate_backward,
        "accuracy": case.focus and dict(zip(_FOCUS, map(str, case.focus), strict=True)),
        "pattern": case.pattern != USUAL and case.pattern._asdict(),
        "require": fixture.require,
    }
    header |= {name: given for name, given in optional.items() if given}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (header | {"about": about}).items()]
    entries = [entry(slot, value) for slot, value in case.values.items()]
    for key, group in (("inputs", entries[: len(case.inputs)]), ("upstream", entries[len(case.inputs) :])):
        lines.append(f'"{key}": [' + ",".join(f"\n    {each}" for each in group) + "\n  ]")
    text = "{\n  " + ",\n  ".join(lines) + "\n}\n"
    return {".json": text.encode()} | ({".safetensors": safetensors.numpy.save(large)} if large else {})


def _field(document: Any, key: str, kind: type[T]) -> T:
    if not isinstance(document, dict) or key not in document:
        raise ValueError(f'"{key}" is missing')
    if not isinstance(value := document[key], kind) or isinstance(value, bool):
        raise ValueError(f'"{key}" must be of type {kind.__name__}')
    return value


def _flag(document: Any, key: str) -> bool:
    if not isinstance(value := document.get(key, False), bool):
        raise ValueError(f'"{key}" must be true or false')
    return value


def _decode_element(value: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind in "iub":
        if type(value) is not (bool if dtype.kind == "b" else int):
            raise ValueError(f"{value!r} is not of type {dtype.name}")
        return value
    if isinstance(value, str) and value.startswith("nan:"):
        return np.array(int(value[4:], 16), f"u{dtype.itemsize}").view(dtype)
    if type(value) not in (int, float) and value not in ("inf", "-inf", "nan", "-0.0"):
        raise ValueError(f"{value!r} is not a number")
    return np.array(float(value)).astype(dtype)


def _decode_array(entry: Any, name: str, sidecar: Path) -> Array:
    dtype, shape = (
        STORED[require_known("dtype", _field(entry, "dtype", str), STORED)].dtype,
        _field(entry, "shape", list),
    )
    if len(shape) > MAX_RANK or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"the shape of {name} must be at most {MAX_RANK} whole numbers")
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise ValueError(f"{name} is too large: shape {shape} is over the limit of {MAX_ELEMENTS:,} elements")
    if entry.get("values") == "safetensors":
        with safetensors.safe_open(sidecar, "numpy") as tensors:
            if tensors.get_slice(name).get_shape() != shape or (stored := tensors.get_tensor(name)).dtype != _filed_as(
                dtype
            ):
                raise ValueError(f"{name} in {sidecar.name} has another shape or dtype")
            return np.asarray(stored).view(dtype)
    if len(values := _field(entry, "values", list)) != math.prod(shape):
        raise ValueError(f"{name} has {len(values)} values, but shape {shape}")
    array = np.empty(len(values), dtype)
    with np.errstate(all="ignore"):
        for position, value in enumerate(values):
            array[position] = _decode_element(value, dtype)
    return array.reshape(shape)


def _decode_value(entry: Any, slot: Slot, sidecar: Path) -> Value:
    layout, array = _field(entry, "layout", str), _decode_array(entry, str(slot), sidecar)
    if not is_layout(layout, array.ndim):
        require_known("layout", layout, LAYOUTS)
    if layout not in (*LAYOUTS, FAR_APART) and span(array, layout) > 4 * MAX_ELEMENTS:
        raise ValueError(f"the strides of {slot} span more than {4 * MAX_ELEMENTS:,} elements")
    value = Value.of(array, layout, needs_gradient=slot.role is Role.INPUT)
    return replace(value, is_state=_flag(entry, "state"))


def _decode_focus(entry: Any) -> Focus:
    result, statistic, part, baseline = (_field(entry, key, str) for key in _FOCUS)
    if (slot := Slot.parse(result)) is None:
        raise ValueError(f"{result!r} names no result")
    return Focus(
        slot, require_known("statistic", statistic, STATISTICS), part, require_known("baseline", baseline, BASELINES)
    )


def _decode_pattern(entry: Any, names: list[str]) -> Pattern:
    calling = Calling(require_known("pattern", _field(entry, "calling", str), map(str, Calling)))
    return Pattern(calling, tuple(require_known("input", name, names) for name in _field(entry, "inputs", list)))


def _decode(document: Any, sidecar: Path) -> Fixture:
    inputs, upstream = _field(document, "inputs", list), _field(document, "upstream", list)
    names = [_field(entry, "name", str) for entry in inputs]
    slots = [*map(Slot.input, names), *Slot.numbered(Role.UPSTREAM, len(upstream))]
    if len(set(map(str, slots))) < len(slots):
        raise ValueError("two arrays have the same name")
    case = Case(
        _field(document, "op", str),
        require_known("dtype", _field(document, "dtype", str), FORMATS),
        {slot: _decode_value(entry, slot, sidecar) for slot, entry in zip(slots, inputs + upstream, strict=True)},
        {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in _field(document, "options", dict).items()
        },
        tight=_flag(document, "tight"),
        focus=_decode_focus(_field(document, "accuracy", dict)) if "accuracy" in document else None,
        pattern=_decode_pattern(_field(document, "pattern", dict), names) if "pattern" in document else USUAL,
    )
    backend = find_backend(_field(document, "backend", str))
    route = backend.route(None if document.get("path") is None else _field(document, "path", str))
    if route.has_tangents and route.has_upstream != bool(case.upstream):
        raise ValueError('the path "forward" takes no upstream gradient, and "second" needs one')
    about = document["about"] if isinstance(document.get("about"), dict) else {}
    return Fixture(
        case,
        backend.name,
        valid_device(_field(document, "device", str)),
        None if document.get("subject") is None else _field(document, "subject", str),
        tuple(require_known("precision", name, MODELS + STORAGE) for name in _field(document, "precision", list)),
        tuple(map(str, _field(document, "in_place", list))),
        route.name,
        _flag(document, "backward"),
        required(_field(document, "require", list) if "require" in document else ()),
        is_of_values=case.focus is not None or "allowed error" in str(about.get("failure", "allowed error")),
        is_of_a_crash=": crashes with " in str(about.get("finding")),
    )


def damaged(path: Path, cause: object) -> UsageError:
    return UsageError(
        f"{path}: damaged fixture: {str(cause).rstrip('.')}. Restore it from version control, or delete it."
    )


def load(path: Path) -> Fixture:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise UsageError(
                f"{path}: too large for a fixture, whose JSON has at most {MAX_JSON_BYTES // 2**20} MiB. Move it away."
            )
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: can't be read: {error.strerror}. Check the path.") from None
    try:
        document = json.loads(content)
        is_fixture = isinstance(document, dict) and document.get("format") == FORMAT
        if is_fixture and 1 <= _field(document, "version", int) <= VERSION:
            return _decode(document, path.with_suffix(".safetensors"))
    except (ValueError, OverflowError, RecursionError, OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from None
    if not is_fixture:
        raise UsageError(f'{path}: not a fixture: it lacks "format": "{FORMAT}". Move it out of the folder.')
    raise UsageError(
        f"{path}: format version {document['version']}, but this diffcheck reads up to {VERSION}. Upgrade diffcheck."
    )
