"""How far the default iteration lies from the float64 one, under each plan, run on CPU.

python -m benchmarks.accuracy
"""

import numpy as np

from muon_optax.backends.choice import BACKENDS
from tests.linalg import test_iteration as cases
from tests.truth import error

SHAPES = [*cases.SHAPES, (1024, 4096)]


def measure(blocks: np.ndarray, name: str) -> tuple[float, float, np.ndarray]:
    """The error on the first two blocks, the largest norm, and each one's polar distance."""
    plan = cases.plan_for(blocks.shape[1:], cases.DEFAULT, name)
    results = cases.run(blocks, plan)
    u, _, vt = np.linalg.svd(np.float64(blocks), full_matrices=False)
    worst = max(error(results[i], cases.expected(blocks[i], plan)) for i in (0, 1))
    return worst, cases.spectral_norms(results).max(), np.linalg.norm(results - u @ vt, axis=(1, 2))


def main() -> None:
    # A flat spectrum, 1/i, 1/i² and rank one; then gradients, behind two blocks for the error.
    real = cases.real_gradients()
    sets = [cases.spectra(*shape)[:4] for shape in SHAPES]
    sets.append(np.concatenate([cases.spectra(*real.shape[1:])[:2], real]))
    found = {name: [measure(blocks, name) for blocks in sets] for name in BACKENDS}
    print('| Plan | Error | Spectral norm | Distance from the polar factor, over "plain" |')
    print("|---|--:|--:|--:|")
    for name, rows in found.items():
        errors, norms, distances = zip(*rows, strict=True)
        # On a flat spectrum the distance is one point of the polynomial's ripple: left out.
        ratio = max((d / p[2])[1:].max() for d, p in zip(distances, found["plain"], strict=True))
        print(f"| {name} | {max(errors):.2%} | {max(norms):.3f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
