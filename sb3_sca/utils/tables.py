"""CSV output that is safe to open in a spreadsheet."""

import pandas as pd


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def to_csv(table: pd.DataFrame) -> bytes:
    escaped = table.map(_escape_formula).rename(columns=_escape_formula)
    return escaped.to_csv(index=False, float_format="%.8g").encode()
