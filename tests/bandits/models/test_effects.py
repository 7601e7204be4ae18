import numpy as np
import pytest
from scipy import optimize
from scipy.special import expit

from bandit_worker.bandits.models.effects import fitting
from bandit_worker.bandits.models.effects.design import Design


def random_design(rng, rows=600, terms=5):
    """With its dense matrix. Two of the three brands are wide, and none of the ten arms."""
    vectors = np.column_stack([np.ones(rows), rng.normal(size=(rows, terms - 1))])
    groups = np.column_stack([np.zeros(rows, int), rng.integers(1, 4, rows), rng.integers(4, 14, rows)])
    loadings = np.column_stack([np.ones(rows), rng.uniform(0, 2, rows), np.ones(rows)])
    design = Design(vectors, groups, loadings, np.repeat([0, 1, 2], [1, 3, 10]), wide=3)
    members = np.zeros((rows, 14))
    np.put_along_axis(members, groups, loadings, axis=1)
    return design, np.hstack([(members[:, :3, None] * vectors[:, None]).reshape(rows, -1), members[:, 3:]])


def test_a_design_is_its_dense_matrix():
    rng = np.random.default_rng(0)
    design, dense = random_design(rng)
    direction, weights = rng.normal(size=design.size), rng.random(len(dense))
    hessian, (blocks, narrow) = dense.T @ (dense * weights[:, None]), design.blocks(weights)
    assert design.scores(direction) == pytest.approx(dense @ direction)
    assert design.sums(weights) == pytest.approx(weights @ dense)
    assert design.curved(weights, direction) == pytest.approx(hessian @ direction)
    assert blocks[1] == pytest.approx(hessian[5:10, 5:10])
    assert narrow == pytest.approx(hessian.diagonal()[15:])


@pytest.mark.parametrize("is_logistic", [True, False])
def test_the_fit_is_the_mode_that_scipy_finds(is_logistic):
    rng = np.random.default_rng(1)
    design, dense = random_design(rng)
    shares, variances = rng.uniform(0.3, 1, len(dense)), rng.uniform(0.1, 1, (3, 5))
    rewards = 1.0 * (rng.random(len(dense)) < shares * expit(dense @ rng.normal(0, 0.4, design.size)))

    def loss(coefficients):
        seen = shares * (expit(dense @ coefficients) if is_logistic else dense @ coefficients)
        misfit = (
            -np.log(np.where(rewards, seen, 1 - seen)) if is_logistic else (rewards - seen) ** 2 / shares / 2
        )
        return misfit.sum() + (coefficients**2 / design.spread(variances)).sum() / 2

    outcomes = fitting.Outcomes(rewards, np.ones(len(dense)), shares, np.zeros(len(dense)), is_logistic)
    found = fitting.fit(design, outcomes, variances, np.zeros(design.size)).coefficients
    assert loss(found) == pytest.approx(optimize.minimize(loss, np.zeros(design.size)).fun, abs=0.1)
