"""Prints figures side by side for several sizes."""

from collections.abc import Mapping, Sequence


def print_growth(
    sizes: Sequence[int], columns: Sequence[Mapping[str, float]], unit: str = "submissions"
) -> None:
    """A row for each figure, which ends in the ratio of the last size's to the first's."""
    print(f"{unit:<48}{''.join(f'{size:>10,}' for size in sizes)}     ratio")
    for label in columns[0]:
        row = [column[label] for column in columns]
        print(f"{label:<48}{''.join(f'{n:>10.2f}' for n in row)}{row[-1] / row[0]:>9.2f}x")
