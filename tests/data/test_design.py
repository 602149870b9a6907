import numpy as np

from bayestrees.data.design import GRID_SPACING, Design
from bayestrees.data.schema import Schema


def learn_design(values):
    return Design.learn(Schema.learn(values[:, None]), values[:, None], np.ones(len(values)))


def test_near_uniform_column_is_scaled_linearly_with_knots_at_quantiles():
    values = np.linspace(0, 1, 500) ** 1.05
    design = learn_design(values)
    scaled = design.build_matrix(values[:, None])[0, :500]
    np.testing.assert_allclose(scaled, values, atol=GRID_SPACING)
    # Explanations take their reference values from the knots.
    quantiles = np.quantile(values, np.linspace(0, 1, 17))
    np.testing.assert_allclose(design.features[0].knots, quantiles, atol=0.003)


def test_inliers_span_half_the_scale_despite_an_outlier():
    values = np.append(np.linspace(0, 1, 499), 1e9)
    scaled = learn_design(values).build_matrix(values[:, None])[0, :500]
    assert (np.diff(scaled) >= 0).all() and 0.45 < scaled[-2] < 0.5 and scaled[-1] == 1
