"""Tables of concurrency against throughput."""

import pytest

from batchscope.errors import InputError
from tests.support.reading import read

POINTS = [(1, 73.5), (50, 1193.25), (100, 1194)]


def points(series):
    return [(point.concurrency, point.throughput) for point in series.points]


@pytest.mark.parametrize(
    "text",
    [
        "concurrency,tokens_per_s\n1,73.5\n50,1193.25\n100,1194",
        "Users\tOutput tok/s\n100\t1194\n1\t73.5\n50\t1193.25",
        'Clients,"Throughput (tokens/s)"\n1,73.5\n50,"1,193.25"\n100,"1,194"',
        "Our results;;\n;;\nClients;Tokens/s;Note\n1;73,5;ok\n;;\n50;1.193,25;\n100;1.194;flat",
        "sep=;\nconcurrency;throughput\n1;73,5\n50;1 193,25\n100;1\u202f194",
        "| **# of clients** | TPS |\n|:--|--:|\n| 1 | 73.5 |\n| 50 | **1,193.25** |\n| 100 | ~1194 |",
        "| Concurrency | 1 | 50 | 100 |\n|---|---|---|---|\n| tokens/s | 73.5 | 1193.25 | 1194 |",
        "metric,1 client,50 clients,100 clients\nthroughput,73.5,1193.25,1194",
        "Parallel requests   Speed\n1   73.5 tok/s\n50   1193.25 tok/s\n100   1194 tok/s",
        "conc,req/s,input tok/s,output tok/s\n1,1,9,73.5\n50,9,99,1193.25\n100,9,99,1194",
        "clients,tok/s\n\uff11,\uff17\uff13.5\n50,1193.25\n100,1194",
        "users,tok/s per user\n1,73.5\n50,23.865\n100,11.94",
        "I measured this:\n```\nthreads tps\n1 73.5\n50 1193.25\n100 1194\n```\nWhy, with 2 GPUs?",
    ],
)
def test_each_way_of_writing_one_table(text):
    (series,) = read(text).series
    assert points(series) == [pytest.approx(point) for point in POINTS]


def test_servers_side_by_side_are_separate_curves():
    wide = read("clients,vLLM tok/s,TGI tok/s\n1,70,60\n8,500,90").series
    long = read("server,clients,tok/s\nvLLM,1,70\nvLLM,8,500\nTGI,1,60\nTGI,8,90").series
    assert list(map(points, wide)) == list(map(points, long)) == [[(1, 70), (8, 500)], [(1, 60), (8, 90)]]


def test_latencies_give_the_throughput_of_a_closed_loop():
    (series,) = read("clients,latency (ms)\n1,500\n8,4000").series
    assert (points(series), series.unit) == ([(1, 2), (8, 2)], "requests/s")


def test_a_load_tools_printed_results():
    run = "Maximum request concurrency: {}\nOutput token throughput (tok/s):   {}\nMean TTFT (ms):  20.5"
    (series,) = read(run.format(1, 73.5), run.format(50, 1193.25)).series
    assert points(series) == POINTS[:2]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("clients;tok/s\n1;73\n50;1.193", "log:3: 1.193 may have a decimal mark or a thousands separator"),
        ("clients\ttok/s\n1\t73\n50\t1.193", "log:3: 1.193 may have a decimal mark"),
        ("clients,tok/s\n1,73\n50,1,193", "log:3 has 3 cells under 2 headings"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(text, words):
    with pytest.raises(InputError, match=words):
        read(text)


def test_a_table_of_something_else_is_named():
    assert "no throughput or latency heading" in read("clients,watts\n1,70\n8,300").problems[0]


def test_a_level_with_no_figure_is_named():
    file = read("clients,tok/s\n1,70\n8,#DIV/0!\n16,300")
    assert (points(file.series[0]), "left out: 8" in file.problems[0]) == ([(1, 70), (16, 300)], True)
