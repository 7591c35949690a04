"""Rewrite the table of keys that ends docs/reference/configuration.md, from the schema."""

import json
from pathlib import Path

from reasoning_grpo.config.schema import KEYS

HEADER = "| Key | Class | Default | Meaning |\n|---|---|---|---|\n"


def main() -> None:
    page = Path(__file__).parents[1] / "docs" / "reference" / "configuration.md"
    rows = []
    for name, key in KEYS.items():
        default = "required" if key.field.is_required() else f"`{json.dumps(key.field.default).strip(chr(34))}`"
        rows.append(f"| `{name}` | {key.kind} | {default} | {key.field.description} |\n")
    page.write_text(page.read_text().partition(HEADER)[0] + HEADER + "".join(rows))


if __name__ == "__main__":
    main()
