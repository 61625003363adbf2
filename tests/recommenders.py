"""Two tiny recommenders with odd sizes, which between them use every form of lookup."""

import torch
from torch import nn
from torch.nn import functional


def layers(width):
    made = nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh()) for _ in range(2))
    )
    for parameter in made.parameters():
        nn.init.normal_(parameter, std=width**-0.5)
    return made


class Ragged(nn.Module):
    """Lists of ids with offsets. One table serves two features, and one feature's weights are learned."""

    def __init__(self, sparse, rows=23, width=5):
        super().__init__()
        self.items = nn.EmbeddingBag(rows, width, mode="sum", sparse=sparse, padding_idx=-2)
        self.words = nn.EmbeddingBag(
            rows - 6, width, mode="mean", sparse=sparse, include_last_offset=True, padding_idx=3
        )
        self.decay = nn.Parameter(torch.tensor([0.7]))
        self.layers, self.head = layers(3 * width), nn.Linear(3 * width, 1)

    def forward(self, seen, seen_at, ages, words, words_at, clicks):
        bags = [
            self.items(seen, seen_at, per_sample_weights=torch.exp(-self.decay * ages)),
            self.items(seen.flip(0), seen_at, per_sample_weights=ages),
            self.words(words, words_at),
        ]
        return functional.binary_cross_entropy_with_logits(
            self.head(self.layers(torch.cat(bags, 1)))[:, 0], clicks
        )

    def batch(self, seed, samples=8):
        torch.manual_seed(seed)
        seen, words = (torch.randint(5, (samples,)) for _ in range(2))
        return {
            "seen": torch.randint(self.items.num_embeddings, (int(seen.sum()),)),
            "seen_at": seen.cumsum(0) - seen,
            "ages": torch.rand(int(seen.sum())),
            "words": torch.randint(self.words.num_embeddings, (int(words.sum()),), dtype=torch.int32),
            "words_at": functional.pad(words.cumsum(0), (1, 0)).int(),
            "clicks": torch.rand(samples).round(),
        }


class Padded(nn.Module):
    """Bags of one length, a maximum, and plain embeddings, of which one has a single column."""

    def __init__(self, sparse, rows=19, width=5):
        super().__init__()
        self.user = nn.Embedding(rows, width, padding_idx=1, sparse=sparse)
        self.bias = nn.Embedding(rows, 1, sparse=sparse)
        self.tags = nn.EmbeddingBag(rows - 8, width, mode="max", padding_idx=0)
        self.history = nn.EmbeddingBag(rows + 4, width, mode="mean", sparse=sparse)
        nn.init.normal_(self.user.weight)
        self.layers, self.head = layers(3 * width), nn.Linear(3 * width, 1)

    def forward(self, user, tags, history, rating):
        features = torch.cat([self.user(user), self.tags(tags), self.history(history)], 1)
        return functional.mse_loss((self.head(self.layers(features)) + self.bias(user))[:, 0], rating)

    def batch(self, seed, samples=8):
        torch.manual_seed(seed)
        tags = torch.randint(self.tags.num_embeddings, (samples, 3))
        tags[1] = 0
        return {
            "user": torch.cat(
                [torch.ones(1).long(), torch.randint(self.user.num_embeddings, (samples - 1,))]
            ),
            "tags": tags,
            "history": torch.randint(self.history.num_embeddings, (samples, 4)),
            "rating": torch.rand(samples),
        }


def recommender(kind, sparse, **sizes):
    torch.manual_seed(0)
    return kind(sparse, **sizes)
