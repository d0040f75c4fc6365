"""The KV pool is ample, but reserved for output that is not being written."""

import math
from dataclasses import replace

from batchscope.analysis.causes.base import Assessment, Branch, Fix, Match, cause, counted, describe_batch
from batchscope.analysis.causes.kv_pool import pool_of
from batchscope.analysis.evidence.window import Window, typical
from batchscope.records.finding import Cause


@cause(Cause.KV_OVER_RESERVED, Branch.UNDERFILLED)
def assess(window: Window) -> Assessment | None:
    pool, settings, field = pool_of(window), window.settings, window.server.output_field
    effect = pool.capacity
    if effect is None or effect.match is Match.RULED_OUT or not pool.is_mostly_unwritten:
        return None
    sample = typical(window.fullest) if window.samples else None
    evidence = pool.describe_use()
    if sample and sample.scheduled and sample.kv_reserved is None and pool.tokens:
        evidence.append(
            f"it is all reserved if each request claims about {pool.tokens // sample.scheduled:,} tokens"
        )
    if settings.output_tokens:
        evidence.append(
            f"clients ask for {settings.output_tokens:,} tokens{settings.source_of('output_tokens')}"
        )
    allows = f"reservations fill the KV pool at {counted(effect.requests or 1, 'request')}"
    policy = f", or {window.server.reserve_less.advise()}" if window.server.reserve_less else ""
    return Assessment(
        effect,
        describe_batch(window, allows),
        evidence,
        Fix(
            f"have clients send a {field} near the length that they need{policy}",
            field,
            deployment=lambda before: replace(before, kv_tokens=pool.tokens or math.inf, reserves=True),
            lifts_batch=True,
        ),
        f"{window.server.scheduled_field} rises, and so does KV usage",
        setting="kv_tokens",
        allows=allows,
        otherwise=f"if clients send a generous {field} or none",
    )
