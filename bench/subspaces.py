"""Held-out likelihood of each covariance structure, on simulated demonstrations of low rank."""

import numpy as np

import jaxkf as kf

D, STEPS, RANK, K, SEEDS = 48, 40, 3, 4, 10


def demonstrations(rng, count):
    """Smooth paths in three dimensions, carried into 48 by each of two frames, with noise."""
    phase = np.linspace(0, 1, STEPS)
    waves = np.sin(np.pi * np.arange(1, 5)[:, None] * phase)
    shapes = rng.normal(size=(RANK, 4)) + 0.2 * rng.normal(size=(count, RANK, 4))
    X = np.einsum("pdr,nrw,wt->ntpd", rng.normal(size=(2, D, RANK)), shapes, waves)
    return X + rng.uniform(0.05, 0.2, (2, D)) * rng.normal(size=X.shape), phase


def held_out(seed, count):
    X, phase = demonstrations(np.random.default_rng(seed), count + 20)
    train, test, phase = np.concatenate(X[:count]), X[count:], np.tile(phase, count)

    def score(cls, reg=None, **options):
        start = cls.init(train, K, phase=phase, **options)
        return kf.em(start, train, reg=reg, throw=False).model.log_prob(test).mean()

    tuned = max(score(kf.TPGMM, reg) for reg in np.logspace(-3, 0, 7))
    subspaces = (score(cls, n_factors=RANK) for cls in (kf.TPMFA, kf.TPMPPCA))
    return score(kf.TPGMM), tuned, *subspaces


if __name__ == "__main__":
    print("| samples | TP-GMM | TP-GMM, best `reg` in hindsight | TP-MFA | TP-MPPCA |")
    print("|---|---|---|---|---|")
    for count in 3, 6, 24:
        scores = np.median([held_out(seed, count) for seed in range(SEEDS)], axis=0)
        print(f"| {count * STEPS} | " + " | ".join(f"{score:,.1f}" for score in scores) + " |")
