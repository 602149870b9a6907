"""Write reference.md from the docstrings: python docs/make_reference.py"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from itertools import groupby
from pathlib import Path

import griffe

OUTPUT_PATH = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

Every public name, by the module that you import it from. `X` is a table and `y` its target; the
[glossary](glossary.md) has the other terms. A shape such as (row, class) names an array's axes.

This page is made from the docstrings. Edit those, then run `make reference`.
"""
# The public API, in page order. Anything that is not listed is internal.
PUBLIC_NAMES = {
    "bayestrees": """BARTClassifier BARTRegressor InputError ReviewGate compare fit_gate
        gated_predict load read_table""",
    "bayestrees.bart.estimators": "BART",
    "bayestrees.bart.diagnostics": "Diagnostics",
    "bayestrees.bart.posterior": "Summary",
    "bayestrees.gate.certificate": "Certificate",
    "bayestrees.comparison.result": "Comparison",
    "bayestrees.explain": """Boundaries Dependence correlated_groups decision_boundaries
        driver_effects importance_table interacting_pairs joint_importance main_drivers
        partial_dependence permutation_importance select_columns""",
    "bayestrees.classic": """Boosting ErrorJump Forest ForestCurve Instability OutOfBagError
        PruningCurve ThresholdScan Tree describe_path error_jump forest_curve impurity make_model
        out_of_bag_error scan_thresholds split_impurity tree_instability tree_nodes tree_rules
        wrap_estimator""",
    "bayestrees.pymc": "BART BARTStep fitted_outcome fitted_term set_data",
    "bayestrees.data.examples": "simulate_rollbacks simulate_survey",
    "bayestrees.data.reading": "read_chunks",
    "bayestrees.data.options": "ReadOptions",
    "bayestrees.data.schema": "Schema",
    "bayestrees.review.stores": "open_store",
    "bayestrees.review.store": "CaseStore",
    "bayestrees.review.cases": "routed_cases decided_cases fail_safe",
    "bayestrees.review.queue": "ReviewQueue",
    "bayestrees.review.verdicts": "audits",
    "bayestrees.service.app": "create_app",
    "bayestrees.service.access": "Access",
    "bayestrees.report.explain_figures": """boundaries_figure dependence_figure importance_figure
        interaction_figure joint_importance_figure selection_figure""",
    "bayestrees.report.tree_figures": """forest_curve_figure instability_figure pruning_figure
        threshold_figure tree_figure""",
}
# Public methods and properties, by class name, or by path where two classes share a name.
PUBLIC_MEMBERS = {
    "BARTClassifier": "fit predict_proba predict",
    "BARTRegressor": "fit predict predict_quantiles family_ family_reason_",
    "ReviewGate": """promises positive relative width_limit certificate_ fingerprint calibrate
        predict doubt save""",
    "bayestrees.bart.estimators.BART": """resume predict_summary predict_interval predict_draws
        exposure_column_ diagnostics_ influence_ inclusion_ width_limit to_arviz save""",
    "Diagnostics": "parameters converged steady verdict summary",
    "Certificate": "rows_needed",
    "Comparison": """answers verdict save metrics differences predictions inclusion diagnostics
        review_queue routing automation bands interval_checks analyses family_note baseline models
        gated lead_metric ranking value std_error gap confusion roc precision_recall calibration
        predictive_check table""",
    "Boosting": "fit predict_quantiles predict_interval predict score",
    "Forest": "fit predict_quantiles predict_interval predict score",
    "ThresholdScan": "best",
    "Tree": "fit predict score",
    "Schema": "learn names select encode to_dict from_dict",
    "CaseStore": """read answered add record progress waiting audits drifts has_alarm clear_alarm
        attach""",
    "ReviewQueue": "read add",
    "Access": "exposed",
}
# The NumPy parser reads `name : text` as a type, so the text is first moved to its own line.
COMPACT_ENTRY = re.compile(r"^(\*{0,2}\w+(?:, \*{0,2}\w+)*) : ", re.MULTILINE)


@cache
def load_package() -> griffe.Module:
    return griffe.load("bayestrees", search_paths=[OUTPUT_PATH.parents[1]], try_relative_path=False)


def resolve_alias(node: griffe.Object | griffe.Alias) -> griffe.Object:
    return node.final_target if node.is_alias else node


def get_public_objects(module_path: str) -> list[griffe.Object]:
    module = load_package().modules_collection[module_path]
    return [resolve_alias(module[name]) for name in PUBLIC_NAMES[module_path].split()]


def get_public_members(node: griffe.Object) -> list[griffe.Object]:
    names = PUBLIC_MEMBERS.get(node.path) or PUBLIC_MEMBERS.get(node.name, "")
    return [resolve_alias(node[name]) for name in names.split()]


def get_field_names(node: griffe.Object) -> list[str]:
    """The fields of a dataclass or named tuple, including inherited ones."""
    if not node.is_class:
        return []
    cls = getattr(import_module(node.module.path), node.name)
    names = getattr(cls, "__dataclass_fields__", None) or getattr(cls, "_fields", ())
    return [name for name in names if not name.startswith("_")]


def get_function(node: griffe.Object) -> griffe.Function | None:
    """The function whose signature is shown: `node` itself, or a class's constructor."""
    if node.is_class and "__init__" in node.all_members and not get_field_names(node):
        return resolve_alias(node["__init__"])
    return node if node.is_function else None


def get_parameters(function: griffe.Function) -> list[griffe.Parameter]:
    return [parameter for parameter in function.parameters if parameter.name not in ("self", "cls")]


def format_signature(name: str, function: griffe.Function) -> str:
    """The signature without annotations, and with the values of named defaults."""
    namespace = vars(import_module(function.module.path))
    kinds = dict(zip(griffe.ParameterKind, type(inspect.Parameter.KEYWORD_ONLY), strict=True))
    parameters = []
    for parameter in get_parameters(function):
        default = inspect.Parameter.empty
        if not parameter.required and not parameter.kind.name.startswith("var_"):
            default = eval(str(parameter.default), namespace)
        parameters.append(inspect.Parameter(parameter.name, kinds[parameter.kind], default=default))
    return re.sub(r"<function .*? at \w+>", "...", f"{name}{inspect.Signature(parameters)}")


def parse_docstring(node: griffe.Object) -> list[griffe.DocstringSection]:
    text = COMPACT_ENTRY.sub(r"\1\n    ", node.docstring.value)
    return griffe.Docstring(text).parse("numpy", warnings=False)


def format_item(title: str, text: str) -> str:
    return f"- `{title}`: {textwrap.indent(text, '  ').lstrip()}"


def format_docstring(node: griffe.Object) -> str:
    """Markdown. Consecutive parameters with the same description share a list item."""
    blocks = []
    for section in parse_docstring(node):
        match section:
            case griffe.DocstringSectionText():
                blocks.append(section.value)
            case griffe.DocstringSectionParameters():
                items = [
                    format_item(", ".join(entry.name for entry in entries), description)
                    for description, entries in groupby(section.value, lambda e: e.description)
                ]
                blocks += ["**Parameters**", "\n".join(items)]
            case _:
                raise ValueError(f"Expected text or Parameters in {node.path}; got {section.kind}.")
    return "\n\n".join(blocks)


def format_member(member: griffe.Object) -> str:
    title = format_signature(member.name, member) if member.is_function else member.name
    return format_item(title, format_docstring(member))


def format_entry(node: griffe.Object) -> Iterator[str]:
    yield f"### {node.name}"
    if function := get_function(node):
        signature = format_signature(node.name, function)
        yield f"```\n{textwrap.fill(signature, 96, subsequent_indent='    ')}\n```"
    yield format_docstring(node)
    if field_names := get_field_names(node):
        yield "Fields: " + ", ".join(f"`{name}`" for name in field_names) + "."
    if members := get_public_members(node):
        yield "**Methods and properties**"
        yield "\n".join(map(format_member, members))


def build_reference() -> str:
    contents, body = ["| module | names |", "| --- | --- |"], []
    for path, names in PUBLIC_NAMES.items():
        contents.append(f"| [`{path}`](#{path.replace('.', '')}) | {', '.join(names.split())} |")
        body.append(f"## {path}")
        body += [block for node in get_public_objects(path) for block in format_entry(node)]
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(build_reference(), encoding="utf-8")
