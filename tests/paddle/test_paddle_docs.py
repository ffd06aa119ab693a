"""The op table in docs/paddle.md comes from the registry. Run this file with python to bring it up to date."""

import sys
from collections import defaultdict
from pathlib import Path

from graphferry.readers import paddle

PAGE = Path(__file__).parents[2] / "docs" / "paddle.md"
MARK = "<!-- From here on, the page is written by: python tests/paddle/test_paddle_docs.py -->\n"


def table(heading, groups):
    rows = (f"| {key} | {', '.join(f'`{name}`' for name in names)} |\n" for key, names in sorted(groups.items()))
    return f"\n| {heading} | Ops |\n|---|---|\n{''.join(rows)}"


def current_page():
    read, refused = defaultdict(list), defaultdict(list)
    for name, reason in paddle.support().items():
        if reason:
            refused[reason[0].upper() + reason[1:]].append(name)
        else:
            read[sys.modules[paddle.CONVERTERS[name].__module__].__doc__.split(".")[0]].append(name)
    count = sum(map(len, read.values()))
    return (
        f"{PAGE.read_text('utf-8').partition(MARK)[0]}{MARK}\nThese {count} names are read:\n{table('Family', read)}"
        f"\nAny other is refused. These are refused for a reason of their own:\n{table('Reason', refused)}"
    )


def test_op_table_is_current():
    assert PAGE.read_text("utf-8") == current_page(), f"run python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
