"""A Prometheus that is scripted."""

import io
import re

from aiohttp import web

from tests.support.fleets import series_of, write_reply


class Prometheus:
    """It knows only selectors, by their names."""

    def __init__(self, *pods, most_points=11_000, **more):
        self.series, self.most_points, self.more, self.asked = list(series_of(*pods)), most_points, more, []
        self.routes = [web.get("/api/v1/{route}", self.answer)]

    async def answer(self, request):
        self.asked.append(request)
        asked, route = request.query, request.match_info["route"]
        names = re.match(r'\{__name__=~"([^"]*)"', asked.get("query") or asked["match[]"])
        found = [x for x in self.series if names and x[0]["__name__"] in names[1].split("|")]
        if route == "series":
            return web.json_response({"status": "success", "data": [labels for labels, *_ in found]})
        first_s, last_s = (float(asked.get(name, 0)) for name in ("start", "end"))
        if (last_s - first_s) / float(asked.get("step", 1)) > self.most_points:
            error = {"status": "error", "errorType": "bad_data", "error": "exceeded maximum resolution"}
            return web.json_response(error, status=400)
        inside = [(x, t[at], v[at]) for x, t, v in found if (at := (first_s <= t) & (t <= last_s + 14)).any()]
        write_reply(inside, stream := io.StringIO(), **self.more)
        return web.Response(text=stream.getvalue())
