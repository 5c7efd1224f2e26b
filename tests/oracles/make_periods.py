"""Write tests/fixtures/periods: a Parquet file with pandas' periods, and how pandas prints each of them."""

import json
from pathlib import Path

import pandas as pd

OUT = Path(__file__).parent.parent / "fixtures" / "periods"
FREQUENCIES = ["Y", "Y-JUN", "Q", "Q-MAR", "M", "2M", "W", "W-WED", "D", "h", "min", "s"]
MOMENTS = ["2024-01-17 14:30:05", "1969-11-05 00:00:00", None]


def main() -> None:
    """Writes both fixtures."""
    OUT.mkdir(exist_ok=True)
    periods = {f"in {frequency}": pd.PeriodIndex(MOMENTS, freq=frequency) for frequency in FREQUENCIES}
    frame = pd.DataFrame({"text": list("abc"), **periods})
    printed = [
        {name: None if pd.isna(cell) else str(cell) for name, cell in row.items()} for _, row in frame.iterrows()
    ]
    (OUT / "printed.json").write_text(json.dumps(printed, indent=1) + "\n")
    # Fulmen does not spell periods of a millisecond.
    frame.assign(late=True, odd=pd.PeriodIndex(MOMENTS, freq="ms")).to_parquet(OUT / "periods.parquet")


if __name__ == "__main__":
    main()
