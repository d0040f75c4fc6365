import pytest
import torch

from batchscope.engine.executors.sampler import sample
from batchscope.engine.scheduling.request import Request, Sampling, Sequence

PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15])
DRAWS = 6000


def sequence(**sampling):
    return Sequence(Request(0, [1], 1, Sampling(**sampling)))


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        ({"temperature": 1, "top_k": 3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"temperature": 1, "top_k": 99}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"temperature": 1, "top_p": 0.6}, [0, 0.4, 0, 0.3, 0]),
        ({"temperature": 1, "top_p": 0.0}, [0, 1, 0, 0, 0]),
        # top_p applies to what top_k leaves: 0.4 is 57% of the best two.
        ({"temperature": 1, "top_k": 2, "top_p": 0.55}, [0, 1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(sampling, weights):
    tokens = sample(
        PROBABILITIES.log().repeat(DRAWS, 1), [sequence(seed=n, **sampling) for n in range(DRAWS)]
    )
    shares = (tokens.bincount(minlength=5) / DRAWS).tolist()
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)
    assert [share == 0 for share in shares] == [weight == 0 for weight in weights]


@pytest.mark.parametrize("sampling", [{}, {"top_p": 0.9}])
def test_a_seed_gives_the_same_tokens_whatever_shares_the_batch(sampling):
    logits = torch.randn(30, 3, 200, generator=torch.Generator().manual_seed(0))
    alone, among = (sequence(temperature=1, seed=5, **sampling) for _ in range(2))
    others = sequence(temperature=2, top_k=4), sequence()
    expected = [sample(step[1:2], [alone]).item() for step in logits]
    assert [sample(step, [others[0], among, others[1]])[1].item() for step in logits] == expected
    assert expected != logits[:, 1].argmax(dim=-1).tolist()
