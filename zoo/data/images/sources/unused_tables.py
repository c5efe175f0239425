"""Tables and lists that lie beside class folders, and say what the folders don't."""

import logging
from pathlib import Path

from zoo.data.images.options import ImageOptions
from zoo.data.images.sources.files import Folder
from zoo.data.images.sources.picture_index import PictureIndex
from zoo.data.images.sources.table_files import sibling
from zoo.data.images.sources.tables import open_table
from zoo.data.split_names import SPLITS, split_in
from zoo.data.tables import columns
from zoo.errors import UserError

log = logging.getLogger(__name__)


def check_unused(
    tables: list[Path], folder: Folder, root: Folder, options: ImageOptions, holds_out: bool
) -> None:
    """Refuse to ignore a table's other labels, nor where we hold out, its splits or groups."""
    pictures = PictureIndex({"all": folder})
    for path in dict.fromkeys(tables):
        if more := _beyond_folders(path, pictures, root, options, holds_out):
            mend = "set data.layout=classes" if folder is root else "move the table away"
            raise UserError(
                f"{path} has {more[0]} for the pictures in {folder.path}. To go by the folders"
                f" alone, {mend}. To use it, set {more[1]}"
            )


def _beyond_folders(
    path: Path, pictures: PictureIndex, root: Folder, options: ImageOptions, holds_out: bool
) -> tuple[str, str] | None:
    """What it has, and the keys that would use it."""
    use = f"data.labels={path}"
    try:
        table, file, free = open_table(path, pictures, options)
        found = pictures.find(table.columns[file], ["all"] * len(table.lines), path.parent)
    except UserError:
        log.warning("%s is not used: the labels are the folders' names. See data.labels.", path)
        return None
    table = table.take([row for row, picture in enumerate(found) if picture >= 0])
    folders = [pictures.paths[picture].partition("/")[0] for picture in found if picture >= 0]
    if not folders:
        return None
    if holds_out and (own := split_in(path.stem)) in ("val", "test"):
        lists = {split: path if split == own else sibling(path, split) for split in SPLITS}
        named = {s: other.relative_to(root.path).as_posix() for s, other in lists.items() if other}
        return "splits", " ".join(f"data.{split}_split={name}" for split, name in named.items())
    splits = [i for i in columns.split_columns(table, free) if len(set(table.columns[i])) > 1]
    same = [i for i in free if columns.one_to_one(table.columns[i], folders)]
    others = [i for i in free if i not in same and i not in splits]
    if holds_out and set(splits) - set(same):
        return "splits", use
    if holds_out and (groups := columns.read_groups(table, others, options.group_column, same)):
        return "groups", f"{use} {groups[0].setting}"
    if others and not same:
        lone = not others[1:] and 2 * len(set(table.columns[others[0]])) <= len(folders)
        if lone or columns.headed_labels(table, others):
            return "other labels", use
        log.warning("%s is not used: the labels are the folders' names. See data.labels.", path)
    return None
