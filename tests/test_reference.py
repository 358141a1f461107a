"""docs/reference.md is made from the docstrings. `make reference` writes it."""

import importlib
import inspect
import re
from pathlib import Path

PACKAGES = ("", ".ops", ".layers", ".quantization", ".utils", ".compilation", ".probe", ".evaluation")
MODULES = [f"mindiesd{name}" for name in (*PACKAGES, ".integrations.sparsify", ".integrations.distributed")]


def signature(value):
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return ""
    found = inspect.signature(value)
    plain = [x.replace(annotation=x.empty) for x in found.parameters.values() if x.name != "self"]
    return str(found.replace(parameters=plain, return_annotation=found.empty))


def markdown(docstring):
    """Turns the sections `Args:`, `Returns:` and `Raises:` into lists."""
    text, *sections = re.split(r"^(\w+):\n", inspect.cleandoc(docstring or ""), flags=re.MULTILINE)
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        body = re.sub(r"^    ([*\w]+): ", r"- `\1`: ", body, flags=re.MULTILINE)
        text += f"**{title}**\n\n" + re.sub(r"^ +", "", body, flags=re.MULTILINE)
    return text


def entries(name, value, level):
    docstring = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    is_generated = (docstring or "").startswith(f"{value.__name__}(")  # as a dataclass's is
    yield f"{'#' * level} {name}\n\n`{name}{signature(value)}`\n\n{markdown(None if is_generated else docstring)}"
    for member in vars(value) if inspect.isclass(value) else ():
        if member[0] != "_" and inspect.isroutine(method := getattr(value, member)) and method.__doc__:
            yield from entries(f"{name}.{member}", method, level + 1)


def reference():
    parts, seen = ["# Reference\n\n`make reference` writes this page from the docstrings."], set()
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## {module.__name__}")
        for name in module.__all__:
            value = getattr(module, name)
            if (inspect.isclass(value) or inspect.isfunction(value)) and value not in seen:
                seen.add(value)
                parts += entries(name, value, 3)
    return "\n\n".join(part.strip() for part in parts) + "\n"


def test_the_reference_is_current():
    assert (Path(__file__).parents[1] / "docs/reference.md").read_text() == reference(), "run `make reference`"


if __name__ == "__main__":
    print(reference(), end="")
