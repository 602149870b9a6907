"""The plan of a fit: its family, its rows and its corrections."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bayestrees.data.dataset import Dataset
from bayestrees.data.training import TrainingTable
from bayestrees.families.base import Family
from bayestrees.families.classification import Probit, Softmax
from bayestrees.families.count import Count
from bayestrees.families.normal import Normal
from bayestrees.families.transformed import Hurdle, Transformed
from bayestrees.mcmc.settings import BartSettings
from bayestrees.selection.corrections import Corrections, estimate_max_rate
from bayestrees.selection.family import FamilySelector
from bayestrees.selection.outliers import find_outliers

_MAX_LISTED_OUTLIERS = 10


class FamilyReason(NamedTuple):
    """Why a family was selected, and the outliers of the target."""

    text: str = ""
    outlier_positions: tuple[int, ...] = ()  # in the table given to `fit`
    excludes_outliers: bool = False

    def format(self, row_labels: Any = None) -> str:
        """As sentences. With `row_labels`, an outlier is named by its label, not its position."""
        if not self.outlier_positions:
            return self.text
        listed = self.outlier_positions[:_MAX_LISTED_OUTLIERS]
        rows = ", ".join(str(i if row_labels is None else row_labels[i]) for i in listed)
        rows += ", ..." * (listed != self.outlier_positions)
        where = f"at position {rows} (counting from 0)" if row_labels is None else f"in row {rows}"
        treatment = "excluded" if self.excludes_outliers else "included in the fit; check them"
        return (
            f"{self.text} The target is far from all its other values {where}. "
            f"Such rows are {treatment}."
        )


class FitPlan(NamedTuple):
    family: Family
    dataset: Dataset
    settings: BartSettings
    reason: FamilyReason = FamilyReason()
    corrections: Corrections = Corrections()  # those known before sampling
    calibrates_intercept: bool = False
    calibrates_temperature: bool = False


def plan_fit(table: TrainingTable, settings: BartSettings, positions: np.ndarray) -> FitPlan:
    """`positions` has each training row's position in the table given to `fit`."""
    dataset, name, is_restricted = table.dataset, settings.family, settings.engine == "pymc"
    if table.n_classes == 2 or (table.n_classes and is_restricted):
        return FitPlan(Probit.from_classes(dataset, table.n_classes), dataset, settings)
    if table.n_classes:
        return FitPlan(Softmax(table.n_classes), dataset, settings, calibrates_temperature=True)
    if name == "auto" and settings.is_classic and dataset.exposure is None:
        reason = FamilyReason("The family is normal, as in the BART of Chipman et al.")
        return FitPlan(Normal.from_dataset(dataset), dataset, settings, reason)

    is_outlier = find_outliers(dataset)
    outlier_positions = tuple(positions[np.isin(table.target, dataset.target[is_outlier])].tolist())
    if name == "auto":
        inliers = dataset.select_rows(~is_outlier) if is_outlier.any() else dataset
        family, text, is_skewed = FamilySelector(inliers, is_restricted).select_automatically()
        if is_outlier.any() and isinstance(family, Normal) and not is_restricted:
            family, text = FamilySelector(dataset).select_named("student").family, "of outliers"
        else:
            dataset = inliers
        text = f"The family is {family.name}, because {text}."
    else:
        family, _, is_skewed = FamilySelector(dataset, is_restricted).select_named(name)
        text = f"The family is {name}, as requested."
    if is_skewed and settings.varying_noise is None:
        # Variance trees would treat the long tail as noise, and the mean would move to the median.
        settings = replace(settings, varying_noise=False)
    has_biased_mean = is_skewed and bool(settings.varying_noise)
    return FitPlan(
        family,
        dataset,
        settings,
        FamilyReason(text, outlier_positions, dataset.n_rows < len(is_outlier)),
        Corrections(max_rate=estimate_max_rate(dataset) if isinstance(family, Count) else None),
        calibrates_intercept=has_biased_mean or isinstance(family, Transformed | Hurdle | Count),
    )
