"""Which column of a table names the pictures. Row numbers and numeric labels can seem to."""

from collections.abc import Callable, Collection

from zoo.data.images.sources.files import is_picture
from zoo.data.images.sources.picture_index import PictureIndex, stem
from zoo.data.labels import LABEL_HEADINGS, is_number
from zoo.data.tables.columns import has_row_numbers, is_headed_index
from zoo.data.tables.reading import FILE_HEADING
from zoo.data.tables.table import Table
from zoo.errors import UserError


def find_file_column(table: Table, pictures: PictureIndex, taken: Collection[int]) -> int:
    """The one column that could name the pictures, or the one whose cells or heading settle it."""
    free = [i for i in range(len(table.columns)) if i not in taken]
    known = {i: set(filter(pictures.knows, set(table.columns[i]) - {""})) for i in free}
    free = [i for i in free if table.key(i) not in LABEL_HEADINGS or any(map(is_picture, known[i]))]
    if not (rivals := [i for i in free if known[i]]):
        raise no_file_column(table, pictures)

    def headed(i: int) -> bool:
        return bool(FILE_HEADING.fullmatch(table.key(i)))

    def varied(i: int) -> bool:
        return 2 * len(set(table.columns[i])) > sum(map(bool, table.columns[i]))

    def plain_id(i: int) -> bool:
        """Beside the id, the others only count the rows, or name few pictures by chance."""
        others = (j for j in rivals if j != i and not has_row_numbers(table, j))
        alone = all(2 * len(known[j]) < len(known[i]) for j in others)
        return table.key(i) == "id" and not has_row_numbers(table, i) and alone

    most = max(len(known[i]) for i in rivals)
    signs: list[Callable[[int], bool]] = [
        lambda i: headed(i) or varied(i),  # Labels repeat, and file names hardly do.
        lambda i: not all(map(is_number, known[i])) and 2 * len(known[i]) >= most,
        headed,
        lambda i: not (is_headed_index(table, i) and "id" in map(table.key, rivals)),
        plain_id,
    ]
    for sign in signs:
        rivals = list(filter(sign, rivals)) or rivals
    # Of columns that name the same picture in every row, the one that says the most.
    first = max(rivals, key=lambda i: sum(map(len, table.columns[i])))
    rivals = [first, *(i for i in rivals if not _same(table.columns[first], table.columns[i]))]
    if not headed(first) and (has_row_numbers(table, first) or is_headed_index(table, first)):
        # The real names may all be of missing pictures.
        named = table.key(first) == "id"
        rivals += [
            i for i in free if i not in rivals and (headed(i) or _like_names(table, i, named))
        ]
    if len(set(rivals)) > 1:
        names = " or ".join(table.name(column) for column in sorted(set(rivals)))
        raise UserError(
            f"Several columns of {table.path} could name the pictures. Set data.file_column to"
            f" {names}."
        )
    return first


def no_file_column(table: Table, pictures: PictureIndex) -> UserError:
    example = next((name for name in pictures.paths if not name.isascii()), None)
    hint = f" It was read as {table.encoding}: see data.encoding." if example else ""
    return UserError(
        f"No column of {table.path} names a picture in the folder, such as"
        f" {example or pictures.paths[0]}. It needs a column of file names and one of"
        f" labels.{hint}"
    )


def _same(fuller: list[str], cells: list[str]) -> bool:
    return fuller is cells or all(
        stem(a) == stem(b) and ("/" not in b or a.endswith(b))
        for a, b in zip(fuller, cells, strict=True)
    )


def _like_names(table: Table, column: int, only_with_suffix: bool) -> bool:
    cells = table.columns[column]
    numbers = len(set(cells)) == len(cells) and all(map(str.isdecimal, cells))
    ids = (numbers and not is_headed_index(table, column)) or table.key(column) == "id"
    return all(map(is_picture, cells)) or (ids and not only_with_suffix)
