"""CSV that a spreadsheet opens without running any of it."""

import csv
import re
from typing import TextIO

from batchscope.analysis.report.blocks import one_line
from batchscope.analysis.report.rows import Rows

# Where the decimal mark is a comma, a spreadsheet also starts a cell after each semicolon.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[ "]*[-=+@\uff0b\uff0d\uff1d\uff20])""")


def write_csv(table: Rows, stream: TextIO) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(table.columns)
    for row in table.rows:
        writer.writerow([_FORMULA.sub("'", one_line(x)) if isinstance(x, str) else x for x in row])
