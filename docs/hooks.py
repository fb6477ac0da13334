"""MkDocs hooks that fill in the command's flags and the examples, and typeset the equations."""

import html
import re
from pathlib import Path

from latex2mathml.converter import convert

from coarsefine.cli.options import ARGUMENTS, COMMANDS
from coarsefine.cli.parsing import help_of, title_of

EXAMPLES = Path(__file__).parents[1] / "examples"
EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def flags() -> str:
    """Return a section for each command. Options that several share are listed with the first."""
    lines, first_command = [], {}
    for name, command in COMMANDS.items():
        lines += [f"## {name}", "", command.summary, ""]
        lines += [f"- `{key.upper()}`: {ARGUMENTS[key]}" for key in command.arguments]
        for group in command.groups:
            first = first_command.setdefault(group, name)
            lines += ["", f"**{title_of(group)}**"]
            if first != name:
                lines.append(f"as for [`{first}`](#{first}).")
                continue
            lines += ["", "| Flag | Meaning |", "| --- | --- |"]
            for key, text in help_of(group).items():
                lines.append(f"| `--{key.replace('_', '-')}` | {text} |")
        lines.append("")
    return "\n".join(lines)


def examples() -> str:
    files = sorted(EXAMPLES.glob("*.py"))
    return "\n".join(f"## `{f.name}`\n\n```python\n{f.read_text('utf-8')}```\n" for f in files)


def on_page_markdown(markdown: str, **_) -> str:
    return markdown.replace("<!-- flags -->", flags()).replace("<!-- examples -->", examples())


def on_page_content(content: str, **_) -> str:
    """Turn LaTeX into MathML, which a browser shows without fetching a script."""

    def typeset(found: re.Match) -> str:
        display = "block" if found[1] == "div" else "inline"
        return convert(html.unescape(found[2]), display=display)

    return EQUATION.sub(typeset, content)
