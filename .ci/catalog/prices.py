"""Writes the installed genai-prices package's table as JSON: prices.py FOLDER.

The format is the project's own "v2" feed, which its Rust crate reads. Each model has a line to
itself, so that a refresh can be reviewed. price_table.rs finds the providers by this layout.
"""

import dataclasses
import json
import sys
from datetime import date, time
from decimal import Decimal
from importlib.metadata import distribution
from pathlib import Path

from genai_prices.data import providers
from genai_prices.types import ModelPrice

# Prose, and the rules for reading usage from a response, which workflow-agents does itself.
UNUSED = {"description", "price_comments", "pricing_urls", "extractors", "deprecated"}


def plain(value: object) -> object:
    """What `json` should write for one of the package's own types."""
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, (date, time)):
        return value.isoformat()
    if isinstance(value, ModelPrice) or dataclasses.is_dataclass(value):
        # The fields `or_` and `and_` are `or` and `and` in the feed.
        fields = {name.rstrip("_"): field for name, field in vars(value).items()}
        return {
            name: field
            for name, field in fields.items()
            if field is not None and name not in UNUSED and not name.startswith("_")
        }
    raise TypeError(f"the table has a {type(value).__name__}, which this script does not know")


def line(value: object) -> str:
    return json.dumps(value, default=plain, separators=(",", ":"))


def write(folder: Path) -> None:
    entries = []
    for provider in providers:
        head = json.loads(line(provider))
        models = ",\n".join(line(model) for model in head.pop("models"))
        entries.append(f'{line(head).removesuffix("}")},"models":[\n{models}\n]}}')
    (folder / "table.json").write_text("[\n" + ",\n".join(entries) + "\n]\n", encoding="utf-8")

    package = distribution("genai-prices")
    licence = package.read_text("licenses/LICENSE")
    if licence is None:
        sys.exit("genai-prices no longer has its licence in licenses/LICENSE")
    credit = f"table.json is the data of genai-prices {package.version}, under this licence:"
    (folder / "LICENSE").write_text(f"{credit}\n\n{licence}", encoding="utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
