"""The report's section on MCMC convergence: a table of diagnostics, and ArviZ plots."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.special import logit

from bayestrees.comparison.base import BaseComparison
from bayestrees.comparison.fitting import FoldFit
from bayestrees.comparison.formatting import format_metric, format_number
from bayestrees.comparison.verdict import R_HAT_PATTERN, ConvergenceState, get_convergence_state
from bayestrees.mcmc.diagnostics import (
    MAX_HIGH_R_HAT,
    MAX_MEDIAN_R_HAT,
    MAX_STEADY_ERROR,
    MIN_MEDIAN_ESS,
)
from bayestrees.report import plotting
from bayestrees.report.panels import Panel, build_table, render_panel

type Trace = dict[str, np.ndarray]  # each (chain, draw, ...); "prediction" is sorted by R-hat

_STATE_DESCRIPTIONS = {
    ConvergenceState.CONVERGED: "has converged",
    ConvergenceState.STEADY: "is steady but has not converged, so some disagreement shows",
    ConvergenceState.UNCONVERGED: "is neither converged nor steady",
}
_TARGET_STYLE: dict[str, Any] = {"color": plotting.GREEN, "alpha": 0.15, "lw": 0, "zorder": 0}
_MIN_RANK_Y_LIMIT = 0.4  # shared by all models, so that their mixing can be compared


def build_convergence_panels(result: BaseComparison) -> Iterator[Panel]:
    """A table of every BART fit, and plots of each BART model's worst fit."""
    if not result.gated:
        return
    yield _build_diagnostics_panel(result)
    for index, (name, pooled) in enumerate(result.outcomes.items()):
        if pooled.is_bart:
            slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:30]  # safe in a file name
            suffix = "" if name == result.gated else f"_{index}_{slug}"
            yield from _build_chain_panels(result, name, suffix)


def _build_diagnostics_panel(result: BaseComparison) -> Panel:
    fits = result.diagnostics
    high_r_hat = fits.filter(regex=R_HAT_PATTERN).max(axis=1)
    statistics = {
        "Median R-hat": fits["r_hat_median"].map(format_number, digits=4),
        "Highest R-hat": high_r_hat.map(format_number, digits=4),
        "Median ESS": fits["ess_bulk_median"].map(format_number, digits=1),
        "Monte Carlo error": fits["chain_error"].map(lambda error: format_metric("error", error)),
    }
    table = fits.filter(["model", "family"]).rename(columns=str.capitalize)
    if len(result.problem.plan.splits) > 1:
        table["Model"] += ", split " + fits["fold"].astype(str)
    table["Result"] = fits.apply(get_convergence_state, axis=1)
    return Panel(
        "diagnostics",
        "Every BART fit",
        "Each fit runs several chains of Markov chain Monte Carlo (MCMC): random walks over "
        "plausible models. R-hat compares their predictions, and is 1 when they agree; the highest "
        "leaves out the top 5% of predictions. The effective sample size (ESS) is how many "
        "independent draws they are worth. Converged means a median R-hat up to "
        f"{MAX_MEDIAN_R_HAT}, a highest up to {MAX_HIGH_R_HAT} and a median ESS from "
        f"{MIN_MEDIAN_ESS}. Steady bounds only the Monte Carlo error: another run would move the "
        f"ends of a typical interval by at most {MAX_STEADY_ERROR:.0%} of its width.",
        table=build_table(table.assign(**statistics), statistics),
    )


def _compute_severity(fit: FoldFit) -> tuple[int, float]:
    state = get_convergence_state(fit.diagnostics)
    return list(ConvergenceState).index(state), fit.diagnostics["r_hat_median"]


def _build_chain_panels(result: BaseComparison, name: str, suffix: str) -> Iterator[Panel]:
    fits = result.outcomes[name].fits
    worst = max(fits, key=_compute_severity)
    subject = "This fit" if len(fits) == 1 else f"Its worst fit, of split {worst.fold},"
    state = _STATE_DESCRIPTIONS[get_convergence_state(worst.diagnostics)]
    yield render_panel(
        f"trace{suffix}",
        f"Trace plots of {name}'s chains",
        f"{subject} {state}. Each colour is one chain. Well-mixed chains overlap in one level "
        "band; poorly mixed ones drift or stay apart.",
        _plot_trace(worst.trace, is_classification=result.problem.n_classes > 0),
    )
    if not worst.diagnostics["r_hat_median"] > 0:
        return  # R-hat is NaN with one chain, and the remaining plots compare chains
    yield render_panel(
        f"rank{suffix}",
        f"Rank plots of {name}'s chains",
        "Flat is good. A line bends up where its chain has more than its share of low values, and "
        "down where it has fewer. A converged fit keeps its typical prediction in the green.",
        _plot_ranks(worst.trace),
    )
    yield render_panel(
        f"convergence{suffix}",
        f"ESS and R-hat over {name}'s predictions",
        "In a converged fit, both curves cross the dotted line inside the green.",
        _plot_ess_and_r_hat(worst.trace),
    )


def _plot_trace(trace: Trace, is_classification: bool) -> Figure:
    draws = _select_quantities(trace)
    if is_classification:  # probabilities near 0 or 1 would appear constant
        draws = {name: logit(p.clip(1e-30, 1 - 1e-7)) for name, p in draws.items()}
    visuals = {"trace": {"width": 0.5, "alpha": 0.7}}
    figure = _plot_with_arviz("plot_trace", draws, visuals=visuals, color=list(plotting.PALETTE))
    for ax in figure.axes:
        ax.set(xlabel="Draw", ylabel="Log odds" if is_classification else "Value")
    _add_chain_legend(figure, len(trace["prediction"]), {})
    return figure


def _plot_ranks(trace: Trace) -> Figure:
    """The difference between each chain's rank ECDF and the uniform CDF."""
    draws, visuals = _select_quantities(trace), {"remove_axis": False}
    figure = _plot_with_arviz("plot_rank", draws, visuals=visuals, color=list(plotting.PALETTE))
    n_chains, x = len(trace["prediction"]), np.linspace(0, 1, 101)
    half_width = 3 * np.sqrt(x * (1 - x) * (n_chains - 1) / MIN_MEDIAN_ESS)
    for ax in figure.axes:
        # ArviZ's uniformity test assumes independent draws, so it rejects converged chains.
        # Replace it with a band of 3 standard errors at `MIN_MEDIAN_ESS`.
        for artist in [*ax.texts, *ax.collections]:
            artist.remove()
        band = ax.fill_between(x, -half_width, half_width, **_TARGET_STYLE)
        y_max = max(_MIN_RANK_Y_LIMIT, 1.05 * np.abs(ax.dataLim.intervaly).max())
        ax.set(xlabel="Rank among all draws", ylabel="Excess of draws below", ylim=(-y_max, y_max))
        plotting.set_percent_ticks(ax.xaxis, ax.yaxis)
    _add_chain_legend(figure, n_chains, {"converged range": band})
    return figure


def _plot_ess_and_r_hat(trace: Trace) -> Figure:
    """The ECDFs of effective sample size and R-hat over the traced predictions."""
    options = {"diagnostics": ["ess_bulk", "rhat"], "visuals": {"dist": {"color": plotting.BLUE}}}
    draws = {"prediction": trace["prediction"]}
    figure = _plot_with_arviz("plot_convergence_dist", draws, ref_line=False, **options)
    ess_ax, r_hat_ax = figure.axes
    x_max = max(ess_ax.get_xlim()[1], 1.5 * MIN_MEDIAN_ESS)
    target_span = ess_ax.axvspan(MIN_MEDIAN_ESS, x_max, **_TARGET_STYLE)
    ess_ax.set(title="ESS: higher is better", xlabel="Effective sample size", xlim=(0, x_max))
    x_min, x_max = r_hat_ax.get_xlim()
    x_min, x_max = min(x_min, 0.999), max(x_max, 2 * MAX_MEDIAN_R_HAT - 1)
    r_hat_ax.axvspan(x_min, MAX_MEDIAN_R_HAT, **_TARGET_STYLE)
    r_hat_ax.set(title="R-hat: lower is better", xlabel="1 is full agreement", xlim=(x_min, x_max))
    r_hat_ax.locator_params(axis="x", nbins=5)
    for ax in figure.axes:
        median_line = ax.axhline(0.5, color=plotting.GREY, linewidth=1, linestyle=":")
        ax.set(ylabel="Predictions at or below", ylim=(0, 1.02))
        ax.title.set_fontsize(10)
        plotting.set_percent_ticks(ax.yaxis)
    plotting.add_legend(figure, [target_span, median_line], ["converged range", "median"], ncols=5)
    return figure


def _select_quantities(trace: Trace) -> Trace:
    """By title, the predictions with median and maximum R-hat, and the family's parameters."""
    predictions = trace["prediction"]
    quantities = {
        "A typical prediction": predictions[..., predictions.shape[-1] // 2],
        "The worst-mixed prediction": predictions[..., -1],
    }
    for name in sorted(trace.keys() - {"prediction"}):
        title = "The noise scale" if name == "sigma" else f"The family's parameter {name}"
        quantities[title.replace("_", " ")] = trace[name]
    return quantities


def _add_chain_legend(figure: Figure, n_chains: int, extra_handles: dict[str, Any]) -> None:
    colours = map(plotting.get_colour, range(n_chains))
    handles = {f"chain {i}": Line2D([], [], color=colour) for i, colour in enumerate(colours, 1)}
    handles |= extra_handles
    plotting.add_legend(figure, list(handles.values()), list(handles), ncols=5)


def _plot_with_arviz(function_name: str, draws: Trace, **options: Any) -> Figure:
    import arviz as az
    from matplotlib import pyplot

    options["figure_kwargs"] = {"figsize": (plotting.MAX_WIDTH, 3.1), "layout": "constrained"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dataset.to_array")  # ArviZ's own use of xarray
        warnings.filterwarnings("ignore", ".* has an ESS below")  # the page reports ESS itself
        data = az.from_dict({"posterior": draws})
        plots = getattr(az, function_name)(data, backend="matplotlib", **options)
    figure = plots.viz["figure"].item()
    pyplot.close(figure)  # ArviZ registers it with pyplot, which would retain and show it
    for ax in figure.axes:
        plotting.apply_style(ax)
        ax.title.set_fontsize(10)
    return figure
