"""The text of a language model of format 1, which knows it only by a digest of its tokens."""

import logging
from contextlib import suppress

from zoo.data.identity import SampleRecord
from zoo.data.text.corpus import read_corpus
from zoo.errors import UserError
from zoo.weights.record import Weights
from zoo.weights.vocabulary import Vocabulary

log = logging.getLogger(__name__)


def passages_of(weights: Weights, *copies: str | None) -> SampleRecord:
    """What a language model was trained on, or nothing where that can't be known.

    A record that the weights lack is made from the run's corpus, or from one of its `copies`.
    """
    if weights.samples:
        return SampleRecord.from_dict(weights.samples)
    if not (weights.vocabulary and (keys := weights.config.get("data"))):
        return SampleRecord()
    known = Vocabulary.from_dict(weights.vocabulary)
    for root in dict.fromkeys((keys.get("root"), *copies)):
        with suppress(UserError):
            corpus = read_corpus(root, known.unit, vocabulary=known, encoding=keys.get("encoding"))
            if weights.data_digest in (None, corpus.digest):
                return corpus.record()
    if keys.get("root") in copies:
        raise UserError(
            f"The text of {keys.get('root')} differs from that of this run, whose format does not "
            "record its passages, so what it held out can't be told. Give other text as data.root."
        )
    log.warning("This run's text is gone, and its format does not record what it trained on.")
    return SampleRecord()
