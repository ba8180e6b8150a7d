"""Test vectors as safetensors files, for suites that have no Python."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from diffcheck.core.case import Case
from diffcheck.errors import UsageError
from diffcheck.findings.store import write_atomically
from diffcheck.native.precision import Precision
from diffcheck.ops import find_op
from diffcheck.ops.declaration import Op
from diffcheck.oracle.allowance import FAILS_AT
from diffcheck.oracle.expectation import Expectation
from diffcheck.search.calls.generate import build_case, recipes
from diffcheck.search.explore import examples_by_dtype
from diffcheck.search.triage import quietly
from diffcheck.strategies.formats import FORMATS, Array

from .limits import Limits, exemptions, restricted
from .prepare import chosen_dtypes
from .spec import Spec, with_reference

FORMAT = "diffcheck-vectors"
VERSION = 1


def _tensors(op: Op, case: Case, precision: Precision) -> dict[str, Array] | None:
    """None if the case is out of range, or says nothing."""
    expectation = Expectation(op, case, precision)
    expectation.allowance.complete()
    tensors = {f"input.{name}": array for name, array in case.inputs.items()}
    tensors |= {f"upstream.{index}": array for index, array in enumerate(case.upstream)}
    says_something = False
    for index, (slot, expected) in enumerate(expectation.truth.items()):
        allowed = FAILS_AT * expectation.allowance.bounds[slot]
        if (np.isfinite(expected) & (np.abs(expected) > op.format_of(case, slot).max / 2)).any():
            return None
        if slot in expectation.subgradients:
            low, high, radius = expectation.subgradients[slot]
            expected, allowed = np.where(radius > 0, (low + high) / 2, expected), allowed + np.nan_to_num(radius)
        undecided = (
            np.isnan(expected) | (allowed > op.format_of(case, slot).max) | op.exempt(case, slot, expected.shape)
        )
        says_something |= not undecided.all() or not undecided.size
        key = f"gradient.{slot.name}" if slot.is_gradient else f"output.{index}"
        tensors[f"expected.{key}"] = np.asarray(expected, np.float64)
        tensors[f"allowed.{key}"] = np.where(undecided, np.inf, allowed)
    return {key: np.array(array, order="C") for key, array in tensors.items()} if says_something else None


def _op(like: str | Spec, limits: Limits, dtypes: list[str]) -> Op:
    declared = like if isinstance(like, Spec) else find_op(like)
    domain = restricted(declared.domain, replace(limits, contiguous=True), list(declared.domain.options), dtypes)
    if isinstance(declared, Op):
        op = replace(declared, domain=domain)
    elif declared.reference is None:
        raise UsageError("A Spec without a reference has no expected values to export. Give it a reference.")
    else:
        op = with_reference(declared, domain, None, dtypes).op
    return replace(op, intended=exemptions(op, limits))


def export_vectors(
    like: str | Spec,
    folder: Path,
    *,
    dtypes: Any,
    limits: Limits | None,
    precision: Iterable[str],
    examples: int,
    seed: int,
) -> list[Path]:
    limits, model, formats = limits or Limits(), Precision.named(precision), chosen_dtypes(dtypes, like)
    if not isinstance(limits, Limits) or not isinstance(like, str | Spec):
        raise UsageError("OP must be an op's name or a diffcheck.Spec, and --limits a diffcheck.Limits.")
    paths = []
    with quietly():
        op = _op(like, limits, formats)
        gradients = op.knows == "gradients" and not limits.forward_only
        for dtype, count in examples_by_dtype(examples, formats).items():
            dealt = itertools.islice(
                recipes(op.domain, FORMATS[dtype], f"{seed} {op.name} {dtype}", count), 4 * count + 40
            )
            cases = (build_case(op, each.recipe, gradients=gradients) for each in dealt)
            usable = ((case, tensors) for case in cases if (tensors := _tensors(op, case, model)) is not None)
            for number, (case, tensors) in enumerate(itertools.islice(usable, count)):
                about = {"format": FORMAT, "version": str(VERSION), "op": op.name, "dtype": dtype}
                about |= {"options": json.dumps(case.options), "precision": ",".join(model.names) or "strict"}
                paths.append(folder / f"{op.name}-{dtype}-seed{seed}-{number:04}.safetensors")
                write_atomically(paths[-1], safetensors.numpy.save(tensors, about))
    if not paths:
        raise UsageError(f"No case of {op.name} within these limits has a result that can be judged. Widen them.")
    return paths
