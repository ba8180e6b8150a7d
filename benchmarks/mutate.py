"""Mutates each reference mechanically, and counts the mutants that `check` catches as a NumPy kernel.

Run: python benchmarks/mutate.py [OP ...]
A mutant is first compared with the original in float64, on 200 other cases, to tell whether it changes the function.
"""

import ast
import collections
import copy
import functools
import inspect
import itertools
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from diffcheck.ops.kernel import native_kernel

os.environ.setdefault("OMP_NUM_THREADS", "1")


import numpy as np

import diffcheck
from diffcheck.native.namespace import Namespace
from diffcheck.ops import CATALOGUE
from diffcheck.oracle.allowance import evaluate
from diffcheck.oracle.expectation import Expectation
from diffcheck.search import explore
from diffcheck.search.calls.generate import build_case, recipes
from diffcheck.search.triage import quietly
from diffcheck.strategies.formats import FORMATS

OPPOSITES = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
COMPARISONS = {ast.Gt: ast.Lt, ast.Lt: ast.Gt, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}


def variants(node):
    """(kind, replacement) for one node of the syntax tree."""
    if isinstance(node, ast.BinOp):
        if type(node.op) in OPPOSITES:
            yield "flip an operator", ast.BinOp(node.left, OPPOSITES[type(node.op)](), node.right)
            yield from (("drop a term", side) for side in (node.left, node.right))
        if isinstance(node.op, ast.Sub | ast.Div | ast.Pow | ast.MatMult):
            yield "swap operands", ast.BinOp(node.right, node.op, node.left)
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        yield "flip a sign", node.operand
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in COMPARISONS:
        yield "flip a comparison", ast.Compare(node.left, [COMPARISONS[type(node.ops[0])]()], node.comparators)
    elif isinstance(node, ast.Constant) and type(node.value) in (int, float):
        yield "change a constant", ast.Constant(node.value + 1 if isinstance(node.value, int) else node.value * 1.01)
    elif isinstance(node, ast.Call) and ast.unparse(node.func) == "xp.add.at":
        yield (
            "drop an accumulation",
            ast.Call(ast.Attribute(node.args[0], "__setitem__", ast.Load()), node.args[1:], []),
        )
    elif isinstance(node, ast.Call) and ast.unparse(node.func) in (
        "xp.sum",
        "xp.mean",
        "xp.cumsum",
        "xp.cumprod",
        "xp.prod",
    ):
        yield "drop an accumulation", node.args[0]


def parts_of(reference):
    """The reference and the helpers in diffcheck.ops that it uses, by name."""
    found, waiting = {}, [reference]
    while waiting:
        function = waiting.pop()
        tree = ast.parse(inspect.getsource(function)).body[0]
        tree.decorator_list = []
        found[function.__name__] = (function, tree)
        for name in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - set(found):
            helper = function.__globals__.get(name)
            waiting += [helper] if inspect.isfunction(helper) and helper.__module__.startswith("diffcheck.ops") else []
    return found


def sites(name):
    for part, (_, tree) in sorted(parts_of(CATALOGUE[name].reference).items()):
        for position, node in enumerate(ast.walk(tree)):
            for index, (kind, replacement) in enumerate(variants(node)):
                yield (
                    (name, part, position, index),
                    f"{part}: {kind}: {ast.unparse(node)} -> {ast.unparse(replacement)}",
                )


def mutant(name, part, position, index):
    op, namespace, trees = CATALOGUE[name], {}, []
    for key, (function, tree) in parts_of(op.reference).items():
        namespace |= function.__globals__
        if key == part:
            target = next(itertools.islice(ast.walk(tree), position, None))
            replacement = copy.deepcopy(list(variants(target))[index][1])
            target.__class__, target.__dict__ = replacement.__class__, replacement.__dict__
        trees.append(tree)
    code = compile(ast.fix_missing_locations(ast.Module(trees, [])), "<mutant>", "exec")
    for _ in range(2):  # a reference may name a helper as a default argument, before the helper is defined anew
        exec(code, namespace)
    return replace(op, reference=namespace[op.reference.__name__])


@functools.lru_cache(1)
def expectations(name):
    op = CATALOGUE[name]
    dealt = itertools.islice(recipes(op.domain, FORMATS["float64"], "survivor", 200), 200)
    return [Expectation(op, build_case(op, each.recipe)) for each in dealt]


def changes_the_function(mutated):
    for expectation in expectations(mutated.name):
        try:
            results = evaluate(mutated, expectation.case, Namespace())
        except Exception:
            return True
        is_the_same = all(
            np.array_equal(values, expectation.truth.get(slot), True)
            for slot, values in results.items()
            if slot in expectation.truth
        )
        if not (is_the_same and results.keys() == expectation.truth.keys()) and expectation.compare(results).mismatches:
            return True
    return False


def fate(site):
    key, description = site
    op, mutated = CATALOGUE[key[0]], mutant(*key)
    with quietly():
        if not changes_the_function(mutated):
            return op.name, description, "equivalent"
    kernel = native_kernel(mutated, Namespace())
    names = [*(each.name for each in op.domain.inputs), *op.domain.options]
    kernel.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )
    try:
        diffcheck.check(kernel, op.name, framework="numpy")
    except Caught:
        return op.name, description, "caught"
    return op.name, description, "survived"


class Caught(BaseException):
    pass


def stop_at_the_first_confirmed_failure():
    """Shrinking and diagnosis would take most of the time, and change no count."""

    def stop(*arguments, **settings):
        raise Caught

    explore.shrink = stop


def main():
    jobs = [site for name in sys.argv[1:] or CATALOGUE for site in sites(name)]
    with ProcessPoolExecutor(2, initializer=stop_at_the_first_confirmed_failure) as pool:
        fates = list(pool.map(fate, jobs, chunksize=40))
    for name, description, result in fates:
        if result != "caught":
            print(result, name, description)
    counts = collections.Counter((name, result) for name, _, result in fates)
    for name in dict.fromkeys(name for name, _, result in fates if result == "survived"):
        caught, survived = counts[name, "caught"], counts[name, "survived"]
        print(f"{name}: {caught} of {caught + survived}, {caught / (caught + survived):.1%}")
    caught, survived, equivalent = (
        sum(row[2] == result for row in fates) for result in ("caught", "survived", "equivalent")
    )
    print(f"\n{len(fates)} mutants: {equivalent} equivalent, {caught} caught, {survived} survived")
    print(f"Caught, of those that change the function: {caught / (caught + survived):.1%}")


if __name__ == "__main__":
    main()
