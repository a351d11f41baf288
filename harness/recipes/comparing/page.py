"""The comparison as one HTML file, with no scripts and nothing to fetch."""

import base64

import jinja2
from matplotlib.figure import Figure

from headcheck.recipes.comparing import plots, tables
from headcheck.recipes.comparing.protocol import Report

TEMPLATE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>Prediction heads compared</title>
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1000px;
  margin: 0 auto; padding: 20px 24px; }
h1 { font-size: 24px; } h2 { font-size: 17px; margin: 32px 0 4px; } p { margin: 4px 0 10px; }
.note, figcaption, thead { color: #5a6676; } .pass { color: #166534; } .fail { color: #c2410c; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
td, th { padding: 3px 10px; border-bottom: 1px solid #dde2e9; text-align: right; }
thead th { font-weight: normal; } tbody { white-space: nowrap; }
tbody th { text-align: left; padding-left: 0; }
figure { margin: 14px 0; break-inside: avoid; } img { width: 100%; } figcaption { font-size: 13px; }
</style>
{% macro picture(name) %}
{% set source, caption = pictures[name] %}
<figure><img src="{{ source }}" alt="{{ caption }}"><figcaption>{{ caption }}</figcaption></figure>
{% endmacro %}
<h1>Prediction heads compared</h1>
<p><b class="{{ word }}">{{ word | upper }}</b> {{ tables.verdict(report) }}</p>
{% if report.faults %}<ul>{% for fault in report.faults %}<li>{{ fault }}</li>{% endfor %}</ul>{% endif %}
<p>{{ tables.summary(report) }}</p>
<p class="note">The tasks are synthetic and the encoder is small, so a ranking here need not hold on real
tables. Multi-head retrieval averages 6 heads of 64 and takes the log of the clipped probabilities;
single-head retrieval is a simplification of it. Classification and regression share no weights.</p>
{% for name, table in tables.TABLES.items() %}
<h2>{{ table.title }}</h2>
<p class="note">{{ table.note }}</p>
<div class="scroll"><table>
<thead><tr><td></td>{% for _, heading, _ in table.columns %}<th>{{ heading }}</th>{% endfor %}</tr></thead>
{% for row in tables.rows(report, name) %}
<tr><th>{{ row[0] }}</th>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table></div>
{% if name in pictures %}{{ picture(name) }}{% endif %}
{% if name == "axes" %}
<h2>Read weights</h2>
<p>{{ tables.READ_WEIGHTS }}</p>
{{ picture("weights") }}
{% endif %}
{% endfor %}
<h2>Protocol</h2>
<p class="note">{% for key, value in report.protocol.items() %}{{ key }} = {{ value }}{{
  "." if loop.last else "; " }}{% endfor %}</p>
</html>
"""


def _source(figure: Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(plots.png(figure)).decode()


def render(report: Report) -> str:
    figures = {
        "classification": (
            plots.scores(report, "classification"),
            "Classification, with a dot for each seed.",
        ),
        "regression": (plots.scores(report, "regression"), "Regression, with a dot for each seed."),
        "weights": (plots.read_weights(report), "The first seed, on a test task of median difficulty."),
        "duplication": (plots.duplication(report), "Duplication, with the standard deviation over seeds."),
        "noise": (plots.intervals(report), "The first seed's intervals on one unseen task."),
    }
    template = jinja2.Template(TEMPLATE, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page: str = template.render(
        report=report,
        tables=tables,
        word="pass" if report["passed"] else "fail",
        pictures={name: (_source(figure), caption) for name, (figure, caption) in figures.items()},
    )
    return page
