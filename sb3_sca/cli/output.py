"""Print tables to the terminal."""

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Column, Table

from sb3_sca.evaluation.summary import format_cost


def print_table(frame: pd.DataFrame) -> None:
    table = Table(Column(no_wrap=True), box=box.SIMPLE_HEAD)
    cells = frame.map(lambda value: value if isinstance(value, str) else format_cost(value))
    for column, texts in cells.items():  # headings may wrap, but cells must not
        table.add_column(str(column), justify="right", min_width=max(map(len, texts), default=0))
    for name, row in cells.iterrows():
        table.add_row(str(name), *row)
    Console(markup=False).print(table)
