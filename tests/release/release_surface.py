"""Describes the public surface of the diffcheck that is imported, and says where one description breaks another."""

import inspect
import json
from importlib.metadata import entry_points

import numpy as np
from click.testing import CliRunner

import diffcheck

# The manual has only diffcheck make these, and their constructors take its internals.
NOT_CONSTRUCTED = ("Finding", "Report", "UsageError")
# These hand their keywords on, and may come to spell them out. The programs pass each keyword.
HAND_KEYWORDS_ON = ("assert_correct", "trace", "traced")

_SUMMARY = "name device dtype shape elements nan inf zeros min max mean overflow underflow"
DOCUMENTED = {
    "Report": "ok findings warnings problems cases counts not_tested notes",
    "Finding": "case diagnosis repro save",
    "a finding's case": "args options dtype",
    "a stability report": "ok results",
    "a stability result": "passed final_loss max_param_norm non_finite losses step cause blame",
    "a traced block": "records findings counts step watch op",
    "a record": f"event op role step module file line gradient_of rule scale inputs {_SUMMARY}",
    "a record's input": _SUMMARY,
    "NonFiniteError": "origin reached repro",
}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_KEYWORD = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


def command_line():
    (script,) = entry_points(group="console_scripts", name="diffcheck")
    return script.load()


def parameters(function):
    """A default is given only if it is plain data."""
    described = []
    for each in inspect.signature(function).parameters.values():
        is_required = each.default is each.empty and not each.kind.name.startswith("VAR_")
        described.append({"name": each.name, "kind": each.kind.name, "required": is_required})
        if isinstance(each.default, str | int | float | tuple | range | None):
            described[-1]["default"] = repr(each.default)
    return described


def _names():
    names = {}
    for module in (diffcheck, diffcheck.strategies):
        for name in module.__all__:
            value = getattr(module, name)
            described = parameters(value) if callable(value) and name not in NOT_CONSTRUCTED else []
            if name in HAND_KEYWORDS_ON:
                described = [each for each in described if each["kind"] != "VAR_KEYWORD"]
            names[f"{module.__name__}.{name}"] = described
    return names


def _examples():
    """An object of each kind in DOCUMENTED."""
    report = diffcheck.check(lambda x: x + 1, like="abs", framework="numpy", dtypes="float32", examples=4)
    stability = diffcheck.check_stability("sgd", "noisy", framework="numpy", steps=2)
    try:
        with np.errstate(all="ignore"), diffcheck.trace(immediate=True) as block:
            np.log(block.watch(np.zeros(2), "x"))
    except diffcheck.NonFiniteError as raised:
        error = raised
    return {
        "Report": report,
        "Finding": report.findings[0],
        "a finding's case": report.findings[0].case,
        "a stability report": stability,
        "a stability result": stability.results[0],
        "a traced block": block,
        "a record": error.origin,
        "a record's input": error.origin.inputs[0],
        "NonFiniteError": error,
    }


def _attributes():
    """None for a value, and the parameters for a method."""
    attributes = {}
    for kind, example in _examples().items():
        for name in DOCUMENTED[kind].split():
            if hasattr(example, name):
                value = getattr(example, name)
                attributes[f"{kind}.{name}"] = parameters(value) if callable(value) else None
    return attributes


def describe_command(command):
    arguments, flags = [], {}
    for each in command.params:
        if each.param_type_name == "argument":
            arguments.append({"many": each.nargs == -1, "required": each.required})
            continue
        flag = {"takes a value": not each.is_flag, "repeats": each.multiple, "required": each.required}
        if (default := each.to_info_dict()["default"]) is not None and not each.is_flag:
            flag["default"] = str(default)
        flags |= dict.fromkeys(each.opts + each.secondary_opts, flag)
    return {"arguments": arguments, "flags": flags}


def _catalogue():
    rows = json.loads(CliRunner().invoke(command_line(), ["list", "--json"], catch_exceptions=False).stdout)
    return {
        row["name"]: {
            "kind": row["kind"],
            "inputs": [each.partition("[")[0] for each in row["inputs"]],
            "options": row["options"],
            "paths": {backend: row["paths"][backend] for backend in row["backends"]},
        }
        for row in rows
    }


def describe():
    main = command_line()
    commands = {name: describe_command(each) for name, each in {"diffcheck": main, **main.commands}.items()}
    return {"names": _names(), "attributes": _attributes(), "commands": commands, "catalogue": _catalogue()}


def parameter_breaks(old, new):
    if old is None or new is None:
        yield from ["changed between a value and a method"] * (old != new)
        return
    kept = []
    for position, was in enumerate(old):
        if was["kind"] in POSITIONAL:
            fitting = [each for each in new[position : position + 1] if each["kind"] in POSITIONAL]
        else:
            fitting = new
        if was["kind"] in BY_KEYWORD:
            fitting = [each for each in fitting if each["name"] == was["name"] and each["kind"] in BY_KEYWORD]
        elif was["kind"].startswith("VAR_"):
            fitting = [each for each in fitting if each["kind"] == was["kind"]]
        if not fitting:
            yield f"{was['name']} can't be passed as before"
            continue
        kept.append(now := fitting[0])
        if now["required"] and not was["required"]:
            yield f"{was['name']} has become required"
        elif "default" in was and now.get("default") != was["default"]:
            yield f"{was['name']} no longer defaults to {was['default']}"
    yield from (f"{each['name']} is new and required" for each in new if each["required"] and each not in kept)


def command_breaks(old, new):
    for position, was in enumerate(old["arguments"]):
        now = new["arguments"][position] if position < len(new["arguments"]) else None
        if now is None or was["many"] > now["many"] or now["required"] > was["required"]:
            yield f"argument {position + 1} can't be given as before"
    if any(each["required"] for each in new["arguments"][len(old["arguments"]) :]):
        yield "an argument is new and required"
    for name, was in old["flags"].items():
        if (now := new["flags"].get(name)) is None:
            yield f"{name} is gone"
        elif now["takes a value"] != was["takes a value"] or was["repeats"] > now["repeats"]:
            yield f"{name} can't be given as before"
        elif "default" in was and now.get("default") != was["default"]:
            yield f"{name} no longer defaults to {was['default']}"
    for name, now in new["flags"].items():
        if now["required"] and not old["flags"].get(name, {}).get("required"):
            yield f"{name} has become required"


def op_breaks(old, new):
    yield from (f"its {key} changed from {old[key]}" for key in ("kind", "inputs") if new[key] != old[key])
    yield from (f"the option {name} is gone" for name in old["options"] if name not in new["options"])
    for backend, paths in old["paths"].items():
        yield from (f"{backend} {path} is gone" for path in paths if path not in new["paths"].get(backend, ()))


def breaks(old, new):
    """What a program that was written against `old` could trip over in `new`. Additions are none."""
    judges = {
        "names": parameter_breaks,
        "attributes": parameter_breaks,
        "commands": command_breaks,
        "catalogue": op_breaks,
    }
    found = []
    for part, judge in judges.items():
        for name, was in old[part].items():
            found += [f"{name}: {each}" for each in (judge(was, new[part][name]) if name in new[part] else ["is gone"])]
    return found
