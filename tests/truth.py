"""Muon in float64 NumPy, written from the formulas and sharing no code with the package."""

import numpy as np

_POLAR_EXPRESS = np.array(
    [
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
        (1.891301407787398, -1.267995827194587, 0.3768040894852483),
        (1.875001480853448, -1.250001645399949, 0.3750001645474248),
    ]
) / 1.01 ** np.array([1, 3, 5])
COEFFICIENTS = {
    "polar_express": [*_POLAR_EXPRESS, (1.875, -1.25, 0.375)],
    "jordan": [(3.4445, -4.7750, 2.0315)],
    "cubic": [
        (3.3656576, -3.3420992, 0),
        (2.5744352, -1.4957376, 0),
        (2.5368962, -1.4312570, 0),
        (2.4418906, -1.2764040, 0),
        (2.2230472, -0.9630650, 0),
    ],
    "deepseek_v4": [*[(3.4445, -4.7750, 2.0315)] * 8, (2, -1.5, 0.5)],
    "you": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}
SCALES = {
    "match_rms_adamw": lambda i, o: 0.2 * max(i, o) ** 0.5,
    "neobert": lambda i, o: 0.4 * max(i, o) ** 0.5,
    "muon_reference": lambda i, o: max(1, o / i) ** 0.5,
    "spectral": lambda i, o: (o / i) ** 0.5,
    "none": lambda i, o: 1.0,
}


def newton_schulz(x, coefficients="polar_express", steps=5):
    """The iteration as the polynomial that it applies to each singular value."""
    u, s, vt = np.linalg.svd(np.asarray(x, np.float64), full_matrices=False)
    s = s / ((1.01 if coefficients == "polar_express" else 1) * np.linalg.norm(s) + 1e-20)
    table = COEFFICIENTS[coefficients]
    for step in range(steps):
        a, b, c = table[min(step, len(table) - 1)]
        s = a * s + b * s**3 + c * s**5
    return (u * s) @ vt


def block_indices(shape, matrix):
    """For each block, its `[in, out]` table of positions in the flattened leaf."""
    ins, outs = (list(np.atleast_1d(a) % len(shape)) for a in (matrix.in_axes, matrix.out_axes))
    batch = [axis for axis in range(len(shape)) if axis not in ins + outs]
    fan_in, fan_out = (int(np.prod([shape[a] for a in axes])) for axes in (ins, outs))
    index = np.arange(np.prod(shape)).reshape(shape).transpose(batch + ins + outs)
    columns, split = {0: list(range(fan_out))}, matrix.split
    if split:
        columns, at = {}, 0
        for repeat in range(split.repeat):
            for i, size in enumerate(split.sizes):
                columns.setdefault(i if split.gather else (repeat, i), []).extend(
                    range(at, at + size)
                )
                at += size
    return [m[:, c] for m in index.reshape(-1, fan_in, fan_out) for c in columns.values()]


def per_block(fn, matrix, *leaves):
    """Applies `fn` to the matching blocks of some leaves. Padding gives zero."""
    result = np.zeros(leaves[0].size)
    for index in block_indices(leaves[0].shape, matrix):
        result[index] = fn(*(np.asarray(x, np.float64).ravel()[index] for x in leaves))
    return result.reshape(leaves[0].shape)


def muon_step(direction, matrix, scale="match_rms_adamw", **iteration):
    def step(block):
        return SCALES[scale](*block.shape) * newton_schulz(block, **iteration)

    return per_block(step, matrix, direction)


def error(actual, expected):
    """The relative error in the Frobenius norm."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def normal(shapes, seed=0, dtype=np.float32):
    """Seeded random leaves for a nested dict of shapes."""
    rng = np.random.default_rng(seed)

    def fill(node):
        if isinstance(node, dict):
            return {key: fill(value) for key, value in node.items()}
        return rng.standard_normal(node).astype(dtype)

    return fill(shapes)
