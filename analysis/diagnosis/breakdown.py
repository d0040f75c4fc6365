"""Account for the time that the server spends on a token, from what was measured down to the card's limit.

Each fault is lifted in turn, and gets the time that its fix saves. Of the rest, `roofline` is what the card
needs at its peak rates, and `usual_overhead` what a well-run server adds to that.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from batchscope.analysis.diagnosis import deployments
from batchscope.analysis.diagnosis.gain import Pricer
from batchscope.analysis.stats.amounts import amount, rounded_to_total
from batchscope.perf.deployment import Deployment
from batchscope.perf.limit import least_times_ms
from batchscope.perf.predict import predict
from batchscope.perf.prior import PRIOR
from batchscope.records.finding import CardLimit, Part

UNEXPLAINED = "unexplained"


def account(pricer: Pricer, savings: Sequence[tuple[str, float]]) -> tuple[list[Part], CardLimit | None]:
    """`savings` has each fault with what its fix saves, as a share of the time that earlier ones leave."""
    left, shares = 1.0, {}
    for cause, saving in savings:
        shares[cause], left = left * saving, left * (1 - saving)
    usual, limit = _yardsticks(pricer) or (None, None)
    if usual and limit and limit.share <= 1:  # else the server is not what it is said to be
        if left < limit.share:  # no fix takes it past the card
            shares = {cause: share * (1 - limit.share) / (1 - left) for cause, share in shares.items()}
            left = limit.share
        usual = min(left, max(usual, limit.share))
        shares |= {UNEXPLAINED: left - usual, "usual_overhead": usual - limit.share}
        return _rounded(shares | {"roofline": limit.share}), limit
    return _rounded(shares | {UNEXPLAINED: left}), None


def _yardsticks(pricer: Pricer) -> tuple[float, CardLimit] | None:
    """A well-run server's time for a token, as a share of this one's; and the card's limit."""
    observed, window = pricer.observed, pricer.judgement.window
    possible = deployments.named(window)
    if len(possible) != 1 or not (observed.tokens_per_s and observed.clients) or observed.lengths.is_guessed:
        return None
    (deployment,) = possible
    lengths, demand = observed.lengths, observed.demand(observed.lengths)
    if any(each.assessment.fix.demand for each in pricer.judgement.faults):  # so cached tokens cost nothing
        _, demand = pricer.after(pricer.scenarios[0], pricer.judgement.faults)
    demand = replace(demand, clients=observed.clients, rate_per_s=None)
    plain = Deployment(
        shape=deployment.shape,
        card=deployment.card,
        precision=deployment.precision,
        kv_precision=deployment.kv_precision,
        tp=deployment.tp,
        max_batch_size=math.inf,
        kv_tokens=math.inf,
    )
    cached = demand.hit_rate * lengths.prompt
    matmuls_ms, memory_ms = least_times_ms(
        plain, [(lengths.prompt, lengths.output)], observed.clients, cached, is_steady=True
    )
    most = 1e3 * lengths.output / max(matmuls_ms, memory_ms)
    share, total = observed.tokens_per_s / most, most * (observed.engines if observed.level else 1)
    bound = "matmuls" if matmuls_ms > memory_ms else "memory"
    summary = (
        f"{share:.0%} of the limit of {amount(total)} output tokens/s, set by the {bound} of "
        f"{deployment.card.name} with {observed.clients:,} in flight (estimated)"
    )
    limit = CardLimit(output_tokens_per_s=round(total, 1), share=round(share, 3), summary=summary)
    return observed.tokens_per_s / predict(plain, demand, PRIOR).output_tokens_per_s, limit


def _rounded(shares: dict[str, float]) -> list[Part]:
    return [Part(part, share) for part, share in rounded_to_total(shares, 1, 3).items()]
