"""Every metric against scikit-learn's, on seeded draws with ties, gaps and absent classes."""

import multiprocessing
import warnings
from copy import deepcopy
from functools import cache

import numpy as np
import pytest
import torch
import torch.distributed as dist
from sklearn import metrics as sk
from torch import nn

from zoo.reports.ranking import Ranking
from zoo.tasks.supervised import SupervisedTask
from zoo.tasks.targets.classes import Classes
from zoo.tasks.targets.numbers import Numbers
from zoo.tasks.targets.tags import Tags
from zoo.training.distributed import Ranks
from zoo.training.metrics import format_baseline, without_split
from zoo.training.recipe import Recipe

SEEDS = range(15)


def draw(seed, least_width):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 60), random.integers(least_width, 8)
    outputs = random.normal(size=shape).astype(np.float32)
    return random, list("abcdefg"[: shape[1]]), outputs


def classes_case(seed):
    random, names, outputs = draw(seed, 2)
    outputs = outputs[random.integers(len(outputs), size=len(outputs))]  # Repeats tie.
    true = random.integers(len(names), size=len(outputs))
    scores, predicted = torch.tensor(outputs).double().softmax(1).numpy(), outputs.argmax(1)
    every = range(len(names))
    expected = {
        "loss": sk.log_loss(true, scores, labels=every),
        "top1": sk.accuracy_score(true, predicted),
        "f1": sk.f1_score(true, predicted, average="macro"),
        "balanced_accuracy": sk.balanced_accuracy_score(true, predicted),
        "baseline_top1": max(sk.accuracy_score(true, [c] * len(true)) for c in every),
    }
    if len(names) >= 5:
        expected["top5"] = sk.top_k_accuracy_score(true, scores, k=5, labels=every)
    ranked = [(true == c, scores[:, c]) for c in ([1] if len(names) == 2 else every)]
    return Classes(names), outputs, true, expected | ranking_scores(ranked)


def tags_case(seed):
    random, names, outputs = draw(seed, 1)
    outputs = outputs.round(1)
    true = with_gaps(random, 1.0 * (random.random(outputs.shape) < random.random(len(names))))
    scores = torch.tensor(outputs).double().sigmoid().numpy()
    pairs = known_pairs(true, scores)
    f1 = [sk.f1_score(t, s >= 0.5) for t, s in pairs if t.any() or (s >= 0.5).any()]
    losses = [sk.log_loss(*pair, labels=[0, 1]) for pair in known_pairs(true.T, scores.T)]
    expected = {"loss": np.mean(losses), "f1": np.mean(f1 or 0), **ranking_scores(pairs)}
    if "map" in expected:
        expected["baseline_map"] = ranking_scores([(t, 0 * s) for t, s in pairs])["map"]
    return Tags(names), outputs, true, expected


def numbers_case(seed):
    random, names, outputs = draw(seed, 1)
    std = 10.0 ** random.integers(-9, 9, len(names))
    mean = std * 10.0 ** random.integers(0, 7, len(names))
    true = with_gaps(random, (outputs + random.normal(size=outputs.shape)) * std + mean)
    pairs = known_pairs(true, outputs * std + mean)
    standard = known_pairs(((true - mean) / std).T, outputs.T)
    expected = {
        "loss": [sk.mean_squared_error(*pair) for pair in standard],
        "mae": [sk.mean_absolute_error(*pair) for pair in pairs],
        "rmse": [sk.root_mean_squared_error(*pair) for pair in pairs],
        "r2": [sk.r2_score(t, p) if len(t) > 1 else 0 for t, p in pairs],
        "baseline_rmse": [sk.root_mean_squared_error(t, 0 * t + t.mean()) for t, _ in pairs],
    }
    targets = Numbers(names, mean.tolist(), std.tolist())
    return targets, outputs, true, {name: np.mean(values) for name, values in expected.items()}


CASES = (classes_case, tags_case, numbers_case)


def with_gaps(random, true):
    gaps = random.random(true.shape) < random.choice([0, 0.3])
    return np.where(gaps & ~gaps.all(1, keepdims=True), np.nan, true)


def known_pairs(true, predicted):
    pairs = [(t[~np.isnan(t)], p[~np.isnan(t)]) for t, p in zip(true.T, predicted.T, strict=True)]
    return [pair for pair in pairs if len(pair[0])]


def ranking_scores(pairs):
    scores = {
        "auc": [sk.roc_auc_score(t, s) for t, s in pairs if t.any() and not t.all()],
        "map": [sk.average_precision_score(t, s) for t, s in pairs if t.any()],
    }
    return {name: np.mean(values) for name, values in scores.items() if values}


def scored(targets, outputs, true, ranks):
    task = SupervisedTask(nn.Identity(), Recipe(), targets)
    task.ranks = ranks
    task.start_evaluation()
    mine = torch.arange(len(true))[ranks.rank :: ranks.size]
    for batch in mine.split(7) if len(mine) else ():
        task.validation_step((torch.tensor(outputs)[batch], torch.tensor(true)[batch]), 0)
    task._finish_evaluation("val")
    assert task.rows["sample"].tolist() == list(range(len(true)))
    return task.metrics


@cache
def draws(case):
    """scikit-learn takes longer over them than we do, so the tests and their ranks share them."""
    with warnings.catch_warnings(action="ignore"):
        return [case(seed) for seed in SEEDS]


def check(case, ranks):
    for seed, (targets, outputs, true, expected) in enumerate(deepcopy(draws(case))):
        actual = without_split(scored(targets, outputs, true, ranks))
        assert actual == pytest.approx(expected | {"count": len(true)}, rel=1e-6, abs=0), seed


@pytest.mark.parametrize("case", CASES)
def test_on_one_rank(case):
    check(case, Ranks())


def check_as_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    for case in CASES:
        check(case, Ranks(distributed=True))


def test_on_two_ranks(tmp_path):
    assert all(map(draws, CASES))
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=check_as_rank, args=(r, tmp_path / "store")) for r in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("average", ["binary", "macro"])
def test_curves_and_the_best_threshold(seed, average):
    random = np.random.default_rng(seed)
    scores = random.integers(1, 12, 40) / 12
    true = random.random(40) < scores
    ranking = Ranking.of(torch.tensor(true), torch.tensor(scores))
    np.testing.assert_allclose(
        ranking.roc(), sk.roc_curve(true, scores, drop_intermediate=False)[:2]
    )
    np.testing.assert_allclose(
        ranking.precision, sk.precision_recall_curve(true, scores)[0][-2::-1]
    )
    best = max(sk.f1_score(true, scores >= score, average=average) for score in set(scores))
    chosen = scores >= ranking.best_threshold(both_classes=average == "macro")
    assert sk.f1_score(true, chosen, average=average) == pytest.approx(best)


def test_a_model_that_finds_no_defect_is_told_so():
    true, outputs = np.arange(20) // 19, np.tile(np.float32([1, 0]), (20, 1))
    assert format_baseline(scored(Classes("ab"), outputs, true, Ranks())) == (
        "top-1 95.00% by always answering the commonest class. The model's top-1 is no better."
    )
    assert format_baseline({"val/rmse": 1, "val/baseline_rmse": 2}).endswith("the mean")
