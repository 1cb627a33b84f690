"""Writes api.md from the docstrings: python docs/generate_api.py"""

import inspect
import re
from pathlib import Path

import shbjax


def signature(name, thing):
    """The call's shape, without annotations."""
    if inspect.isclass(thing) and issubclass(thing, BaseException | int):
        return name
    found = inspect.signature(thing)
    kept = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(found.replace(parameters=kept, return_annotation=found.empty))
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", text)


def markdown(docstring):
    """Google-style sections become lists, and doctests become code blocks."""
    text = re.sub(r"^(>>>.*(?:\n.+)*)", r"```pycon\n\1\n```", docstring, flags=re.M)
    text = re.sub(r"^(Args|Attributes|Returns):\n", r"\1:\n\n", text, flags=re.M)
    text = re.sub(r"^    (\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ {4}( {4})?", lambda found: "  " if found[1] else "", text, flags=re.M)


def entry(name, thing, level="###"):
    if not callable(thing) and not isinstance(thing, property):
        return []
    shape = f"`{signature(name, thing)}`\n\n" if callable(thing) else ""
    parts = [f"{level} {name}\n\n{shape}{markdown(inspect.cleandoc(thing.__doc__))}"]
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        own = inspect.isfunction(value) or isinstance(value, property)
        if own and value.__doc__ and not member.startswith("_"):
            parts += entry(f"{name}.{member}", value, "####")
    return parts


def reference():
    parts = ["# API reference\n\nGenerated from the docstrings by `python docs/generate_api.py`."]
    for module in shbjax, shbjax.schedules, shbjax.problems, shbjax.theory, shbjax.plot:
        parts.append(f"## {module.__name__}\n\n{inspect.cleandoc(module.__doc__)}")
        for name in sorted(module.__all__, key=str.lower):
            parts += entry(name, getattr(module, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference())
