"""Writes docs/reference.md from the public headers. With --check it fails if that page is out of date, or if the
programs in tests/api leave a public name unused."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/reference.md"
INTRODUCTION = """# Reference

Every public name, from the headers. `<halfstep/halfstep.h>` includes all but those of `apps/`. Those come from
`<halfstep/apps/train/train.h>` and `<halfstep/apps/data/data.h>`, and link as `halfstep::train` and `halfstep::data`.
[optim/optimizer.h](#optimoptimizerh) shows how to write an optimizer.
`python docs/tools/reference.py` writes this page.
"""

# What a user has no business with, and what only the compiler needs.
HIDDEN = [
    r"^namespace detail \{\n[^\n]*\n\}$",
    r"^namespace (halfstep::)?detail \{$.*?^\}  // namespace (halfstep::)?detail$",
    r"^( *) private:$.*?(?=^\1\};)",
    r"^  ///? For the library's own use.*?(?=^\};)",
    r"^(#|\}  // namespace|namespace halfstep \{)[^\n]*$",
]
BODY = r"(?<=\))((?: const| & noexcept)?)\s*(?::[^{};]*)? \{(?:[^\n]*\}$|\n(?: .*\n|\n)*?INDENT\}$)"


def public_headers(header: str, found: list[str]) -> list[str]:
    if header not in found:
        found.append(header)
        for included in re.findall(r'#include "halfstep/(.*)"', (ROOT / header).read_text()):
            public_headers(included, found)
    return found


def declarations(header: str) -> str:
    """The header with its comments, and without its insides."""
    text = (ROOT / header).read_text()
    for pattern in HIDDEN:
        text = re.sub(pattern, "", text, flags=re.MULTILINE | re.DOTALL)
    parts = re.split(r"(?m)^(?=(?:class|struct) )|(?<=^\};\n)", text)
    indents = ["  " if part.startswith(("class ", "struct ")) else "" for part in parts]
    text = "".join(
        re.sub(BODY.replace("INDENT", indent), r"\1;", part, flags=re.MULTILINE)
        for part, indent in zip(parts, indents, strict=True)
    )
    text = re.sub(r"(?m)^.*detail::.*\n", "", text)
    text = re.sub(r"(?m)^namespace (?:halfstep::)?(.*) \{$", r"// In hs::\1.", text)
    return re.sub(r"\n+\};", "\n};", re.sub(r"\n{3,}", "\n\n", text)).strip()


def names_in(code: str) -> set[str]:
    """Of types, functions, fields and enumerators, but not of parameters."""
    code = re.sub(r'//.*|".*?"|template <.*|requires .*|std::[\w:]+', "", code)
    while re.search(r"\([^()]*\)", code):
        code = re.sub(r"\([^()]*\)", "", code)
    return set(re.findall(r"\b[A-Za-z]\w*", code))


def main() -> int:
    layers = ["core", "autograd", "amp", "nn", "optim", "apps"]
    roots = ["halfstep.h", "apps/train/train.h", "apps/data/data.h"]
    headers = sorted({header for root in roots for header in public_headers(root, [])} - set(roots))
    headers.sort(key=lambda header: (layers.index(header.split("/")[0]), header.count("/") > 1, header))
    shown = {header: code for header in headers if (code := declarations(header))}
    page = INTRODUCTION + "".join(f"\n## {header}\n\n```c++\n{code}\n```\n" for header, code in shown.items())
    if "--check" not in sys.argv:
        PAGE.write_text(page)
        return 0

    used = set(re.findall(r"\w+", "".join(file.read_text() for file in (ROOT / "tests/api").glob("*.cpp"))))
    keywords = {"class", "struct", "enum", "public", "protected", "inline", "explicit", "virtual", "friend", "default"}
    keywords |= {"operator", "delete", "static", "constexpr", "final", "override", "noexcept", "nodiscard", "using"}
    keywords |= {"bool", "char", "T", "Dimensions", "Element", "Managed", "E", "Gates", "Outputs", "INT64_MAX"}
    unused = {name for code in shown.values() for name in names_in(code)} - used - keywords
    if unused:
        print(f"tests/api does not use these public names: {' '.join(sorted(unused))}", file=sys.stderr)
    if page != PAGE.read_text():
        print("docs/reference.md is out of date. Run: python docs/tools/reference.py", file=sys.stderr)
    return 1 if unused or page != PAGE.read_text() else 0


if __name__ == "__main__":
    sys.exit(main())
