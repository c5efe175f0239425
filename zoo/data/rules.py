"""The rules that decide which samples a run's data has, and which of them are held out."""

from typing import NamedTuple


class Rules(NamedTuple):
    """A new run has them all. A resumed run keeps those that it began with, and so its splits."""

    #: A file or a shard's member with an unknown suffix is a picture if it begins as one.
    odd_suffixes: bool = True
    #: Masks beside their pictures are no samples.
    skip_masks: bool = True
    #: Nor are the charts in our own runs' folders.
    skip_runs: bool = True
    #: A link in a shard stands for the member that it names.
    shard_links: bool = True
    #: A gap in numbered shards is an error.
    shard_numbers: bool = True
    #: A key that names a column asks for a table, and is an error without one.
    column_keys: bool = True
    #: `data.labels=train.csv` brings the val and test tables beside it.
    sibling_tables: bool = True
    #: Copies and groups stay on one side of a split.
    groups: bool = True
    #: A language model's validation leaves out the passages that it trains on.
    passages: bool = True
    #: Its rarest tokens stand in for `<unk>`, so that it learns that one.
    stand_ins: bool = True


RULES = Rules()
