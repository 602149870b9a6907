"""Saving a comparison: its CSV tables, its plots and a self-contained HTML page."""

import base64
from functools import partial
from pathlib import Path

from bayestrees.comparison.base import BaseComparison
from bayestrees.comparison.run_record import build_run_record
from bayestrees.comparison.verdict import build_answers
from bayestrees.data.writing import atomic_write, write_csv
from bayestrees.report import analysis_sections, score_sections
from bayestrees.report.convergence_section import build_convergence_panels
from bayestrees.report.gate_section import build_gate_panels, build_slider_data
from bayestrees.report.output_directory import replace_output_directory
from bayestrees.report.panels import Panel
from bayestrees.report.snippets import TableFile, build_default_snippet
from bayestrees.report.templating import create_template_environment

type Section = tuple[str, str, list[Panel]]  # element ID, title, panels

# Each names both an attribute of the result and its CSV file.
_TABLE_NAMES = (
    "metrics", "differences", "predictions", "automation", "inclusion", "diagnostics",
    "review_queue",
)  # fmt: skip


def save_comparison(
    result: BaseComparison, output_directory: Path, note: str, table_file: TableFile | None = None
) -> Path:
    """Replace `output_directory` atomically, and return the path of its HTML page."""
    run = build_run_record(result, note)
    tables = {name: getattr(result, name) for name in _TABLE_NAMES}
    if not result.bands.empty:
        tables["bands"] = result.bands
    with replace_output_directory(output_directory, run) as staging:
        sections = _build_sections(result, table_file)
        if "importance" in result.analyses.found:
            tables["importance"] = result.analyses.found["importance"].reset_index(names="column")
        for name, frame in tables.items():
            write_csv(frame, staging / f"{name}.csv")
        files = {"report.html": _render_page(result, sections, run, table_file).encode()}
        for _, _, panels in sections:
            files |= {f"plots/{panel.name}.png": panel.png for panel in panels if panel.png}
        for name, content in files.items():
            with atomic_write(staging / name) as temporary_path:
                temporary_path.write_bytes(content)
    return output_directory / "report.html"


def _build_sections(result: BaseComparison, table_file: TableFile | None) -> list[Section]:
    """The non-empty sections, in page order."""
    build_panels = partial(analysis_sections.build_analysis_panels, result)
    sections = [
        ("review", "Choose a gate", build_gate_panels(result, table_file)),
        ("scores", "Scores", score_sections.build_score_panels(result)),
        ("intervals", "Intervals", score_sections.build_interval_panels(result)),
        ("classes", "Classes", score_sections.build_class_panels(result)),
        ("columns", "Which columns matter", analysis_sections.build_column_panels(result)),
        ("behaviour", "What the model does", build_panels(analysis_sections.BEHAVIOUR_SPECS)),
        ("trees", "Trees and forests", build_panels(analysis_sections.TREE_SPECS)),
        ("convergence", "Convergence", build_convergence_panels(result)),
    ]
    rendered = ((name, title, list(panels)) for name, title, panels in sections)
    return [(name, title, panels) for name, title, panels in rendered if panels]


def _render_page(
    result: BaseComparison, sections: list[Section], run: dict, table_file: TableFile | None
) -> str:
    environment = create_template_environment("bayestrees.report")
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["format_count"] = lambda n, noun: f"{n:,} {noun}{'s' * (n != 1)}"
    environment.tests["overlong"] = lambda text: any(len(word) > 18 for word in text.split())
    return environment.get_template("page.html").render(
        run=run,
        data=run["data"],
        answers=build_answers(result),
        sections=sections,
        gated_model=result.gated,
        sliders=result.gated and build_slider_data(result, result.gated),
        snippet=result.gated and build_default_snippet(result, result.gated, table_file),
        n_splits=len(result.problem.plan.splits),
        is_clustered=result.problem.clusters is not None,
    )
