"""The Jinja template of the instructor's page."""

TEMPLATE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{{ title }}: class results</title>
<style>
:root { color-scheme: light dark; --ink: #1c2430; --dim: #5a6676; --paper: #fff; --line: #dde2e9;
  --bar: #3b6fb6; --caught: #e3edf8; --miss: #c2410c; --on-miss: #fff; --wash: #fff6e5; }
@media screen and (prefers-color-scheme: dark) { :root {
  --ink: #e4e9f0; --dim: #9aa7b8; --paper: #14181f; --line: #2d3542; --bar: #6ea1e6;
  --caught: #1f2d40; --miss: #f0884f; --on-miss: #14181f; --wash: #33290f; } }
* { box-sizing: border-box; print-color-adjust: exact; }
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1120px; margin: 0 auto; padding: 20px 24px; }
h1 { font-size: 22px; margin: 0; } h2 { font-size: 15px; margin: 20px 0 2px; }
h1, li, .bars td { overflow-wrap: anywhere; }
p { margin: 0 0 8px; color: var(--dim); } a { color: inherit; text-decoration-color: var(--line); }
.figures { display: flex; flex-wrap: wrap; gap: 8px 36px; margin: 12px 0 0; }
.figures dt { color: var(--dim); } .figures dd { margin: 0; font-size: 22px; font-weight: 600; }
.attention { background: var(--wash); border-radius: 6px; padding: 8px 14px; margin-top: 16px; }
.attention h2 { margin: 0; }
.attention ul { margin: 0; padding-left: 18px; max-height: 12em; overflow: auto; }
.pair { display: grid; grid-template-columns: 2fr 3fr; gap: 0 40px; }
@media (max-width: 800px) { .pair { display: block; } }
.histogram { display: flex; gap: 3px; height: 176px; padding-top: 20px; border-bottom: 1px solid var(--dim); }
.histogram div { flex: 1; align-self: end; position: relative; background: var(--bar);
  border-radius: 3px 3px 0 0; }
.histogram span { position: absolute; bottom: 100%; width: 100%; text-align: center; }
.axis { display: flex; justify-content: space-between; color: var(--dim); font-size: 12px; }
table { border-collapse: separate; border-spacing: 0; width: 100%; font-variant-numeric: tabular-nums; }
.bars td { padding: 2px 10px 2px 0; } .bars .id { white-space: nowrap; color: var(--dim); width: 1%; }
.bars .track { width: 25%; }
.bars .track div { height: 12px; background: var(--miss); border-radius: 0 3px 3px 0; }
.n { text-align: right; white-space: nowrap; }
.grid td, .grid th { padding: 2px 8px; border-bottom: 1px solid var(--paper); }
.grid th { text-align: left; font-weight: normal; } .grid th.n { text-align: right; }
.grid thead th { position: sticky; top: 0; z-index: 1; background: var(--paper); color: var(--dim);
  vertical-align: bottom; border-bottom: 1px solid var(--line); }
.grid tbody th { min-width: 10em; max-width: 20em; overflow-wrap: anywhere; }
.grid tbody tr:hover { outline: 1px solid var(--dim); }
.grid .m, .grid .c, .grid .s { width: 32px; min-width: 20px; padding: 2px 1px; text-align: center;
  border-right: 1px solid var(--paper); font-size: 11px; }
.grid .m span { white-space: nowrap; } .grid .long span { writing-mode: vertical-rl; rotate: 180deg; }
.grid thead .required { color: var(--ink); font-weight: 700; }
.c { background: var(--caught); } .s { background: var(--miss); color: var(--on-miss); }
.none { font-size: 12px; overflow-wrap: anywhere; }
.none, summary, footer { color: var(--dim); } summary { cursor: pointer; }
details { font-size: 12px; overflow-wrap: anywhere; } footer { margin-top: 24px; font-size: 12px; }
.tag { font-size: 12px; padding: 0 5px; border-radius: 4px; background: var(--wash); white-space: nowrap; }
</style>
</head>
<body>
{% macro words(text) %}
{% for part in text.split("`") %}
{% if loop.index is even %}<code>{{ part }}</code>{% else %}{{ part }}{% endif %}
{% endfor %}
{% endmacro %}
{% macro bar(count, total) %}
<td class="track"><div style="width: {{ (100 * count / total) | round(1) }}%"></div></td>
<td class="n">{{ count }} ({{ (count / total) | percent }})</td>
{% endmacro %}
<h1>{{ title }}</h1>
<dl class="figures">
<div><dt>Graded</dt><dd>{{ counts.graded or 0 }}</dd></div>
<div><dt>Passed</dt><dd>{{ passed }}</dd></div>
{% if median is not none %}
<div><dt>Median points</dt><dd>{{ median | number }} of {{ max_points | number }}</dd></div>
{% endif %}
<div><dt>Late</dt><dd>{{ late }}</dd></div>
{% for status, label in [("missing", "Missing"), ("refused", "Not opened"), ("error", "Grader failed")] %}
{% if counts[status] %}<div><dt>{{ label }}</dt><dd>{{ counts[status] }}</dd></div>{% endif %}
{% endfor %}
</dl>
{% if problems or notes %}
<section class="attention"><h2>To look at</h2><ul>
{% for row in problems %}
<li><b>{{ row.student.name }}</b>{{ " has no grade" if row.points is none }}: {{ row.problem }}</li>
{% endfor %}
{% for note in notes %}<li>{{ note }}</li>{% endfor %}
</ul></section>
{% endif %}
<div class="pair">
<section><h2>Score distribution</h2><p>Submissions by their tests' mutation score</p>
<div class="histogram">
{% for count in bins %}
<div style="height: {{ (100 * count / (bins | max or 1)) | round(1) }}%"
 title="{{ loop.index0 * 10 }}% to {{ '100' if loop.last else 'under %d' % (loop.index * 10) }}%"
><span>{{ count or "" }}</span></div>
{% endfor %}
</div>
<div class="axis">{% for tick in range(0, 101, 20) %}<span>{{ tick }}%</span>{% endfor %}</div>
</section>
<section><h2>Pitfalls most missed</h2>
<p>Of the {{ suites }} suites with a test that counts{{ ", none missed any" if not most_missed }}</p>
<table class="bars">
{% for pitfall in most_missed %}
<tr><td class="id">{{ pitfall.id }}</td>
<td>{{ words(pitfall.title) }}{% if pitfall.required %} <span class="tag">required</span>{% endif %}</td>
{{ bar(missed[pitfall.id], suites) }}</tr>
{% endfor %}
</table></section>
</div>
<h2>Class by mutant</h2>
<p>× marks a mutant that survived the student's tests. Required mutants are in bold.
A name opens the feedback.</p>
<table class="grid">
<thead><tr><th>Submission</th><th class="n">Points</th><th class="n">Score</th><th>Passed</th>
{% for pitfall in pitfalls %}
<th class="m{{ ' required' if pitfall.required }}{{ ' long' if pitfall.id | length > 3 }}"
 title="{{ pitfall.title }}"><span>{{ pitfall.id }}</span></th>
{% endfor %}
</tr></thead>
<tbody>
{% for row in rows %}
<tr><th scope="row"><a href="{{ row | feedback }}"><bdi>{{ row.student.name }}</bdi></a>
{% if row.student.late %}<span class="tag">late</span>{% endif %}
{% if row.override %}<span class="tag" title="{{ row.override.reason }}">override</span>{% endif %}
{% if row.marks and row.marks.capped %}<span class="tag">capped</span>{% endif %}
{% if row.student.enrolled is false %}<span class="tag">not on roster</span>{% endif %}
</th><td class="n">{{ row.points | number }}</td>
<td class="n">{{ row.marks.score | percent if row.status == "graded" }}</td>
<td>{{ {true: "yes", false: "no", none: ""}[row.passed] }}</td>
{% if row.caught %}
{% for pitfall in pitfalls %}
{% if pitfall.id not in row.caught %}<td></td>
{%- elif row.caught[pitfall.id] %}<td class="c"></td>
{%- else %}<td class="s" title="{{ pitfall.id }}">×</td>{% endif %}
{% endfor %}
{% else %}
<td class="none" colspan="{{ pitfalls | length or 1 }}">
{{- {"missing": "nothing handed in", "refused": "could not be opened", "error": "the grader failed: no grade",
 "graded": row.void | truncate(200) or "no test counts"}[row.status] -}}
</td>
{% endif %}
</tr>
{% endfor %}
</tbody></table>
{% if most_broken %}
<h2>Properties most broken</h2><p>Of the {{ implementations }} implementations handed in</p>
<table class="bars">
{% for name, count in most_broken %}<tr><td>{{ name }}</td>{{ bar(count, implementations) }}</tr>{% endfor %}
</table>
{% endif %}
<h2>All mutants</h2><p>With the suites that missed each</p>
<table class="bars">
{% for pitfall in pitfalls %}
<tr><td class="id">{{ pitfall.id }}</td><td>{{ words(pitfall.title) }}</td>
{{ bar(missed[pitfall.id], suites or 1) }}</tr>
{% endfor %}
</table>
{% if rows | selectattr("notes") | list %}
<h2>Files renamed or left out</h2>
{% for row in rows if row.notes %}
<details><summary>{{ row.student.name }}</summary><ul>
{% for note in row.notes %}<li>{{ note }}</li>{% endfor %}
</ul></details>
{% endfor %}
{% endif %}
<footer>{{ footer }}</footer>
</body>
</html>
"""
