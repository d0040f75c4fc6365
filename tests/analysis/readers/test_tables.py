"""Tables of concurrency against throughput."""

import pytest

import batchscope
from batchscope.analysis.evidence.input_file import read_input_file
from batchscope.errors import InputError
from tests.support.reading import read, top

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


@pytest.mark.parametrize(
    "text",
    [
        'clients,tok/s,note\n1,73.5,\n50,1193.25,"warm\n2nd try"\n100,1194,',
        'clients,tok/s,note\r\n1,73.5,"never closed\r\n50,1193.25,5" card\r\n100,1194,',
        '"Parallel\nrequests";"Throughput\n(tokens/s)"\n1;73,5\n50;1193,25\n100;1194',
        "clients,tok/s\n1,73.5\nafter lunch,\n50,1193.25\nHigher concurrency\n100,1194",
        "clients\ttok/s\n8B model\t\n1\t73.5\n50\t1193.25\n# 2nd day\n100\t1194",
        "| clients | tok/s |\n|-|-|\n| 1 | 73.5 |\n| *saturated* | |\n| 50 | 1193.25 |\n| 100 | 1194 |",
        "clients  tok/s\n1  73.5\n50  1193.25\n(restarted here)\n100  1194\nWhy?\nname  watts\n3  200",
        "   concurrency    tok/s\n0            1    73.50\n1           50  1193.25\n2          100  1194.00",
        "clients,throughput (tokens/min)\n1,4410\n50,71595\n100,71640",
        "clients,TPM\n1,4410\n50,71595\n100,71640",
        "clients,tokens per hour\n1,264600\n50,4295700\n100,4298400",
        "clients,k tokens/s\n1,0.0735\n50,1.19325\n100,1.194",
        "clients,speed\n,tokens/min\n1,4410\n50,71595\n100,71640",
        "clients,generation tok/s,total tok/s\n1,73.5,73.5\n50,23.865,1193.25\n100,11.94,1194",
        "clients,tok/s,TPOT (ms)\n1,73.5,13.6\n50,23.865,41.9\n100,11.94,83.7",
        "model,clients,tok/s\nSmall,1,73.5\nsmall.,50,1193.25\nsmall,100,1194\nTotal,,2460.75",
        "clients,tok/s,note\n1,73.5,ok\n50,1193.25,flat\n100,1194,flat",
    ],
)
def test_labels_line_breaks_and_units_change_no_figure(text):
    (series,) = read(text).series
    assert points(series) == [pytest.approx(point) for point in POINTS]


@pytest.mark.parametrize(
    "text",
    [
        "clients,tok/s,ITL (us)\n8,500,13600",
        "clients,tok/s,itl_µs\n8,500,13600",
        "clients,tok/s,ITL\n8,500,13600 µs",
        "clients,tok/s,TPOT [ns]\n8,500,13600000",
        "clients\tThroughput\tITL\n\ttokens/s\ts\n8\t500\t0.0136",
        "clients,tok/s,ITL\n(n),(tokens/s),(seconds)\n8,500,0.0136",
    ],
)
def test_a_times_unit_is_read_wherever_it_stands(text):
    assert read(text).series[0].top.itl_s == pytest.approx(0.0136)


@pytest.mark.parametrize(
    "text",
    [
        "model,clients,tok/s\n8B,1,150\n70B,2,60\n8B,16,2000\n70B,32,800",
        "what,clients,tok/s\nsmall,1,150\nsmall,16,2000\nlarge,2,60\nlarge,32,800",
        "clients,tok/s\n8B,\n1,150\n16,2000\n70B,\n2,60\n32,800",
        "Small\nclients,tok/s\n1,150\n16,2000\n\nLarge\nclients,tok/s\n2,60\n32,800",
        "clients,tok/s\n1,150\n16,2000\nclients,tok/s\n2,60\n32,800",
    ],
)
def test_two_servers_at_different_levels_are_not_blended(text):
    assert list(map(points, read(text).series)) == [[(1, 150), (16, 2000)], [(2, 60), (32, 800)]]


def test_a_serial_servers_total_is_not_taken_for_one_clients():
    (series,) = read("clients,tok/s,TPOT (ms)\n1,73,13.6\n50,72,13.7").series
    assert points(series) == [(1, 73), (50, 72)]


def test_under_a_token_a_second_each_may_be_thousands():
    with pytest.raises(InputError, match=r"log:2: 1\.050 may have a decimal mark"):
        read("clients\ttokens/s\n16\t1.050\n64\t1.893")
    assert points(read("clients\treq/s\n16\t1.050\n64\t1.893").series[0]) == [(16, 1.05), (64, 1.893)]


def test_a_table_is_not_cut_short_in_silence():
    rows = "".join(f"{clients},{clients * 9},{'x' * 2000}\n" for clients in range(1, 100))
    with pytest.raises(InputError, match="runs past the file's first 128 KiB"):
        read("clients,tok/s,note\n" + rows)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("request_rate,output tok/s\n1,200\n4,800\n", "healthy"),
        ("QPS,1,4\ntok/s,200,800\n", "healthy"),
        ("request rate,output tok/s\n0.5,100\n4,800\n16,820\n", "undetermined"),
        ("qps,output tok/s,TTFT ms,ITL ms\n1,200,30,7\n8,1600,60,30\n16,1700,90,120\n", "compute_saturated"),
        ("clients,ttft_ms,tpot_ms\n1,22,6.4\n16,45,7.6\n", "undetermined"),
        ("clients,ttft_ms\n1,100\n50,6500\n", "undetermined"),
        ("clients,tpot_ms\n1,7\n64,30\n128,59\n", "compute_saturated"),
    ],
)
def test_a_table_by_rate_or_of_times_alone_is_diagnosed(tmp_path, text, cause):
    (tmp_path / "table.csv").write_text(text)
    analysis = batchscope.analyze(tmp_path / "table.csv")
    assert [finding.cause for finding in analysis.findings] == [cause]
    analysis.report(tmp_path / "report.md")


def test_a_table_by_rate_gives_the_load_that_a_stated_limit_holds_back():
    table = "request rate,output tok/s,mean TTFT (ms),mean ITL (ms)\n1,200,30,10\n8,790,9000,10.1"
    finding = top("vllm serve m --max-num-seqs 8", "", table)
    assert (finding.cause, finding.summary) == ("batch_size_cap", "8 of 80 requests were running")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "mac_roman"])
@pytest.mark.parametrize(("heading", "unit"), [(" (\u00b5s)", ""), ("", " \u00b5s")])
def test_a_spreadsheets_own_code_page(tmp_path, encoding, heading, unit):
    text = f"clients;tokens/s;ITL{heading}\n1;73,5 \u00b1 2;13\xa0400{unit}\n16;1\xa0102,4;13\xa0500{unit}\n"
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    (table,) = read_input_file(tmp_path / "t.csv").tables
    assert [x.throughput for x in table.points] == [73.5, 1102.4]
    assert [x.itl_s for x in table.points] == pytest.approx([0.0134, 0.0135])
