"""Which samples train, validate and test, so that no sample that was trained on is ever scored.

A source has pools of samples: "all" if it is undivided, or else any of "train", "val" and "test".
What it lacks is held out of its training pool. Nothing here knows what a sample is.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import numpy as np

from zoo.data.groups import Groups, link
from zoo.data.holdout import deal_folds, hold_out, strata_of
from zoo.data.identity import SampleRecord, among, distinct
from zoo.data.rules import RULES, Rules
from zoo.data.split_names import SPLITS
from zoo.errors import UserError

log = logging.getLogger(__name__)

_NAMED_COPIES = 20
_TRAIN, _VAL, _TEST, _NOWHERE = range(4)


@dataclass(frozen=True)
class Pool:
    """Samples with their `targets`, and the `groups` that they may have.

    `fingerprints` identify their contents, `keys` decide the order in which they are held out,
    and `name` names one for a message. `account` says how they were read.
    """

    targets: np.ndarray
    fingerprints: Callable[[], np.ndarray]
    keys: Callable[[], np.ndarray]
    name: Callable[[int], str]
    account: str = ""
    groups: list[Groups] = field(default_factory=list)

    @cached_property
    def prints(self) -> np.ndarray:
        return self.fingerprints()

    def __len__(self) -> int:
        return len(self.targets)


class Shares(Protocol):
    """The `data.*` keys of the hold-out."""

    @property
    def val_fraction(self) -> float: ...
    @property
    def test_fraction(self) -> float: ...
    @property
    def split_seed(self) -> int: ...
    @property
    def folds(self) -> int | None: ...
    @property
    def fold(self) -> int | None: ...


@dataclass(frozen=True)
class Past:
    """What the weights in use have met, and what they are used for now.

    Their data was read by `rules`. A run that began in format 1 also keeps a `digest` of it.
    """

    record: SampleRecord = field(default_factory=SampleRecord)
    use: Literal["train", "resume", "evaluate"] = "train"
    rules: Rules = RULES
    digest: str | None = None


class Chosen(NamedTuple):
    """A split: some `rows` of a `pool`, and how they were chosen."""

    pool: str
    rows: np.ndarray
    account: str


class Division:
    """The splits of `pools`, of which each is read only when it is needed.

    `where` names the data. With `whole`, each split is all of an undivided pool, less what was
    trained on. None means that, unless the pool is the data that the weights were trained on.
    """

    def __init__(
        self,
        pools: Mapping[str, Pool],
        shares: Shares,
        where: str,
        past: Past | None = None,
        whole: bool | None = False,
    ) -> None:
        self._pools, self._shares, self._where, self._whole = pools, shares, where, whole
        self._past = past or Past()
        self._record = self._past.record
        self._ungrouped = not self._past.rules.groups and self._past.use == "resume"
        self._main = next((name for name in ("train", "all") if name in pools), None)
        self._chosen: dict[str, Chosen] = {}

    def __getitem__(self, split: str) -> Chosen:
        if split not in self._chosen:
            chosen = self._choose(split)
            self._chosen[split] = chosen if split == "train" else self._untrained(split, chosen)
        return self._chosen[split]

    def holds_out(self, split: str) -> bool:
        """Whether the split is cut from the training pool."""
        return not (self._is_given(split) or (split == "val" and self.validates_on_test()))

    def was_validated(self, split: str) -> bool:
        """Whether the weights were chosen on any of the split's samples."""
        return bool(self._record and self._record.holds("val", self._prints(self[split])).any())

    def has_test(self) -> bool:
        return "test" in self._pools or bool(self._shares.test_fraction)

    def validates_on_test(self) -> bool:
        shares = self._shares
        held_out = shares.val_fraction or shares.folds
        return "test" in self._pools and not ("val" in self._pools or held_out)

    def record(self) -> SampleRecord:
        """What a model has met once it has trained on these splits."""
        prints = {"train": self._trained, "val": self._prints(self["val"])}
        if self._main and "test" not in self._pools:
            prints["test"] = self._pools[self._main].prints[self._sides == _TEST]
        elif "test" in self._pools and self._past.use == "train":
            # A test split often has no labels, which matters only to one who asks for it.
            with suppress(UserError):
                prints["test"] = self._pools["test"].prints
        own = SampleRecord.of(**prints)
        return own if self._past.use == "train" else own | self._record

    def _choose(self, split: str) -> Chosen:
        pools, shares, main = self._pools, self._shares, self._main
        if self._is_given(split):
            return Chosen(split, np.arange(len(pools[split])), pools[split].account)
        if split == "val" and self.validates_on_test():
            test = pools["test"]
            return Chosen("test", np.arange(len(test)), f"the test split, {test.account}")
        if main is None:
            raise UserError(f"{self._where} has no {split} split. Add a {split} folder.")
        if main == "all" and (self._whole or (self._whole is None and not self.follows_record)):
            return Chosen(main, np.arange(len(pools[main])), pools[main].account)
        rows = np.flatnonzero(self._sides == SPLITS.index(split))
        if not len(rows):
            raise self._nothing_left(split)
        if split == "train":
            return Chosen(main, rows, pools[main].account)
        if self.follows_record:
            account = "those that the run held out"
            if left := len(pools[main]) - len(rows) if self._past.use == "evaluate" else 0:
                trained = self._record.holds("train", pools[main].prints).sum()
                account += f". Left out {left:,} others, of which it trained on {trained:,}"
            return Chosen(main, rows, account)
        if split == "val" and shares.folds:
            account = f"fold {shares.fold or 0} of {shares.folds} of the training split"
            account += ", in place of the data's val split" * ("val" in pools)
        else:
            share = getattr(shares, f"{split}_fraction")
            classes = " of each class" * (pools[main].targets.ndim == 1)
            account = f"held out{classes} (data.{split}_fraction={share})"
        return Chosen(main, rows, account + self._grouping())

    def _is_given(self, split: str) -> bool:
        if split == "val" and self._shares.folds:
            return split in self._pools and self._past.use == "evaluate" and not self.follows_record
        return split != "train" and split in self._pools

    @cached_property
    def follows_record(self) -> bool:
        """Whether the training pool is the data of the run, though moved, renamed or changed."""
        if self._past.use == "train" or self._ungrouped or not self._record or not self._main:
            return False
        if self._whole is False:
            return True
        prints = self._pools[self._main].prints
        trained, val, test = (self._record.holds(split, prints) for split in SPLITS)
        known = int(np.count_nonzero(trained | val | test))
        return bool(trained.any()) and 2 * known > min(len(prints), len(self._record))

    @cached_property
    def _sides(self) -> np.ndarray:
        """Where each sample of the training pool goes."""
        assert self._main
        pool, shares = self._pools[self._main], self._shares
        if self.follows_record:
            return self._recorded_sides(pool)
        folds = shares.folds
        fractions = [
            0 if "val" in self._pools or folds else shares.val_fraction,
            0 if "test" in self._pools else shares.test_fraction,
        ]
        if not any(fractions) and not folds:
            return np.zeros(len(pool), np.int8)
        if pool.groups[1:] and not (self._ungrouped or pool.groups[0].given):
            settings = " or ".join(groups.setting for groups in pool.groups)
            raise UserError(
                f"{self._where} has several kinds of repeated ids. Which must stay on one side of"
                f" a split? Set {settings}, or data.group_column=none."
            )
        groups = np.arange(len(pool)) if self._ungrouped else _link(pool)
        strata, keys = strata_of(pool.targets), pool.keys()
        met = self._record and not self._ungrouped
        trained = self._record.holds("train", pool.prints) if met else None
        sides = hold_out(strata, keys, groups, fractions, shares.split_seed, trained)
        if folds:
            rows = np.flatnonzero(sides == _TRAIN)
            within = np.searchsorted(rows, groups[rows])
            dealt = deal_folds(strata[rows], keys[rows], within, folds, shares.split_seed)
            sides[rows[dealt == (shares.fold or 0)]] = _VAL
        return sides

    def _recorded_sides(self, pool: Pool) -> np.ndarray:
        """No sample changes sides. A new one trains, unless its group was held out."""
        known = [self._record.holds(split, pool.prints) for split in SPLITS]
        sides = np.select(known, [_TRAIN, _VAL, _TEST], _TRAIN).astype(np.int8)
        if (new := ~np.any(known, axis=0)).any():
            groups = _link(pool)
            sides[new & among(groups, distinct(groups[sides != _TRAIN]))] = _NOWHERE
            if self._past.use == "resume":
                log.warning(
                    "The data differs: %d samples are new, first %s. None of them is held out.",
                    *(new.sum(), pool.name(int(new.argmax()))),
                )
        return sides

    @cached_property
    def _trained(self) -> np.ndarray:
        """The sorted fingerprints of the training samples, and the keys of their given groups."""
        if self._past.use == "evaluate" or not self._main or (self._whole and self._main == "all"):
            return self._record.train
        train = self["train"]
        groups = [g.keys[train.rows] for g in self._pools[train.pool].groups if g.given]
        return distinct(self._record.train, self._prints(train), *(k[k != 0] for k in groups))

    def _untrained(self, split: str, chosen: Chosen) -> Chosen:
        if not len(self._trained):
            return chosen
        pool, rows = self._pools[chosen.pool], chosen.rows
        copies = among(pool.prints[rows], self._trained)
        related = np.zeros(len(rows), bool)
        for groups in pool.groups:
            shared = self._share_a_group(pool, groups)[rows]
            if groups.given or (self._past.rules.groups and not groups.vague):
                related |= shared
            elif shared.any():
                message = "%d %s samples share an id with training. %s leaves them out."
                log.warning(message, shared.sum(), split, groups.setting)
        if not (left := copies | related).any():
            return chosen
        names = ", ".join(pool.name(row) for row in rows[left][:_NAMED_COPIES].tolist())
        names += ", …" * int(left.sum() > _NAMED_COPIES)
        what = "training samples or copies of them" + ", or of their groups" * int(related.any())
        found = f"{left.sum():,} of the {len(rows):,} {split} samples in {self._where} are {what}"
        if self._ungrouped:
            log.warning("%s. This older run keeps its splits; `zoo eval` leaves them out.", found)
            return chosen
        if left.all():
            mend = "Give other samples, or remove that split to have one held out"
            if self._past.use == "evaluate":
                mend = "Give other data, or score them as what they are with split=train"
            mend += ". To ignore groups, set data.group_column=none" * int(not copies.all())
            raise UserError(f"{found}, so no score would be held out: {names}. {mend}.")
        log.warning("%s, and are left out of the score: %s.", found, names)
        account = f"{chosen.account}, less {left.sum():,} that were trained on"
        return Chosen(chosen.pool, rows[~left], account)

    def _share_a_group(self, pool: Pool, groups: Groups) -> np.ndarray:
        """Which samples of `pool` are of a group that was trained on."""
        keys = [groups.keys[among(pool.prints, self._trained)]]
        # Another set's patient 17 is someone else, unless the user names the column.
        if self._main == "train" and (self._past.use != "evaluate" or self.follows_record):
            theirs = (g for g in self._pools["train"].groups if g.setting == groups.setting)
            keys += [g.keys[self["train"].rows] for g in theirs]
        shared = among(groups.keys, distinct(*keys, self._trained[: None if groups.given else 0]))
        return shared & (groups.keys != 0)

    def _prints(self, chosen: Chosen) -> np.ndarray:
        return self._pools[chosen.pool].prints[chosen.rows]

    def _grouping(self) -> str:
        assert self._main
        pool = self._pools[self._main]
        if self._ungrouped:
            return ""
        copies = len(pool) - len(distinct(pool.prints))
        kept = [f"{copies:,} copies"] * bool(copies) + [
            f"the {np.count_nonzero(distinct(groups.keys)):,} groups of {groups.setting}"
            for groups in pool.groups
        ]
        return f", keeping together {' and '.join(kept)}" if kept else ""

    def _nothing_left(self, split: str) -> UserError:
        assert self._main
        pool, start = self._pools[self._main], f"{self._where} has no {split} split"
        if self.follows_record and len(getattr(self._record, split)):
            mend = "To score other data, set whole=true"
            if self._past.use == "resume":
                mend = "Restore the data, or start a new run from these weights with weights="
            return UserError(f"{self._where} holds none of the run's {split} samples. {mend}.")
        if pool.targets.ndim == 1 and len(pool) == len(distinct(pool.targets)) > 2:
            return UserError(
                f"Each of the {len(pool):,} samples in {self._where} is a class of its own, so none"
                f" can be held out. Check the labels: {pool.account}."
            )
        if self._record and self._record.holds("train", pool.prints).all():
            return UserError(f"{start}: the weights were trained on all of it. Add new samples.")
        mend = (
            f"Add a {split} folder, or train with a data.{split}_fraction above 0 and more samples"
        )
        mend = "Lower data.folds" if split == "val" and self._shares.folds else mend
        if grouping := self._grouping() if split == "val" else "":
            off = "data.group_column=none and data.group_pattern=none turn groups off"
            return UserError(f"{start}{grouping}. {mend}{f'; {off}' * bool(pool.groups)}.")
        return UserError(f"{start}. {mend}.")


def _link(pool: Pool) -> np.ndarray:
    return link([pool.prints, *(groups.keys for groups in pool.groups)])
