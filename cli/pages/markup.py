"""Builds HTML in which a plain string is always text. Only `tag` makes markup."""

import html
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..output.terminal import Line, plain_text


@dataclass(frozen=True)
class Element:
    name: str
    attributes: dict[str, object]
    children: tuple["Element | str", ...]


Content = Element | str | Iterable["Content"]


def tag(name: str, *content: Content, **attributes: object) -> Element:
    """`class_="a"` gives `class="a"`, and `text_anchor` gives `text-anchor`."""
    spelled = {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items()}
    return Element(name, spelled, tuple(_flattened(content)))


def _flattened(content: Iterable[Content]) -> Iterable[Element | str]:
    for part in content:
        if isinstance(part, Element | str):
            yield part
        else:
            yield from _flattened(part)


def written(node: Element | str, hide: Callable[[str], str]) -> str:
    """`hide` masks the secrets in each text, before that is escaped."""
    if isinstance(node, str):
        text = plain_text([Line(hide(node))])
        # A file's name need not be valid UTF-8.
        return html.escape(text.encode(errors="backslashreplace").decode())
    attributes = "".join(f' {key}="{html.escape(str(value))}"' for key, value in node.attributes.items())
    inside = "".join(written(child, hide) for child in node.children)
    return f"<{node.name}{attributes}>{inside}</{node.name}>"
