"""The cuDNN LSTM language model that has the size of the QRNN's Penn Treebank recipe."""

from itertools import pairwise

from torch import Tensor, nn


class LSTMLanguageModel(nn.Module):
    """400-1150-1150-400 with a tied decoder, from (T, B) tokens to (T, B, vocabulary) logits.

    It leaves out the recipe's dropouts and penalties, which only makes it faster.
    """

    def __init__(
        self, vocabulary_size: int = 10_000, widths: tuple[int, ...] = (400, 1150, 1150, 400)
    ) -> None:
        super().__init__()
        self.encoder = nn.Embedding(vocabulary_size, widths[0])
        self.rnns = nn.ModuleList(nn.LSTM(*pair) for pair in pairwise(widths))
        self.decoder = nn.Linear(widths[-1], vocabulary_size)
        self.decoder.weight = self.encoder.weight
        nn.init.uniform_(self.encoder.weight, -0.1, 0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.encoder(tokens)
        for rnn in self.rnns:
            x, _ = rnn(x)
        return self.decoder(x)
