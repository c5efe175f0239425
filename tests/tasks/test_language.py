"""The language task from the command line: train, evaluate, generate and foreign weights."""

import json
import math
import re

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F

import zoo
from zoo.cli import main
from zoo.errors import UserError
from zoo.tasks.generation import continue_text
from zoo.tasks.language import LanguageTask
from zoo.training.recipe import Recipe
from zoo.weights.checkpoint import read_checkpoint
from zoo.weights.vocabulary import Vocabulary

LINE = "one two three four five six seven\n"
SMALL = ["model.hidden_size=24", "model.embedding_size=8", "data.batch_size=4", "data.steps=10"]
ON_CPU = "trainer.accelerator=cpu"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for name, text in {"train": LINE * 100, "valid": LINE * 5, "test": LINE + "one eight"}.items():
        (folder / f"{name}.txt").write_text(text)
    return folder


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "words"
    keys = [f"data.root={corpus}", "data.tokens=words", "optim.lr=0.05", "trainer.max_epochs=2"]
    assert main(["train", "model=qrnn", *SMALL, *keys, ON_CPU, f"out={out}"]) == 0
    return out


def metrics_in(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_training_learns_and_reports(run):
    metrics = metrics_in(run)
    assert metrics["val/count"] == 40 and metrics["val/perplexity"] < 1.5
    assert metrics["val/perplexity"] == pytest.approx(math.exp(metrics["val/loss"]))
    events = EventAccumulator(str(run)).Reload()
    assert {"val/perplexity", "train/tokens_per_second"} <= set(events.Tags()["scalars"])
    sample = events.Tensors("val/sample/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert "two three" in sample and all(line[:4] == "    " for line in sample.splitlines())


def test_perplexity_is_exact_over_every_token(run, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.data.text.streams.EvaluationStream._steps", 4)
    assert main(["eval", f"ckpt={run}", "split=test", ON_CPU, f"out={tmp_path}"]) == 0
    vocabulary = Vocabulary.from_dict(read_checkpoint(run).vocabulary)
    words = f"<eos> {LINE} <eos> one <unk> <eos>".split()
    ids = torch.tensor([vocabulary.tokens.index(word) for word in words])
    loss = F.cross_entropy(zoo.load(run)(ids[:-1, None])[0][:, 0], ids[1:])
    metrics = metrics_in(tmp_path)
    assert metrics["test/count"] == 11
    assert metrics["test/perplexity"] == pytest.approx(loss.exp().item(), rel=1e-5)


def test_the_task_carries_its_state_between_batches():
    model = zoo.create_model("qrnn", 9, embedding_size=4, hidden_size=6).eval()
    task = LanguageTask(model, Recipe(), Vocabulary("chars", "abcdefghi"), batch_size=2)
    task.begin()
    text = torch.randint(9, (9, 2))
    task.loss(text[:4], text[1:5])[0].backward()
    second, _ = task.loss(text[4:8], text[5:])
    second.backward()
    torch.testing.assert_close(second, model.score(text[:-1], text[1:]).losses[4:].mean())


def generate(capsys, *keys):
    capsys.readouterr()
    assert main(["generate", ON_CPU, *keys]) == 0
    return capsys.readouterr().out


def test_generate(run, capsys):
    greedy = [f"ckpt={run}", "prompt=one two three four five", "length=5"]
    assert generate(capsys, *greedy, "temperature=0") == LINE + "one two\n"
    assert generate(capsys, *greedy, "top_k=1", "temperature=9") == LINE + "one two\n"
    assert generate(capsys, *greedy, "top_p=0.01", "temperature=9") == LINE + "one two\n"
    wild = [f"ckpt={run}", "prompt=[1,2] ${x}: 007", "temperature=50"]
    first, again, other = (generate(capsys, *wild, f"seed={seed}") for seed in (1, 1, 2))
    assert first == again != other
    assert first.startswith("[1,2] ${x}: 007") and "<unk>" not in first


@pytest.mark.parametrize("key", ["temperature=-1", "top_k=0", "top_p=0", "length=many", "seed=0.5"])
def test_generate_refuses_bad_values(run, capsys, key):
    assert main(["generate", f"ckpt={run}", key]) != 0
    assert key.split("=")[0] in capsys.readouterr().err


def test_samples_follow_the_tempered_softmax():
    model = zoo.create_model("qrnn", 3, embedding_size=1, num_layers=1, window=1).eval()
    with torch.no_grad():
        model.decoder.weight.zero_()
        model.decoder.bias.copy_(torch.tensor([1.0, 2.0, 1.0]).log())
    before = torch.get_rng_state()
    text = continue_text(model, Vocabulary("chars", "abc"), "", 900, temperature=0.5)
    assert [text.count(c) / 900 for c in "abc"] == pytest.approx([1 / 6, 4 / 6, 1 / 6], abs=0.05)
    assert torch.equal(before, torch.get_rng_state())


def test_fine_tuning_keeps_the_weights_shape_and_vocabulary(run, tmp_path):
    (tmp_path / "new.txt").write_text("three two one zero\n" * 600)
    keys = [f"weights={run}", f"data.root={tmp_path / 'new.txt'}", "trainer.max_steps=1", ON_CPU]
    assert main(["train", "model=qrnn", *keys, f"out={tmp_path / 'run'}"]) == 0
    before, after = read_checkpoint(run), read_checkpoint(tmp_path / "run")
    assert (after.vocabulary, after.options) == (before.vocabulary, before.options)


def train_the_recipe(corpus, out, *keys):
    common = [f"data.root={corpus}", *SMALL, "optim.lr=3", "trainer.check_val_every_n_epoch=1"]
    assert main(["train", "experiment=qrnn_ptb", *common, *keys, f"out={out}"]) == 0
    return read_checkpoint(out / "checkpoints" / "last.ckpt")


def test_the_ptb_recipe_averages_from_half_way(corpus, tmp_path):
    last = train_the_recipe(corpus, tmp_path, "trainer.max_epochs=2", ON_CPU)
    assert last.training["average"]["count"] > 0
    assert last.vocabulary["unit"] == "words" and last.options["tied"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_graphs_change_no_bit_of_the_recipe(corpus, tmp_path, precision):
    keys = ["trainer.max_epochs=2", f"precision={precision}", "kernels=cuda"]
    graphed, plain = (
        train_the_recipe(corpus, tmp_path / flag, *keys, f"cuda_graph={flag}").state_dict
        for flag in ("true", "false")
    )
    torch.testing.assert_close(graphed, plain, rtol=0, atol=0)


def as_awd_lstm(state):
    theirs = {}
    for key, value in state.items():
        key = key.replace(".linear.", ".linear.module.")
        if re.fullmatch(r"rnns.*weight", key):
            theirs[key], key = torch.zeros_like(value), f"{key}_raw"
        theirs[key] = value
    return theirs


@pytest.mark.parametrize("options", [{}, {"tied": False, "num_layers": 1, "window": 1}], ids=str)
def test_awd_lstm_lm_state_dicts_load(tmp_path, options):
    model = zoo.create_model("qrnn", 9, embedding_size=4, hidden_size=6, **options).eval()
    torch.save(as_awd_lstm(model.state_dict()), tmp_path / "awd.pt")
    loaded = zoo.create_model("qrnn", weights=tmp_path / "awd.pt").eval()
    tokens = torch.randint(9, (5, 2))
    assert torch.equal(loaded(tokens)[0], model(tokens)[0])


def test_awd_lstm_lm_weights_take_their_vocabulary_from_the_corpus(corpus, tmp_path, capsys):
    model = zoo.create_model("qrnn", 9, embedding_size=4, hidden_size=6)
    with torch.no_grad():
        model.decoder.bias[8] = 50
    torch.save(as_awd_lstm(model.state_dict()), tmp_path / "awd.pt")
    keys = ["model=qrnn", f"weights={tmp_path / 'awd.pt'}"]
    assert generate(capsys, *keys, f"data.root={corpus}", "length=2") == "eight eight\n"
    assert main(["eval", *keys, f"data.root={corpus}", ON_CPU, f"out={tmp_path / 'eval'}"]) == 0
    assert metrics_in(tmp_path / "eval")["val/loss"] == pytest.approx(50, abs=0.5)
    assert main(["generate", *keys]) != 0
    assert main(["generate", *keys, f"data.root={corpus / 'train.txt'}"]) != 0
    assert "know 9 words" in capsys.readouterr().err


def test_awd_lstm_lms_lstm_is_refused(tmp_path):
    keys = ("encoder.weight", "rnns.0.module.weight_hh_l0_raw", "decoder.weight")
    torch.save(dict.fromkeys(keys, torch.zeros(4, 4)), tmp_path / "lstm.pt")
    with pytest.raises(UserError, match="--model QRNN"):
        zoo.create_model("qrnn", weights=tmp_path / "lstm.pt")
