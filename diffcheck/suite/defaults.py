"""A project's defaults for the options, from `[tool.diffcheck]` in the nearest pyproject.toml."""

import tomllib
from pathlib import Path
from typing import Any

from diffcheck.errors import UsageError, require_known

_NAMES = "a list of names"
_KINDS = {
    **dict.fromkeys(("backends", "paths", "dtypes", "precision", "modules", "require"), _NAMES),
    **dict.fromkeys(("device", "effort", "out"), "a string"),
    **dict.fromkeys(("examples", "seed"), "a whole number"),
    "strict": "true or false",
    "workers": 'a whole number or "auto"',
}


def _checked(key: str, value: Any, folder: Path) -> Any:
    """The value as the command line would give it."""
    match _KINDS[require_known("key", key, _KINDS)], value:
        case ("a list of names", str()):
            return _checked(key, value.replace(",", " ").split(), folder)
        case ("a list of names", list()) if all(isinstance(each, str) for each in value):
            return value if key in ("precision", "modules", "require") else ",".join(value)
        case ("a string", str()):
            return str(folder / value) if key == "out" else value
        case ("true or false", bool()):
            return value
        case (kind, int()) if kind.startswith("a whole number") and not isinstance(value, bool):
            return str(value) if key == "workers" else value
        case (_, "auto") if key == "workers":
            return value
    raise UsageError(f"{key} is {value!r}. Give {_KINDS[key]}.")


def project_defaults() -> dict[str, Any]:
    candidates = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    if (path := next((each for each in candidates if each.is_file()), None)) is None:
        return {}
    try:
        table = tomllib.loads(path.read_text("utf-8-sig")).get("tool", {}).get("diffcheck", {})
        return {key: _checked(key, value, path.parent) for key, value in table.items()}
    except UsageError as error:
        raise UsageError(f"{path}, [tool.diffcheck]: {error}") from None
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path}: can't be read: {error}. Make it UTF-8 TOML, with tables under [tool].") from None
