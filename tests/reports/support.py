from typer.testing import CliRunner

from batchscope.cli.main import app


def run(*arguments, status=0):
    """Raises what the command would print as its error."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result.stdout


def texts(figure):
    """Its title, legend and notes."""
    (legend,) = figure.legends
    return " ".join(
        [figure.title, *(x.get_text() for x in (legend.get_title(), *legend.get_texts()))]
    ).replace("\n", " ")
