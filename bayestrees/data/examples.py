"""Simulated tables, so that the demo and the docs need no download."""

import numpy as np
import pandas as pd


def simulate_rollbacks(n_rows: int = 1500, seed: int = 0) -> pd.DataFrame:
    """Simulate canary deployments, with the binary target `rollback`.

    `canary_error_rate` has the largest effect, which grows with `dependency_count`. `payload_kb`,
    `hour` and `strategy` have small effects, and the row counter `batch` has none. Drop
    `true_probability`, from which `rollback` was drawn, before fitting.

    Parameters
    ----------
    n_rows, seed : the number of deployments, and the random seed.
    """
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"batch": np.arange(1, n_rows + 1)})
    table["payload_kb"] = payload_kb = rng.lognormal(np.log(400), 0.8, n_rows).round(1)
    table["canary_error_rate"] = error_rate = rng.beta(1.5, 70, n_rows).round(4)
    table["hour"] = hour = rng.integers(0, 24, n_rows)
    table["dependency_count"] = dependency_count = rng.negative_binomial(5, 0.5, n_rows)
    strategy = rng.choice(["blue_green", "rolling", "all_at_once"], n_rows, p=[0.35, 0.45, 0.2])
    log_odds = (
        -3.7
        + (error_rate - 0.02) / 0.017 * (0.9 + 0.27 * dependency_count)
        + 0.12 * (dependency_count - 5)
        + 0.9 * np.log(payload_kb / 400)
        + 2.0 * np.exp(-(((hour - 14) / 4) ** 2))
        + np.select([strategy == "blue_green", strategy == "all_at_once"], [-0.9, 1.2])
    )
    probability = 1 / (1 + np.exp(-log_odds))
    rollback = np.where(rng.random(n_rows) < probability, "yes", "no")
    return table.assign(strategy=strategy, rollback=rollback, true_probability=probability)


def simulate_survey(n_rows: int = 400, seed: int = 0) -> pd.DataFrame:
    """Simulate an ecological survey of plots.

    `rainfall` (mm per year) and `temperature` (degrees Celsius) determine `biomass` (tonnes per
    hectare, with multiplicative noise) and `biome` (desert, grassland or forest).

    Parameters
    ----------
    n_rows, seed : the number of plots, and the random seed.
    """
    rng = np.random.default_rng(seed)
    rainfall = rng.uniform(50, 2500, n_rows).round()
    temperature = rng.uniform(0, 30, n_rows).round(1)
    moisture = rainfall / (temperature + 10)
    growth = 300 * (1 - np.exp(-((moisture / 55) ** 2))) / (1 + np.exp(-(temperature - 8) / 4))
    local_moisture = moisture * rng.lognormal(0, 0.15, n_rows)
    biomass = ((growth + 10) * rng.lognormal(0, 0.12, n_rows)).round(1)
    biome = np.array(["desert", "grassland", "forest"])[np.digitize(local_moisture, [28, 62])]
    return pd.DataFrame(
        {"rainfall": rainfall, "temperature": temperature, "biomass": biomass, "biome": biome}
    )
