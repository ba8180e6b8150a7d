"""Mutates each reference mechanically, and counts the mutants that `check` catches as a NumPy kernel.

Run: python benchmarks/mutate.py [OP ...]
A survivor is compared with the original in float64 on 300 further cases, to tell whether it changes the function.
"""

import ast
import copy
import inspect
import itertools
import multiprocessing
import os
import sys
from dataclasses import replace

os.environ.setdefault("OMP_NUM_THREADS", "1")


import diffcheck
from diffcheck.frameworks.native_subject import native_kernel
from diffcheck.native.namespace import Namespace
from diffcheck.ops import CATALOGUE
from diffcheck.oracle.expectation import Expectation
from diffcheck.search import explore
from diffcheck.search.generate import build_case, recipes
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
    # Helpers first: a reference may name one as a default argument.
    exec(compile(ast.fix_missing_locations(ast.Module(trees[::-1], [])), "<mutant>", "exec"), namespace)
    return replace(op, reference=namespace[op.reference.__name__])


def changes_the_function(op, mutated):
    for dealt in itertools.islice(recipes(op.domain, FORMATS["float64"], "survivor", 300), 300):
        case = build_case(op, dealt.recipe)
        try:
            results = Expectation(mutated, case).truth
        except Exception:
            return True
        if Expectation(op, case).compare(results).mismatches:
            return True
    return False


def fate(site):
    key, description = site
    op, mutated = CATALOGUE[key[0]], mutant(*key)
    kernel = native_kernel(mutated, Namespace())
    names = [*(each.name for each in op.domain.inputs), *op.domain.options]
    kernel.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )
    try:
        diffcheck.check(kernel, op.name, framework="numpy")
    except Caught:
        return op.name, description, "caught"
    with quietly():
        return op.name, description, "survived" if changes_the_function(op, mutated) else "equivalent"


class Caught(BaseException):
    pass


def stop_at_the_first_confirmed_failure():
    """Shrinking and diagnosis would take most of the time, and change no count."""

    def stop(*arguments):
        raise Caught

    explore.shrink = stop


def main():
    jobs = [site for name in sys.argv[1:] or CATALOGUE for site in sites(name)]
    with multiprocessing.Pool(2, stop_at_the_first_confirmed_failure) as pool:
        fates = list(pool.imap(fate, jobs))
    for name, description, result in fates:
        if result != "caught":
            print(result, name, description)
    caught, survived, equivalent = (
        sum(row[2] == result for row in fates) for result in ("caught", "survived", "equivalent")
    )
    print(f"\n{len(fates)} mutants: {equivalent} equivalent, {caught} caught, {survived} survived")
    print(f"Caught, of those that change the function: {caught / (caught + survived):.1%}")


if __name__ == "__main__":
    main()
