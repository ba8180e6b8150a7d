"""The fixture format: a case as versioned JSON, bit for bit. Large arrays go in a safetensors file beside it."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy

from diffcheck.case import Case, upstream_slot
from diffcheck.errors import UsageError, require_known
from diffcheck.frameworks.backends import BACKENDS, DEVICES
from diffcheck.frameworks.paths import FORWARD, SECOND, chosen_path, usual_path
from diffcheck.native.precision import MODELS
from diffcheck.strategies.formats import FORMATS, Array, is_float
from diffcheck.strategies.layouts import CONTIGUOUS, LAYOUTS

from .wording import shortest

T = TypeVar("T")

FORMAT = "diffcheck-fixture"
VERSION = 1
MAX_JSON_BYTES = 4 * 2**20
MAX_ELEMENTS = 2**30  # in one array
MAX_RANK = 16
_INLINE_ELEMENTS = 512
_DTYPES = {name: each.dtype for name, each in FORMATS.items()} | {name: np.dtype(name) for name in ("int64", "bool")}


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
    # From the words that say what was found, which a file may lack:
    is_of_values: bool = True  # and not of a crash, a shape or the like
    is_of_a_crash: bool = False

    @property
    def needs_backward(self) -> bool:
        """A function that always raised has not shown whether it has one, yet its case has upstream gradients."""
        return bool(self.case.upstream) and (self.has_separate_backward or not self.is_of_a_crash)

    @property
    def name(self) -> str:
        """A file name that differs whenever the fixture does."""
        case = self.case
        settings = [self.device, self.subject, self.precision, self.in_place, case.op, case.options]
        settings += [self.path] * (self.path not in (None, usual_path(self.backend)))
        settings += ["tight"] if case.tight else []
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for name, array in case.arrays.items():
            digest.update(repr((name, array.shape, case.layout(name))).encode() + array.tobytes())
        op = re.sub(r"\W+", "_", case.op, flags=re.ASCII)[-60:]
        return f"{op}-{self.backend}-{case.dtype}-{digest.hexdigest()[:10]}"


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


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

    def entry(name: str, array: Array) -> str:
        fields: dict[str, Any] = {"name": name, "dtype": array.dtype.name, "shape": array.shape}
        fields |= {"layout": case.layout(name)}
        if array.size > _INLINE_ELEMENTS:
            large[name], fields["values"] = np.ascontiguousarray(array), "safetensors"
        else:
            fields["values"] = [_encode_element(np.asarray(element)) for element in array.flat]
        return json.dumps(fields)

    header = {"format": FORMAT, "version": VERSION, "op": case.op, "dtype": case.dtype, "options": case.options}
    header |= {
        name: getattr(fixture, name) for name in ("backend", "path", "device", "subject", "precision", "in_place")
    }
    flags = {"tight": case.tight, "backward": fixture.has_separate_backward}
    header |= {name: True for name, is_set in flags.items() if is_set}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (header | {"about": about}).items()]
    entries = [entry(name, array) for name, array in case.arrays.items()]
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
    if dtype.kind in "ib":
        if type(value) is not (int if dtype.kind == "i" else bool):
            raise ValueError(f"{value!r} is not of type {dtype.name}")
        return value
    if isinstance(value, str) and value.startswith("nan:"):
        return np.array(int(value[4:], 16), f"u{dtype.itemsize}").view(dtype)
    if type(value) not in (int, float) and value not in ("inf", "-inf", "nan", "-0.0"):
        raise ValueError(f"{value!r} is not a number")
    return np.array(float(value)).astype(dtype)


def _decode_array(entry: Any, name: str, sidecar: Path) -> Array:
    dtype, shape = _DTYPES[require_known("dtype", _field(entry, "dtype", str), _DTYPES)], _field(entry, "shape", list)
    if len(shape) > MAX_RANK or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"the shape of {name} must be at most {MAX_RANK} whole numbers")
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise ValueError(f"{name} is too large: shape {shape} is over the limit of {MAX_ELEMENTS:,} elements")
    if entry.get("values") == "safetensors":
        with safetensors.safe_open(sidecar, "numpy") as tensors:
            if tensors.get_slice(name).get_shape() != shape or (stored := tensors.get_tensor(name)).dtype != dtype:
                raise ValueError(f"{name} in {sidecar.name} has another shape or dtype")
            return np.asarray(stored)
    if len(values := _field(entry, "values", list)) != math.prod(shape):
        raise ValueError(f"{name} has {len(values)} values, but shape {shape}")
    array = np.empty(len(values), dtype)
    with np.errstate(all="ignore"):
        for position, value in enumerate(values):
            array[position] = _decode_element(value, dtype)
    return array.reshape(shape)


def _decode(document: Any, sidecar: Path) -> Fixture:
    inputs, upstream = _field(document, "inputs", list), _field(document, "upstream", list)
    names = [_field(entry, "name", str) for entry in inputs] + [
        upstream_slot(i, len(upstream)) for i in range(len(upstream))
    ]
    if len(set(names)) < len(names):
        raise ValueError("two arrays have the same name")
    entries = dict(zip(names, inputs + upstream, strict=True))
    arrays = [_decode_array(entry, name, sidecar) for name, entry in entries.items()]
    layouts = {name: require_known("layout", _field(entry, "layout", str), LAYOUTS) for name, entry in entries.items()}
    case = Case(
        _field(document, "op", str),
        require_known("dtype", _field(document, "dtype", str), FORMATS),
        dict(zip(names[: len(inputs)], arrays, strict=False)),
        {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in _field(document, "options", dict).items()
        },
        tuple(arrays[len(inputs) :]),
        {name: layout for name, layout in layouts.items() if layout != CONTIGUOUS},
        tight=_flag(document, "tight"),
    )
    backend = require_known("backend", _field(document, "backend", str), BACKENDS)
    path = chosen_path(backend, None if document.get("path") is None else _field(document, "path", str))
    if (path == FORWARD and case.upstream) or (path == SECOND and not case.upstream):
        raise ValueError(f'the path "{FORWARD}" takes no upstream gradient, and "{SECOND}" needs one')
    about = document["about"] if isinstance(document.get("about"), dict) else {}
    return Fixture(
        case,
        backend,
        require_known("device", _field(document, "device", str), DEVICES),
        None if document.get("subject") is None else _field(document, "subject", str),
        tuple(require_known("precision", name, MODELS) for name in _field(document, "precision", list)),
        tuple(map(str, _field(document, "in_place", list))),
        path,
        _flag(document, "backward"),
        is_of_values="allowed error" in str(about.get("failure", "allowed error")),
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
