"""Continue a prompt with a language model.

    zoo generate ckpt=runs/lm prompt="Once"

ckpt=PATH              a run folder or checkpoint
model=qrnn weights=W   in place of ckpt; awd-lstm-lm's weights also need their corpus in data.root
prompt=TEXT            without it, the text starts on a new line
length=200             tokens to add: characters or words, as the model was trained
temperature=1.0        lower is more predictable, and 0 always takes the likeliest token
top_k=N                draw from the N likeliest tokens only
top_p=P                draw from the fewest tokens that together have probability P
seed=0                 the same seed gives the same text
precision=auto, kernels=auto, trainer.accelerator=auto
"""

import logging
import sys

from zoo.cli.config import Config
from zoo.cli.trained import load_trained
from zoo.data.text.corpus import recover_vocabulary
from zoo.errors import UserError
from zoo.models.qrnn import QRNNLanguageModel
from zoo.ops.runtime.backend import describe_kernels, kernels
from zoo.tasks.generation import continue_text
from zoo.training.precision import autocast, pick_device, pick_dtype

log = logging.getLogger(__name__)

_NAMED_UNKNOWNS = 5


def run(config: Config) -> None:
    prompt = config["prompt"]
    device = pick_device(config["trainer"]["accelerator"])
    dtype = pick_dtype(config["precision"], device)
    model, weights = load_trained(config)
    if not isinstance(model, QRNNLanguageModel):
        raise UserError(f"{weights.source} is no language model. Use `zoo predict`.")
    if weights.vocabulary and config["data"]["root"]:
        log.warning("data.root has no effect: the weights hold their own vocabulary.")
    size = model.encoder.num_embeddings
    vocabulary = recover_vocabulary(weights.vocabulary, config["data"]["root"], size)
    if unknown := [t for t in dict.fromkeys(vocabulary.split(prompt)) if t not in vocabulary]:
        log.warning("The model has never seen %s.", ", ".join(map(repr, unknown[:_NAMED_UNKNOWNS])))

    with kernels(config["kernels"]), autocast(device, dtype):
        log.info("%s", describe_kernels(device))
        model.to(device)
        drawing = {key: config[key] for key in ("temperature", "top_k", "top_p", "seed")}
        text = continue_text(model, vocabulary, prompt, config["length"], **drawing)
    # A terminal that lacks a character shows a question mark.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))
